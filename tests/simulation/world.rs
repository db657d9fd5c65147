//! Plays a history. What happens in which order is left to the code that ships.

use std::{
    collections::{BTreeSet, VecDeque},
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use felis::{
    config::{Name, PerFamily, Vips},
    engine::{
        CheckId, Claim, Command, Definitions, Drain, Engine, Measurements, Outcome, Report,
        SavedEngine,
    },
    reconcile::{Plan, Step},
};

use crate::{
    file::{self, File, NAMES, PRIORITY_FILE},
    history::{Event, FileEdit, ProbeEnd},
    node::Node,
    oracle::{Expected, Oracle},
    routing::Routing,
    wire::handed_over,
};

type Verdict = Result<(), String>;

pub struct World {
    now: Instant,
    file: File,
    /// What the file means.
    vips: Vips,
    priority_file_exists: bool,
    /// The last reload's plan, and the steps that it has yet to take.
    plan: Plan,
    steps: VecDeque<Step>,
    engine: Engine,
    node: Node,
    routing: Routing,
    oracle: Oracle,
    stopped_checks: Vec<CheckId>,
}

fn ensure(holds: bool, complaint: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(complaint()) }
}

impl World {
    pub fn new() -> Self {
        let now = Instant::now();
        Self {
            now,
            file: File::default(),
            vips: Vips::new(),
            priority_file_exists: false,
            plan: Plan::default(),
            steps: VecDeque::new(),
            engine: Engine::default(),
            node: Node::default(),
            routing: Routing::new(now),
            oracle: Oracle::default(),
            stopped_checks: Vec::new(),
        }
    }

    /// Plays the events, mends everything, and sees that the routers end up with what is wanted.
    pub fn play(mut self, events: &[Event]) -> Verdict {
        let verdict = self.play_to_the_end(events);
        if self.oracle.has_met_circle {
            Ok(())
        } else {
            verdict
        }
    }

    fn play_to_the_end(&mut self, events: &[Event]) -> Verdict {
        for event in events {
            self.happen(event)?;
        }

        self.take_steps(usize::MAX)?;
        self.happen(&Event::LookForPriorityFile)?;
        self.routing.mend();
        for _ in 0..200 {
            self.happen(&Event::Wait { milliseconds: 200 })?;
            if self.routing.is_established() {
                return self.routing.ensure_routers_hold(&self.node.routes);
            }
        }
        Err("a session never came back".into())
    }

    fn happen(&mut self, event: &Event) -> Verdict {
        match *event {
            Event::Results(ref ends) => return self.collect(ends),
            Event::Reload {
                ref edits,
                batch,
                steps,
            } => {
                self.take_steps(usize::MAX)?;
                self.begin_reload(edits, batch);
                self.take_steps(steps)?;
            }
            Event::NextStep => self.take_steps(1)?,
            Event::Drain { vip, withdraw } => {
                self.drain(vip.map(|vip| NAMES[vip].into()), withdraw);
            }
            Event::PriorityFile { exists } => self.priority_file_exists = exists,
            Event::MissingDefaultRoutes(missing) => {
                let missing = PerFamily::from_fn(|family| missing[family as usize]);
                self.oracle.lacks_default_route = missing;
                self.engine
                    .handle(Command::MissingDefaultRoutes(missing), self.now);
            }
            Event::LookForPriorityFile => self.look_for_priority_file(),
            Event::HookEnds(nth) => self.end_hook(nth),
            Event::Flaps { nth, times } => return self.flap(nth, times),
            Event::Reset { router } => self.routing.reset(router, self.now),
            Event::Throttle { router, bytes } => self.routing.links[router].bytes_at_a_time = bytes,
            Event::Cut(is_cut) => self.routing.bfd_is_cut = is_cut,
            Event::TakeOver => self.take_over()?,
            Event::Wait { milliseconds } => {
                self.now += Duration::from_millis(milliseconds);
                self.engine.handle(Command::Timeout, self.now);
                let expired = self.oracle.expire_verdicts(self.now);
                return self.settle(1 + expired);
            }
        }
        self.settle(1)
    }

