//! `withdraw_unless`, `hold_down` and `on_change`. The simulation has their finer points.

use felis_lab::{Felis, Signal, Site, wait_eq, wait_until};
use serde_json::{Value, json};

use crate::{HEAD, assert_has, start};

/// A check that is probed once at the start, and then only when it is asked to be.
fn check(name: &str, fall: u32) -> String {
    format!(
        "{{ name = '{name}', type = 'http', interval = '1h', timeout = '10s', fall = {fall}, http = {{ host = '127.0.0.1', url = '/{name}' }} }}"
    )
}

fn file(checks: &str, policy: &str) -> String {
    format!(
        "{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.1'\nchecks = [{checks}]\npolicy = {{ {policy} }}\n"
    )
}

/// Sets a path's health, and returns the VIP's state after one more probe.
fn set(site: &Site, felis: &Felis, name: &str, is_well: bool) -> Value {
    let path = format!("/{name}");
    if is_well {
        site.service.mend(&path);
    } else {
        site.service.fail(&path);
    }
    felis
        .http(&format!("POST /api/v1/vips/web/check?check={name}"))
        .json()["state_name"]
        .take()
}

#[test]
fn withdraw_unless_outranks_fail_action() {
    let site = Site::new();
    let bird = site.bird();
    let checks = [check("nginx", 1), check("database", 1)].join(", ");
    let felis = start(&site, &file(&checks, "withdraw_unless = 'nginx'"));
    felis.wait_for_state("web", "announced");

    assert_eq!(set(&site, &felis, "database", false), "pessimized");
    wait_eq(
        || {
            bird.wait_for_route("edge", "198.51.100.1/32")
                .path
                .split(' ')
                .count()
        },
        7,
    );
    assert_eq!(set(&site, &felis, "nginx", false), "withdrawn");
    assert_has(
        &felis.vip("web")["reason"],
        "check nginx is unhealthy: status 503, expected 200; `withdraw_unless` is not true",
    );
    wait_eq(|| bird.count("edge"), 0);
    assert_eq!(set(&site, &felis, "database", true), "withdrawn");
    assert_eq!(set(&site, &felis, "nginx", true), "announced");
}

#[test]
fn hold_down_survives_take_over() {
    let site = Site::new();
    let config = |initial| {
        file(
            &check("app", 1),
            &format!(
                "fail_action = 'withdraw', hold_down = {{ initial = '{initial}', max = '1h' }}"
            ),
        )
    };
    let mut felis = start(&site, &config("10m"));
    felis.wait_for_state("web", "announced");
    let relapse = |felis: &Felis| {
        let states = [false, true, false, true].map(|is_well| set(&site, felis, "app", is_well));
        assert_eq!(states[..3], ["withdrawn", "announced", "withdrawn"]);
        states[3].clone()
    };

    assert_eq!(relapse(&felis), "withdrawn");
    let until = felis.vip("web")["held_until"].clone();
    felis.take_over();
    let vip = felis.vip("web");
    assert_eq!(
        vip["held_until"].as_str().unwrap()[..18],
        until.as_str().unwrap()[..18]
    );
    assert_eq!(vip["health_name"], "healthy");
    assert_eq!(felis.metric("felis_vip_held_down"), Some(1.0));
    felis.cli("status").expect(
        0,
        "held down, because it failed again soon after recovering; held until 20",
    );
    felis.cli("events").expect(0, "held down for 600s");

    felis.cli("undrain web").expect(0, "undrained");
    assert_eq!(felis.vip("web")["state_name"], "announced");
    assert_eq!(relapse(&felis), "withdrawn");
    felis.reload(&config("100ms"));
    assert_eq!(felis.vip("web")["state_name"], "announced");

    // Left alone, each hold ends, and the next is twice as long.
    relapse(&felis);
    felis.wait_for_state("web", "announced");
    set(&site, &felis, "app", false);
    felis.cli("events").expect(0, "held down for 200ms");
}

#[test]
fn status_shows_the_failures_that_never_reached_fall() {
    let site = Site::new();
    let mut felis = start(&site, &file(&check("app", 3), ""));
    felis.wait_for_state("web", "announced");
    for is_well in [false, false, true, false, false, false, true] {
        set(&site, &felis, "app", is_well);
    }
    felis.take_over();
    let failures = &felis.vip("web")["checks"][0]["recent_failures"];
    assert_eq!(failures.as_array().unwrap().len(), 2);
    assert_eq!(failures[1]["detail"], "status 503, expected 200");
    felis.cli("status").expect(
        0,
        "check app had 2 recent failures short of `fall`, the last ",
    );
}

#[test]
fn on_change_runs_in_order() {
    let site = Site::new();
    let script = "echo $FELIS_TO >> begun; while test -e wait; do sleep 0.05; done; \
                  echo \"$FELIS_VIP $FELIS_FROM $FELIS_TO $FELIS_REASON\" >> log";
    let policy = format!(
        "fail_action = 'withdraw', on_change_timeout = '5m', on_change = ['sh', '-c', '{script}']"
    );
    let lines = |name| {
        site.edge
            .try_run(&format!("cat {name}"))
            .unwrap_or_default()
            .lines()
            .map(String::from)
            .collect::<Vec<_>>()
    };
    site.edge.write("wait", "");
    let mut felis = start(&site, &file(&check("app", 1), &policy));
    wait_eq(|| lines("begun"), ["announced"]);

    // Sixteen may wait.
    for _ in 0..9 {
        assert_eq!(set(&site, &felis, "app", false), "withdrawn");
        assert_eq!(set(&site, &felis, "app", true), "announced");
    }
    felis.take_over();
    wait_eq(|| lines("begun"), ["announced", "announced"]);
    site.edge.run("rm wait");
    let record = json!({ "succeeded": 17, "failed": 0, "skipped": 2, "last_error": null });
    wait_eq(|| felis.vip("web")["on_change"].clone(), record);
    let up = "web withdrawn announced check app is healthy: status 200";
    let down = "web announced withdrawn check app is unhealthy: status 503, expected 200";
    assert_eq!(lines("log"), [&[up][..], &[down, up].repeat(8)].concat());

    felis.process.signal(Signal::TERM);
    felis.process.wait();
    assert_eq!(
        lines("log").last().unwrap(),
        "web announced withdrawn felis is stopping"
    );
}

#[test]
fn hanging_on_change_is_killed() {
    let site = Site::new();
    let policy = "on_change = ['sh', '-c', 'echo calling the pager; sleep 600'], on_change_timeout = '500ms'";
    let felis = start(&site, &file(&check("app", 1), policy));
    wait_eq(
        || felis.metric("felis_vip_on_change_total{vip=\"web\",result=\"failed\""),
        Some(1.0),
    );
    felis.cli("status").expect(0, "on_change failed: timed out after 500ms while running the command; it had printed: calling the pager");
    wait_until("the command to be killed", || {
        felis.process.family().len() == 1
    });
}
