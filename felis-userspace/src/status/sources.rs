//! Who sends the most, and to which ports, as estimated from samples.

use std::{cmp::Reverse, collections::HashMap, hash::Hash, time::Duration};

use felis_ebpf::transport::Start;
use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use super::remedy::SourceGroup;
use crate::{
    config::{Name, ProtocolPorts},
    dataplane::xdp::{Headers, SampledPacket},
};

const ROWS: usize = 20;

/// A sender stands out with this much of all packets, and at least this many a second.
const MIN_SHARE: f64 = 0.2;
const MIN_PPS: f64 = 100.0;

/// The clients of NTP, IKE and SIP send from the port that they send to.
const SYMMETRIC_PORTS: [u16; 4] = [123, 500, 4500, 5060];

/// `GET /api/v1/sources`. Each list has the busiest first, and may end with `others`.
#[derive(Serialize, Deserialize)]
pub struct Sources {
    pub seconds: f64,
    pub samples: u64,
    pub blind_spot: Option<String>,
    pub sources: Vec<Share>,
    #[serde(default)]
    pub networks: Vec<Share>,
    #[serde(default)]
    pub source_ports: Vec<Share>,
    /// Which of those three lists shows best who sends.
    #[serde(default)]
    pub by: SourceGrouping,
    pub ports: Vec<Share>,
}

#[derive(Clone, Copy, Default, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "snake_case")]
pub enum SourceGrouping {
    /// An IPv4 address or an IPv6 /64
    #[default]
    Address,
    /// An IPv4 /24 or an IPv6 /48
    Network,
    /// The protocol and the source port
    SourcePort,
}

#[derive(Serialize, Deserialize)]
pub struct Share {
    pub name: String,
    pub passed_pps: f64,
    /// All that does not pass.
    pub dropped_pps: f64,
    /// The part of that which a `filter` or a block drops.
    #[serde(default)]
    pub filtered_pps: f64,
    /// The command or key that would stop it, if what passes of it stands out.
    pub remedy: Option<String>,
}

impl Sources {
    pub fn grouped(&self, by: SourceGrouping) -> &[Share] {
        match by {
            SourceGrouping::Address => &self.sources,
            SourceGrouping::Network => &self.networks,
            SourceGrouping::SourcePort => &self.source_ports,
        }
    }
}

/// The sampled packets, counted by each grouping of their sources and ports.
#[derive(Default)]
pub struct SampleCounts {
    all: Count,
    /// The counts by source, as `per_source_pps` defines one.
    addresses: HashMap<SourceGroup, Count>,
    networks: HashMap<SourceGroup, Count>,
    source_ports: HashMap<SourceGroup, Count>,
    services: HashMap<ProtocolPorts, Count>,
}

#[derive(Clone, Default)]
struct Count {
    samples: u64,
    passed: u64,
    dropped: u64,
    filtered: u64,
    /// The VIP that all of them went to, if there is one.
    vip: Option<Name>,
}

impl Count {
    fn of(sampled: &SampledPacket) -> Self {
        let packets = |applies: bool| if applies { sampled.stands_for } else { 0 };
        Self {
            samples: 1,
            passed: packets(!sampled.verdict.is_drop()),
            dropped: packets(sampled.verdict.is_drop()),
            filtered: packets(sampled.verdict.filter_counter().is_some()),
            vip: Some(sampled.vip.clone()),
        }
    }

    fn add(&mut self, other: &Self) {
        if self.samples == 0 {
            self.vip.clone_from(&other.vip);
        } else if self.vip != other.vip {
            self.vip = None;
        }
        self.samples += other.samples;
        self.passed += other.passed;
        self.dropped += other.dropped;
        self.filtered += other.filtered;
    }

    fn packets(&self) -> u64 {
        self.passed + self.dropped
    }

    /// Whether there are enough samples to believe. In a spoofed flood, any source that is sampled
    /// by chance would seem a heavy one.
    fn is_credible(&self) -> bool {
        self.samples >= 3 || self.samples == self.packets()
    }

    fn share(&self, name: String, seconds: f64) -> Share {
        Share {
            name,
            passed_pps: self.passed as f64 / seconds,
            dropped_pps: self.dropped as f64 / seconds,
            filtered_pps: self.filtered as f64 / seconds,
            remedy: None,
        }
    }
}

