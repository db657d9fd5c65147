//! The JSON of the API, which the commands read too. These names are a promise: add, and never
//! rename. A command may be newer than the daemon that runs, so what is added is optional.

use std::{
    collections::{BTreeMap, HashSet},
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::Arc,
};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::counters::VipCounters;
use crate::{
    config::{self, Name, Origin, Percent, Priority},
    dataplane::{
        InterfaceStatus,
        xdp::{Counter, Counters, Counts},
    },
    engine::{Drain, Drains, Health, HookRecord, Report, VipState},
    routing::{bfd, bgp::SessionState, default_route::DefaultStatus},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub commit: String,
    pub hostname: String,
    pub asn: u32,
    pub router_id: Ipv4Addr,
    /// When the daemon started. A take-over keeps it.
    pub started_at: Timestamp,
    /// When the counters were read: on this node's wall clock, and on its monotonic one.
    pub now: Option<Timestamp>,
    pub uptime_seconds: Option<f64>,
    #[serde(default)]
    pub take_overs: u64,
    /// Why the node is not ready. Empty if it is.
    pub not_ready: Vec<String>,
    #[serde(default)]
    pub warnings: Vec<String>,
    pub drains: Drains,
    /// How many blocks there are.
    #[serde(default)]
    pub blocks: usize,
    pub totals: Totals,
    pub vips: Vec<Vip>,
    pub peers: Vec<Peer>,
    pub interfaces: Vec<InterfaceStatus>,
    #[serde(default)]
    pub default_routes: Vec<DefaultStatus>,
    pub site: Option<Site>,
    pub kubernetes: Option<Kubernetes>,
    #[serde(default)]
    pub watchers: Watchers,
    pub config: Config,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Kubernetes {
    pub node_name: String,
    pub synced: bool,
    /// When the quietest watch last had an answer, and how long ago that is.
    pub heard_at: Option<Timestamp>,
    pub age_seconds: Option<f64>,
    pub error: Option<String>,
    pub cordoned: bool,
    pub refused: Vec<Refusal>,
}

/// Why a Service is not applied as it is written.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Refusal {
    pub service: Name,
    pub reason: String,
    /// Whether it runs on, with the annotation that it had.
    pub keeps_previous: bool,
    /// Whether it only waits for a Secret to be read.
    pub is_waiting: bool,
}

impl std::fmt::Display for Refusal {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let outcome = if self.keeps_previous {
            "runs on with its previous settings"
        } else {
            "is not announced"
        };
        write!(f, "{} {outcome}: {}", self.service, self.reason)
    }
}

/// Sums over all VIPs, whatever the query selects.
#[derive(Debug, Serialize, Deserialize)]
pub struct Totals {
    pub announced: usize,
    pub pessimized: usize,
    pub withdrawn: usize,
    #[serde(default)]
    pub pending: usize,
    /// The VIPs that are announced or pessimized, and held by no router.
    #[serde(default)]
    pub unheld: usize,
    /// A hash of the prefixes that `traffic` adds up. Across a change of it, a difference is no
    /// rate.
    pub counted: Option<String>,
    /// Why the counters may not see everything.
    pub blind_spot: Option<String>,
    /// How many the query matched, before its limit.
    pub matched: usize,
    /// How many more its `q` would match in other states and categories.
    #[serde(default)]
    pub hidden: usize,
    /// The categories that have a VIP.
    #[serde(skip_deserializing)]
    pub categories: BTreeMap<VipCategory, CategoryCount>,
    pub traffic: Option<Traffic>,
    pub diverted: Option<FilteredAndRelayed>,
}

/// What kind of attention a VIP needs, in order of urgency. It may be in several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum VipCategory {
    NoRouter,
    Flooded,
    OnChangeFailed,
    Withdrawn,
    Pending,
    Pessimized,
    /// Announced, and in none of the first three.
    Announced,
}