    /// Saves and restores the engine. The oracle is not told, so all must go on as if nothing had
    /// happened.
    fn take_over(&mut self) -> Verdict {
        self.take_steps(usize::MAX)?;
        let definitions = Definitions {
            latest: &self.vips,
            governing: &self.oracle.governing(),
            targets: &[].into(),
        };
        let restored = handed_over(&SavedEngine::of(&self.engine)).restore(&definitions);
        self.engine = restored.map_err(|error| format!("{error:#}"))?;
        self.routing.take_over(self.now);

        for claim in mem::take(&mut self.node).claims {
            if let Claim::Address(_, address) = claim {
                self.node.addresses.insert(address);
            }
        }
        self.node.switch_table(&self.vips);
        self.engine.handle(Command::Timeout, self.now);
        self.engine.carry_out(&mut self.node);

        let mut resumed: Vec<_> = self.node.started.drain(..).map(|check| check.id).collect();
        resumed.sort();
        ensure(resumed == self.oracle.running_checks(), || {
            "the successor runs other checks".into()
        })
    }

    fn collect(&mut self, ends: &[ProbeEnd]) -> Verdict {
        let running = self.oracle.running_checks();
        for &ProbeEnd {
            nth,
            outcome,
            is_late,
        } in ends
        {
            let checks = if is_late {
                &self.stopped_checks
            } else {
                &running
            };
            let Some(&check) = checks.iter().cycle().nth(nth) else {
                continue;
            };
            let report = Report {
                outcome,
                detail: "".into(),
                finished_at: self.now,
                took: Duration::ZERO,
                measurements: Measurements::default(),
            };
            self.engine
                .handle(Command::Report { check, report }, self.now);
            self.oracle.hear(check, outcome, self.now);
            self.oracle.conclude(self.now);
        }
        self.settle(ends.len())
    }

    fn flap(&mut self, nth: usize, times: usize) -> Verdict {
        // Twice is enough for any `rise` or `fall`.
        for outcome in [Outcome::Fail, Outcome::Fail, Outcome::Pass, Outcome::Pass].repeat(times) {
            self.collect(&[ProbeEnd {
                nth,
                outcome,
                is_late: false,
            }])?;
        }
        Ok(())
    }

    fn end_hook(&mut self, nth: usize) {
        if let Some(nth) = nth.checked_rem(self.node.jobs.len()) {
            self.oracle.changes.end(nth);
            let job = self.node.jobs.remove(nth).id;
            self.engine
                .handle(Command::HookEnded { job, error: None }, self.now);
        }
    }

    fn drain(&mut self, vip: Option<Name>, withdraw: Option<bool>) {
        self.oracle.drain(vip.clone(), withdraw);
        let drain = withdraw.map(|withdraw| {
            Arc::new(Drain {
                by: None,
                withdraw,
                reason: None,
                since: jiff::Timestamp::UNIX_EPOCH,
            })
        });
        self.engine.handle(Command::Drain { vip, drain }, self.now);
    }

    /// The engine hears only what is news to the watcher.
    fn look_for_priority_file(&mut self) {
        let exists = self.priority_file_exists;
        self.oracle.see_priority_file(exists);
        let is_watched = self
            .node
            .claims
            .contains(&Claim::File(PRIORITY_FILE.into()));
        if is_watched && self.node.told_of_priority_file.replace(exists) != Some(exists) {
            self.engine.handle(
                Command::PriorityFile {
                    path: PRIORITY_FILE.into(),
                    exists,
                },
                self.now,
            );
        }
    }

