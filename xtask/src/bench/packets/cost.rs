//! What one packet costs: to plain VIPs, among prefixes of many lengths, and with each feature.

use std::{
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::Path,
};

use anyhow::Result;
use aya::Ebpf;
use felis::dataplane::xdp::{BlockScope, Purpose, Subscription};
use felis_lab::{
    Lab,
    frame::{self, TCP, UDP, frame},
};
use ipnet::IpNet;

use super::{
    addresses::{ipv4, ipv6, scattered},
    filters::Setup,
    frames,
    peers::{self, End, XDP_FILTER_LIMIT, rival, xdp_filter, xdp_filter_by_port},
    timer::{Expected, Peer, Timer},
};
use crate::bench::Report;

const PORT: u16 = 11211;

type Addresses = fn(u32) -> IpAddr;

fn datagram(to: IpAddr) -> Vec<u8> {
    let udp = [[0, 1], PORT.to_be_bytes(), [0, 8]].concat();
    frame(&[], to, UDP, &udp, 64)
}

pub fn run(rivals: &Path, report: &mut Report) -> Result<()> {
    let lab = Lab::new();
    let empty = rival(&mut Ebpf::load_file(rivals)?, "empty")?;
    let timer = &mut Timer { empty, report };
    for (family, address) in [("IPv4", ipv4 as Addresses), ("IPv6", ipv6)] {
        plain_vips(&lab, timer, family, address)?;
        fewest_and_most(&lab, timer, family, address)?;
    }
    plain_vips(&lab, timer, "scattered IPv4", scattered)?;
    frames::run(&lab, timer)?;
    mixed_lengths(rivals, timer)?;
    vip_filters(&lab, timer)?;
    blocks(&lab, timer)?;
    held_connections(&lab, rivals, timer)?;
    capture(timer)
}

fn plain_vips(lab: &Lab, timer: &mut Timer, family: &str, address: Addresses) -> Result<()> {
    let vips = || (0..1000).map(address);
    let to_vip = |number| datagram(address(number % 1000));
    let to_other = |number| datagram(address(70_000 + number % 50_000));
    let measure = |what| format!("{family} {what}, 1,000 VIPs");

    let ours = Setup::withdrawn().load(vips())?;
    let theirs = xdp_filter(lab, address, 1000)?;

    let peers = [Peer::new("xdp-filter", &theirs)];
    timer.compare(&measure("drop"), to_vip, Expected::Dropped, &ours, &peers)?;
    timer.compare(
        &measure("to no VIP"),
        to_other,
        Expected::NoVips,
        &ours,
        &peers,
    )?;

    let ours = Setup::default().load(vips())?;
    timer.compare(&measure("pass"), to_vip, Expected::Passed, &ours, &[])
}

fn fewest_and_most(lab: &Lab, timer: &mut Timer, family: &str, address: Addresses) -> Result<()> {
    for (count, vips) in [(1, "1 VIP"), (65_536, "65,536 VIPs")] {
        timer.compare(
            &format!("{family} drop, {vips}"),
            |number| datagram(address(number % count.min(XDP_FILTER_LIMIT))),
            Expected::Dropped,
            &Setup::withdrawn().load((0..count).map(address))?,
            &[Peer::new("xdp-filter", &xdp_filter(lab, address, count)?)],
        )?;
    }
    Ok(())
}

/// 1,000 prefixes that lie apart, and have these lengths in turn.
fn apart(start: impl Fn(u32) -> IpAddr, lengths: &[u8]) -> Vec<IpNet> {
    let prefixes = (0..1000).zip(lengths.iter().cycle());
    prefixes
        .map(|(number, length)| IpNet::new_assert(start(number), *length))
        .collect()
}

fn mixed_lengths(rivals: &Path, timer: &mut Timer) -> Result<()> {
    let ipv4 = |number: u32| Ipv4Addr::from_bits(0xc612_0000 + number * 128).into();
    let ipv6 =
        |number: u32| Ipv6Addr::from_bits(0x2001_0db8 << 96 | u128::from(number) << 86).into();
    let nested: Vec<_> = (32..=128)
        .map(|length| IpNet::new_assert(ipv6(0), length))
        .collect();
    let mixes = [
        ("/25 to /28", apart(ipv4, &[25, 26, 27, 28])),
        ("/25, /27, /30, /32", apart(ipv4, &[25, 27, 30, 32])),
        ("/48, /64, /96, /128", apart(ipv6, &[48, 64, 96, 128])),
        ("/42 to /128", apart(ipv6, &(42..=128).collect::<Vec<_>>())),
        ("97 lengths, nested", nested.clone()),
    ];
    for (lengths, prefixes) in mixes {
        // Of nested prefixes, each one's last address is in no longer one.
        let to = |number| datagram(prefixes[number as usize % prefixes.len()].broadcast());
        timer.compare(
            &format!("drop, {lengths}"),
            to,
            Expected::Dropped,
            &Setup::withdrawn().load(prefixes.clone())?,
            &[Peer::new("LPM trie", &peers::trie(rivals, &prefixes)?)],
        )?;
    }

    // These are where a trie is at its best, since it stops at its first nodes.
    let ours = Setup::withdrawn().load(nested.clone())?;
    let trie = peers::trie(rivals, &nested)?;
    let peers = [Peer::new("LPM trie", &trie)];
    for (measure, to, expected) in [
        (
            "drop, the widest of 97",
            nested[0].broadcast(),
            Expected::Dropped,
        ),
        ("to none of 97", "3fff::1".parse()?, Expected::NoVips),
    ] {
        timer.compare(measure, |_| datagram(to), expected, &ours, &peers)?;
    }
    Ok(())
}

