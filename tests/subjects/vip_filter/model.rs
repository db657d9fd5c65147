//! Filters and blocks in the loaded program, against a plain model.

use std::{
    collections::{BTreeMap, BTreeSet},
    net::{IpAddr, Ipv4Addr, Ipv6Addr},
    ops::RangeInclusive,
};

use fastrand::Rng;
use felis::dataplane::xdp::{
    BlockScope, Counter, Counts, Filter, Purpose, SNAP_LENGTH, Subscription,
};
use felis_lab::{
    Site,
    frame::{datagram, frame, rewrite_split, test_run},
    wait_for,
};
use ipnet::IpNet;

use super::{
    DROP, PASS, install, load,
    packet::{PORTS, Packet},
};

struct Entry {
    text: String,
    protocols: Vec<u8>,
    ports: RangeInclusive<u16>,
}

fn entry(random: &mut Rng) -> Entry {
    let (name, protocol) = random
        .choice([("tcp", 6), ("UDP", 17), ("sctp", 132)])
        .unwrap();
    let mut ends = [0; 2].map(|_| random.choice(PORTS).unwrap());
    ends.sort_unstable();
    let [first, last] = ends;
    let (text, protocols, ports) = match random.u8(..40) {
        0 => ("icmp".into(), vec![1, 58], 0..=65535),
        1 => ("ip/47".into(), vec![47], 0..=65535),
        2 => (name.into(), vec![protocol], 0..=65535),
        3..10 => (
            format!("{name}/{first}-{last}"),
            vec![protocol],
            first..=last,
        ),
        10..20 => (format!("{first}/{name}"), vec![protocol], first..=first),
        _ => (format!("{name}/{last}"), vec![protocol], last..=last),
    };
    Entry {
        text,
        protocols,
        ports,
    }
}

/// Few bits differ, so that prefixes nest and touch, also at both ends of the space.
fn source(random: &mut Rng, is_ipv6: bool) -> IpAddr {
    let flip = [0, u128::MAX][random.usize(..2)];
    if is_ipv6 {
        let bits = 1 << 127 | 1 << 80 | 3 << 63 | 1 << 8 | 1;
        Ipv6Addr::from_bits(random.u128(..) & bits ^ flip).into()
    } else {
        Ipv4Addr::from_bits(random.u32(..) & 0x8001_0181 ^ (flip >> 96) as u32).into()
    }
}

fn prefixes(random: &mut Rng, most: usize) -> BTreeSet<IpNet> {
    let count = random.usize(..=most) * usize::from(random.bool());
    let mut prefix = || {
        let is_ipv6 = random.bool();
        let host = IpNet::from(source(random, is_ipv6));
        let length = random.u8(..=host.prefix_len() + 4).min(host.prefix_len());
        IpNet::new_assert(host.addr(), length).trunc()
    };
    (0..count).map(|_| prefix()).collect()
}

fn longest<'a>(prefixes: impl IntoIterator<Item = &'a IpNet>, source: IpAddr) -> Option<IpNet> {
    let covering = prefixes
        .into_iter()
        .filter(|prefix| prefix.contains(&source));
    covering.copied().max_by_key(IpNet::prefix_len)
}

struct Vip {
    addresses: [IpNet; 2],
    is_own_address: bool,
    allow: Option<Vec<Entry>>,
    deny: BTreeSet<IpNet>,
    trust: BTreeSet<IpNet>,
    deny_source_ports: Vec<Entry>,
    drops_fragments: bool,
    blocks: BTreeMap<IpNet, u32>,
}

/// The blocks for all VIPs, and the sources that no block touches.
struct Node {
    blocks: BTreeMap<IpNet, u32>,
    spared: BTreeSet<IpAddr>,
}

