//! Spans, from what the daemon has noted.
//!
//! ```text
//! check ─► verdict ─┬─► filter     for each prefix
//!                   └─► UPDATE     for each neighbor
//! ```

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    time::{Duration, Instant},
};

use ipnet::IpNet;
use opentelemetry_proto::tonic::{
    collector::trace::v1::ExportTraceServiceRequest,
    common::v1::KeyValue,
    resource::v1::Resource,
    trace::v1::{ResourceSpans, ScopeSpans, Span, Status, span::SpanKind, status::StatusCode},
};

use super::message::{self, Clock, Request, attribute};
use crate::{
    config::{Family, Name},
    engine::Outcome,
    routing::RecipientCounter,
    status::{
        telemetry::{
            Activity, EngineTurn, FilterChange, Telemetry, TracedResult, TracedTransition,
        },
        view,
    },
    text,
};

/// How long a verdict's UPDATEs and changes of the filter are waited for.
const SPAN_TIMEOUT: Duration = Duration::from_mins(1);

#[derive(Clone, Copy)]
struct SpanId {
    trace: [u8; 16],
    span: [u8; 8],
}

#[derive(Clone)]
struct VerdictSpan {
    id: SpanId,
    vip: Name,
    at: Instant,
}

struct AwaitedUpdate {
    verdict: VerdictSpan,
    neighbor: Name,
    version: u64,
}

/// For each neighbor, the latest versions of the routes that its session has written, and when.
#[derive(Default)]
pub struct WrittenVersions(BTreeMap<Name, VecDeque<(u64, Instant)>>);

impl WrittenVersions {
    pub fn note(&mut self, neighbor: &Name, version: u64) {
        const KEPT: usize = 256;
        let versions = self.0.entry(neighbor.clone()).or_default();
        if versions.back().is_none_or(|(last, _)| *last < version) {
            versions.push_back((version, Instant::now()));
        }
        if versions.len() > KEPT {
            versions.pop_front();
        }
    }

    fn time_of(&self, update: &AwaitedUpdate) -> Option<Instant> {
        let mut versions = self.0.get(&update.neighbor)?.iter();
        Some(versions.find(|(version, _)| *version >= update.version)?.1)
    }
}

pub struct SpanMaker {
    clock: Clock,
    finished: Vec<Span>,
    pub dropped: u64,
    /// The latest verdict of each prefix. The filter closes only when the withdrawal has been
    /// written.
    verdicts: HashMap<IpNet, VerdictSpan>,
    updates: Vec<AwaitedUpdate>,
}

impl SpanMaker {
    pub fn new() -> Self {
        Self {
            clock: Clock::now(),
            finished: Vec::new(),
            dropped: 0,
            verdicts: HashMap::new(),
            updates: Vec::new(),
        }
    }

    /// Returns the spans that have ended.
    pub fn make(
        &mut self,
        activities: Vec<Activity>,
        recipients: &RecipientCounter,
        written_versions: &WrittenVersions,
    ) -> Vec<Span> {
        self.clock = Clock::now();
        for activity in activities {
            match activity {
                Activity::Turn(turn) => self.add_turn(&turn, recipients),
                Activity::Reload {
                    name,
                    started,
                    ended,
                    report,
                } => self.add_reload(name, [started, ended], &report),
            }
        }
        for update in std::mem::take(&mut self.updates) {
            match written_versions.time_of(&update) {
                None if update.verdict.at.elapsed() < SPAN_TIMEOUT => self.updates.push(update),
                written => self.add_update(&update, written),
            }
        }
        self.verdicts
            .retain(|_, verdict| verdict.at.elapsed() < SPAN_TIMEOUT);
        std::mem::take(&mut self.finished)
    }

    fn add_turn(&mut self, turn: &EngineTurn, recipients: &RecipientCounter) {
        let results = turn.results.iter();
        let checks: HashMap<_, _> = results
            .map(|result| (result.id, self.add_check(result)))
            .collect();
        for transition in &turn.transitions {
            let cause = transition
                .cause
                .and_then(|check| checks.get(&check))
                .copied();
            self.add_verdict(transition, cause, turn, recipients);
        }
        for change in &turn.filter_changes {
            self.add_filter(change);
        }
    }

    fn add_check(&mut self, result: &TracedResult) -> SpanId {
        let TracedResult { check, report, .. } = result;
        let mut attributes = vec![
            attribute("check", &*check.name),
            attribute("type", check.spec.kind().as_str()),
            attribute("result", report.outcome.as_str()),
            attribute("detail", &*report.detail),
        ];
        attributes.extend(result.vip.as_deref().map(|vip| attribute("vip", vip)));
        let started = report
            .finished_at
            .checked_sub(report.took)
            .unwrap_or(report.finished_at);
        let error = (report.outcome != Outcome::Pass).then_some(&*report.detail);
        self.add(
            "check",
            None,
            [started, report.finished_at],
            attributes,
            error,
        )
    }