#[derive(Debug, Default, Serialize)]
pub struct CategoryCount {
    pub count: usize,
    /// The first few.
    pub names: Vec<Name>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Vip {
    pub name: Name,
    pub prefix: Option<IpNet>,
    pub prefixes: Vec<IpNet>,
    /// The other Services that have its addresses.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub shared_with: Vec<Name>,
    pub state_name: VipState,
    pub health_name: Health,
    /// The priority of its worst route. `None` while it is withdrawn.
    pub priority: Option<Priority>,
    pub reason: String,
    pub last_transition_at: Timestamp,
    pub last_transition_reason: Arc<str>,
    pub pending: bool,
    /// Whether the filter drops any of its prefixes.
    pub dropping: bool,
    pub drain: Option<Arc<Drain>>,
    /// When the hold ends, while `hold_down` holds the VIP.
    pub held_until: Option<Timestamp>,
    /// How its `on_change` commands have ended. `None` if it has no such command.
    pub on_change: Option<HookRecord>,
    /// How many established neighbors are sent its route. `None` with `neighbors = []`.
    pub neighbors: Option<usize>,
    /// Since when it should have had a route, and no router has held it.
    pub unheld_since: Option<Timestamp>,
    #[serde(skip_deserializing)]
    pub categories: Vec<VipCategory>,
    /// The weight that its routes carry now.
    pub weight: Option<f64>,
    /// What else is amiss, such as a neighbor that it cannot be sent to.
    pub notes: Vec<String>,
    pub checks: Vec<Check>,
    /// The VIP's counters. `None` without the filter.
    pub traffic: Option<Traffic>,
    pub diverted: Option<FilteredAndRelayed>,
    pub filter: Option<Filter>,
    #[serde(flatten)]
    pub counters: VipCounters,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: Name,
    pub r#type: String,
    pub health_name: Health,
    /// Whether the check belongs to a pending definition, and governs nothing yet.
    pub shadow: bool,
    /// Whether this is a top-level check.
    #[serde(default)]
    pub shared: bool,
    pub consecutive_passes: u32,
    pub consecutive_failures: u32,
    pub last_check_at: Option<Timestamp>,
    pub last_result: Option<String>,
    pub last_detail: Option<String>,
    pub last_duration_seconds: Option<f64>,
    /// The failures that have not reached `fall`, oldest first.
    #[serde(default)]
    pub recent_failures: Vec<Failure>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub at: Timestamp,
    pub detail: Arc<str>,
}

/// One probe's result.
#[derive(Debug, Serialize, Deserialize)]
pub struct CheckResult {
    pub name: Name,
    pub result: String,
    pub detail: String,
    pub duration_seconds: f64,
}

impl CheckResult {
    pub fn new(name: Name, report: &Report) -> Self {
        Self {
            name,
            result: report.outcome.as_str().into(),
            detail: report.detail.to_string(),
            duration_seconds: report.took.as_secs_f64(),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traffic {
    pub passed_packets: u64,
    pub passed_bytes: u64,
    pub dropped_packets: u64,
    pub dropped_bytes: u64,
}

impl From<Counters> for Traffic {
    fn from(counters: Counters) -> Self {
        Self {
            passed_packets: counters.passed_packets,
            passed_bytes: counters.passed_bytes,
            dropped_packets: counters.dropped_packets,
            dropped_bytes: counters.dropped_bytes,
        }
    }
}

/// The traffic that has been neither passed nor dropped for a withdrawal.
#[derive(Debug, Serialize, Deserialize)]
pub struct FilteredAndRelayed {
    pub filtered_packets: u64,
    pub filtered_bytes: u64,
    pub relayed_packets: u64,
    pub relayed_bytes: u64,
}

impl FilteredAndRelayed {
    /// `None` if there has been none.
    pub fn of(counts: Counts) -> Option<Self> {
        let diverted = Self {
            filtered_packets: counts.filtered_packets(),
            filtered_bytes: counts[Counter::FilteredBytes],
            relayed_packets: counts[Counter::RelayedOut],
            relayed_bytes: counts[Counter::RelayedOutBytes],
        };
        (diverted.filtered_packets > 0 || diverted.relayed_packets > 0).then_some(diverted)
    }
}

/// A VIP's `filter`.
#[derive(Debug, Serialize, Deserialize)]
pub struct Filter {
    pub allow: Option<Vec<String>>,
    pub per_source_pps: Option<u32>,
    pub burst: Option<u32>,
    /// The first of the prefixes in `deny`, and how many there are.
    #[serde(default)]
    pub deny: Vec<IpNet>,
    #[serde(default)]
    pub deny_count: usize,
    #[serde(default)]
    pub trust: Vec<IpNet>,
    #[serde(default)]
    pub trust_count: usize,
    #[serde(default)]
    pub deny_source_ports: Vec<String>,
    pub fragments: Option<String>,
    /// Whether nobody has written it, and it only allows a Service's ports.
    #[serde(default)]
    pub implicit: bool,
}

impl From<&config::VipFilter> for Filter {
    fn from(filter: &config::VipFilter) -> Self {
        const SHOWN: usize = 10;
        let config::VipFilter {
            allow,
            limit,
            sources,
            deny_source_ports,
            fragments,
            is_implicit,
        } = filter;
        let words = |services: &Vec<config::ProtocolPorts>| {
            services.iter().map(ToString::to_string).collect()
        };
        Self {
            allow: allow.as_ref().map(words),
            deny: sources.deny().iter().copied().take(SHOWN).collect(),
            deny_count: sources.deny().len(),
            trust: sources.trust().iter().copied().take(SHOWN).collect(),
            trust_count: sources.trust().len(),
            deny_source_ports: words(deny_source_ports),
            fragments: Some(fragments.as_str().into()),
            implicit: *is_implicit,
            per_source_pps: limit.as_ref().map(|limit| limit.per_second),
            burst: limit.as_ref().map(|limit| limit.burst),
        }
    }
}

/// How many clients are being sent samples of packets.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Watchers {
    pub capture: usize,
    pub sources: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Site {
    /// This node's address.
    pub address: Option<IpAddr>,
    pub port: u16,
    /// Why this node cannot take part.
    pub problem: Option<String>,
    /// Which Nodes `site.node_selector` picks in vain, and why.
    #[serde(default)]
    pub left_out: Vec<String>,
    /// A warning, if full-size segments do not fit once they are encapsulated.
    pub mtu_notice: Option<String>,
    /// The other nodes.
    pub nodes: Vec<SiteNode>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SiteNode {
    pub address: IpAddr,
    pub up: bool,
    /// Whether the filter offers it segments.
    pub relaying: bool,
    pub mtu: Option<u64>,
    pub problem: Option<String>,
}

/// `GET /api/v1/traffic`: just enough to work out rates.
#[derive(Debug, Serialize, Deserialize)]
pub struct TrafficSample {
    /// The daemon's uptime, on the monotonic clock.
    pub uptime_seconds: f64,
    /// Whether the filter is attached wherever it should be, and so the counters see everything.
    pub counting: bool,
    /// Why the counters do not see everything.
    pub blind_spot: Option<String>,
    pub vips: Vec<VipTraffic>,
    pub site: Option<Site>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VipTraffic {
    pub name: Name,
    #[serde(default)]
    pub prefixes: Vec<IpNet>,
    pub state_name: VipState,
    pub drained: Option<bool>,
    pub traffic: Traffic,
    #[serde(flatten)]
    pub counters: VipCounters,
    /// The TCP connections that other hosts have open to it, if those were asked for.
    pub connections: Option<u64>,
    /// The same for QUIC, if the VIP keeps connections.
    pub quic_connections: Option<u64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Peer {
    pub name: Name,
    /// The router's address or, until it has been found, what the file says.
    pub address: String,
    pub interface: Option<String>,
    /// The router's ASN. It is 0 for `external` while there is no session.
    pub peer_asn: u32,
    #[serde(default)]
    pub refused_capabilities: Vec<String>,
    pub required: bool,
    pub session_state: SessionState,
    pub since: Timestamp,
    pub flaps: u64,
    pub routes_advertised: usize,
    /// Whether every change so far has been written to its session.
    pub up_to_date: Option<bool>,
    pub negotiated: Option<Negotiated>,
    pub last_error: Option<String>,
    pub hint: Option<String>,
    pub bfd: Option<Bfd>,
}

/// `GET /api/v1/vips/{name}`.
#[derive(Debug, Serialize, Deserialize)]
pub struct VipDetails {
    #[serde(flatten)]
    pub vip: Vip,
    pub now: Timestamp,
    pub settings: Vec<Setting>,
    /// The VIP's latest events, oldest first.
    pub events: Vec<Event>,
    pub routes: Vec<SentRoute>,
    pub not_sent: Vec<UnsentRoute>,
    /// How many more those two lists would have.
    pub routes_omitted: usize,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Setting {
    pub key: String,
    pub value: String,
}

/// `GET /api/v1/routes`.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct RouteList {
    pub routes: Vec<SentRoute>,
    pub not_sent: Vec<UnsentRoute>,
    pub default_routes: Vec<DefaultStatus>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct SentRoute {
    pub neighbor: Name,
    pub prefix: IpNet,
    /// The route's VIP. `None` if that has just been removed.
    pub vip: Option<Name>,
    pub next_hop: IpAddr,
    pub next_hop_link_local: Option<IpAddr>,
    #[serde(default)]
    pub origin: Origin,
    pub as_path: Vec<u32>,
    pub communities: Vec<String>,
    pub med: Option<u32>,
    pub local_pref: Option<u32>,
    pub weight: Option<f64>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct UnsentRoute {
    pub neighbor: Name,
    pub prefix: IpNet,
    pub vip: Name,
    pub reason: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Negotiated {
    pub router_id: Ipv4Addr,
    pub local_address: IpAddr,
    pub hold_time_seconds: u64,
    pub keepalive_time_seconds: f64,
    pub families: Vec<String>,
    pub capabilities: Vec<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Bfd {
    pub state: bfd::State,
    pub transmit_interval_seconds: f64,
    pub detection_time_seconds: Option<f64>,
    pub last_error: Option<String>,
    /// Why BFD is not up although BGP is.
    pub hint: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub path: PathBuf,
    pub loaded_at: Timestamp,
    pub generation: u64,
    pub file_changed: bool,
    /// A sentence that says so, and what to do about it.
    pub file_notice: Option<String>,
    pub pending_vips: Vec<Name>,
    pub last_reload: Option<Reload>,
    /// Set while the stored configuration runs, because the file was unusable at start-up.
    pub last_good: Option<LastGood>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LastGood {
    pub stored_at: Timestamp,
    /// What was wrong with the file.
    pub error: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ReloadOutcome {
    Applied,
    Unchanged,
    Rejected,
    Failed,
}

impl ReloadOutcome {
    pub const ALL: [Self; 4] = [Self::Applied, Self::Unchanged, Self::Rejected, Self::Failed];

    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Applied => "applied",
            Self::Unchanged => "unchanged",
            Self::Rejected => "rejected",
            Self::Failed => "failed",
        }
    }

    pub const fn is_success(self) -> bool {
        matches!(self, Self::Applied | Self::Unchanged)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reload {
    pub at: Timestamp,
    /// The daemon's file.
    #[serde(default)]
    pub path: Option<PathBuf>,
    pub outcome: ReloadOutcome,
    pub dry_run: bool,
    pub generation: u64,
    pub added: Vec<Name>,
    pub removed: Vec<Name>,
    pub changed: Vec<Name>,
    /// The renamed VIPs, which are in `removed` and `added` too.
    #[serde(default)]
    pub renamed: Vec<Rename>,
    pub pending: Vec<Name>,
    /// The routes that the reload itself takes away.
    pub withdrawn: Vec<Withdrawal>,
    /// The new level, if it changes.
    pub log_level: Option<String>,
    pub warnings: Vec<String>,
    pub error: Option<String>,
}

impl Reload {
    /// The report of a reload that has gone well so far, and changes nothing yet.
    pub fn new(at: Timestamp, dry_run: bool, generation: u64) -> Self {
        Self {
            at,
            path: None,
            outcome: ReloadOutcome::Applied,
            dry_run,
            generation,
            added: Vec::new(),
            removed: Vec::new(),
            changed: Vec::new(),
            renamed: Vec::new(),
            pending: Vec::new(),
            withdrawn: Vec::new(),
            log_level: None,
            warnings: Vec::new(),
            error: None,
        }
    }

    /// Those of `names` that are neither the old nor the new name of a renamed VIP.
    pub fn without_renames<'a>(&self, names: &'a [Name]) -> Vec<&'a Name> {
        let renamed: HashSet<_> = self
            .renamed
            .iter()
            .flat_map(|rename| [&rename.from, &rename.to])
            .collect();
        names
            .iter()
            .filter(|name| !renamed.contains(name))
            .collect()
    }

    pub fn end_with(&mut self, outcome: ReloadOutcome, error: &anyhow::Error) {
        self.outcome = outcome;
        self.error = Some(format!("{error:#}"));
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Withdrawal {
    pub vip: Name,
    pub prefixes: Vec<IpNet>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rename {
    pub from: Name,
    pub to: Name,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub id: u64,
    pub at: Timestamp,
    pub kind: EventKind,
    /// A VIP, a neighbor or an interface.
    pub subject: Option<Name>,
    pub message: String,
    /// The state before, for a transition.
    pub from: Option<VipState>,
    pub to: Option<VipState>,
    pub reason: Option<Arc<str>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum EventKind {
    Transition,
    Hold,
    OnChange,
    Drain,
    Weight,
    Block,
    Reload,
    #[serde(rename = "take-over")]
    TakeOver,
    Neighbor,
    Route,
    Interface,
    Site,
    Service,
    Pace,
    /// A kind that only a later release knows.
    #[serde(untagged)]
    Other(String),
}

impl std::fmt::Display for EventKind {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.serialize(f)
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EventList {
    pub events: Vec<Event>,
    /// The time on this node's clock.
    pub now: Option<Timestamp>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DrainRequest {
    #[serde(default)]
    pub withdraw: bool,
    pub reason: Option<String>,
    #[serde(default)]
    pub force: bool,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WeightRequest {
    pub percent: Option<Percent>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Error {
    pub error: String,
}