impl SampleCounts {
    pub fn add(&mut self, sampled: &SampledPacket) {
        let Some(headers) = Headers::of(&sampled.frame) else {
            return;
        };
        let prefix = |ipv4, ipv6| {
            let length = if headers.source.is_ipv4() { ipv4 } else { ipv6 };
            SourceGroup::Prefix(IpNet::new_assert(headers.source, length).trunc())
        };
        let protocol = headers.service.protocol;
        let port = match headers.source_port {
            Some(port) if SYMMETRIC_PORTS.contains(&port) && port == headers.service.first_port => {
                SourceGroup::Other(headers.service)
            }
            Some(port) => SourceGroup::Port(ProtocolPorts::port(protocol, port)),
            None if headers.transport.start == Start::LaterFragment => SourceGroup::Fragments,
            None => SourceGroup::Other(headers.service),
        };

        let count = Count::of(sampled);
        self.all.add(&count);
        self.addresses
            .entry(prefix(32, 64))
            .or_default()
            .add(&count);
        self.networks.entry(prefix(24, 48)).or_default().add(&count);
        self.source_ports.entry(port).or_default().add(&count);
        self.services
            .entry(headers.service)
            .or_default()
            .add(&count);
    }

    /// `remedy` is asked about each sender that stands out, with its VIP if it has only one.
    pub fn finish(
        self,
        window: Duration,
        blind_spot: Option<String>,
        remedy: impl Fn(SourceGroup, Option<&Name>) -> Option<String>,
    ) -> Sources {
        let seconds = window.as_secs_f64();
        let floor = (MIN_SHARE * self.all.packets() as f64).max(MIN_PPS * seconds);
        let senders = |counts| {
            busiest(counts, seconds, |sender: &SourceGroup, count| {
                let stands_out = count.passed as f64 >= floor;
                stands_out.then(|| remedy(*sender, count.vip.as_ref()))?
            })
        };
        // What still passes matters most.
        let by = self.best_grouping(floor, |count| count.passed);
        let by = by.or_else(|| self.best_grouping(floor, Count::packets));
        Sources {
            seconds,
            samples: self.all.samples,
            blind_spot,
            sources: senders(&self.addresses),
            networks: senders(&self.networks),
            source_ports: senders(&self.source_ports),
            by: by.unwrap_or_default(),
            ports: busiest(&self.services, seconds, |_, _| None),
        }
    }

    /// The narrowest grouping whose busiest sender reaches `floor`, unless a wider one's has half as
    /// many packets again.
    fn best_grouping(&self, floor: f64, packets: fn(&Count) -> u64) -> Option<SourceGrouping> {
        let (mut best, mut to_beat) = (None, floor);
        for (grouping, counts) in [
            (SourceGrouping::Address, &self.addresses),
            (SourceGrouping::Network, &self.networks),
            (SourceGrouping::SourcePort, &self.source_ports),
        ] {
            let senders = counts
                .iter()
                .filter(|(sender, _)| !matches!(sender, SourceGroup::Other(_)));
            let most = senders.map(|(_, count)| packets(count)).max().unwrap_or(0) as f64;
            if most >= to_beat {
                (best, to_beat) = (Some(grouping), 1.5 * most);
            }
        }
        best
    }
}

fn busiest<K: Hash + Ord + ToString>(
    counts: &HashMap<K, Count>,
    seconds: f64,
    remedy: impl Fn(&K, &Count) -> Option<String>,
) -> Vec<Share> {
    let mut counts = Vec::from_iter(counts);
    counts.sort_unstable_by_key(|&(key, count)| (Reverse(count.packets()), key));

    let mut shares = Vec::new();
    let mut others = Count::default();
    for (key, count) in counts {
        if shares.len() < ROWS && count.is_credible() {
            shares.push(Share {
                remedy: remedy(key, count),
                ..count.share(key.to_string(), seconds)
            });
        } else {
            others.add(count);
        }
    }
    if others.samples > 0 {
        shares.push(others.share("others".into(), seconds));
    }
    shares
}
