//! With another file, only what differs is touched.

use felis_lab::{Bird, Felis, Flow, Site, http, wait_eq, wait_until};

use super::record_of;
use crate::{
    HEAD, assert_has,
    bfd::{self, bfd, wait_until_up},
    start,
};

fn neighbor(name: &str, host: u8, keys: &str) -> String {
    format!(
        "[[bgp.neighbors]]\nname = '{name}'\naddress = '192.0.2.{host}'\npeer_asn = 65000\n{keys}\n"
    )
}

/// Another router, which the edge's link also reaches.
fn router(site: &Site, name: &str, host: u8, session: &str) -> Bird {
    let router = site.lab.host(name);
    site.router.run(&format!(
        "ip link add {name} link eth0 netns {} type macvlan",
        router.namespace().display()
    ));
    router.run(&format!("ip address add 192.0.2.{host}/24 dev {name}"));
    router.run(&format!("ip link set {name} up"));
    Bird::start(
        &router,
        &Site::bird_config(
            &format!("local as 65000; neighbor 192.0.2.2 as 65001; {session}"),
            "",
            "",
        ),
    )
}

#[test]
fn only_changed_neighbors_are_reset() {
    let site = Site::new();
    let kept = site.bird();
    let [gone, rekeyed, new] = [
        ("gone", 3, ""),
        ("rekeyed", 4, "password \"old\";"),
        ("new", 5, ""),
    ]
    .map(|(name, host, keys)| router(&site, name, host, keys));
    let private = |to: &str| {
        Site::constant_vip("private", "198.51.100.12") + &format!("neighbors = [{to}]\n")
    };
    let web = Site::constant_vip("web", "198.51.100.10");
    let mut felis = start(
        &site,
        &[
            HEAD,
            &neighbor("gone", 3, ""),
            &neighbor("rekeyed", 4, "auth_password = 'old'"),
            &web,
            &private("'tor', 'gone', 'rekeyed'"),
            &Site::constant_vip("old", "198.51.100.11"),
        ]
        .concat(),
    );
    for bird in [&kept, &gone, &rekeyed] {
        wait_eq(|| bird.count("edge"), 3);
    }

    let edited = [
        &HEAD.replace("'tor'", "'first'"),
        &*neighbor("new", 5, ""),
        &neighbor("rekeyed", 4, ""),
        &web,
        &private("'first'"),
    ]
    .concat();
    Felis::configure(&site.edge, &edited);
    felis
        .cli("reload")
        .expect(1, "bgp.neighbors changed; apply it with `felis restart`");
    let forecast = felis.cli("restart --dry-run");
    for line in [
        "neighbor first: kept, and renamed from tor",
        "neighbor new: added",
        "neighbor gone: CLOSED",
        "neighbor rekeyed: RESET: auth_password changed",
        "VIPs REMOVED: old",
    ] {
        forecast.expect(0, line);
    }
    felis
        .cli("restart")
        .expect(1, "systemd does not run this felis");

    felis.take_over();
    gone.process.wait_for_log("Received: Peer de-configured");
    rekeyed
        .process
        .wait_for_log("Received: Other configuration change");
    wait_eq(|| new.changes("edge"), (1, 0));
    wait_eq(|| kept.changes("edge"), (3, 1));
    assert_eq!(
        kept.prefixes("edge"),
        ["198.51.100.10/32", "198.51.100.12/32"]
    );

    // It is the router that connects, so the listener must have lost the old key.
    let host = rekeyed.host.clone();
    drop(rekeyed);
    Felis::configure(
        &site.edge,
        &edited.replace("'192.0.2.4'", "'192.0.2.4'\npassive = true"),
    );
    felis.take_over();
    let rekeyed = Bird::start(
        &host,
        &Site::bird_config("local as 65000; neighbor 192.0.2.2 as 65001;", "", ""),
    );
    wait_eq(|| rekeyed.count("edge"), 1);
    assert_eq!(kept.changes("edge"), (3, 1));
    assert_eq!(felis.status()["config"]["generation"], 3);
    assert_eq!(felis.metric("felis_config_last_reload_success"), Some(1.0));
}

#[test]
fn session_survives_soft_changes() {
    let site = Site::new();
    let bird = bfd::router(&site, "192.0.2.2", 100);
    let web = Site::constant_vip("web", "198.51.100.10");
    let mut felis = start(&site, &format!("{HEAD}{}{web}", bfd(300)));
    wait_until_up(&felis, &bird, 0.9);

    for (keys, detection) in [(bfd(1000), 3.0), (bfd(200), 0.6)] {
        Felis::configure(&site.edge, &format!("{HEAD}{keys}{web}"));
        felis.take_over();
        wait_until_up(&felis, &bird, detection);
    }
    assert_eq!(bird.changes("edge"), (1, 0));

    let keys = format!(
        "{}announce.as_path_prepend = 1\nnext_hop = '192.0.2.7'\n",
        bfd(200)
    );
    Felis::configure(&site.edge, &format!("{HEAD}{keys}{web}"));
    felis.take_over();
    let route = || bird.wait_for_route("edge", "198.51.100.10/32");
    wait_eq(
        || [route().path, route().next_hop],
        ["65001 65001", "192.0.2.7"],
    );
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));

    // This BIRD takes even an orderly end of BFD for a failure.
    Felis::configure(&site.edge, &format!("{HEAD}{web}"));
    felis
        .cli("restart --dry-run")
        .expect(0, "neighbor tor: kept; BFD ends, at which");
    felis.take_over();
    wait_until("BFD to end", || {
        !bird.ask("show bfd sessions").contains("Up")
    });
    wait_eq(|| route().path, "65001");

    drop(bird);
    let config = Site::bird_config(
        "local as 65000; neighbor 192.0.2.2 as 65001;",
        "",
        "protocol static { ipv4; route 0.0.0.0/0 blackhole; }",
    );
    let bird = Bird::start(&site.router, &config.replace("export none", "export all"));
    wait_eq(|| bird.count("edge"), 1);
    let before = record_of(&bird, "edge").0;
    Felis::configure(
        &site.edge,
        &format!("bgp.install_default = true\n{HEAD}{web}"),
    );
    felis.take_over();
    wait_until("the default route", || {
        site.edge.run("ip route show default").contains("192.0.2.1")
    });
    assert_eq!(record_of(&bird, "edge").0, before);
}

