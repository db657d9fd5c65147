//! What the API and the metrics call the counters that only some VIPs have.

use std::{borrow::Cow, collections::BTreeMap, ops::Index};

use ipnet::IpNet;
use serde::{Deserialize, Serialize};

use crate::dataplane::xdp::{Counter, Group, TrafficReading};

/// A counter metric, with a series for each VIP and each value of one more label.
#[derive(PartialEq)]
pub(super) struct Metric {
    pub name: &'static str,
    pub label: &'static str,
    pub help: &'static str,
}

const RELAYED: Metric = Metric {
    name: "vip_relayed_packets_total",
    label: "direction",
    help: "Packets sent to the node that holds their connection, or taken from another.",
};
const UNRELAYED: Metric = Metric {
    name: "vip_unrelayed_packets_total",
    label: "reason",
    help: "Packets of no connection here that were not relayed, or were corrupt.",
};
const FILTERED: Metric = Metric {
    name: "vip_filtered_packets_total",
    label: "reason",
    help: "Packets that the VIP's `filter`, or a block, has dropped.",
};

pub(super) struct CounterNames {
    pub json_field: &'static str,
    pub metric: Metric,
    pub label_value: &'static str,
}

/// A counter's names. `None` for the traffic that every prefix has, which is shown by prefix, and for
/// the bytes that the page draws.
pub(super) const fn names(counter: Counter) -> Option<CounterNames> {
    let (json_field, metric, label_value) = match counter {
        Counter::PassedPackets
        | Counter::PassedBytes
        | Counter::DroppedPackets
        | Counter::DroppedBytes
        | Counter::RelayedOutBytes
        | Counter::FilteredBytes => return None,
        Counter::RelayedOut => ("out_packets", RELAYED, "out"),
        Counter::RelayedIn => ("in_packets", RELAYED, "in"),
        Counter::Unclaimed => ("unclaimed_packets", UNRELAYED, "unclaimed"),
        Counter::OverBudget => ("over_budget_packets", UNRELAYED, "budget"),
        Counter::TooBig => ("too_big_packets", UNRELAYED, "too_big"),
        Counter::Corrupt => ("corrupt_packets", UNRELAYED, "checksum"),
        Counter::InDoubt => ("in_doubt_packets", UNRELAYED, "doubt"),
        Counter::FilteredByPort => ("port_packets", FILTERED, "port"),
        Counter::FilteredByRate => ("rate_packets", FILTERED, "rate"),
        Counter::FilteredBySource => ("source_packets", FILTERED, "source"),
        Counter::FilteredBySourcePort => ("source_port_packets", FILTERED, "source_port"),
        Counter::FilteredFragments => ("fragment_packets", FILTERED, "fragment"),
    };
    Some(CounterNames {
        json_field,
        metric,
        label_value,
    })
}

/// One group's counts, by JSON field.
type Fields = BTreeMap<Cow<'static, str>, u64>;

/// The groups of counters in a VIP's JSON. A counter that the VIP lacks reads as zero.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct VipCounters {
    relayed: Option<Fields>,
    filtered: Option<Fields>,
}

impl VipCounters {
    pub(super) fn of(reading: &TrafficReading, prefixes: &[IpNet]) -> Self {
        let fields = |group: Group| {
            let counts = reading.counts(group, prefixes)?;
            let field = |&counter| Some((names(counter)?.json_field.into(), counts[counter]));
            Some(group.counters().iter().filter_map(field).collect())
        };
        Self {
            relayed: fields(Group::Relayed),
            filtered: fields(Group::Filtered),
        }
    }

    fn fields(&self, group: Group) -> Option<&Fields> {
        match group {
            Group::Traffic => None,
            Group::Relayed => self.relayed.as_ref(),
            Group::Filtered => self.filtered.as_ref(),
        }
    }

    pub fn has(&self, group: Group) -> bool {
        self.fields(group).is_some()
    }

    pub fn sum(&self, group: Group) -> u64 {
        self.fields(group).map_or(0, |fields| fields.values().sum())
    }

    /// The packets that have arrived, and were neither passed nor dropped for a withdrawal.
    pub fn diverted(&self) -> u64 {
        let relayed = [Counter::RelayedOut, Counter::OverBudget, Counter::InDoubt];
        self.sum(Group::Filtered) + relayed.map(|counter| self[counter]).iter().sum::<u64>()
    }
}

impl Index<Counter> for VipCounters {
    type Output = u64;

    fn index(&self, counter: Counter) -> &u64 {
        let find = || {
            self.fields(counter.group())?
                .get(names(counter)?.json_field)
        };
        find().unwrap_or(&0)
    }
}
