//! Each VIP's rates, from the counters that earlier requests have read. Nothing is kept while nobody
//! asks.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use ipnet::IpNet;

use crate::dataplane::xdp::TrafficReading;

/// Rates are over the last one or two such periods.
const PERIOD: Duration = Duration::from_secs(2);
const MIN_AGE: Duration = Duration::from_millis(500);
const MAX_AGE: Duration = Duration::from_secs(10);

/// The readings from the starts of the last two periods, the older first.
#[derive(Default)]
pub(super) struct RecentTraffic(Vec<(Instant, Arc<TrafficReading>)>);

impl RecentTraffic {
    /// Takes a reading that has just been made. Returns the rates, if there is one to compare it to.
    pub fn add(&mut self, reading: &Arc<TrafficReading>) -> Option<PacketRates> {
        self.forget_old();
        if self.0.last().is_none_or(|(at, _)| at.elapsed() >= PERIOD) {
            self.0.drain(..self.0.len().saturating_sub(1));
            self.0.push((Instant::now(), reading.clone()));
        }
        let (at, earlier) = self.0.first().filter(|(at, _)| at.elapsed() >= MIN_AGE)?;
        Some(PacketRates {
            earlier: earlier.clone(),
            later: reading.clone(),
            seconds: at.elapsed().as_secs_f64(),
        })
    }

    pub fn forget_old(&mut self) {
        self.0.retain(|(at, _)| at.elapsed() < MAX_AGE);
    }
}

pub(super) struct PacketRates {
    earlier: Arc<TrafficReading>,
    later: Arc<TrafficReading>,
    seconds: f64,
}

impl PacketRates {
    /// The packets a second that are filtered.
    pub fn filtered(&self, prefixes: &[IpNet]) -> f64 {
        self.of(|reading| reading.sum(prefixes).filtered_packets())
    }

    /// The packets a second that arrive, whatever becomes of them.
    pub fn all(&self, prefixes: &[IpNet]) -> f64 {
        self.of(|reading| reading.sum(prefixes).all_packets())
    }

    fn of(&self, count: impl Fn(&TrafficReading) -> u64) -> f64 {
        count(&self.later).saturating_sub(count(&self.earlier)) as f64 / self.seconds
    }
}
