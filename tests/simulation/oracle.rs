//! The rules of the manual, written again as plainly as possible: it keeps every result and works all out afresh.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant},
};

use felis::{
    config::{Check, Expression, FailAction, Name, Route, Vip},
    engine::CheckId,
};
use ipnet::IpNet;

pub struct Running {
    pub vip: Name,
    check: Arc<Check>,
    /// Each with the step at which it came. `None` is the deadline of a check in shadow.
    results: Vec<(usize, Option<bool>)>,
    started: Instant,
}

struct Member {
    joined: usize,
    earned: bool,
    /// It came with a definition that is still in shadow.
    waits: bool,
    withdrawn_at: Option<Instant>,
    route: Option<Arc<Route>>,
}

struct Model {
    governing: Arc<Vip>,
    latest: Arc<Vip>,
    members: BTreeMap<IpNet, Member>,
}

#[derive(Default)]
pub struct Oracle {
    pub running: BTreeMap<CheckId, Running>,
    /// Whether each lock withdraws. `None` is the node's.
    pub drains: BTreeMap<Option<Name>, bool>,
    vips: BTreeMap<Name, Model>,
    step: usize,
}

/// A prefix's route, and whether its packets are dropped.
pub type Expected = BTreeMap<IpNet, (Option<Arc<Route>>, bool)>;

impl Running {
    fn health(&self, since: usize) -> Option<bool> {
        let results: Vec<_> = self
            .results
            .iter()
            .filter(|(step, _)| *step >= since)
            .map(|(_, result)| *result)
            .collect();
        (0..=results.len()).rev().find_map(|end| {
            let real = results[..end].iter().flatten();
            let streak = |value, length| {
                real.clone()
                    .rev()
                    .take_while(|result| **result == value)
                    .count()
                    >= length as usize
            };
            match results[..end].last()? {
                None => Some(false),
                Some(true) => streak(true, self.check.rise).then_some(true),
                Some(false) => streak(false, self.check.fall).then_some(false),
            }
        })
    }
}

fn find<'a>(
    running: &'a BTreeMap<CheckId, Running>,
    vip: &Vip,
    check: &Check,
) -> Option<&'a Running> {
    running
        .values()
        .find(|run| run.vip == vip.name && *run.check == *check)
}

fn verdict(running: &BTreeMap<CheckId, Running>, vip: &Vip, since: usize) -> Option<bool> {
    let healths: Vec<_> = vip
        .checks
        .iter()
        .map(|check| find(running, vip, check)?.health(since))
        .collect();
    let decisive = matches!(vip.checks_policy, Expression::Any(_));
    if healths.contains(&Some(decisive)) {
        Some(decisive)
    } else {
        (!healths.contains(&None)).then_some(!decisive)
    }
}

impl Oracle {
    pub fn start(&mut self, id: CheckId, vip: Name, check: Arc<Check>, now: Instant) {
        self.running.insert(
            id,
            Running {
                vip,
                check,
                results: Vec::new(),
                started: now,
            },
        );
    }

    pub fn result(&mut self, id: CheckId, passes: bool) {
        for run in self.running.get_mut(&id).into_iter() {
            run.results.push((self.step, Some(passes)));
        }
    }

    pub fn reload(&mut self, file: &BTreeMap<Name, Arc<Vip>>) {
        self.vips.retain(|name, _| file.contains_key(name));
        for (name, vip) in file {
            let new = || Model {
                governing: vip.clone(),
                latest: vip.clone(),
                members: BTreeMap::new(),
            };
            let model = self.vips.entry(name.clone()).or_insert_with(new);
            model.latest = vip.clone();
            model
                .members
                .retain(|prefix, _| vip.prefixes.contains(prefix));
            for prefix in vip.prefixes.iter() {
                let member = Member {
                    joined: self.step,
                    earned: false,
                    waits: true,
                    withdrawn_at: None,
                    route: None,
                };
                model.members.entry(*prefix).or_insert(member);
            }
        }
    }

    /// Ends a step. Returns what should be so, and how many checks should be running.
    pub fn conclude(&mut self, now: Instant) -> (Expected, usize) {
        self.step += 1;
        let mut expected = Expected::new();
        let mut checks = 0;
        for (name, model) in &mut self.vips {
            checks += model.switch(&mut self.running, self.step, now);
            let vip = &model.governing;
            let running = &self.running;
            let healthy = verdict(running, vip, 0) == Some(true);
            let drain = self
                .drains
                .get(&None)
                .copied()
                .max(self.drains.get(&Some(name.clone())).copied());
            let route = match drain {
                Some(true) => None,
                _ if !healthy && vip.policy.fail_action == FailAction::Withdraw => None,
                Some(false) => Some(&vip.policy.drained),
                None => Some(if healthy {
                    &vip.policy.normal
                } else {
                    &vip.policy.lower
                }),
            };
            for (prefix, member) in &mut model.members {
                member.earned |=
                    healthy && !member.waits && verdict(running, vip, member.joined) == Some(true);
                let before =
                    std::mem::replace(&mut member.route, route.filter(|_| member.earned).cloned());
                if before.is_some() && member.route.is_none() {
                    member.withdrawn_at = Some(now);
                }
                let is_due = |delay| member.withdrawn_at.is_none_or(|at| now >= at + delay);
                expected.insert(
                    *prefix,
                    (
                        member.route.clone(),
                        member.route.is_none() && vip.policy.drop_after.is_some_and(is_due),
                    ),
                );
            }
        }
        (expected, checks)
    }
}

impl Model {
    /// Lets the latest definition govern if its time has come. Returns how many checks the VIP then needs.
    fn switch(
        &mut self,
        running: &mut BTreeMap<CheckId, Running>,
        step: usize,
        now: Instant,
    ) -> usize {
        let new: Vec<_> = self
            .latest
            .checks
            .iter()
            .filter(|check| !self.governing.checks.contains(check))
            .collect();
        for run in running
            .values_mut()
            .filter(|run| run.vip == self.latest.name && new.contains(&&run.check))
        {
            let patience = Duration::from_secs(4) * run.check.rise.max(run.check.fall);
            if run.health(0).is_none() && now >= run.started + patience {
                run.results.push((step, None));
            }
        }
        let healths: Vec<_> = new
            .iter()
            .map(|check| find(running, &self.latest, check).and_then(|run| run.health(0)))
            .collect();
        if healths.contains(&None)
            && !(healths.contains(&Some(false)) && verdict(running, &self.latest, 0) == Some(false))
        {
            return self.governing.checks.len() + new.len();
        }
        self.governing = self.latest.clone();
        for member in self.members.values_mut() {
            member.waits = false;
        }
        self.governing.checks.len()
    }
}
