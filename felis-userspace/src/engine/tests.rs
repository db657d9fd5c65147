//! The cases that the simulation does not reach. That holds the engine against the rest of the manual.

use std::time::Duration;

use super::*;
use crate::config::tests::with_vips;

struct Bench {
    engine: Engine,
    now: Instant,
}

impl Bench {
    /// One VIP, `v`, with these keys.
    fn new(keys: &str) -> Self {
        let mut bench = Self {
            engine: Engine::new(Drains::default()),
            now: Instant::now(),
        };
        bench.put(keys);
        bench
    }

    fn put(&mut self, keys: &str) -> Vec<Effect> {
        let vip = with_vips(&format!("[{{ name: v, {keys} }}]")).vips["v"].clone();
        self.engine.handle_edit(Edit::Put(vip), self.now);
        self.engine.take_effects()
    }

    /// Checks are numbered from 1 as they start, in order of name.
    fn report(&mut self, check: u64, outcome: Outcome) -> VipState {
        let report = Report {
            outcome,
            detail: "detail".into(),
            took: Duration::ZERO,
            measurements: Measurements::default(),
        };
        self.engine
            .handle_report(&"v".into(), CheckId(check), report, self.now);
        self.vip().state
    }

    fn vip(&self) -> &VipStatus {
        self.engine.vip("v").unwrap()
    }
}

const WITHDRAWN_ON_FAILURE: &str = "prefix: 198.51.100.1, policy: { fail_action: withdraw }";

#[test]
fn only_results_in_a_row_count() {
    use Outcome::{Fail, Pass, Unmade};
    let mut bench = Bench::new(&format!(
        "{WITHDRAWN_ON_FAILURE}, check: {{ type: always, rise: 2, fall: 2 }}"
    ));
    let states = [Pass, Fail, Pass, Unmade, Pass, Fail, Pass, Fail, Fail]
        .map(|outcome| bench.report(1, outcome) as u8);
    assert_eq!(states, [0, 0, 0, 0, 1, 1, 1, 1, 0]);
}

#[test]
fn a_negated_check_must_have_a_verdict_of_its_targets_own() {
    let checks =
        "checks: [{ type: always, name: maintenance, fall: 1 }], checks_policy: '!maintenance'";
    let mut bench = Bench::new(&format!("{WITHDRAWN_ON_FAILURE}, {checks}"));
    assert_eq!(bench.vip().reason(), "check maintenance has no result yet");
    assert_eq!(bench.report(1, Outcome::NoAddress), VipState::Withdrawn);
    assert_eq!(bench.report(1, Outcome::Fail), VipState::Announced);
    assert_eq!(bench.report(1, Outcome::Pass), VipState::Withdrawn);
    assert_eq!(bench.vip().reason(), "check maintenance is healthy: detail");
}

#[test]
fn a_verdict_outlives_its_evidence_by_thirty_seconds() {
    let mut bench = Bench::new(&format!(
        "{WITHDRAWN_ON_FAILURE}, check: {{ type: always, fall: 1 }}"
    ));
    bench.report(1, Outcome::Pass);
    bench.now += Duration::from_secs(29);
    assert_eq!(bench.report(1, Outcome::Unmade), VipState::Announced);
    bench.now += Duration::from_secs(1);
    assert_eq!(bench.report(1, Outcome::Unmade), VipState::Withdrawn);
    assert_eq!(bench.vip().health, Health::Unknown);
    assert_eq!(bench.report(1, Outcome::Pass), VipState::Announced);
}

#[test]
fn stopping_withdraws_and_leaves_the_filter_open() {
    let mut bench = Bench::new(&format!(
        "{WITHDRAWN_ON_FAILURE}, check: {{ type: always }}"
    ));
    bench.report(1, Outcome::Pass);
    bench.engine.take_effects();
    bench.engine.handle_stop(bench.now);
    assert_eq!(bench.report(1, Outcome::Pass), VipState::Withdrawn);
    let effects = bench.engine.take_effects();
    assert!(
        matches!(
            effects[..],
            [
                Effect::Route(_, None),
                Effect::Transition { .. },
                Effect::Touched(_),
                Effect::Stop(_)
            ]
        ),
        "{effects:?}"
    );
}

#[test]
fn a_managed_address_stays_while_the_checks_that_need_it_govern() {
    let keys = |prefixes| {
        format!("prefixes: [{prefixes}], manage_address: true, check: {{ type: always }}")
    };
    let released = |effects: Vec<Effect>| {
        effects
            .into_iter()
            .filter(|effect| matches!(effect, Effect::Release(_)))
            .count()
    };
    let mut bench = Bench::new(&keys("198.51.100.1, 198.51.100.2"));
    bench.report(1, Outcome::Pass);
    assert_eq!(released(bench.put(&keys("198.51.100.2"))), 0);
    assert_eq!(bench.report(2, Outcome::Pass), VipState::Announced);
    assert_eq!(released(bench.engine.take_effects()), 1);
    bench
        .engine
        .handle_edit(Edit::Remove("v".into()), bench.now);
    assert_eq!(released(bench.engine.take_effects()), 1);
}

#[test]
fn only_checks_that_will_start_are_counted_as_new() {
    let file = |med, rise| {
        let policy = format!(
            "{{ name: a, prefix: 198.51.100.1, check: {{ type: always }}, policy: {{ announce: {{ med: {med} }} }} }}"
        );
        with_vips(&format!("[{policy}, {{ name: b, prefix: 198.51.100.2, check: {{ type: always, rise: {rise} }} }}]"))
            .vips
    };
    assert_eq!(
        [BTreeMap::new(), file(1, 1)].map(|old| Plan::between(&old, &file(2, 2)).new_checks()),
        [2, 1]
    );
}

#[test]
fn an_event_touches_only_its_own_vip() {
    let vip = |n| {
        format!(
            "{{ name: v{n}, prefix: 198.51.100.{n}, check: {{ type: always }}, policy: {{ lower_priority_file: /f{n} }} }}"
        )
    };
    let mut engine = Engine::new(Drains::default());
    let now = Instant::now();
    let vips = with_vips(&format!("[{}, {}]", vip(1), vip(2))).vips;
    for vip in vips.into_values() {
        engine.handle_edit(Edit::Put(vip), now);
    }
    engine.take_effects();
    engine.handle_file("/f2".as_ref(), true, now);
    engine.handle_timeout(now);
    assert_eq!(engine.take_effects(), [Effect::Touched("v2".into())]);
}
