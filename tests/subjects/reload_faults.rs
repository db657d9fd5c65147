//! Reloads that rename, come in floods, hang, or fail half way.

use std::{fs, os::unix::fs::PermissionsExt};

use felis_lab::{Felis, Flow, Process, Signal, Site, wait_eq, wait_until};
use serde_json::json;

use crate::{HEAD, assert_has, start};

/// Tampers with one thread's system calls, until the result is stopped.
fn tamper(felis: &Felis, thread: &str, calls: &str, fault: &str) -> Process {
    let thread = felis.process.thread(thread);
    let strace = felis.host.start(
        "strace",
        &format!("strace -p {thread} -e trace={calls} -e inject={calls}:{fault}"),
    );
    strace.wait_for_log("attached");
    strace
}

fn stop(mut strace: Process) {
    strace.signal(Signal::TERM);
    strace.wait();
}

fn answers(site: &Site, address: &str) -> bool {
    site.router
        .try_run(&format!("ping -c 1 -W 1 {address}"))
        .is_ok()
}

/// A VIP that is never healthy, around the uplink's own address.
fn withdrawn_subnet(site: &Site) -> String {
    site.service.fail("/wide");
    Site::vip("wide", "192.0.2.0/24")
}

#[test]
fn renamed_vip_keeps_its_state() {
    let site = Site::new();
    let bird = site.bird();
    let config = |suffix: &str| {
        let vip = |name: &str, prefix| {
            let vip = Site::vip_with(
                name,
                prefix,
                "",
                "fail_action = 'withdraw', drop_after = '1h'",
            );
            vip.replace(
                &format!("name = '{name}'"),
                &format!("name = '{name}{suffix}'"),
            )
        };
        format!(
            "{HEAD}{}{}{}",
            vip("up", "198.51.100.1"),
            vip("down", "198.51.100.2"),
            vip("held", "198.51.100.3")
        )
    };
    let felis = start(&site, &config(""));
    wait_eq(|| bird.count("edge"), 3);
    site.service.fail("/down");
    felis
        .cli("drain held --withdraw --reason disks")
        .expect(0, "drained");
    wait_eq(|| bird.count("edge"), 1);
    Flow::burst(&site.router, "198.51.100.1", 3, 22);
    wait_eq(|| felis.packets("up"), (3, 0));

    Felis::configure(&site.edge, &config("2"));
    let plan = felis.cli("reload --dry-run");
    plan.expect(0, "renamed held to held2\n");
    assert!(!plan.text.contains("WITHDRAWS"));
    let reply = felis.reload(&config("2"));
    assert_eq!(reply["renamed"][2], json!({ "from": "up", "to": "up2" }));
    assert_eq!(reply["removed"], json!(["down", "held", "up"]));

    felis.wait_for_probes("held2", 3);
    Flow::burst(&site.router, "198.51.100.2", 2, 22);
    wait_eq(|| felis.packets("down2"), (2, 0));
    assert_eq!(felis.packets("up2"), (3, 0));
    assert_eq!(bird.changes("edge"), (3, 2));
    assert!(felis.vip("up").is_null());
    assert_has(json!(felis.pinned("vips")), "up2");

    drop(felis);
    let felis = start(&site, &config("2"));
    assert_eq!(
        felis.vip("held2")["reason"],
        "drained with --withdraw: disks"
    );
    felis.cli("undrain held2").expect(0, "undrained");
    felis.wait_for_state("held2", "announced");
    assert_eq!(felis.status()["drains"]["vips"], json!({}));
}

#[test]
fn signal_flood_is_one_reload() {
    let site = Site::new();
    let config = format!("{HEAD}{}", withdrawn_subnet(&site));
    let felis = start(&site, &config);

    let frozen = felis.process.freeze_thread("felis-reload");
    for _ in 0..200 {
        felis.process.signal(Signal::HUP);
        // A round trip through the thread that takes signals, so that the kernel does not merge
        // them.
        felis.http("GET /healthz");
    }
    site.edge.run("ip address add 192.0.2.77/24 dev eth0");
    wait_eq(|| answers(&site, "192.0.2.77"), true);

    drop(frozen);
    assert_eq!(felis.reload(&config)["outcome"], "unchanged");
    assert_eq!(felis.metric("felis_config_reload_total"), Some(2.0));
}