    fn add_verdict(
        &mut self,
        transition: &TracedTransition,
        cause: Option<SpanId>,
        turn: &EngineTurn,
        recipients: &RecipientCounter,
    ) {
        let attributes = vec![
            attribute("vip", &*transition.vip),
            attribute("from", transition.from.as_str()),
            attribute("to", transition.to.as_str()),
            attribute("reason", &*transition.reason),
        ];
        let verdict = VerdictSpan {
            id: self.add(
                "verdict",
                cause,
                [turn.started, turn.ended],
                attributes,
                None,
            ),
            vip: transition.vip.clone(),
            at: turn.started,
        };
        let Some(vip) = &transition.definition else {
            return;
        };
        self.verdicts
            .extend(vip.prefixes.iter().map(|prefix| (*prefix, verdict.clone())));

        for session in &recipients.sessions {
            let carries = |prefix| session.carries(Family::of(prefix));
            if !vip.policy.routes.are_for(&session.neighbor) || !vip.prefixes.iter().any(carries) {
                continue;
            }
            if self.updates.len() >= Telemetry::MAX_SPANS {
                self.dropped += 1;
                continue;
            }
            self.updates.push(AwaitedUpdate {
                verdict: verdict.clone(),
                neighbor: session.neighbor.clone(),
                version: turn.routes_version,
            });
        }
    }

    fn add_filter(&mut self, change: &FilterChange) {
        let Some(verdict) = self.verdicts.get(&change.prefix) else {
            return;
        };
        let attributes = vec![
            attribute("vip", &*verdict.vip),
            attribute("prefix", change.prefix.to_string()),
            attribute("action", if change.is_dropping { "drop" } else { "pass" }),
        ];
        self.add(
            "filter",
            Some(verdict.id),
            [verdict.at, change.at],
            attributes,
            None,
        );
    }

    fn add_update(&mut self, update: &AwaitedUpdate, written: Option<Instant>) {
        let VerdictSpan { id, vip, at } = &update.verdict;
        let attributes = vec![
            attribute("vip", &**vip),
            attribute("neighbor", &*update.neighbor),
        ];
        let error = written
            .is_none()
            .then_some("the session has not written it");
        self.add(
            "UPDATE",
            Some(*id),
            [*at, written.unwrap_or_else(Instant::now)],
            attributes,
            error,
        );
    }

    fn add_reload(&mut self, name: &str, times: [Instant; 2], report: &view::Reload) {
        let attributes = vec![
            attribute("outcome", report.outcome.as_str()),
            attribute("generation", report.generation.to_string()),
            attribute("added", text::some_of(&report.added)),
            attribute("removed", text::some_of(&report.removed)),
            attribute("changed", text::some_of(&report.changed)),
        ];
        self.add(name, None, times, attributes, report.error.as_deref());
    }

    fn add(
        &mut self,
        name: &str,
        parent: Option<SpanId>,
        [started, ended]: [Instant; 2],
        attributes: Vec<KeyValue>,
        error: Option<&str>,
    ) -> SpanId {
        let id = SpanId {
            trace: parent.map_or_else(|| fastrand::u128(1..).to_ne_bytes(), |parent| parent.trace),
            span: fastrand::u64(1..).to_ne_bytes(),
        };
        self.finished.push(Span {
            trace_id: id.trace.into(),
            span_id: id.span.into(),
            parent_span_id: parent.map(|parent| parent.span.into()).unwrap_or_default(),
            name: name.into(),
            kind: SpanKind::Internal.into(),
            start_time_unix_nano: self.clock.nanoseconds(started),
            end_time_unix_nano: self.clock.nanoseconds(ended.max(started)),
            attributes,
            status: error.map(|message| Status {
                message: message.into(),
                code: StatusCode::Error.into(),
            }),
            ..Span::default()
        });
        id
    }
}

pub fn request(spans: &[Span], resource: &Resource) -> Request {
    let request = ExportTraceServiceRequest {
        resource_spans: vec![ResourceSpans {
            resource: Some(resource.clone()),
            scope_spans: vec![ScopeSpans {
                scope: Some(message::scope()),
                spans: spans.to_vec(),
                ..ScopeSpans::default()
            }],
            ..ResourceSpans::default()
        }],
    };
    Request::new(&request, spans.len())
}
