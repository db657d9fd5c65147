//! A take-over that could not be finished is refused before its commit.

use std::fs;

use felis_lab::{Felis, Process, Site, wait_eq, wait_for};

use super::faults::{assert_holds_everything, assert_refused, file, start_and_announce};
use crate::{HEAD, assert_has, binary, start};

/// Returns whether the successor has taken over. Either way one daemon must be left.
#[track_caller]
fn try_take_over(felis: &mut Felis, mut successor: Process) -> bool {
    let has_started = wait_for("the successor to start or to exit", || {
        let has_started = successor.log().contains("started with");
        (has_started || successor.exited().is_some()).then_some(has_started)
    });
    if has_started {
        felis.hand_over_to(successor);
    } else {
        assert!(felis.process.exited().is_none(), "both daemons are gone");
    }
    has_started
}

#[test]
fn too_few_tasks() {
    // The limit counts a user's tasks, and never root's.
    const USER: u32 = 61_028;
    let site = Site::new();
    let bird = site.bird();
    site.edge.run(&format!("chown {USER} ."));
    site.edge.write("felis", "");
    site.edge
        .run(&format!("mount --bind {} felis", binary().display()));
    let keys = "xdp.enabled = false\nbgp.listen_port = -1\nbgp.install_default = true";
    let command = "[[vips]]\nname = 'run'\nprefix = '198.51.100.11'\n\
                   check = { type = 'http', http.proto = 'https', http.host = '127.0.0.1' }";
    Felis::configure(&site.edge, &format!("{keys}\n{}{command}", file()));
    let run = |limit: &str| {
        format!(
            "setpriv --reuid={USER} --regid={USER} --clear-groups --pdeathsig=KILL \
         prlimit {limit} ./felis run --take-over --config felis.toml"
        )
    };
    let mut felis = Felis::launch(&site.edge, binary(), site.edge.line(&run("")));
    bird.wait_for_route("edge", "198.51.100.10/32");
    let changes = bird.changes("edge");

    let tasks = fs::read_dir(format!("/proc/{}/task", felis.process.id()))
        .unwrap()
        .count();
    let needed = (1..30).find(|room| {
        let successor = site.edge.start(
            &format!("room-{room}"),
            &run(&format!("--nproc={}", tasks + room)),
        );
        try_take_over(&mut felis, successor)
    });
    assert!(needed > Some(4), "{needed:?}");
    felis.wait_for_probes("web", 1);
    assert_eq!(bird.changes("edge"), changes);
    felis.cli("drain").expect(0, "drained");
    wait_eq(|| bird.changes("edge").0, changes.0 + 1);
}

#[test]
fn too_little_address_space() {
    let site = Site::new();
    let bird = site.bird();
    let mut felis = start_and_announce(&site, &bird);
    let mut refusals = String::new();
    for mebibytes in (64_u64..4096).step_by(32) {
        let successor = felis.start_successor(&format!("prlimit --as={}", mebibytes << 20));
        let log = successor.log_path().to_owned();
        if try_take_over(&mut felis, successor) {
            break;
        }
        refusals += &fs::read_to_string(log).unwrap();
    }
    assert_has(
        refusals,
        "a take-over needs room for 128 MiB more of address space",
    );
    assert_eq!(felis.metric("felis_take_overs_total"), Some(1.0));
    assert_holds_everything(&felis, &bird);
}

#[test]
fn native_mode_that_an_uplink_lacks() {
    let site = Site::new();
    let bird = site.bird();
    site.edge.run("ip link add br0 up type bridge");
    let with = |key: &str| format!("xdp.interfaces = ['eth0', 'br0']\nxdp.{key}\n{}", file());
    for key in ["mode = 'auto'", "mode = 'generic'", "enabled = false"] {
        let felis = start(&site, &with(key));
        wait_eq(|| bird.count("edge"), 1);
        let was_filtered = site.edge.has_xdp("br0");

        Felis::configure(&site.edge, &with("mode = 'native'"));
        let refusal = "cannot attach to br0 in native mode";
        felis.cli("restart --dry-run").expect(1, refusal);
        assert_refused(felis.start_successor(""), 1, refusal);
        assert_eq!(site.edge.has_xdp("br0"), was_filtered);
        assert_eq!(bird.count("edge"), 1);
        drop(felis);
        wait_eq(|| bird.count("edge"), 0);
    }
}

#[test]
fn a_renamed_drain_that_cannot_be_stored() {
    let site = Site::new();
    let named = |name| format!("{HEAD}{}", Site::constant_vip(name, "198.51.100.10"));
    let mut felis = start(&site, &named("old"));
    felis.cli("drain old").expect(0, "drained");
    // In the way of the file that is written first.
    fs::create_dir(site.edge.path("state/drain.new")).unwrap();

    assert_eq!(felis.reload(&named("new"))["outcome"], "rejected");
    assert_refused(felis.start_successor(""), 1, "cannot write");
    assert_eq!(felis.vip("old")["state_name"], "pessimized");

    fs::remove_dir(site.edge.path("state/drain.new")).unwrap();
    felis.take_over();
    assert_eq!(felis.vip("new")["state_name"], "pessimized");
    assert_has(
        fs::read_to_string(site.edge.path("state/drain.json")).unwrap(),
        "\"new\"",
    );
}
