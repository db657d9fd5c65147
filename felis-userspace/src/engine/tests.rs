//! The cases that the simulation does not reach. That holds the engine against the rest of the
//! manual.

use std::time::{Duration, Instant};

use super::{effect::Effect, *};
use crate::config::{
    Family, PerFamily, Weight,
    tests::{service, service_vip, with_kubernetes, with_vips},
};

struct Bench {
    engine: Engine,
    now: Instant,
}

impl Bench {
    /// One VIP, `v`, with these keys.
    fn new(keys: &str) -> Self {
        let mut bench = Self {
            engine: Engine::default(),
            now: Instant::now(),
        };
        bench.put("v", keys);
        bench
    }

    fn command(&mut self, command: Command) -> Vec<Effect> {
        self.engine.take_effects();
        self.engine.handle(command, self.now);
        self.engine.take_effects()
    }

    fn put(&mut self, name: &str, keys: &str) -> Vec<Effect> {
        let vip = with_vips(&format!("[{{ name: {name}, {keys} }}]")).vips[name].clone();
        self.command(Command::Edit(Edit::Put {
            vip,
            priority_file_exists: false,
        }))
    }

    /// Checks are numbered from 1 as they start, in order of name.
    fn report(&mut self, check: u64, outcome: Outcome) -> Vec<Effect> {
        let report = Report {
            outcome,
            detail: "detail".into(),
            finished_at: self.now,
            took: Duration::ZERO,
            measurements: Measurements::default(),
        };
        self.command(Command::Report {
            check: CheckId(check),
            report,
        })
    }