impl Vip {
    fn random(random: &mut Rng, number: u32) -> Self {
        let mut entries = |counts: &[usize]| {
            let count = *random.choice(counts).unwrap();
            (0..count).map(|_| entry(random)).collect::<Vec<_>>()
        };
        let allow = entries(&[0, 0, 0, 1, 2, 5, 64]);
        let mut deny_source_ports = entries(&[0, 0, 0, 2, 5, 64]);
        deny_source_ports.retain(|entry| entry.ports != (0..=65535));
        let deny = prefixes(random, 6);
        Self {
            addresses: [
                format!("198.51.100.{number}/32"),
                format!("2001:db8:f::{number}/128"),
            ]
            .map(|prefix| prefix.parse().unwrap()),
            is_own_address: random.u8(..4) == 0,
            allow: Some(allow).filter(|entries| !entries.is_empty()),
            trust: &prefixes(random, 6) - &deny,
            deny,
            deny_source_ports,
            drops_fragments: random.u8(..3) == 0,
            blocks: prefixes(random, 8)
                .into_iter()
                .zip(100 * number..)
                .collect(),
        }
    }

    fn text(&self) -> String {
        let entries = |all: &[Entry]| all.iter().map(|one| one.text.clone()).collect::<Vec<_>>();
        let words = |all: &BTreeSet<IpNet>| all.iter().map(IpNet::to_string).collect::<Vec<_>>();
        let [ipv4, ipv6] = self.addresses;
        let allow = self
            .allow
            .as_ref()
            .map(|all| format!("filter.allow = {:?}", entries(all)));
        format!(
            "{}policy.node_drain = {}\n{}\nfilter.deny = {:?}\nfilter.trust = {:?}\n\
             filter.deny_source_ports = {:?}\nfilter.fragments = '{}'\n",
            Site::constant_vip(&ipv4.to_string(), &format!("{ipv4} {ipv6}")),
            !self.is_own_address,
            allow.unwrap_or_default(),
            words(&self.deny),
            words(&self.trust),
            entries(&self.deny_source_ports),
            if self.drops_fragments { "drop" } else { "pass" },
        )
    }

    /// The counter that the packet adds to, and that of the block that drops it.
    fn judge(&self, packet: &Packet, node: &Node) -> (Counter, Option<u32>) {
        let is_ipv6 = packet.to.is_ipv6();
        let is_later = packet.fragment > Some(0) && (!is_ipv6 || packet.options <= 6);
        let headers = packet.options + u8::from(packet.fragment.is_some());
        let is_visible =
            packet.fragment <= Some(0) && packet.carried >= 4 && (!is_ipv6 || headers <= 6);
        let is_hidden = !is_visible && !is_later;
        let icmp = is_visible.then_some((is_ipv6, packet.protocol, packet.start[0]));
        if packet.is_on_link && icmp == Some((true, 58, 135)) {
            return (Counter::PassedPackets, None);
        }

        let listed = longest(self.deny.iter().chain(&self.trust), packet.from);
        let is_trusted = listed.is_some_and(|prefix| self.trust.contains(&prefix));
        let find =
            |blocks: &BTreeMap<IpNet, u32>| Some(blocks[&longest(blocks.keys(), packet.from)?]);
        let block = find(&self.blocks).or(find(&node.blocks).filter(|_| !self.is_own_address));
        if listed.is_some() && !is_trusted {
            return (Counter::FilteredBySource, None);
        } else if block.is_some() && !is_trusted && !node.spared.contains(&packet.from) {
            return (Counter::FilteredBySource, block);
        }

        let holds = |entries: &[Entry], port| {
            entries.iter().any(|entry| {
                entry.protocols.contains(&packet.protocol)
                    && (is_later || entry.ports.contains(&port))
            })
        };
        let is_needed = matches!(icmp, Some((false, 1, 0 | 3 | 11) | (true, 58, 1..=3 | 129)));
        let is_allowed = self
            .allow
            .as_ref()
            .is_none_or(|allow| !is_hidden && holds(allow, packet.port));
        let is_from_denied_port = is_hidden && !self.deny_source_ports.is_empty()
            || is_visible && holds(&self.deny_source_ports, u16::from_be_bytes(packet.start));
        let counter = if self.drops_fragments && (packet.fragment.is_some() || is_hidden) {
            Counter::FilteredFragments
        } else if !is_needed && !is_allowed {
            Counter::FilteredByPort
        } else if is_from_denied_port && !is_trusted {
            Counter::FilteredBySourcePort
        } else {
            Counter::PassedPackets
        };
        (counter, None)
    }
}

