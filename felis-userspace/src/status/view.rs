//! The JSON of the API, which the commands read too. These names are a promise: add, and never rename.

use std::{
    net::{IpAddr, Ipv4Addr},
    path::PathBuf,
    sync::Arc,
};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{
    config::Name,
    dataplane::xdp::Counters,
    engine::{Drain, Drains, Health, Report, VipState},
    routing::{bfd, bgp::SessionState},
};

#[derive(Debug, Serialize, Deserialize)]
pub struct Status {
    pub version: String,
    pub commit: String,
    pub hostname: String,
    pub asn: u32,
    pub router_id: Ipv4Addr,
    pub started_at: Timestamp,
    /// Empty when the node is ready.
    pub not_ready: Vec<String>,
    pub drains: Drains,
    pub totals: Totals,
    pub vips: Vec<Vip>,
    pub peers: Vec<Peer>,
    pub interfaces: Vec<Interface>,
    pub config: Config,
}

/// Over all VIPs, whatever the query selects.
#[derive(Debug, Serialize, Deserialize)]
pub struct Totals {
    pub announced: usize,
    pub pessimized: usize,
    pub withdrawn: usize,
    /// How many the query matched, before its limit.
    pub matched: usize,
    pub traffic: Option<Traffic>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Vip {
    pub name: Name,
    pub prefix: Option<IpNet>,
    pub prefixes: Vec<IpNet>,
    pub state_name: VipState,
    pub health_name: Health,
    pub reason: String,
    pub last_transition_at: Timestamp,
    pub last_transition_reason: Arc<str>,
    pub pending: bool,
    /// Whether the filter drops any of its prefixes.
    pub dropping: bool,
    pub drain: Option<Arc<Drain>>,
    /// What else is amiss, such as a neighbor that it cannot be sent to.
    pub notes: Vec<String>,
    pub checks: Vec<Check>,
    /// `None` without the filter.
    pub traffic: Option<Traffic>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Check {
    pub name: Name,
    pub r#type: String,
    pub health_name: Health,
    /// It belongs to a pending definition, and governs nothing yet.
    pub shadow: bool,
    pub consecutive_passes: u32,
    pub consecutive_failures: u32,
    pub last_check_at: Option<Timestamp>,
    pub last_result: Option<String>,
    pub last_detail: Option<String>,
    pub last_duration_seconds: Option<f64>,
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
        let result = report.outcome.as_str().into();
        let detail = report.detail.to_string();
        Self {
            name,
            result,
            detail,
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
    fn from(
        Counters {
            passed_packets,
            passed_bytes,
            dropped_packets,
            dropped_bytes,
        }: Counters,
    ) -> Self {
        Self {
            passed_packets,
            passed_bytes,
            dropped_packets,
            dropped_bytes,
        }
    }
}

/// `GET /api/v1/traffic`: just enough to work out rates.
#[derive(Debug, Serialize, Deserialize)]
pub struct TrafficSample {
    /// On the monotonic clock.
    pub uptime_seconds: f64,
    /// Whether the filter is attached wherever it should be, and so the counters see everything.
    pub counting: bool,
    pub vips: Vec<VipTraffic>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct VipTraffic {
    pub name: Name,
    pub state_name: VipState,
    pub traffic: Traffic,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Peer {
    pub name: Name,
    pub address: String,
    pub peer_asn: u32,
    pub required: bool,
    pub session_state: SessionState,
    pub since: Timestamp,
    pub flaps: u64,
    pub routes_advertised: usize,
    pub negotiated: Option<Negotiated>,
    pub last_error: Option<String>,
    pub hint: Option<String>,
    pub bfd: Option<Bfd>,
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
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Interface {
    pub name: String,
    pub attached: bool,
    pub up: bool,
    /// Where it is not attached, the mode that it last had or is meant to have.
    pub mode: String,
    /// Why it is not attached, or not in native mode.
    pub detail: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    pub path: PathBuf,
    pub loaded_at: Timestamp,
    pub generation: u64,
    pub file_changed: bool,
    pub pending_vips: Vec<Name>,
    pub last_reload: Option<Reload>,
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
        ["applied", "unchanged", "rejected", "failed"][self as usize]
    }

    pub const fn is_success(self) -> bool {
        matches!(self, Self::Applied | Self::Unchanged)
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Reload {
    pub at: Timestamp,
    pub outcome: ReloadOutcome,
    pub dry_run: bool,
    pub generation: u64,
    pub added: Vec<Name>,
    pub removed: Vec<Name>,
    pub changed: Vec<Name>,
    pub pending: Vec<Name>,
    /// The routes that the reload itself takes away.
    pub withdrawn: Vec<Withdrawal>,
    /// The new level, if it changes.
    pub log_level: Option<String>,
    pub warnings: Vec<String>,
    pub error: Option<String>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Withdrawal {
    pub vip: Name,
    pub prefixes: Vec<IpNet>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub id: u64,
    pub at: Timestamp,
    pub kind: String,
    /// A VIP, a neighbor or an interface.
    pub subject: Option<Name>,
    pub message: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct EventList {
    pub events: Vec<Event>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DrainRequest {
    #[serde(default)]
    pub withdraw: bool,
    pub reason: Option<String>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Error {
    pub error: String,
}

impl Reload {
    /// One that has gone well so far, and changes nothing yet.
    pub fn new(at: Timestamp, dry_run: bool, generation: u64) -> Self {
        let (added, removed, changed, pending, withdrawn, log_level, warnings, error) =
            Default::default();
        let outcome = ReloadOutcome::Applied;
        Self {
            at,
            outcome,
            dry_run,
            generation,
            added,
            removed,
            changed,
            pending,
            withdrawn,
            log_level,
            warnings,
            error,
        }
    }
}
