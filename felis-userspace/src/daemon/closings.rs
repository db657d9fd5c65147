//! Prefixes whose filter is to close once their withdrawal has been written.

use std::{
    collections::{BTreeSet, HashMap, VecDeque},
    time::Instant,
};

use ipnet::IpNet;

use crate::clock::Heartbeat;

#[derive(Default)]
pub struct Closings {
    /// The closings, in order of version.
    queue: VecDeque<Closing>,
    /// The version that each prefix waits for. A prefix that has been opened again is not here.
    waiting: HashMap<IpNet, u64>,
}

struct Closing {
    prefix: IpNet,
    version: u64,
    /// When to close regardless, in case the routing thread is stuck.
    deadline: Instant,
}

impl Closings {
    pub fn defer(&mut self, prefix: IpNet, version: u64, now: Instant) {
        self.waiting.insert(prefix, version);
        self.queue.push_back(Closing {
            prefix,
            version,
            deadline: now + Heartbeat::TIMEOUT,
        });
    }

    pub fn cancel(&mut self, prefix: IpNet) {
        self.waiting.remove(&prefix);
    }

    pub fn prefixes(&self) -> BTreeSet<IpNet> {
        self.waiting.keys().copied().collect()
    }

    /// The next prefix to close, given the version up to which withdrawals have been written.
    pub fn pop_due(&mut self, written: u64, now: Instant) -> Option<IpNet> {
        while let Some(Closing {
            prefix, version, ..
        }) = self
            .queue
            .pop_front_if(|next| next.version <= written || next.deadline <= now)
        {
            if self.waiting.get(&prefix) == Some(&version) {
                self.cancel(prefix);
                return Some(prefix);
            }
        }
        if self.queue.is_empty() {
            *self = Self::default();
        }
        None
    }
}

#[test]
fn reopened_prefix_waits_again() {
    let prefix = "198.51.100.1/32".parse().unwrap();
    let now = Instant::now();
    let mut closings = Closings::default();
    closings.defer(prefix, 1, now);
    closings.cancel(prefix);
    closings.defer(prefix, 3, now);
    assert_eq!(closings.pop_due(2, now), None);
    assert_eq!(closings.pop_due(2, now + Heartbeat::TIMEOUT), Some(prefix));
}