    fn begin_reload(&mut self, edits: &[FileEdit], batch: usize) {
        for edit in edits {
            edit.apply(&mut self.file);
        }
        let old = mem::replace(&mut self.vips, file::vips(&self.file));
        self.oracle.expect_reload(&old, &self.vips);

        let mut priority_files = BTreeSet::new();
        if self.priority_file_exists {
            priority_files.insert(PRIORITY_FILE.into());
        }
        self.plan = Plan::between(&old, &self.vips);
        self.steps = self.plan.steps(&priority_files, batch).into();
    }

    fn take_steps(&mut self, most: usize) -> Verdict {
        for _ in 0..most.min(self.steps.len()) {
            let mut commands = 1;
            match self.steps.pop_front().unwrap() {
                Step::Edit(edits) => {
                    commands = edits.len();
                    for edit in edits {
                        self.oracle.follow(&edit)?;
                        self.oracle.conclude(self.now);
                        self.engine.handle(Command::Edit(edit), self.now);
                    }
                }
                Step::SwitchTable => self.node.switch_table(&self.vips),
                Step::AddAddresses => {
                    let managed = self
                        .plan
                        .definitions()
                        .filter(|vip| vip.managed_on.is_some());
                    self.node.addresses = managed
                        .flat_map(|vip| vip.prefixes.iter())
                        .map(ipnet::IpNet::addr)
                        .collect();
                }
            }
            self.settle(commands)?;
        }

        ensure(
            !self.steps.is_empty() || self.oracle.has_loaded(&self.vips),
            || "the reload has ended, and the VIPs are not those of the file".into(),
        )
    }

    /// Has the engine act, and judges the result. `commands` is how many could have changed one
    /// route.
    fn settle(&mut self, commands: usize) -> Verdict {
        self.engine.carry_out(&mut self.node);
        if let Some(complaint) = self.node.complaint.take() {
            return Err(complaint);
        }

        self.node.jobs.sort_by_key(|job| job.id);
        let changed = mem::take(&mut self.node.changed_routes);
        for prefix in &changed {
            let count = changed.iter().filter(|other| *other == prefix).count();
            ensure(count <= commands, || format!("{prefix} flapped"))?;
            self.routing
                .set_route(*prefix, self.node.routes.get(prefix).cloned());
        }

        for started in mem::take(&mut self.node.started) {
            self.oracle.start(started, self.now);
        }
        let expected = self.oracle.conclude(self.now);
        for check in mem::take(&mut self.node.stopped) {
            self.oracle.stop(check);
            self.stopped_checks.push(check);
        }
        self.compare(&expected)?;
        self.routing.exchange(self.now)
    }

    fn compare(&self, expected: &Expected) -> Verdict {
        for (prefix, route) in &self.node.routes {
            ensure(expected.routes.get(prefix) == Some(route), || {
                format!("{prefix} has a route that it has not earned")
            })?;
        }
        for prefix in expected.routes.keys() {
            ensure(self.node.routes.contains_key(prefix), || {
                format!("{prefix} lacks the route that it should have")
            })?;
        }
        for (prefix, dropping) in &expected.dropping {
            ensure(self.node.filter.get(prefix) == Some(dropping), || {
                format!("{prefix} should have dropping {dropping}")
            })?;
        }

        ensure(
            self.oracle.running_checks().len() == expected.checks,
            || format!("{} checks should run", expected.checks),
        )?;
        let jobs = self.node.jobs.iter().map(|job| [job.from, job.to]);
        ensure(jobs.eq(expected.jobs.iter().copied()), || {
            format!("the commands that run should be for {:?}", expected.jobs)
        })?;
        ensure(self.node.claims == expected.claims, || {
            format!("the claims should be {:?}", expected.claims)
        })?;
        ensure(self.node.published == expected.names, || {
            format!("readers should see {:?}", expected.names)
        })?;
        ensure(
            self.engine.next_timeout().is_none_or(|at| at > self.now),
            || "the engine has an overdue timer".into(),
        )
    }
}
