//! The loaded XDP program against a plain reference model.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::Range,
};

use felis::dataplane::xdp::{Counters, Filter, FilterPrefix, HostAddresses, Options, RelayOptions};
use felis_lab::frame::{UDP, frame, rewrite_split, test_run};
use ipnet::IpNet;

const DROP: u32 = 1;
const PASS: u32 = 2;

fn load(max_prefixes: usize, exempt: &BTreeSet<IpNet>, multi_buffer: bool) -> Filter {
    Filter::load(Options {
        max_prefixes,
        exempt: exempt.clone(),
        debug: false,
        multi_buffer,
        is_successor: false,
        relay: None,
    })
    .unwrap()
}

fn wanted(prefixes: impl IntoIterator<Item = IpNet>) -> Vec<FilterPrefix> {
    prefixes.into_iter().map(FilterPrefix::plain).collect()
}

/// An address from a small space, so that prefixes nest and packets hit them.
fn address(random: &mut fastrand::Rng) -> IpAddr {
    let bits = (0..6).fold(0, |bits, _| {
        bits | u128::from(random.bool()) << (random.u32(..8) * 15)
    });
    if random.bool() {
        Ipv4Addr::from_bits(0xc612_0000 | random.u32(..) & 0x1_8385).into()
    } else {
        Ipv6Addr::from_bits(0x2001_0db8 << 96 ^ bits).into()
    }
}

fn prefix(random: &mut fastrand::Rng) -> IpNet {
    let host = IpNet::from(address(random));
    let length = if random.bool() {
        host.prefix_len()
    } else {
        random.u8(..=host.prefix_len())
    };
    IpNet::new(host.addr(), length).unwrap().trunc()
}

/// A frame, and whether the contract spares it.
fn packet(random: &mut fastrand::Rng, to: IpAddr, tags: &[u16], longest: usize) -> (Vec<u8>, bool) {
    let kind = random
        .choice([0, 3, 8, 128, 129, 132, 133, 135, 136, 137, 138])
        .unwrap();
    let length = random
        .choice([0, 64, 90, 1024, 1025, 1514, longest])
        .unwrap();
    let icmp = [kind, 0, 0, 0, 0, 0, 0, 0];
    let is_needed = if to.is_ipv4() {
        kind == 0
    } else {
        kind == 129 || (133..=137).contains(&kind)
    };
    match (random.u8(..5), to.is_ipv4()) {
        (0, true) => (frame(tags, to, 1, &icmp, length), is_needed),
        (0, false) => (frame(tags, to, 58, &icmp, length), is_needed),
        // With options, and behind a hop-by-hop header.
        (1, true) => {
            let mut frame = frame(tags, to, 1, &[&[1; 4], &icmp[..]].concat(), length);
            frame[14 + 4 * tags.len()] = 0x46;
            (frame, is_needed)
        }
        (1, false) => (
            frame(
                tags,
                to,
                0,
                &[[58, 0, 1, 4, 0, 0, 0, 0], icmp].concat(),
                length,
            ),
            is_needed,
        ),
        // A later fragment has no ICMP header, whatever its bytes look like.
        (2, true) => {
            let mut frame = frame(tags, to, 1, &icmp, length);
            frame[21 + 4 * tags.len()] = 9;
            (frame, false)
        }
        (2, false) => (
            frame(
                tags,
                to,
                44,
                &[[58, 0, 0, 72, 0, 0, 0, 1], icmp].concat(),
                length,
            ),
            false,
        ),
        _ => (frame(tags, to, UDP, &icmp, length), false),
    }
}