#[test]
fn listeners_can_move() {
    let site = Site::new();
    site.lab
        .cable((&site.edge, "eth1", ""), (&site.router, "eth1", ""));
    let bird = site.bird();
    let web = Site::constant_vip("web", "198.51.100.10") + "manage_address = true";
    let mut felis = start(&site, &format!("{HEAD}{web}"));
    wait_eq(|| bird.count("edge"), 1);
    felis.cli("drain --reason move").expect(0, "drained");
    wait_eq(|| bird.changes("edge"), (2, 0));
    let before = record_of(&bird, "edge");
    Flow::burst(&site.router, "198.51.100.10", 5, 22);

    // `renames` are of the lab's paths.
    let mut go_over_to = |keys: &str, renames: &[&str]| {
        let path = Felis::configure(&site.edge, &format!("{keys}\n{HEAD}{web}"));
        let mut text = std::fs::read_to_string(path).unwrap();
        for name in renames {
            text = text.replace(&format!("/{name}'"), &format!("/new-{name}'"));
        }
        site.edge.write("felis.toml", text);
        felis.take_over();
        felis.cli("status").expect(0, "drained: move");
        felis.status()
    };
    let mode = |status: &serde_json::Value| status["interfaces"][0]["mode"].clone();

    let wide = "api.listen = '0.0.0.0:59179'\nbgp.listen_address = '192.0.2.2'\nxdp.interfaces = \
                ['eth0', 'eth1']";
    let status = go_over_to(wide, &["felis.sock", "pins"]);
    assert_eq!(status["totals"]["traffic"]["passed_packets"], 5);
    assert!(http::request(&site.router, "192.0.2.2:59179", "GET /healthz", &[], "").is_ok());
    assert!(site.edge.has_xdp("eth1"));
    assert!(site.edge.path("new-pins/vips").exists());
    assert!(!site.edge.path("pins/vips").exists() && !site.edge.path("felis.sock").exists());

    go_over_to("xdp.mode = 'generic'", &["felis.sock", "state"]);
    wait_until("the filter to move", || {
        !site.edge.has_xdp("eth1") && site.edge.link("eth0")["xdp"]["mode"] == 2
    });
    assert_has(
        std::fs::read_to_string(site.edge.path("new-state/drain.json")).unwrap(),
        "move",
    );
    assert!(http::request(&site.router, "192.0.2.2:59179", "GET /healthz", &[], "").is_err());

    go_over_to("xdp.enabled = false", &["state"]);
    wait_until("the filter to go", || !site.edge.has_xdp("eth0"));
    assert_eq!(mode(&go_over_to("", &["state"])), "native");
    assert_eq!(record_of(&bird, "edge"), before);

    felis.process.signal(felis_lab::Signal::TERM);
    assert_eq!(felis.process.wait().code(), Some(0));
    assert!(
        !site
            .edge
            .run("ip address show lo")
            .contains("198.51.100.10")
    );
}

#[test]
fn missing_script_is_still_probed() {
    let site = Site::new();
    let write_script = |name: &str| {
        let path = site
            .edge
            .write(name, "#!/bin/sh\ntest ! -e /run/lab/edge/dead\n");
        site.edge.run(&format!("chmod +x {name}"));
        path.display().to_string()
    };
    let file = |script: &str, rise: u32| {
        format!(
            "{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.10'\npolicy.fail_action = 'withdraw'\n\
         check = {{ type = 'exec', interval = '1s', timeout = '990ms', rise = {rise}, fall = 2, \
         exec.command = ['{script}'] }}"
        )
    };
    let (old, new) = (
        file(&write_script("old"), 1),
        file(&write_script("new"), 100),
    );
    let mut felis = start(&site, &old);
    felis.wait_for_state("web", "announced");

    Felis::configure(&site.edge, &new);
    std::fs::remove_file(site.edge.path("old")).unwrap();
    felis.take_over();
    write_script("old");
    assert_eq!(felis.reload(&old)["outcome"], "applied");
    felis.wait_for_probes("web", 1);
    felis.wait_for_state("web", "announced");

    site.edge.write("dead", "");
    felis.wait_for_state("web", "withdrawn");
}

#[test]
fn drain_file_is_retried_after_commit() {
    let site = Site::new();
    let named = |name| format!("{HEAD}{}", Site::constant_vip(name, "198.51.100.10"));
    let mut felis = start(&site, &named("old"));
    felis.cli("drain old").expect(0, "drained");
    // A new file can be written beside it, but cannot take its place.
    let path = site.edge.path("state/drain.json");
    site.edge
        .run("mount --bind state/drain.json state/drain.json");

    Felis::configure(&site.edge, &named("new"));
    felis.take_over();
    assert_has(
        &felis.status()["warnings"],
        "the drains would not survive a reboot",
    );
    site.edge.run("umount state/drain.json");
    wait_eq(
        || felis.status()["warnings"].to_string().contains("drains"),
        false,
    );
    assert_has(std::fs::read_to_string(path).unwrap(), "\"new\"");
}