    fn state_after(&mut self, outcome: Outcome) -> VipState {
        self.report(1, outcome);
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
        .map(|outcome| bench.state_after(outcome) as u8);
    assert_eq!(states, [0, 0, 0, 0, 1, 1, 1, 1, 0]);
}

#[test]
fn negation_needs_a_real_verdict() {
    let checks =
        "checks: [{ type: always, name: maintenance, fall: 1 }], checks_policy: '!maintenance'";
    let mut bench = Bench::new(&format!("{WITHDRAWN_ON_FAILURE}, {checks}"));
    assert_eq!(bench.vip().reason(), "check maintenance has no result yet");
    assert_eq!(bench.state_after(Outcome::NoAddress), VipState::Withdrawn);
    assert_eq!(bench.state_after(Outcome::Fail), VipState::Announced);
    assert_eq!(bench.state_after(Outcome::Pass), VipState::Withdrawn);
    assert_eq!(bench.vip().reason(), "check maintenance is healthy: detail");
}

#[test]
fn a_verdict_outlives_its_evidence_by_thirty_seconds() {
    let mut bench = Bench::new(&format!(
        "{WITHDRAWN_ON_FAILURE}, check: {{ type: always, fall: 1 }}"
    ));
    bench.report(1, Outcome::Pass);
    bench.now += Duration::from_secs(29);
    assert_eq!(bench.state_after(Outcome::Unmade), VipState::Announced);

    bench.now += Duration::from_secs(1);
    assert_eq!(bench.state_after(Outcome::Unmade), VipState::Withdrawn);
    assert_eq!(bench.vip().health, Health::Unknown);
    assert_eq!(bench.state_after(Outcome::Pass), VipState::Announced);
}

#[test]
fn a_verdict_expires_without_any_report() {
    let mut bench = Bench::new(&format!(
        "{WITHDRAWN_ON_FAILURE}, check: {{ type: always }}"
    ));
    let start = bench.now;
    bench.now += Duration::from_secs(10);
    bench.report(1, Outcome::Pass);
    while bench.vip().state == VipState::Announced {
        bench.now = bench.engine.next_timeout().unwrap();
        bench.command(Command::Timeout);
    }
    assert_eq!(bench.now - start, Duration::from_secs(40));
    assert!(bench.vip().reason().contains("no probe has ended for 30s"));
}

#[test]
fn stop_leaves_filter_open() {
    let mut bench = Bench::new(&format!(
        "{WITHDRAWN_ON_FAILURE}, check: {{ type: always }}"
    ));
    bench.report(1, Outcome::Pass);
    let effects = bench.command(Command::Stop);
    assert!(
        matches!(
            effects[..],
            [
                Effect::Route(_, None),
                Effect::Notice(_),
                Effect::Touched(_),
                Effect::Stop(_)
            ]
        ),
        "{effects:?}"
    );
    assert_eq!(bench.report(1, Outcome::Pass), []);
}

#[test]
fn managed_address_outlasts_shadow() {
    let keys = |prefixes| {
        format!("prefixes: [{prefixes}], manage_address: true, check: {{ type: always }}")
    };
    let released = |effects: Vec<Effect>| {
        effects
            .iter()
            .filter(|effect| matches!(effect, Effect::Release(_)))
            .count()
    };
    let mut bench = Bench::new(&keys("198.51.100.1, 198.51.100.2"));
    bench.report(1, Outcome::Pass);

    assert_eq!(released(bench.put("v", &keys("198.51.100.2"))), 0);
    assert_eq!(released(bench.report(2, Outcome::Pass)), 1);
    assert_eq!(bench.vip().state, VipState::Announced);

    let rename = Edit::Rename {
        from: "v".into(),
        to: "w".into(),
    };
    assert_eq!(released(bench.command(Command::Edit(rename))), 0);
    assert_eq!(
        released(bench.command(Command::Edit(Edit::Remove("w".into())))),
        1
    );
}

#[test]
fn stale_priority_file_is_forgotten() {
    let keys = |number| {
        format!(
            "prefix: 198.51.100.{number}, check: {{ type: always }}, policy: \
             {{ lower_priority_file: /f }}"
        )
    };
    let mut bench = Bench::new(&keys(1));
    bench.report(1, Outcome::Pass);

    // The watcher never saw it, and so will never say that it has gone.
    let vip = with_vips(&format!("[{{ name: w, {} }}]", keys(2))).vips["w"].clone();
    bench.command(Command::Edit(Edit::Put {
        vip,
        priority_file_exists: true,
    }));
    bench.report(2, Outcome::Pass);
    assert_eq!(bench.state_after(Outcome::Pass), VipState::Announced);
    assert_eq!(bench.engine.vip("w").unwrap().state, VipState::Announced);
}

#[test]
fn a_command_touches_only_its_own_vip() {
    let keys = |number| {
        format!(
            "prefix: 198.51.100.{number}, check: {{ type: always }}, policy: \
             {{ lower_priority_file: /f{number} }}"
        )
    };
    let mut bench = Bench::new(&keys(1));
    bench.put("w", &keys(2));

    let appearance = Command::PriorityFile {
        path: "/f2".into(),
        exists: true,
    };
    assert_eq!(bench.command(appearance), [Effect::Touched("w".into())]);
    assert_eq!(bench.command(Command::Timeout), []);
}

#[test]
fn repeated_shared_result_is_silent() {
    let vips = (1..=3)
        .map(|number| format!("{{ name: v{number}, prefix: 198.51.100.{number}, check: db }}"));
    let config = with_vips(&format!(
        "[{}]\nchecks: [{{ name: db, type: always }}]",
        vips.collect::<Vec<_>>().join(", ")
    ));
    let mut bench = Bench {
        engine: Engine::default(),
        now: Instant::now(),
    };
    for vip in config.vips.into_values() {
        bench.command(Command::Edit(Edit::Put {
            vip,
            priority_file_exists: false,
        }));
    }

    let routes = bench
        .report(1, Outcome::Pass)
        .into_iter()
        .filter(|effect| matches!(effect, Effect::Route(..)));
    assert_eq!(routes.count(), 3);
    assert_eq!(bench.report(1, Outcome::Pass), [Effect::Probed(CheckId(1))]);
}

#[test]
fn eight_on_change_commands_run_at_a_time() {
    let keys = |number| {
        format!(
            "prefix: 198.51.100.{number}, check: {{ type: always }}, policy: {{ on_change: notify }}"
        )
    };
    let started = |effects: Vec<Effect>| {
        effects
            .iter()
            .filter(|effect| matches!(effect, Effect::RunHook(_)))
            .count()
    };
    let mut bench = Bench::new(&keys(1));
    for number in 2..=10 {
        bench.put(&format!("v{number}"), &keys(number));
    }

    let at_once: usize = (1..=10)
        .map(|check| started(bench.report(check, Outcome::Pass)))
        .sum();
    assert_eq!(at_once, 8);
    assert_eq!(
        started(bench.command(Command::HookEnded {
            job: JobId(3),
            error: None
        })),
        1
    );
}

impl Bench {
    /// The Service `v`, with an address of each family.
    fn of_service(annotation: Option<&str>) -> Self {
        let mut bench = Self {
            engine: Engine::default(),
            now: Instant::now(),
        };
        bench.put_service(annotation);
        bench
    }

    fn put_service(&mut self, annotation: Option<&str>) {
        let spec = service("v", "198.51.100.1 2001:db8:f::1", annotation);
        self.command(Command::Edit(Edit::Put {
            vip: service_vip(&with_kubernetes("", "[]"), &spec)
                .unwrap()
                .into(),
            priority_file_exists: false,
        }));
    }

    fn back(&mut self, endpoints: [Endpoints; 2]) {
        let endpoint_state = EndpointState {
            is_local: true,
            may_share: false,
            targets: None,
            endpoints: PerFamily::from_fn(|family| endpoints[usize::from(family == Family::Ipv6)]),
        };
        self.command(Command::EndpointState {
            vip: "v".into(),
            endpoint_state: Some(endpoint_state),
        });
    }

