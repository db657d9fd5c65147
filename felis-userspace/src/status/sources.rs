//! Who sends the most, and to which ports, as estimated from samples.

use std::{cmp::Reverse, collections::HashMap, hash::Hash, time::Duration};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::{
    config::Service,
    dataplane::xdp::{Headers, SampledPacket},
};

const ROWS: usize = 20;

/// `GET /api/v1/sources`.
#[derive(Serialize, Deserialize)]
pub struct Sources {
    pub seconds: f64,
    pub samples: u64,
    pub blind_spot: Option<String>,
    /// The sources, busiest first. The last may be `others`.
    pub sources: Vec<Share>,
    pub ports: Vec<Share>,
}

#[derive(Serialize, Deserialize)]
pub struct Share {
    pub name: String,
    pub passed_pps: f64,
    pub dropped_pps: f64,
}

#[derive(Default)]
pub struct Tally {
    samples: u64,
    /// The counts by source, as `per_source_pps` defines one.
    sources: HashMap<IpNet, Count>,
    services: HashMap<Service, Count>,
}

#[derive(Clone, Copy, Default)]
struct Count {
    samples: u64,
    passed: u64,
    dropped: u64,
}

impl Count {
    fn add(&mut self, other: Self) {
        self.samples += other.samples;
        self.passed += other.passed;
        self.dropped += other.dropped;
    }

    fn packets(self) -> u64 {
        self.passed + self.dropped
    }

    /// Whether there are enough samples to believe. In a spoofed flood, any source that is sampled
    /// by chance would seem a heavy one.
    fn is_credible(self) -> bool {
        self.samples >= 3 || self.samples == self.packets()
    }
}

impl Tally {
    pub fn add(&mut self, sampled: &SampledPacket) {
        let Some(headers) = Headers::of(&sampled.frame) else {
            return;
        };
        let mut count = Count {
            samples: 1,
            ..Count::default()
        };
        if sampled.verdict.is_drop() {
            count.dropped = sampled.stands_for;
        } else {
            count.passed = sampled.stands_for;
        }

        let length = if headers.source.is_ipv4() { 32 } else { 64 };
        let source = IpNet::new_assert(headers.source, length).trunc();
        self.samples += 1;
        self.sources.entry(source).or_default().add(count);
        self.services.entry(headers.service).or_default().add(count);
    }

    pub fn finish(self, window: Duration, blind_spot: Option<String>) -> Sources {
        let seconds = window.as_secs_f64();
        let source = |prefix: &IpNet| match prefix {
            IpNet::V4(host) => host.addr().to_string(),
            IpNet::V6(prefix) => prefix.to_string(),
        };
        Sources {
            seconds,
            samples: self.samples,
            blind_spot,
            sources: busiest(self.sources, seconds, source),
            ports: busiest(self.services, seconds, Service::to_string),
        }
    }
}

fn busiest<K: Copy + Hash + Ord>(
    counts: HashMap<K, Count>,
    seconds: f64,
    name: impl Fn(&K) -> String,
) -> Vec<Share> {
    let share = |name, count: Count| Share {
        name,
        passed_pps: count.passed as f64 / seconds,
        dropped_pps: count.dropped as f64 / seconds,
    };
    let mut counts = Vec::from_iter(counts);
    counts.sort_unstable_by_key(|(key, count)| (Reverse(count.packets()), *key));

    let mut shares = Vec::new();
    let mut others = Count::default();
    for (key, count) in counts {
        if shares.len() < ROWS && count.is_credible() {
            shares.push(share(name(&key), count));
        } else {
            others.add(count);
        }
    }
    if others.samples > 0 {
        shares.push(share("others".into(), others));
    }
    shares
}
