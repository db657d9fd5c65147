//! `filter.allow` in the loaded program, against a plain model.

use std::{net::IpAddr, ops::RangeInclusive};

use fastrand::Rng;
use felis::dataplane::xdp::{Counter, Group};
use felis::dataplane::xdp::{Purpose, SNAP_LENGTH, Subscription};
use felis_lab::{
    Site,
    frame::{frame, rewrite_split, test_run},
    wait_for,
};

use super::{DROP, PASS, install, load};
use crate::{HEAD, assert_has, refusal};

const PORTS: [u16; 9] = [0, 1, 52, 53, 54, 8000, 8100, 11211, 65535];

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

#[derive(Debug)]
struct Packet {
    to: IpAddr,
    tags: usize,
    protocol: u8,
    /// The source port, or ICMP's type and code.
    start: [u8; 2],
    port: u16,
    /// Words of IPv4 options, or IPv6 extension headers.
    options: u8,
    fragment: Option<u16>,
    /// How much of the protocol's header the IP header owns to. The rest is there as padding.
    carried: u8,
    is_on_link: bool,
}

impl Packet {
    fn random(random: &mut Rng, to: IpAddr) -> Self {
        Self {
            to,
            tags: random.choice([0, 0, 0, 1, 2, 3, 8]).unwrap(),
            protocol: random.choice([1, 6, 6, 17, 17, 47, 58, 132]).unwrap(),
            start: [
                random
                    .choice([0, 1, 2, 3, 5, 8, 11, 128, 129, 135])
                    .unwrap(),
                0,
            ],
            port: random.choice(PORTS).unwrap(),
            options: random.choice([0, 0, 0, 1, 2, 5, 6, 7]).unwrap(),
            fragment: random
                .choice([None, None, None, Some(0), Some(1), Some(185)])
                .unwrap(),
            carried: random.choice([0, 3, 4, 8, 20, 20, 20, 20]).unwrap(),
            is_on_link: random.bool(),
        }
    }

    fn frame(&self) -> Vec<u8> {
        let mut protocol = self.protocol;
        let mut headers = Vec::new();
        let [high, low] = self.fragment.unwrap_or(0).to_be_bytes();
        if self.to.is_ipv4() {
            headers.resize(4 * usize::from(self.options), 1);
        } else {
            if let Some(offset) = self.fragment {
                let [high, low] = (offset << 3 | 1).to_be_bytes();
                headers.extend([
                    std::mem::replace(&mut protocol, 44),
                    0,
                    high,
                    low,
                    0,
                    0,
                    0,
                    1,
                ]);
            }
            for nth in 0..self.options {
                let next = std::mem::replace(&mut protocol, [60, 43, 0][usize::from(nth % 3)]);
                let mut header = vec![next, nth];
                header.resize(8 * usize::from(nth + 1), 0);
                headers.splice(..0, header);
            }
        }

        let mut own = [self.start, self.port.to_be_bytes()].concat();
        own.resize(20, 0);
        let (carried, padding) = own.split_at(self.carried.into());
        let mut frame = frame(
            &vec![0x8100; self.tags],
            self.to,
            protocol,
            &[&headers, carried].concat(),
            0,
        );
        frame.extend(padding);

        let ip = &mut frame[14 + 4 * self.tags..];
        ip[if self.to.is_ipv4() { 8 } else { 7 }] = if self.is_on_link { 255 } else { 64 };
        if self.to.is_ipv4() {
            ip[0] += self.options;
            ip[6] = high | if self.fragment.is_some() { 0x20 } else { 0 };
            ip[7] = low;
        }
        frame
    }

    fn passes(&self, allow: &[Entry]) -> bool {
        let mut entries = allow
            .iter()
            .filter(|entry| entry.protocols.contains(&self.protocol));
        let is_ipv6 = self.to.is_ipv6();
        if self.fragment > Some(0) {
            return (!is_ipv6 || self.options <= 6) && entries.next().is_some();
        }
        if self.carried < 4 || is_ipv6 && self.options + u8::from(self.fragment.is_some()) > 6 {
            return false;
        }
        let is_needed = match (is_ipv6, self.protocol, self.start[0]) {
            (false, 1, 0 | 3 | 11) | (true, 58, 1..=3 | 129) => true,
            (true, 58, 135) => self.is_on_link,
            _ => false,
        };
        is_needed || entries.any(|entry| entry.ports.contains(&self.port))
    }
}