fn scope<'a>(destinations: Option<&'a [IpNet]>, blocks: &BTreeMap<IpNet, u32>) -> BlockScope<'a> {
    BlockScope {
        destinations,
        sources: blocks.clone().into_iter().collect(),
    }
}

fn blocked(filter: &Filter) -> BTreeMap<u32, u64> {
    let counts = filter.meter.blocked.lock().unwrap().read().unwrap();
    (0..).zip(counts).filter(|(_, count)| *count > 0).collect()
}

#[test]
fn random_rules_match_model() {
    let mut filter = load();
    let mut expected = [Counts::default(); 2];
    let mut by_block = BTreeMap::new();
    for seed in 0..120 {
        let random = &mut Rng::with_seed(seed);
        let vips = [1, 2].map(|number| Vip::random(random, number));
        let node = Node {
            blocks: prefixes(random, 60).into_iter().zip(5000..).collect(),
            spared: [false, true].map(|is_ipv6| source(random, is_ipv6)).into(),
        };
        install(&mut filter, &vips.each_ref().map(Vip::text).concat());
        let scopes = vips
            .iter()
            .map(|vip| scope(Some(&vip.addresses), &vip.blocks));
        let scopes = scopes.chain([scope(None, &node.blocks)]).collect();
        filter.block_writer.apply(scopes, &node.spared).unwrap();

        for _ in 0..500 {
            let (vip, family) = (random.usize(..2), random.usize(..2));
            let from = source(random, family == 1);
            let packet = Packet::random(random, from, vips[vip].addresses[family].addr());
            let (counter, block) = vips[vip].judge(&packet, &node);
            let frame = packet.frame();
            // Padding in a later buffer is not counted, so the frame is cut before that.
            let cut = random.usize(14..frame.len() - 20);
            let first = random.choice([cut, frame.len()]).unwrap();
            let verdict = rewrite_split(&*filter.objects.program, &frame, first).0;
            let passes = counter == Counter::PassedPackets;
            assert_eq!(
                verdict,
                if passes { PASS } else { DROP },
                "seed {seed}: {packet:?}"
            );
            expected[vip][counter] += 1;
            let bytes = if passes {
                Counter::PassedBytes
            } else {
                Counter::FilteredBytes
            };
            expected[vip][bytes] += frame.len() as u64;
            if let Some(number) = block {
                *by_block.entry(number).or_default() += 1;
            }
        }

        let reading = filter.meter.read().unwrap();
        for (vip, expected) in vips.iter().zip(expected) {
            assert_eq!(reading.sum(&vip.addresses), expected, "seed {seed}");
        }
        assert_eq!(blocked(&filter), by_block, "seed {seed}");
    }

    for counter in [
        Counter::PassedPackets,
        Counter::FilteredBySource,
        Counter::FilteredBySourcePort,
        Counter::FilteredFragments,
        Counter::FilteredByPort,
    ] {
        assert!(expected[0][counter] > 500, "{expected:?}");
    }
}

#[test]
fn the_most_blocks_match_model() {
    let mut filter = load();
    install(
        &mut filter,
        &Site::constant_vip("v", "198.51.100.1 2001:db8:f::1"),
    );
    let random = &mut Rng::with_seed(1);
    let mut blocks = BTreeMap::new();
    while blocks.len() < 100_000 {
        let prefix = if random.bool() {
            IpNet::new_assert(
                Ipv4Addr::from_bits(random.u32(..)).into(),
                random.u8(14..=32),
            )
        } else {
            IpNet::new_assert(
                Ipv6Addr::from_bits(random.u128(..)).into(),
                random.u8(14..=128),
            )
        };
        let number = u32::try_from(blocks.len()).unwrap();
        blocks.entry(prefix.trunc()).or_insert(number);
    }
    filter
        .block_writer
        .apply(vec![scope(None, &blocks)], &[].into())
        .unwrap();

    let mut expected = BTreeMap::new();
    for prefix in blocks.keys().step_by(7) {
        // The second shares the prefix's markers, and mostly lies outside it.
        for from in [prefix.broadcast(), prefix.supernet().unwrap().broadcast()] {
            let mut covering = std::iter::successors(Some(IpNet::from(from)), IpNet::supernet);
            let block = covering.find_map(|prefix| blocks.get(&prefix));
            let to: IpAddr = if from.is_ipv4() {
                "198.51.100.1"
            } else {
                "2001:db8:f::1"
            }
            .parse()
            .unwrap();
            let frame = datagram((from, 9).into(), (to, 9).into(), &[]);
            let verdict = test_run(&*filter.objects.program, &frame, 1).0;
            assert_eq!(verdict, if block.is_some() { DROP } else { PASS }, "{from}");
            if let Some(number) = block {
                *expected.entry(*number).or_default() += 1;
            }
        }
    }
    assert_eq!(blocked(&filter), expected);
}