#[test]
fn hanging_file_costs_no_route() {
    let site = Site::new();
    let bird = site.bird();
    let web = Site::constant_vip("web", "198.51.100.1");
    let felis = start(&site, &format!("{HEAD}{web}{}", withdrawn_subnet(&site)));
    wait_eq(|| bird.count("edge"), 1);

    let strace = tamper(&felis, "felis-reload", "openat", "delay_enter=600s");
    felis.process.signal(Signal::HUP);
    wait_eq(|| felis.http("GET /healthz").status, 503);
    assert_has(
        felis.http("GET /healthz").body,
        "applying the config file has been stuck",
    );
    site.edge.run("ip address add 192.0.2.77/24 dev eth0");
    wait_eq(|| answers(&site, "192.0.2.77"), true);
    felis.cli("drain").expect(0, "drained");
    wait_eq(|| bird.changes("edge"), (2, 0));

    drop(strace);
    wait_eq(|| felis.http("GET /healthz").status, 200);
}

#[test]
fn a_failed_switch_of_tables_is_tried_again() {
    let site = Site::new();
    let old = format!(
        "{HEAD}required = false\n{}",
        Site::constant_vip("old", "198.51.100.1")
    );
    let felis = start(&site, &old);
    felis.wait_until_ready();

    // How many map calls a reload makes. The last is the wait for packets to leave the old table.
    let count_calls = tamper(&felis, "felis-reload", "bpf", "error=EIO:when=999");
    felis.reload(&(old.clone() + &Site::constant_vip("first", "198.51.100.2")));
    let calls = count_calls.log().matches("bpf(").count();
    stop(count_calls);

    let strace = tamper(
        &felis,
        "felis-reload",
        "bpf",
        &format!("error=EIO:when={calls}"),
    );
    let vips =
        Site::constant_vip("first", "198.51.100.2") + &Site::constant_vip("second", "198.51.100.3");
    let reply = felis.reload(&(old + &vips));
    stop(strace);
    assert_eq!(reply["outcome"], "failed");
    assert_has(
        &reply["error"],
        "cannot wait for packets to leave the old table",
    );

    felis
        .process
        .wait_for_log("no longer true: the filter's table is out of date");
    felis.wait_until_ready();
    felis.wait_for_state("second", "announced");
    Flow::burst(&site.router, "198.51.100.3", 2, 22);
    wait_eq(|| felis.packets("second"), (2, 0));
}

#[test]
fn failed_address_update_is_retried() {
    let site = Site::new();
    let felis = start(
        &site,
        &format!("{HEAD}required = false\n{}", withdrawn_subnet(&site)),
    );

    let strace = site.edge.start(
        "strace",
        &format!(
            "strace -f -p {} -e trace=bpf -e inject=bpf:error=EIO",
            felis.process.id()
        ),
    );
    strace.wait_for_log("attached");
    site.edge.run("ip address add 192.0.2.77/24 dev eth0");
    wait_until("the failure to be told of", || {
        felis
            .http("GET /readyz")
            .body
            .contains("the filter's table is out of date")
    });
    assert!(!answers(&site, "192.0.2.77"));

    stop(strace);
    wait_eq(|| answers(&site, "192.0.2.77"), true);
    felis.wait_until_ready();
}

#[test]
fn missing_program_is_no_edit() {
    let site = Site::new();
    let program = site.edge.write("probe", "#!/bin/sh\n");
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755)).unwrap();
    let check = format!(
        "{{ type = 'exec', timeout = '900ms', exec.command = ['{}'] }}",
        program.display()
    );
    let felis = start(
        &site,
        &format!("{HEAD}[[vips]]\nname = 'web'\nprefix = '198.51.100.1'\ncheck = {check}"),
    );

    site.edge.run("mv probe aside");
    felis.cli("reload").expect(1, "there is no program");
    assert_eq!(felis.status()["config"]["file_changed"], false);
}
