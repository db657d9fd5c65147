//! The oracle's `hold_down` and `on_change`.

use std::time::Instant;

use felis::{
    config::{HoldDown, Name},
    engine::VipState,
};

/// The best route that a VIP may have.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Level {
    None,
    Lower,
    Normal,
}

/// Every change of a VIP's level since it was last released.
#[derive(Default)]
pub struct Levels(Vec<(Instant, Level)>);

impl Levels {
    /// Takes what the checks allow, and gives what the VIP gets.
    pub fn follow(&mut self, allowed: Level, rule: &HoldDown, now: Instant) -> Level {
        let last = self.0.last().map(|(_, level)| *level);
        let level = match last {
            Some(last) if self.is_held(rule, now) => last.min(allowed),
            _ => allowed,
        };
        if last != Some(level) {
            self.0.push((now, level));
        }
        level
    }

    pub fn is_held(&self, rule: &HoldDown, now: Instant) -> bool {
        let mut until = None;
        let mut relapses = 0;
        let mut has_failed = false;
        let mut recovered_at = None;
        for pair in self.0.windows(2) {
            let [(_, before), (at, after)] = *pair else {
                unreachable!()
            };
            if after > before {
                recovered_at = has_failed.then_some(at);
            } else if until.is_none_or(|until| at >= until) {
                has_failed = true;
                let is_soon = recovered_at
                    .take()
                    .is_some_and(|recovered| at - recovered < rule.max);
                relapses = if is_soon { relapses + 1 } else { 0 };
                if is_soon {
                    until = Some(at + (rule.initial * (1 << (relapses - 1).min(16))).min(rule.max));
                }
            }
        }
        until.is_some_and(|until| now < until)
    }
}

/// The changes whose command has yet to end, oldest first.
#[derive(Default)]
pub struct Changes(Vec<Change>);

struct Change {
    vip: Name,
    states: [VipState; 2],
    is_running: bool,
}

impl Changes {
    pub fn push(&mut self, vip: &Name, states: [VipState; 2]) {
        let is_waiting = |change: &Change| change.vip == *vip && !change.is_running;
        if self.0.iter().filter(|change| is_waiting(change)).count() >= 16 {
            self.0.remove(self.0.iter().position(is_waiting).unwrap());
        }
        self.0.push(Change {
            vip: vip.clone(),
            states,
            is_running: false,
        });
    }

    pub fn rename(&mut self, from: &Name, to: &Name) {
        for change in self.0.iter_mut().filter(|change| change.vip == *from) {
            change.vip = to.clone();
        }
    }

    /// Ends the nth of the commands that run, oldest first.
    pub fn end(&mut self, nth: usize) {
        let mut running = self
            .0
            .iter()
            .enumerate()
            .filter(|(_, change)| change.is_running);
        let (position, _) = running.nth(nth).unwrap();
        self.0.remove(position);
    }

    /// Starts what may start, and gives all that run, oldest first.
    pub fn running(&mut self) -> Vec<[VipState; 2]> {
        for at in 0..self.0.len() {
            let is_busy = self
                .0
                .iter()
                .any(|other| other.is_running && other.vip == self.0[at].vip);
            self.0[at].is_running |= !is_busy;
        }
        self.0
            .iter()
            .filter(|change| change.is_running)
            .map(|change| change.states)
            .collect()
    }
}