#[test]
fn blocks_touch_only_vips() {
    let mut filter = load();
    let vip = Site::constant_vip("v", "198.51.100.0/24");
    install(
        &mut filter,
        &(vip + "filter = { trust = '203.0.113.9', per_source_pps = 1 }"),
    );
    let everybody = BTreeMap::from([("0.0.0.0/0".parse().unwrap(), 0)]);
    filter
        .block_writer
        .apply(vec![scope(None, &everybody)], &[].into())
        .unwrap();
    for (from, to, expected) in [
        ("203.0.113.8:9", "198.51.100.1:9", DROP),
        ("203.0.113.9:9", "198.51.100.1:9", PASS),
        ("203.0.113.8:9", "198.51.100.99:9", PASS),
        ("203.0.113.8:9", "192.0.2.2:22", PASS),
    ] {
        let frame = datagram(from.parse().unwrap(), to.parse().unwrap(), &[]);
        assert_eq!(
            test_run(&*filter.objects.program, &frame, 10).0,
            expected,
            "{from} {to}"
        );
    }
    assert_eq!(blocked(&filter), [(0, 10)].into());
}

#[test]
fn exemptions_apply_at_any_tag_depth() {
    let mut filter = load();
    let vip = Site::constant_vip("v", "198.51.100.1 198.51.100.99");
    let [filtered, exempt]: [IpAddr; 2] =
        ["198.51.100.1", "198.51.100.99"].map(|host| host.parse().unwrap());
    let junk = |to, tags| frame(&vec![0x8100; tags], to, 17, &[0, 1, 0, 9], 100);
    for (keys, expected) in [
        ("filter.allow = 'tcp'", [DROP, PASS, DROP]),
        ("", [PASS; 3]),
    ] {
        install(&mut filter, &(vip.clone() + keys));
        let frames = [junk(filtered, 0), junk(exempt, 0), junk(filtered, 9)];
        assert_eq!(
            frames.map(|frame| test_run(&*filter.objects.program, &frame, 1).0),
            expected
        );
    }

    install(&mut filter, &(vip + "filter.allow = 'udp'"));
    filter.gate.set(filtered.into(), true);
    assert_eq!(
        test_run(&*filter.objects.program, &junk(filtered, 0), 1).0,
        DROP
    );
    assert_eq!(
        filter.meter.read().unwrap().grand_total().dropped_packets,
        1
    );
}

#[test]
fn split_frames_are_captured_whole() {
    let mut filter = load();
    install(&mut filter, &Site::constant_vip("web", "198.51.100.1"));
    let everything = Subscription {
        purpose: Purpose::Capture,
        vips: None,
        only_dropped: false,
    };
    let mut samples = filter.tap.watch(everything).unwrap();

    let payload: Vec<u8> = (0..=255).collect();
    for (length, first) in [(60, 14), (300, 14), (300, 40), (300, 100)] {
        let sent = frame(
            &[],
            [198, 51, 100, 1].into(),
            17,
            &payload[..length.min(256 + 34) - 34],
            length,
        );
        rewrite_split(&*filter.objects.program, &sent, first);
        let sample = wait_for("a sample", || samples.try_recv().ok());
        assert_eq!(sample.length as usize, sent.len());
        assert_eq!(sample.frame, sent[..sent.len().min(SNAP_LENGTH)]);
    }
}