    /// The prepends of each address's route.
    fn prepends(&self) -> Vec<Option<u8>> {
        let routes = self.vip().groups.iter().map(|group| group.route.as_ref());
        routes
            .map(|route| Some(route?.attributes.prepend))
            .collect()
    }
}

#[test]
fn service_address_follows_its_family() {
    use Endpoints::{None as No, Ready, Terminating, Unreachable};
    let mut bench = Bench::of_service(None);
    assert_eq!(bench.prepends(), [None, None]);
    for (endpoints, state, prepends) in [
        ([Ready, Ready], VipState::Announced, [Some(0), Some(0)]),
        ([Ready, No], VipState::Announced, [Some(0), None]),
        (
            [Terminating, Ready],
            VipState::Announced,
            [Some(6), Some(0)],
        ),
        (
            [Unreachable, Terminating],
            VipState::Pessimized,
            [None, Some(6)],
        ),
        ([No, Unreachable], VipState::Withdrawn, [None, None]),
    ] {
        bench.back(endpoints);
        assert_eq!(
            (bench.vip().state, bench.prepends()),
            (state, prepends.into())
        );

        let definitions = Definitions {
            latest: &[("v".into(), bench.vip().definition.clone())].into(),
            governing: &[].into(),
            targets: &[].into(),
        };
        bench.engine = SavedEngine::of(&bench.engine)
            .restore(&definitions)
            .unwrap();
        assert_eq!(
            (bench.vip().state, bench.prepends()),
            (state, prepends.into())
        );
    }
}

#[test]
fn a_services_first_check_runs_in_shadow() {
    let mut bench = Bench::of_service(None);
    bench.back([Endpoints::Ready; 2]);
    bench.put_service(Some("check: { type: always, fall: 1 }"));
    assert_eq!(bench.vip().state, VipState::Announced);
    assert_eq!(bench.state_after(Outcome::Fail), VipState::Withdrawn);
}

#[test]
fn a_cordon_drains_every_vip_and_an_exclusion_withdraws_only_services() {
    let mut bench = Bench::of_service(None);
    bench.back([Endpoints::Ready; 2]);
    bench.put("file", "prefix: 198.51.100.200, check: { type: always }");
    bench.report(1, Outcome::Pass);
    let states = |bench: &Bench| ["v", "file"].map(|name| bench.engine.vip(name).unwrap().state);

    bench.command(Command::Exclusion(Some("no network".into())));
    assert_eq!(states(&bench), [VipState::Withdrawn, VipState::Announced]);
    assert_eq!(bench.vip().reason(), "no network");
    bench.command(Command::Exclusion(None));
    bench.command(Command::Cordon(Some(std::sync::Arc::new(Drain {
        by: None,
        withdraw: false,
        reason: None,
        since: jiff::Timestamp::UNIX_EPOCH,
    }))));
    assert_eq!(states(&bench), [VipState::Pessimized; 2]);
}

#[test]
fn ramp_is_timed_from_a_session() {
    let mut bench = Bench::new(
        "prefix: 198.51.100.1, check: { type: always, rise: 1 }, \
         policy: { announce: { weight: 100 }, ramp_up: 4s }",
    );
    assert_eq!(bench.state_after(Outcome::Pass), VipState::Announced);
    let mut weight_after = |has_session, seconds| {
        bench.command(Command::HasSession(has_session));
        for _ in 0..seconds {
            bench.now += Duration::from_secs(1);
            bench.report(1, Outcome::Pass);
            bench.command(Command::Timeout);
        }
        bench.vip().weight()
    };
    let history = [
        (false, 60, 10),
        (true, 1, 25),
        (true, 1, 50),
        (false, 60, 10),
        (true, 3, 75),
        (true, 1, 100),
        (false, 60, 100),
        (true, 1, 100),
    ];
    for (has_session, seconds, weight) in history {
        assert_eq!(
            weight_after(has_session, seconds),
            Some(Weight::new(weight))
        );
    }
}

#[test]
fn shared_address_needs_any_endpoint() {
    use Endpoints::{None as No, Ready};
    let endpoints = |bench: &mut Bench, vip: &str, is_local, endpoints| {
        let endpoint_state = Some(EndpointState {
            is_local,
            may_share: true,
            endpoints: PerFamily::from_fn(|_| endpoints),
            targets: None,
        });
        let vip = vip.into();
        bench.command(Command::EndpointState {
            vip,
            endpoint_state,
        });
        bench.prepends()
    };
    // With `Local`, the pods that the check has yet to pass are the other Service's too.
    for (is_local, unchecked) in [(false, Some(0)), (true, None)] {
        let mut bench = Bench {
            engine: Engine::default(),
            now: Instant::now(),
        };
        let check = Some("check: { type: always, fall: 1 }");
        let spec = service("v", "198.51.100.1 2001:db8:f::1", check);
        let mut vip = service_vip(&with_kubernetes("", "[]"), &spec).unwrap();
        vip.shared_with = vec![(Family::Ipv4, "w".into())];
        bench.command(Command::Edit(Edit::Put {
            vip: vip.into(),
            priority_file_exists: false,
        }));

        assert_eq!(endpoints(&mut bench, "v", is_local, No), [None, None]);
        assert_eq!(
            endpoints(&mut bench, "w", is_local, Ready),
            [unchecked, None]
        );
        assert_eq!(
            endpoints(&mut bench, "v", is_local, Ready),
            [unchecked, None]
        );
        bench.report(1, Outcome::Pass);
        assert_eq!(endpoints(&mut bench, "w", is_local, No), [Some(0), Some(0)]);
        bench.report(1, Outcome::Fail);
        assert_eq!(endpoints(&mut bench, "w", is_local, Ready), [None, None]);
    }
}
