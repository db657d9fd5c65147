//! Editing the file of a live node.

use std::time::Duration;

use felis_lab::{Felis, Flow, Signal, Sink, Site, wait_eq, wait_until};
use serde_json::json;

use crate::{HEAD, assert_has, binary, start};

#[test]
fn rejected_reload_changes_nothing() {
    let site = Site::new();
    let bird = site.bird();
    let web = Site::vip("web", "198.51.100.10");
    let felis = start(&site, &format!("{HEAD}{web}"));
    bird.wait_for_route("edge", "198.51.100.10/32");
    let many: Vec<_> = (0..1025)
        .map(|number| Site::address(number).to_string())
        .collect();
    for (config, error) in [
        (
            format!("vips = []\n{HEAD}passive = true"),
            "restart required: bgp.neighbors changed",
        ),
        (
            format!("vips = []\napi.token = 'x'\nlogging.format = 'json'\n{HEAD}"),
            "restart required: api, logging.format changed",
        ),
        (
            format!("{HEAD}{}", web.replace("prefixes", "perfixes")),
            "the nearest known key is `prefixes`",
        ),
        (
            format!(
                "{HEAD}{}",
                web.replace("url =", "response_jq = '.[', url =")
            ),
            "not a valid jq filter",
        ),
        (
            format!("{HEAD}{}", Site::constant_vip("many", &many.join(" "))),
            "more than xdp.max_prefixes (1024)",
        ),
        (HEAD.to_owned(), "`vips` is required"),
    ] {
        let reply = felis.reload(&config);
        assert_eq!(reply["outcome"], "rejected");
        assert_has(&reply["error"], error);
    }
    site.edge.write("felis.toml", "");
    assert_eq!(felis.http("POST /api/v1/reload").status, 422);
    std::fs::remove_file(site.edge.path("felis.toml")).unwrap();
    crate::cli(&site.edge, "reload --socket felis.sock").expect(1, "cannot read the file");

    assert_eq!(felis.metric("felis_config_generation"), Some(1.0));
    assert_eq!(felis.metric("felis_config_last_reload_success"), Some(0.0));
    assert_eq!(
        felis.metric(r#"felis_config_reload_total{result="rejected"}"#),
        Some(8.0)
    );
    assert_eq!(bird.changes("edge"), (1, 0));
    assert_eq!(felis.pinned("vips").len(), 1);
    let respelled = format!(
        "# a comment\nbgp.hold_time = '1m 30s'\n{HEAD}port = 179\n{}",
        web.replace("fall = 3", "rise = '1'")
    );
    assert_eq!(felis.reload(&respelled)["outcome"], "unchanged");
}

#[test]
fn edits_touch_no_other_vip() {
    let site = Site::new();
    let bird = site.bird();
    let kept_alive =
        Site::vip("old", "198.51.100.2").replace("url =", "port = 81, keep_alive = true, url =");
    let other = felis_lab::Service::http(&site.edge, 81);
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}{kept_alive}",
            Site::vip("web", "198.51.100.10 198.51.100.11")
        ),
    );
    wait_eq(|| bird.count("edge"), 3);
    Flow::burst(&site.router, "198.51.100.10", 5, 22);
    Flow::burst(&site.router, "198.51.100.2", 9, 22);
    wait_eq(|| felis.packets("old"), (9, 0));

    site.service.fail("/new");
    let config = format!(
        "{HEAD}{}{}",
        Site::vip("web", "198.51.100.10 2001:db8:f::10"),
        Site::vip("new", "198.51.100.3")
    );
    Felis::configure(&site.edge, &config);
    let plan = felis.cli("reload --dry-run");
    plan.expect(0, "removed old  WITHDRAWS 198.51.100.2/32");
    plan.expect(0, "changed web  WITHDRAWS 198.51.100.11/32");
    assert_eq!(bird.changes("edge"), (3, 0));
    assert_eq!(felis.status()["config"]["generation"], json!(1));

    felis.process.signal(Signal::HUP);
    wait_eq(
        || bird.prefixes("edge"),
        ["198.51.100.10/32", "2001:db8:f::10/128"],
    );
    wait_eq(|| felis.status()["config"]["generation"].clone(), 2);
    let last = &felis.status()["config"]["last_reload"];
    assert_eq!(last["added"], json!(["new"]));
    assert_eq!(last["removed"], json!(["old"]));
    assert_eq!(last["changed"], json!(["web"]));
    assert_eq!(bird.changes("edge"), (4, 2));
    Flow::burst(&site.router, "198.51.100.3", 2, 22);
    wait_eq(
        || [felis.packets("web"), felis.packets("new")],
        [(5, 0), (0, 2)],
    );
    assert!(felis.vip("old").is_null() && !felis.http("GET /metrics").body.contains("\"old\""));
    assert_eq!(felis.pinned("vips").len(), 3);
    wait_eq(|| other.connections().1, 0);
}

