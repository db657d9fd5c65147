//! The filter on a real interface.

use felis_lab::{Felis, Flow, Site, wait_eq};

use crate::{HEAD, assert_has, binary, refusal, start};

#[test]
fn bpftool_shows_named_fields_that_one_number_joins() {
    let site = Site::new();
    site.service.fail("/down");
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}{}",
            Site::vip("down", "2001:db8:f::/64"),
            Site::vip("up", "198.51.100.10")
        ),
    );
    felis.wait_for_state("up", "announced");
    Flow::burst(&site.router, "2001:db8:f::77", 3, 38);
    wait_eq(|| felis.packets("down"), (0, 3));

    let vips = felis.pinned("vips");
    let entry = |name: &str| {
        vips.iter()
            .find(|entry| entry["value"]["name"] == name)
            .unwrap_or_else(|| panic!("{vips:?}"))
    };
    assert_eq!(entry("up")["value"]["prefix"], "198.51.100.10/32");
    assert_eq!(entry("up")["value"]["action"], "pass");
    assert_eq!(vips.len(), 2);
    assert_eq!(entry("down")["value"]["action"], "drop");
    let counters = felis
        .pinned("counters")
        .into_iter()
        .find(|counters| counters["key"] == entry("down")["key"])
        .unwrap();
    let sum = |field| {
        counters["values"]
            .as_array()
            .unwrap()
            .iter()
            .map(|cpu| cpu["value"][field].as_u64().unwrap())
            .sum::<u64>()
    };
    assert_eq!(sum("dropped_packets"), 3);
    assert_eq!(sum("dropped_bytes"), 300);
    assert_eq!(sum("passed_packets"), 0);
    assert_has(
        site.edge.run("bpftool map show pinned pins/counters"),
        "felis_counters",
    );
    assert_has(site.edge.run("ip -details link show eth0"), "felis_filter");
}

#[test]
fn jumbo_frames_are_counted_whole_in_native_mode() {
    let site = Site::new();
    for host in [&site.edge, &site.router] {
        host.run("ip link set eth0 mtu 9000");
    }
    let felis = start(
        &site,
        &format!(
            "xdp.mode = 'native'\n{HEAD}{}",
            Site::constant_vip("web", "198.51.100.10")
        ),
    );
    felis.wait_for_state("web", "announced");
    Flow::burst(&site.router, "198.51.100.10", 2, 8972);
    wait_eq(
        || felis.vip("web")["traffic"]["passed_bytes"].clone(),
        2 * 9014,
    );
}

#[test]
fn host_traffic_is_spared() {
    let site = Site::new();
    let bird = site.bird();
    site.service.fail("/wide");
    for address in ["198.51.100.10/32", "198.51.100.20/32"] {
        site.edge.add_to_loopback(address);
    }
    let vips = Site::vip("wide", "192.0.2.0/24 198.51.100.0/24 2001:db8::/32")
        + &Site::constant_vip("node", "203.0.113.9");
    let felis = start(
        &site,
        &format!("xdp.exempt = ['198.51.100.20']\n{HEAD}{vips}"),
    );
    bird.wait_for_route("edge", "203.0.113.9/32");
    let answers = |address: &str| {
        site.router
            .try_run(&format!("ping -c 1 -W 1 {address}"))
            .is_ok()
    };
    assert_eq!(
        ["192.0.2.2", "2001:db8::2", "198.51.100.20", "198.51.100.10"].map(answers),
        [true, true, true, false]
    );
    // An echo reply to the VIP itself.
    site.edge.run("ping -c 1 -W 5 -I 198.51.100.10 192.0.2.1");

    site.edge.run("ip address add 192.0.2.77/24 dev eth0");
    wait_eq(|| answers("192.0.2.77"), true);
    assert_eq!(felis.vip("wide")["dropping"], true);
}

#[test]
fn second_daemon_is_refused() {
    let site = Site::new();
    let first = start(&site, &format!("vips = []\n{HEAD}"));
    let other = site.lab.host("other");
    for (key, name) in [
        ("api.socket", "felis.sock"),
        ("paths.state_dir", "state"),
        ("xdp.pin_path", "pins"),
    ] {
        Felis::configure(&other, &format!("vips = []\n{HEAD}"));
        let config = std::fs::read_to_string(other.path("felis.toml")).unwrap();
        other.write(
            "felis.toml",
            config.replace(&format!("other/{name}"), &format!("edge/{name}")),
        );
        felis_lab::Finished::of(&mut Felis::run_command(&other, binary()))
            .expect(1, &format!("{key}: another felis is using"));
    }
    first.cli("status").expect(0, "eth0");
    assert!(first.pinned("vips").is_empty());
}

#[test]
fn debug_lines_are_optional() {
    let site = Site::new();
    site.service.fail("/web");
    let mut sizes = Vec::new();
    for level in ["debug", "info"] {
        let felis = start(
            &site,
            &format!(
                "logging.level = '{level}'\n{HEAD}{}",
                Site::vip("web", "198.51.100.10")
            ),
        );
        Flow::burst(&site.router, "198.51.100.10", 1, 22);
        if level == "debug" {
            felis.process.wait_for_log("dropped packet 1 of slot 0");
        }
        let id = site.edge.link("eth0")["xdp"]["prog"]["id"].take();
        sizes.push(
            site.edge
                .run(&format!("bpftool prog dump xlated id {id}"))
                .matches("ringbuf")
                .count(),
        );
    }

    assert!(
        sizes[0] > sizes[1],
        "the verifier should have deleted the logging: {sizes:?}"
    );
}

#[test]
fn used_pin_path_is_not_mounted_over() {
    let site = Site::new();
    std::fs::create_dir(site.edge.path("pins")).unwrap();
    site.edge.write("pins/precious", "data");
    refusal(&site.edge, &format!("vips = []\n{HEAD}")).expect(1, "would hide the files in it");
}