#[test]
fn every_build_of_the_program_passes_the_verifier() {
    for has_relay in [false, true] {
        for multi_buffer in [false, true] {
            for debug in [false, true] {
                let relay = has_relay.then(|| RelayOptions {
                    nodes: vec![Ipv4Addr::new(203, 0, 113, 1).into()],
                    port: 1,
                    keys: vec![[1, 2]],
                });
                let mut filter = Filter::load(Options {
                    max_prefixes: 1,
                    exempt: BTreeSet::new(),
                    debug,
                    multi_buffer,
                    is_successor: true,
                    relay,
                })
                .unwrap();
                let vip = IpAddr::from([198, 51, 100, 1]);
                filter
                    .install(&wanted([vip.into()]), &HostAddresses::default())
                    .unwrap();
                let frame = frame(&[], vip, UDP, &[], 64);
                assert_eq!(test_run(&*filter.objects.program, &frame, 1).0, DROP);
            }
        }
    }
}

#[test]
fn multi_buffer_matches_model() {
    compare_with_a_plain_model(0..9, true);
}

#[test]
fn single_buffer_matches_model() {
    compare_with_a_plain_model(9..12, false);
}

fn compare_with_a_plain_model(seeds: Range<u64>, multi_buffer: bool) {
    for seed in seeds {
        let random = &mut fastrand::Rng::with_seed(seed);
        let exempt: BTreeSet<_> = (0..2)
            .map(|_| prefix(random))
            .filter(|prefix| prefix.prefix_len() > 20)
            .collect();
        let mut filter = load(64, &exempt, multi_buffer);
        let mut model: BTreeMap<IpNet, (bool, Counters)> = BTreeMap::new();
        for _reload in 0..6 {
            let mut arriving: Vec<_> = (0..random.usize(..30)).map(|_| prefix(random)).collect();
            arriving.retain(|prefix| !model.contains_key(prefix));
            model.retain(|_, _| random.bool());
            model.extend(
                arriving
                    .into_iter()
                    .map(|prefix| (prefix, (true, Counters::default()))),
            );
            let own = HostAddresses {
                interfaces: (0..4).map(|_| address(random)).collect(),
                ..HostAddresses::default()
            };
            filter
                .install(&wanted(model.keys().copied()), &own)
                .unwrap();
            for (prefix, (closed, _)) in &mut model {
                if random.u8(..3) == 0 {
                    *closed = random.bool();
                    filter.gate.set(*prefix, *closed);
                }
            }

            for _ in 0..500 {
                let to = address(random);
                let tags = &[0x88a8, 0x8100, 0x8100][random.usize(..=3)..];
                let (frame, is_spared) =
                    packet(random, to, tags, if multi_buffer { 9014 } else { 3000 });
                let longest = model
                    .iter_mut()
                    .filter(|(prefix, _)| prefix.contains(&to))
                    .max_by_key(|(p, _)| p.prefix_len());
                let mut expected = PASS;
                if let Some((prefix, (closed, counters))) = longest {
                    let holes = exempt
                        .iter()
                        .copied()
                        .chain(own.interfaces.iter().map(|own| IpNet::from(*own)));
                    let in_hole = holes
                        .into_iter()
                        .any(|hole| hole.contains(&to) && hole.prefix_len() > prefix.prefix_len());
                    let length = frame.len() as u64;
                    if in_hole {
                        // Not the VIP's, so not counted.
                    } else if *closed
                        && !is_spared
                        && !exempt.iter().any(|exempt| exempt.contains(&to))
                    {
                        expected = DROP;
                        counters.dropped_packets += 1;
                        counters.dropped_bytes += length;
                    } else {
                        counters.passed_packets += 1;
                        counters.passed_bytes += length;
                    }
                }
                let program = &*filter.objects.program;
                let verdict = if multi_buffer && random.bool() {
                    rewrite_split(program, &frame, random.usize(14..frame.len().min(120))).0
                } else {
                    test_run(program, &frame, 1).0
                };
                assert_eq!(
                    verdict,
                    expected,
                    "seed {seed}: to {to}: {:02x?}",
                    &frame[..42]
                );
            }
            let reading = filter.meter.read().unwrap();
            for (prefix, (_, counters)) in &model {
                assert_eq!(reading.of(prefix), Some(*counters), "seed {seed}: {prefix}");
            }
        }
    }
}