#[test]
fn new_checks_run_in_shadow() {
    let site = Site::new();
    let bird = site.bird();
    let web = |url: &str, check| {
        format!(
            "{HEAD}{}",
            Site::vip_with("web", "198.51.100.10", check, "fail_action = 'withdraw'")
                .replace("/web", url)
        )
    };
    let felis = start(&site, &web("/a", ""));
    bird.wait_for_route("edge", "198.51.100.10/32");

    assert_eq!(
        felis.reload(&web("/b", "rise = 1000"))["pending"],
        json!(["web"])
    );
    felis
        .cli("status")
        .expect(0, "pending, with new checks in shadow: web");
    assert_eq!(
        felis.reload(&web("/a", ""))["pending"],
        json!([]),
        "going back cancels the shadow"
    );

    Felis::configure(&site.edge, &web("/b", "rise = 3"));
    felis.cli("reload --wait").expect(0, "nothing is pending");
    site.service.fail("/a");
    felis.wait_for_probes("web", 5);
    assert_eq!(
        bird.changes("edge"),
        (1, 0),
        "a healthy service keeps its route through a tweak"
    );

    Felis::configure(&site.edge, &web("/a", ""));
    felis.cli("reload --wait").expect(
        1,
        "web was healthy, and is now unhealthy: check http is unhealthy: status 503",
    );
    wait_eq(|| bird.count("edge"), 0);
}

#[test]
fn edits_are_noticed() {
    let site = Site::new();
    let same = format!("vips = []\n{HEAD}");
    let other = format!("{HEAD}{}", Site::constant_vip("web", "198.51.100.10"));
    let felis = start(&site, &same);
    let path = site.edge.path("felis.toml");
    let original = std::fs::read(site.edge.path("felis.toml")).unwrap();
    let notices = |changed: bool| {
        wait_eq(
            || felis.metric("felis_config_file_changed"),
            Some(f64::from(changed)),
        );
    };
    Felis::configure(&site.edge, &other);
    notices(true);
    felis.cli("status").expect(0, "differs from what runs");
    site.edge
        .write("edited.toml", std::fs::read(&path).unwrap());
    std::fs::write(&path, [&original[..], b"# only a comment"].concat()).unwrap();
    notices(false);
    site.edge.run("ln -sf edited.toml felis.toml");
    notices(true);
    felis.cli("reload").expect(0, "applied: generation 2");
    notices(false);
}

#[test]
fn the_log_level_reloads_unless_debug_holds_it() {
    let site = Site::new();
    let config = |level| {
        format!(
            "logging.level = '{level}'\n{HEAD}{}",
            Site::vip("web", "198.51.100.10")
        )
    };
    let probes_logged = |felis: &Felis| felis.process.log().matches("probed:").count();
    let felis = start(&site, &config("info"));
    felis.wait_for_probes("web", 2);
    assert_eq!(probes_logged(&felis), 0);
    assert_eq!(felis.reload(&config("debug"))["outcome"], json!("applied"));
    felis.process.wait_for_log("probed:");
    drop(felis);

    let mut command = Felis::run_command(&site.edge, binary());
    command.arg("--debug");
    let felis = Felis::launch(&site.edge, binary(), command);
    felis.reload(&config("error"));
    let before = probes_logged(&felis);
    wait_until("more debug lines", || probes_logged(&felis) > before + 2);
}

