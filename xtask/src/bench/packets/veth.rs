//! Frames a second on veth: dropped, limited by their source, and relayed.

use std::{
    net::{IpAddr, Ipv4Addr},
    os::fd::AsFd,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use felis::dataplane::xdp::Filter;
use felis_ebpf::{claim::Claim, client_packet::Flow, flow_table::FlowKeys, search::Search};
use felis_lab::Lab;

use super::{
    filters::{Setup, counted},
    peers::{XDP_FILTER_LIMIT, rival, xdp_filter},
    wire::{IPV4_VIP, IPV6_VIP, Wire},
};
use crate::bench::Report;

const ROUNDS: u32 = 9;

fn ipv4(number: u32) -> IpAddr {
    Ipv4Addr::from_bits(IPV4_VIP.to_bits() + number).into()
}

pub fn run(rivals: &Path, report: &mut Report) -> Result<()> {
    let lab = Lab::new();
    let mut wire = Wire::new(&lab, Ebpf::load_file(rivals)?)?;
    wire.make_frames_with("relay")?;
    for (count, vips) in [(100, "100"), (10_000, "10,000"), (65_536, "65,536")] {
        let measure = format!("Dropped on veth, {vips} VIPs");
        let rivals = Ebpf::load_file(rivals)?;
        dropping(&lab, &wire, rivals, count, &measure, report)?;
    }
    wire.make_frames_with("spoof")?;
    among_a_million_sources(&wire, report)?;
    wire.make_frames_with("segment")?;
    relaying(&wire, Ebpf::load_file(rivals)?, report)
}

fn dropping(
    lab: &Lab,
    wire: &Wire,
    mut rivals: Ebpf,
    count: u32,
    measure: &str,
    report: &mut Report,
) -> Result<()> {
    eprintln!("{measure}");
    let ours = Setup::withdrawn().load((0..count).map(ipv4))?;
    let empty = rival(&mut rivals, "empty")?;
    let counters = rival(&mut rivals, "counter")?;
    let theirs = xdp_filter(lab, ipv4, count)?;
    let mut subjects = vec![
        ("empty program", Some(empty.as_fd())),
        ("counters alone", Some(counters.as_fd())),
        ("felis", Some(ours.objects.program.as_fd())),
        ("nftables", None),
    ];
    if count <= XDP_FILTER_LIMIT {
        subjects.push(("xdp-filter", Some(theirs.as_fd())));
    }

    let elements: Vec<_> = (0..count).map(|number| ipv4(number).to_string()).collect();
    let elements = elements.join(",");
    wire.receiver.run("nft flush ruleset");
    wire.set_nftables(
        &format!("set vips {{ type ipv4_addr; counter; elements = {{ {elements} }}; }}"),
        "ip daddr @vips drop",
    );

    let mut sent_to_felis = 0;
    for _ in 0..ROUNDS {
        for (name, program) in &subjects {
            let mut host = 0;
            let taken = wire.flood(*program, &wire.ipv4, || {
                // A stride that no cache can follow.
                host = (host + 40_503) % count;
                host << 16
            })?;
            report.add(measure, "Mpps", name, taken.millions_a_second);
            if *name == "felis" {
                sent_to_felis += taken.frames;
            }
        }
    }
    ensure_counted(&ours, sent_to_felis)
}

fn ensure_counted(filter: &Filter, frames: u64) -> Result<()> {
    let counted = counted(filter)?;
    ensure!(
        counted == frames,
        "{frames} frames came, and felis counted {counted}"
    );
    Ok(())
}

/// Under the limit, a frame goes on to the stack, and is dropped there at once. Over the limit, it
/// is dropped by whatever limits it.
fn among_a_million_sources(wire: &Wire, report: &mut Report) -> Result<()> {
    const METER: &str =
        "set sources { type ipv6_addr; size 2000000; flags dynamic, timeout; timeout 1m; }";
    const LIMIT: &str = "update @sources { ip6 saddr & ffff:ffff:ffff:ffff:: limit rate over \
        1000/second } drop; drop";

    let ours = Setup::filtered("per_source_pps = 1000").load([IpAddr::V6(IPV6_VIP)])?;
    let subjects = [
        ("felis", Some(ours.objects.program.as_fd()), "drop"),
        ("an nftables meter", None, LIMIT),
        ("no limit", None, "drop"),
    ];
    for (measure, heavy_tenths) in [
        (
            "Taken on veth from a million sources, all under the limit",
            0,
        ),
        (
            "The same, and nine in ten frames from two more that are over it",
            9,
        ),
    ] {
        eprintln!("{measure}");
        let mut frames = 0_u32;
        let mut light = 0;
        for _ in 0..ROUNDS {
            for (name, program, rules) in subjects {
                wire.set_nftables(METER, rules);
                let taken = wire.flood(program, &wire.ipv6, || {
                    frames += 1;
                    if frames % 10 < heavy_tenths {
                        return 1_000_000 + frames / 10 % 2;
                    }
                    light = (light + 1) % 1_000_000;
                    light
                })?;
                report.add(measure, "Mpps", name, taken.millions_a_second);
            }
        }
    }
    Ok(())
}

fn relaying(wire: &Wire, mut rivals: Ebpf, report: &mut Report) -> Result<()> {
    const MEASURE: &str = "Sent back on veth, for a connection that another node holds";
    eprintln!("{MEASURE}");
    let ours = Setup::default().keeping_connections().load([ipv4(0)])?;
    remember_holder(&ours, wire)?;
    let bounce = rival(&mut rivals, "bounce")?;
    let lookup = rival(&mut rivals, "socket")?;

    let mut sent_to_felis = 0;
    for _ in 0..ROUNDS {
        let taken = wire.flood(Some(ours.objects.program.as_fd()), &wire.ipv4, || 0)?;
        report.add(MEASURE, "Mpps", "felis", taken.millions_a_second);
        sent_to_felis += taken.frames;
        for (name, program) in [
            ("an empty XDP_TX program", &bounce),
            ("the socket lookup, then XDP_TX", &lookup),
        ] {
            let taken = wire.flood(Some(program.as_fd()), &wire.ipv4, || 0)?;
            report.add(MEASURE, "Mpps", name, taken.millions_a_second);
        }
    }
    ensure_counted(&ours, sent_to_felis)
}

/// Notes what the second node's claim of the sender's connection would.
fn remember_holder(filter: &Filter, wire: &Wire) -> Result<()> {
    let flow = Flow::tcp(wire.ipv4.local_addr()?, wire.ipv4.peer_addr()?);
    let search = Search {
        keys: FlowKeys::of(&flow, 0),
        identity: 0,
        is_quic: 0,
    };
    let relay = filter.relay.as_ref().context("no relay")?;
    let flows = relay.maps.flows().context("no flow table")?;
    search.note_claim(&*flows, 1, Claim::SURE);
    Ok(())
}
