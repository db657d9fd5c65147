//! What the daemon notes for the OpenTelemetry exporter, and what that says of itself. Nothing is
//! noted unless spans are exported.

use std::{
    collections::BTreeMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicBool, Ordering},
    },
    time::Instant,
};

use ipnet::IpNet;

use super::{exposition::Exposition, view};
use crate::{
    config::{Check, Name, Signal, Vip},
    engine::{CheckId, Report, VipState},
    sync::{BoundedQueue, lock},
};

pub struct Telemetry {
    pub is_tracing: AtomicBool,
    pub activities: BoundedQueue<Activity>,
    /// The state of each signal that is exported.
    pub exports: Mutex<BTreeMap<Signal, ExportStatus>>,
}

pub struct ExportStatus {
    started: Instant,
    /// How the last request ended. `None` before the first.
    pub outcome: Option<Result<(), String>>,
    pub dropped: u64,
}

impl Default for ExportStatus {
    fn default() -> Self {
        Self {
            started: Instant::now(),
            outcome: None,
            dropped: 0,
        }
    }
}

pub enum Activity {
    Turn(EngineTurn),
    /// A reload or a take-over.
    Reload {
        name: &'static str,
        started: Instant,
        ended: Instant,
        report: Box<view::Reload>,
    },
}

/// What the engine has taken in and done in one go.
pub struct EngineTurn {
    pub started: Instant,
    pub ended: Instant,
    pub results: Vec<TracedResult>,
    pub transitions: Vec<TracedTransition>,
    pub filter_changes: Vec<FilterChange>,
    /// The version of the wanted routes that has its changes.
    pub routes_version: u64,
}

pub struct TracedResult {
    pub id: CheckId,
    /// The check's VIP. `None` for a top-level check.
    pub vip: Option<Name>,
    pub check: Arc<Check>,
    pub report: Report,
}

pub struct TracedTransition {
    pub vip: Name,
    /// The VIP's definition. `None` if it has been removed.
    pub definition: Option<Arc<Vip>>,
    pub from: VipState,
    pub to: VipState,
    pub reason: Arc<str>,
    /// The result that has brought it about, if one has.
    pub cause: Option<CheckId>,
}

pub struct FilterChange {
    pub prefix: IpNet,
    pub is_dropping: bool,
    pub at: Instant,
}

impl Default for Telemetry {
    fn default() -> Self {
        Self {
            is_tracing: AtomicBool::new(false),
            activities: BoundedQueue::new(Self::MAX_SPANS),
            exports: Mutex::default(),
        }
    }
}

impl Telemetry {
    /// The most spans that may wait for the exporter.
    pub const MAX_SPANS: usize = 8192;

    pub fn is_tracing(&self) -> bool {
        self.is_tracing.load(Ordering::Relaxed)
    }

    pub fn note_reload(&self, name: &'static str, started: Instant, report: &view::Reload) {
        if self.is_tracing() {
            let reload = Activity::Reload {
                name,
                started,
                ended: Instant::now(),
                report: Box::new(report.clone()),
            };
            self.activities.push(reload, 1);
        }
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let exports = lock(&self.exports);
        let warnings = exports.iter().filter_map(|(signal, status)| {
            let error = status.outcome.as_ref()?.as_ref().err()?;
            Some(format!("cannot export {}: {error}", signal.as_str()))
        });
        warnings.collect()
    }

    pub(super) fn write_metrics(&self, page: &mut Exposition) {
        let exports = lock(&self.exports);
        let mut family = page.gauge("otel_up", "Whether the collector took the last request.");
        for (signal, status) in &*exports {
            if let Some(outcome) = &status.outcome {
                family.add(&[("signal", signal.as_str())], outcome.is_ok());
            }
        }
        let mut family = page.counter(
            "otel_dropped_total",
            "Spans, points and lines that were not exported.",
        );
        for (signal, status) in &*exports {
            family
                .since(status.started)
                .add(&[("signal", signal.as_str())], status.dropped as f64);
        }
    }
}
