//! Notes what the engine does in one turn, for spans. The exporter's thread makes those.

use std::{collections::HashSet, time::Instant};

use ipnet::IpNet;

use crate::{
    engine::{CheckId, Engine, Health, Notice, Report},
    status::telemetry::{
        Activity, EngineTurn, FilterChange, Telemetry, TracedResult, TracedTransition,
    },
};

/// Of the results that change nothing, one in this many is kept.
const SAMPLING: u32 = 100;
/// The most spans of each kind in one turn. A drain of the whole node is one turn.
const MAX_SPANS_PER_TURN: usize = Telemetry::MAX_SPANS / 4;

#[derive(Default)]
pub struct TurnRecorder {
    /// The turn so far. `None` unless spans are exported.
    turn: Option<EngineTurn>,
    /// The results that have changed their check's health.
    decisive: HashSet<CheckId>,
    skipped: u64,
}

impl TurnRecorder {
    pub fn begin(&mut self, telemetry: &Telemetry) {
        self.turn = telemetry.is_tracing().then(|| {
            let now = Instant::now();
            EngineTurn {
                started: now,
                ended: now,
                results: Vec::new(),
                transitions: Vec::new(),
                filter_changes: Vec::new(),
                routes_version: 0,
            }
        });
    }

    /// Has `count` give a result to the engine.
    pub fn result(
        &mut self,
        id: CheckId,
        report: Report,
        engine: &mut Engine,
        count: impl FnOnce(&mut Engine, Report),
    ) {
        let Some(turn) = &mut self.turn else {
            return count(engine, report);
        };
        let health = |engine: &Engine| -> Option<Health> { Some(engine.run_of(id)?.streak.health) };
        let before = health(engine);
        count(engine, report.clone());

        let is_decisive = health(engine) != before;
        if !is_decisive && fastrand::u32(..SAMPLING) != 0 {
            return;
        }
        let Some(run) = engine.run_of(id) else {
            return;
        };
        if is_decisive {
            self.decisive.insert(id);
        }
        let result = TracedResult {
            id,
            vip: engine.owner_of(id).cloned(),
            check: run.check.clone(),
            report,
        };
        add(&mut turn.results, result, &mut self.skipped);
    }

    pub fn notice(&mut self, notice: &Notice) {
        if let (
            Some(turn),
            Notice::Transition {
                vip,
                from,
                to,
                reason,
            },
        ) = (&mut self.turn, notice)
        {
            let transition = TracedTransition {
                vip: vip.clone(),
                definition: None,
                from: *from,
                to: *to,
                reason: reason.clone(),
                cause: None,
            };
            add(&mut turn.transitions, transition, &mut self.skipped);
        }
    }

    pub fn filter(&mut self, prefix: IpNet, is_dropping: bool) {
        if let Some(turn) = &mut self.turn {
            let change = FilterChange {
                prefix,
                is_dropping,
                at: Instant::now(),
            };
            add(&mut turn.filter_changes, change, &mut self.skipped);
        }
    }

    pub fn end(&mut self, engine: &Engine, routes_version: u64, telemetry: &Telemetry) {
        let Some(mut turn) = self.turn.take() else {
            return;
        };
        turn.ended = Instant::now();
        turn.routes_version = routes_version;
        for transition in &mut turn.transitions {
            if let Some(vip) = engine.vip(&transition.vip) {
                transition.definition = Some(vip.latest().clone());
                transition.cause = vip
                    .all_runs()
                    .map(|run| run.id)
                    .find(|id| self.decisive.contains(id));
            }
        }
        self.decisive.clear();

        let spans = turn.results.len() + turn.transitions.len() + turn.filter_changes.len();
        if spans > 0 {
            telemetry.activities.push(Activity::Turn(turn), spans);
        }
        telemetry
            .activities
            .count_dropped(std::mem::take(&mut self.skipped));
    }
}

fn add<T>(list: &mut Vec<T>, item: T, skipped: &mut u64) {
    if list.len() < MAX_SPANS_PER_TURN {
        list.push(item);
    } else {
        *skipped += 1;
    }
}
