//! Maintenance, and stopping.

use std::time::Duration;

use felis_lab::{Felis, Finished, Flow, Process, Signal, Sink, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, refusal, start};

const WEB: &str = "198.51.100.10/32";

fn config() -> String {
    format!(
        "{HEAD}{}{}",
        Site::constant_vip("dns/ü 1", "198.51.100.53"),
        Site::constant_vip("web", WEB)
    )
}

#[test]
fn drain_keeps_the_session() {
    let site = Site::new();
    let bird = site.bird();
    let felis = start(&site, &config());
    wait_eq(|| bird.count("edge"), 2);
    felis
        .cli("drain web wbe")
        .expect(1, "there is no VIP named `wbe`; nothing was drained");
    felis
        .cli("drain web --reason disks")
        .expect(0, "drained web");
    wait_eq(|| bird.wait_for_route("edge", WEB).communities, "(65535,0)");
    assert_eq!(bird.routes("edge")[WEB].path.split(' ').count(), 7);
    felis.cli("status").expect(0, "drained: disks");

    Finished::of(felis.command("drain --withdraw").arg("dns/ü 1")).expect(0, "withdrawn");
    wait_eq(|| bird.prefixes("edge"), [WEB]);
    felis.cli("drain --withdraw").expect(0, "drained the node");
    wait_eq(|| bird.count("edge"), 0);
    felis
        .cli("undrain")
        .expect(0, "still drained by name: dns/ü 1, web");
    felis.cli("undrain web").expect(0, "undrained web");
    wait_eq(|| bird.wait_for_route("edge", WEB).path, "65001");
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
    assert_eq!(felis.metric("felis_vip_drained"), Some(1.0));
}

#[test]
fn lock_survives_restart() {
    let site = Site::new();
    let bird = site.bird();
    let felis = start(&site, &config());
    felis.cli("drain --reason kernel").expect(0, "drained");
    let lock = felis.status()["drains"].clone();
    felis.reload(&(config() + &Site::constant_vip("new", "198.51.100.11")));
    felis.wait_for_state("new", "pessimized");
    felis.process.signal(Signal::KILL);
    drop(felis);
    wait_eq(|| bird.count("edge"), 0);

    let felis = start(&site, &config());
    wait_eq(|| bird.count("edge"), 2);
    assert_eq!(felis.status()["drains"], lock);
    assert_eq!(bird.changes("edge"), (2, 0));
    assert!(
        bird.routes("edge")
            .values()
            .all(|route| route.communities == "(65535,0)")
    );
}

#[test]
fn lock_file_errors() {
    let site = Site::new();
    site.edge.run("mkdir state");
    site.edge.run("mount -t tmpfs -o size=8k small state");
    let felis = start(&site, &config());
    felis.cli("drain web").expect(0, "drained");
    site.edge
        .try_run("dd if=/dev/zero of=state/filler")
        .unwrap_err();
    felis.cli("drain").expect(1, "No space left on device");
    assert!(felis.status()["drains"]["node"].is_null());
    drop(felis);
    start(&site, &config()).wait_for_state("web", "pessimized");

    std::fs::write(site.edge.path("state/drain.json"), "{\"version\": 1, \"no").unwrap();
    refusal(&site.edge, &config()).expect(
        1,
        "cannot read the drain lock /run/lab/edge/state/drain.json",
    );
}

#[test]
fn wait_returns_once_quiet() {
    let site = Site::new();
    let felis = start(&site, &config());
    let flow = Flow::start(&site.router, "198.51.100.10", Duration::from_millis(5));
    felis
        .cli("drain --wait --timeout 1s")
        .expect(1, "packets/s still arrive after 1s");
    felis
        .cli("drain --wait --threshold 5000")
        .expect(0, "the traffic has stopped");

    let mut waiting = Process::start(
        felis.command("drain web --withdraw --wait"),
        site.edge.path("drain.log"),
    );
    wait_until("three readings", || {
        waiting.log().matches("packets/s").count() >= 3
    });
    assert!(
        waiting.exited().is_none(),
        "dropped packets are traffic too"
    );
    drop(flow);
    assert!(waiting.wait().success());
    assert_has(waiting.log(), "  0 packets/s\nthe traffic has stopped");
}

#[test]
fn graceful_shutdown() {
    type Ending = fn(&Felis, &mut Option<Flow>);
    let site = Site::new();
    site.edge.run("ip address add 198.51.100.10/32 dev lo");
    let bird = site.bird();
    let sink = Sink::open(&site.edge, "198.51.100.10");
    let endings: [(&str, Ending); 3] = [
        ("1h", |_, flow| *flow = None),
        ("1h", |felis, _| felis.process.signal(Signal::TERM)),
        ("4s", |_, _| {}),
    ];
    for (wait, end) in endings {
        let mut felis = start(
            &site,
            &format!("bgp.shutdown_wait = '{wait}'\n{}", config()),
        );
        wait_eq(|| bird.count("edge"), 2);
        let mut flow = Some(Flow::start(
            &site.router,
            "198.51.100.10",
            Duration::from_millis(5),
        ));
        felis.process.signal(Signal::TERM);
        wait_eq(|| bird.changes("edge"), (2, 2));
        let before = sink.received();
        wait_until("a second of packets", || sink.received() > before + 200);
        assert_eq!(felis.packets("web").1, 0);
        assert_eq!(felis.http("GET /readyz").status, 503);
        end(&felis, &mut flow);
        assert!(felis.process.wait().success());
    }
}

#[test]
fn a_state_directory_that_was_removed_is_made_again() {
    let site = Site::new();
    let felis = start(&site, &config());
    felis.cli("drain web").expect(0, "drained");
    site.edge.run("rm -r state");
    felis.cli("drain").expect(0, "drained");

    let drains = felis.status()["drains"].clone();
    drop(felis);
    assert_eq!(start(&site, &config()).status()["drains"], drains);
}