#[test]
fn truncated_frames_are_unreadable() {
    let mut filter = load(8, &BTreeSet::new(), true);
    filter
        .install(
            &wanted(["0.0.0.0/0", "::/0"].map(|prefix| prefix.parse().unwrap())),
            &HostAddresses::default(),
        )
        .unwrap();
    let mut unreadable = 0;
    for (to, header) in [("198.51.100.1", 20), ("2001:db8:f::1", 40)] {
        for tags in [&[][..], &[0x8100], &[0x88a8, 0x8100]] {
            let whole = frame(tags, to.parse().unwrap(), UDP, &[], 100);
            let start = 14 + 4 * tags.len();
            for length in 14..start + header {
                assert_eq!(
                    test_run(&*filter.objects.program, &whole[..length], 1).0,
                    PASS,
                    "{to} cut at {length}"
                );
            }
            // Those, and the wrong version below.
            unreadable += (start + header - 14 + 1) as u64;
            // ARP, and an IP version that is not the frame's.
            for (at, byte) in [(start - 1, 0x06), (start, 0x55)] {
                let mut foreign = whole.clone();
                foreign[at] = byte;
                assert_eq!(test_run(&*filter.objects.program, &foreign, 1).0, PASS);
            }
            assert_eq!(test_run(&*filter.objects.program, &whole, 1).0, DROP);
        }
    }
    let total = filter.meter.read().unwrap().grand_total();
    assert_eq!(total.passed_packets, 0);
    assert_eq!(total.dropped_packets, 6);
    assert_eq!(filter.meter.unreadable().count, unreadable);
}

#[test]
fn the_kernel_holds_the_limit_of_prefixes() {
    let mut filter = load(65_536, &BTreeSet::new(), true);
    let addresses = || (0..65_536).map(|number| IpAddr::from(felis_lab::Site::address(number)));
    filter
        .install(
            &wanted(addresses().map(IpNet::from)),
            &HostAddresses::default(),
        )
        .unwrap();
    assert!(
        addresses().step_by(16).all(|to| test_run(
            &*filter.objects.program,
            &frame(&[], to, UDP, &[], 64),
            1
        )
        .0 == DROP)
    );
    assert_eq!(
        filter.meter.read().unwrap().grand_total().dropped_packets,
        4096
    );
}

#[test]
fn a_family_with_no_prefixes_passes_uncounted() {
    let hosts: [IpAddr; 2] = ["198.51.100.1", "2001:db8:f::1"].map(|host| host.parse().unwrap());
    let zeros = [IpAddr::from([0; 4]), IpAddr::from([0; 16])];
    let mut filter = load(8, &BTreeSet::new(), true);
    for vip in [None, Some(hosts[0]), Some(hosts[1]), None] {
        filter
            .install(&wanted(vip.map(IpNet::from)), &HostAddresses::default())
            .unwrap();
        for to in hosts.into_iter().chain(zeros) {
            let expected = if Some(to) == vip { DROP } else { PASS };
            assert_eq!(
                test_run(&*filter.objects.program, &frame(&[], to, UDP, &[], 64), 1).0,
                expected,
                "{to} with {vip:?}"
            );
        }
        let total = filter.meter.read().unwrap().grand_total();
        assert_eq!(total.passed_packets, 0);
        assert_eq!(total.dropped_packets, u64::from(vip.is_some()));
    }
}

#[test]
fn prefix_opened_early_starts_open() {
    let mut filter = load(8, &BTreeSet::new(), true);
    let hosts: [IpAddr; 2] = ["198.51.100.1", "198.51.100.2"].map(|host| host.parse().unwrap());
    filter.gate.set(hosts[0].into(), false);
    filter
        .install(&wanted(hosts.map(IpNet::from)), &HostAddresses::default())
        .unwrap();

    let verdict = |to| test_run(&*filter.objects.program, &frame(&[], to, UDP, &[], 64), 1).0;
    assert_eq!(hosts.map(verdict), [PASS, DROP]);
}
