//! Noticing a VIP's `filter` that drops nearly all it gets. That is a flood, or a mistake in `allow`.

use std::{
    collections::HashMap,
    sync::Arc,
    time::{Duration, Instant},
};

use crate::{
    config::{Name, Vip},
    dataplane::xdp::{Group, TrafficReading},
    engine::PublishedVips,
};

/// Packets are judged over the last one or two such periods.
const PERIOD: Duration = Duration::from_secs(15);
const MIN_PACKETS: u64 = 10;
const MIN_PERCENT: u64 = 95;

#[derive(Clone, Copy, Default)]
struct FilterCounts {
    passed: u64,
    filtered: u64,
}

impl FilterCounts {
    fn of(vip: &Vip, reading: &TrafficReading) -> Option<Self> {
        let counts = reading.counts(Group::Filtered, vip.prefixes.iter())?;
        Some(Self {
            passed: reading.total(vip.prefixes.iter()).passed_packets,
            filtered: counts.filtered_packets(),
        })
    }
}

/// The counts of the VIPs that have a `filter`, from the starts of the last two periods.
#[derive(Default)]
pub(super) struct FilterBaselines {
    older: HashMap<Name, FilterCounts>,
    newer: HashMap<Name, FilterCounts>,
    newer_at: Option<Instant>,
}

impl FilterBaselines {
    /// Begins a new period, if one is due. `read` is called only if some VIP has a `filter`.
    pub fn advance(&mut self, vips: &PublishedVips, read: impl FnOnce() -> Option<TrafficReading>) {
        if self.newer_at.is_none_or(|at| at.elapsed() >= PERIOD) {
            self.older = std::mem::replace(&mut self.newer, count(vips, read));
            self.newer_at = Some(Instant::now());
        }
    }

    /// Forgets the packets so far, which met other rules.
    pub fn reset(&mut self, vips: &PublishedVips, read: impl FnOnce() -> Option<TrafficReading>) {
        self.newer = count(vips, read);
        self.older = self.newer.clone();
        self.newer_at = Some(Instant::now());
    }

    /// A sentence for a VIP whose `filter` has lately dropped nearly all its packets.
    pub fn describe_loss(&self, vip: &Vip, reading: &TrafficReading) -> Option<String> {
        if !has_written_filter(vip) {
            return None;
        }
        let now = FilterCounts::of(vip, reading)?;
        let before = self.older.get(&vip.name).copied().unwrap_or_default();
        let filtered = now.filtered.saturating_sub(before.filtered);
        let all = filtered + now.passed.saturating_sub(before.passed);
        let percent = (100 * filtered).checked_div(all)?;
        (all >= MIN_PACKETS && percent >= MIN_PERCENT).then(|| {
            format!("its `filter` drops nearly all that it gets: {percent}% of recent packets")
        })
    }
}

/// An idle Service gets little but scans of the ports that it lacks, and that is no mistake.
fn has_written_filter(vip: &Vip) -> bool {
    vip.filter
        .as_ref()
        .is_some_and(|filter| !filter.is_implicit)
}

fn count(
    vips: &PublishedVips,
    read: impl FnOnce() -> Option<TrafficReading>,
) -> HashMap<Name, FilterCounts> {
    let filtered: Vec<_> = vips.read(|vips| {
        let latest = vips.values().map(|vip| vip.latest());
        latest
            .filter(|vip| has_written_filter(vip))
            .cloned()
            .collect()
    });
    if !filtered.is_empty()
        && let Some(reading) = read()
    {
        let count = |vip: &Arc<Vip>| Some((vip.name.clone(), FilterCounts::of(vip, &reading)?));
        return filtered.iter().filter_map(count).collect();
    }
    HashMap::new()
}