#[test]
fn callers_at_once_get_one_attempt_each() {
    let site = Site::new();
    let felis = start(&site, &format!("vips = []\n{HEAD}"));
    Felis::configure(
        &site.edge,
        &format!("{HEAD}{}", Site::constant_vip("web", "198.51.100.10")),
    );

    let mut outcomes = std::thread::scope(|scope| {
        let callers: Vec<_> = (0..8)
            .map(|_| {
                scope.spawn(|| felis.http("POST /api/v1/reload").json()["outcome"].to_string())
            })
            .collect();
        callers
            .into_iter()
            .map(|caller| caller.join().unwrap())
            .collect::<Vec<_>>()
    });
    outcomes.retain(|outcome| outcome != "\"unchanged\"");
    assert_eq!(outcomes, ["\"applied\""]);
}

#[test]
fn thousand_reloads_lose_no_packet() {
    let site = Site::new();
    let bird = site.bird();
    site.service.fail("/");
    let sinks = ["198.51.100.1", "198.51.100.2"].map(|address| {
        site.edge
            .run(&format!("ip address add {address}/32 dev lo"));
        Sink::open(&site.edge, address)
    });
    let fixed = Site::constant_vip("open", "198.51.100.1")
        + &Site::vip("shut", "198.51.100.2").replace("/shut", "/");
    let config = |round: u32| {
        // Never healthy, so that every change that BIRD sees would be a fault.
        let prefixes = |n: u32| format!("198.51.100.{} 2001:db8:f:{n:x}::/64", 3 + n % 200);
        let churn = (round..round + round % 5)
            .map(|n| Site::vip(&format!("v{n}"), &prefixes(n)).replace(&format!("/v{n}"), "/"));
        let wide = round
            .is_multiple_of(2)
            .then(|| Site::vip("wide", "198.51.100.0/24").replace("/wide", "/"));
        format!("{HEAD}{fixed}{}", churn.chain(wide).collect::<String>())
    };
    let felis = start(&site, &config(0));
    bird.wait_for_route("edge", "198.51.100.1/32");
    let flows = ["198.51.100.1", "198.51.100.2"]
        .map(|to| Flow::start(&site.router, to, Duration::from_micros(500)));
    let maps = || {
        let open = std::fs::read_dir(format!("/proc/{}/fd", felis.process.id()))
            .unwrap()
            .flatten();
        open.filter(|fd| {
            std::fs::read_link(fd.path())
                .is_ok_and(|target| target.to_string_lossy().contains("bpf"))
        })
        .count()
    };

    let mut early = None;
    for round in 1..=1000 {
        assert_eq!(felis.reload(&config(round))["outcome"], "applied");
        if round == 100 {
            early = Some((felis.process.usage(), maps()));
        }
    }
    let (early, early_maps) = early.unwrap();
    let late = felis.process.usage();
    let [to_open, to_shut] = flows.map(Flow::stop);
    wait_eq(
        || [felis.packets("open"), felis.packets("shut")],
        [(to_open, 0), (0, to_shut)],
    );
    wait_eq(|| [sinks[0].received(), sinks[1].received()], [to_open, 0]);
    assert!(to_open > 1000 && to_shut > 1000);
    assert_eq!(bird.changes("edge"), (1, 0));
    assert_eq!(maps(), early_maps);
    assert_eq!(felis.pinned("vips").len(), 3);
    assert!(
        late.descriptors <= early.descriptors + 4 && late.threads <= early.threads + 1,
        "{early:?} {late:?}"
    );
    assert!(
        late.heap_bytes <= early.heap_bytes + (1 << 20),
        "{early:?} {late:?}"
    );
    assert_eq!(felis.metric("felis_probe_tasks"), Some(3.0));
}