fn vip_filters(lab: &Lab, timer: &mut Timer) -> Result<()> {
    let dropping = xdp_filter_by_port(lab, PORT)?;
    let passing = xdp_filter_by_port(lab, 53)?;
    let ports: Vec<_> = (1..=64).map(|port| format!("udp/{port}")).collect();
    let longest = format!("allow = {ports:?}");
    let open = format!("allow = ['udp/{PORT}', 'tcp/53']");
    for (measure, keys, expected) in [
        (
            "drop by filter.allow",
            "allow = ['udp/53', 'tcp/53']",
            Expected::Dropped,
        ),
        (
            "drop by the longest filter.allow",
            &longest,
            Expected::Dropped,
        ),
        ("pass by filter.allow", &open, Expected::Passed),
        (
            "drop by filter.per_source_pps",
            "per_source_pps = 1",
            Expected::Dropped,
        ),
    ] {
        let theirs = if expected == Expected::Dropped {
            &dropping
        } else {
            &passing
        };
        timer.compare(
            measure,
            |number| datagram(ipv4(number % 1000)),
            expected,
            &Setup::filtered(keys).load((0..1000).map(ipv4))?,
            &[Peer::new("xdp-filter", theirs)],
        )?;
    }
    Ok(())
}

fn blocks(lab: &Lab, timer: &mut Timer) -> Result<()> {
    let source = |number: u32| IpAddr::from(Ipv4Addr::from_bits(0x1000_0000 + (number << 13)));
    let from = |source, number| frame::with_source(datagram(ipv4(number % 1000)), 0, source);
    let theirs = peers::xdp_filter_by(lab, End::Source, (0..XDP_FILTER_LIMIT).map(source))?;
    let peers = [Peer::new("xdp-filter", &theirs)];
    for (measure, count, lengths) in [
        ("1 block", 1, 32..=32),
        ("100,000 blocks", 100_000, 32..=32),
        ("100 blocks, /20 to /32", 100, 20..=32),
        ("100,000 blocks, /20 to /32", 100_000, 20..=32),
    ] {
        let numbered = (0..count).zip(lengths.cycle());
        let sources =
            numbered.map(|(number, length)| (IpNet::new_assert(source(number), length), number));
        let scope = BlockScope {
            destinations: None,
            sources: sources.collect(),
        };
        let mut ours = Setup::default().load((0..1000).map(ipv4))?;
        ours.block_writer.apply(vec![scope], &[].into())?;

        let blocked = |number| from(source(number % count.min(XDP_FILTER_LIMIT)), number);
        timer.compare(
            &format!("drop among {measure}"),
            blocked,
            Expected::Dropped,
            &ours,
            &peers,
        )?;
        let other = |number| from(source(200_000 + number % 100_000), number);
        timer.compare(
            &format!("pass among {measure}"),
            other,
            Expected::Passed,
            &ours,
            &peers,
        )?;
    }
    Ok(())
}

/// A test run looks for sockets in the namespace of the thread that asks for it.
fn held_connections(lab: &Lab, rivals: &Path, timer: &mut Timer) -> Result<()> {
    let host = lab.host("holder");
    let vip = SocketAddr::new(ipv4(0), 80);
    let _connection = frame::hold_connection(&host, 4000, vip);
    let tcp = frame::tcp_header(4000, vip.port(), frame::ACK);

    let ours = Setup::default()
        .keeping_connections()
        .load((0..1000).map(ipv4))?;
    let lookup = rival(&mut Ebpf::load_file(rivals)?, "socket")?;
    host.enter(|| {
        timer.compare(
            "a segment of a connection held here",
            |_| frame(&[], vip.ip(), TCP, &tcp, 64),
            Expected::Passed,
            &ours,
            &[Peer::new("the socket lookup alone", &lookup)],
        )
    })
}

fn capture(timer: &mut Timer) -> Result<()> {
    let watched = Setup::withdrawn().load((0..1000).map(ipv4))?;
    let _sightings = watched.tap.watch(Subscription {
        purpose: Purpose::Capture,
        vips: None,
        only_dropped: false,
    })?;
    let unwatched = Setup::withdrawn().load((0..1000).map(ipv4))?;
    timer.compare(
        "drop during a capture",
        |number| datagram(ipv4(number % 1000)),
        Expected::Dropped,
        &watched,
        &[Peer::new("unwatched", &*unwatched.objects.program)],
    )
}