#[test]
fn random_rules_match_model() {
    let mut filter = load();
    let addresses = [
        ["198.51.100.1", "2001:db8:f::1"],
        ["198.51.100.2", "2001:db8:f::2"],
    ];
    let mut filtered = [0; 2];
    for seed in 0..40 {
        let random = &mut Rng::with_seed(seed);
        let lists = [0; 2].map(|_| {
            let count = random.choice([1, 2, 5, 64]).unwrap();
            (0..count).map(|_| entry(random)).collect::<Vec<_>>()
        });
        let vips = [0, 1].map(|vip| {
            let allow: Vec<_> = lists[vip].iter().map(|entry| &entry.text).collect();
            Site::constant_vip(&format!("v{vip}"), &addresses[vip].join(" "))
                + &format!("filter.allow = {allow:?}\n")
        });
        install(&mut filter, &vips.concat());

        for _ in 0..1000 {
            let vip = random.usize(..2);
            let to = addresses[vip][random.usize(..2)].parse().unwrap();
            let packet = Packet::random(random, to);
            let passes = packet.passes(&lists[vip]);
            let frame = packet.frame();
            let first = random.usize(14..2 * frame.len()).min(frame.len());
            let verdict = rewrite_split(&*filter.objects.program, &frame, first).0;
            assert_eq!(
                verdict,
                if passes { PASS } else { DROP },
                "seed {seed}: {packet:?}"
            );
            filtered[vip] += u64::from(!passes);
        }
    }

    let reading = filter.meter.read().unwrap();
    for (addresses, port) in addresses.iter().zip(filtered) {
        let prefixes = addresses.map(|address| address.parse::<IpAddr>().unwrap().into());
        let counts = reading.counts(Group::Filtered, &prefixes).unwrap();
        assert_eq!(
            [Counter::FilteredByPort, Counter::FilteredByRate].map(|counter| counts[counter]),
            [port, 0]
        );
    }
    let total = reading.grand_total();
    assert_eq!(total.passed_packets, 40_000 - filtered[0] - filtered[1]);
    assert_eq!(total.dropped_packets, 0);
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
fn bad_filters_are_refused() {
    let site = Site::new();
    let vip = Site::constant_vip("v", "198.51.100.1");
    let crowd: Vec<_> = (0..65).map(|port| format!("tcp/{port}")).collect();
    for (keys, words) in [
        ("allow = [53]", "such as `udp/53`"),
        ("allow = []", "leave it out to allow everything"),
        ("allow = 'tcp/90-80'", "a rising range"),
        ("allow = 'udp/65536'", "up to 65535"),
        ("allow = 'icmp/8'", "only tcp, udp and sctp have ports"),
        (&format!("allow = {crowd:?}"), "limit of 64 entries"),
        ("per_source_pps = 0", "from 1 to"),
        ("burst = 5", "needs `per_source_pps`"),
        ("per_source_pps = 2, burst = 121", "a minute's worth"),
    ] {
        refusal(&site.edge, &format!("{HEAD}{vip}filter = {{ {keys} }}")).expect(2, words);
    }
    let each = (0..4001).map(|number| {
        Site::constant_vip(&format!("v{number}"), &Site::address(number).to_string())
            + &format!("filter.allow = 'tcp/{number}'\n")
    });
    refusal(&site.edge, &format!("{HEAD}{}", each.collect::<String>()))
        .expect(2, "4,000 different");

    let warnings = |keys: &str| {
        site.edge.write(
            "felis.toml",
            format!("schema = 'v1'\n{HEAD}{vip}filter = {{ {keys} }}"),
        );
        let mut validate = site.edge.command(crate::binary());
        felis_lab::Finished::of(validate.args(["validate", "--config", "felis.toml"])).text
    };
    assert_has(
        warnings("per_source_pps = 100"),
        "holds a TCP upload to 1.2Mbit/s",
    );
    assert_has(
        warnings("per_source_pps = 5000, burst = 2"),
        "10 packets at once",
    );
    assert!(!warnings("per_source_pps = 100, allow = 'udp/53'").contains("warning"));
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
