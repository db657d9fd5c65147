//! What the daemon keeps, and what it can do without.

use std::{collections::BTreeSet, process::Command};

use felis_lab::{Felis, Finished, Site, wait_eq};

use crate::{HEAD, binary, start};

/// A command as nobody, and with a copy of the binary, whose own directory may be closed to others.
fn as_nobody(site: &Site, words: &str) -> Command {
    if !site.edge.path("felis").exists() {
        site.edge.write("felis", "");
        site.edge
            .run(&format!("mount --bind {} felis", binary().display()));
    }
    site.edge.line(&format!(
        "setpriv --reuid=65534 --regid=65534 --clear-groups --pdeathsig=KILL ./felis {words} \
         --config felis.toml"
    ))
}

#[test]
fn every_thread_gives_up_what_it_no_longer_needs() {
    let site = Site::new();
    let felis = start(
        &site,
        &format!("{HEAD}{}", Site::vip("web", "198.51.100.10")),
    );
    assert_eq!(
        felis.reload(&format!("{HEAD}{}", Site::vip("new", "198.51.100.11")))["outcome"],
        "applied"
    );
    let threads = std::fs::read_dir(format!("/proc/{}/task", felis.process.id()))
        .unwrap()
        .flatten();
    let statuses: String = threads
        .filter_map(|thread| std::fs::read_to_string(thread.path().join("status")).ok())
        .collect();
    let sets: BTreeSet<_> = statuses
        .lines()
        .filter_map(|line| line.strip_prefix("Cap")?.split_whitespace().nth(1))
        .collect();
    // CAP_BPF, CAP_NET_RAW and CAP_NET_ADMIN.
    assert_eq!(sets, ["0000000000000000", "0000008000003000"].into());

    Finished::of(&mut as_nobody(&site, "status"))
        .expect(1, "permission denied; use sudo, or join the group");
    Finished::of(&mut as_nobody(&site, "check")).expect(0, "healthy");
}

#[test]
fn thread_priorities() {
    let site = Site::new();
    let felis = start(&site, &format!("vips = []\n{HEAD}"));
    let thread = |name| felis.process.thread(name);
    // It is the one part of the request that every kernel shows.
    let has_asked = |name| {
        site.edge
            .run(&format!("chrt --pid {}", thread(name)))
            .contains("RESET_ON_FORK")
    };
    wait_eq(
        || ["felis-engine", "felis-probes", "felis-routing", "felis"].map(has_asked),
        [true, true, true, false],
    );

    let nice = |name| {
        let stat = std::fs::read_to_string(format!(
            "/proc/{}/task/{}/stat",
            felis.process.id(),
            thread(name)
        ))
        .unwrap();
        stat.split_whitespace()
            .nth(18)
            .unwrap()
            .parse::<i32>()
            .unwrap()
    };
    wait_eq(|| nice("felis-reload"), (nice("felis") + 5).min(19));
}

#[test]
fn runs_unprivileged_without_filter() {
    let site = Site::new();
    let bird = site.bird();
    site.edge.run("chown 65534 .");
    let config = format!(
        "bgp.listen_port = 1179\n{HEAD}{}",
        Site::vip("web", "198.51.100.10")
    );
    Felis::configure(&site.edge, &config);
    Finished::of(&mut as_nobody(&site, "run"))
        .expect(1, "not permitted; run felis as root or with CAP_BPF");

    Felis::configure(&site.edge, &format!("xdp.enabled = false\n{config}"));
    let felis = Felis::launch(&site.edge, binary(), as_nobody(&site, "run"));
    wait_eq(|| bird.count("edge"), 1);
    felis.wait_until_ready();
    felis
        .cli("drain --wait")
        .expect(1, "the filter is not attached; the drain stays");
}
