//! What each node says of the others.

use felis_lab::{Felis, Fleet, FleetPlan, Signal, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, binary, refusal, start};

#[track_caller]
fn wait_for_problem(felis: &Felis, words: &str) {
    wait_until(words, || {
        felis.status()["site"]["nodes"][0]["problem"]
            .to_string()
            .contains(words)
    });
    assert_eq!(felis.metric("felis_site_node_up"), Some(0.0));
}

#[test]
fn node_problems_are_named() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let file = fleet.plan.file(2);
    let [first, second] = &mut fleet.nodes[..] else {
        unreachable!()
    };
    let mut restart = |file: &str| {
        Felis::configure(&second.host, file);
        second.take_over();
    };
    let is_relaying = || first.status()["site"]["nodes"][0]["relaying"] == true;

    restart(&file.replace(Fleet::KEY, "quite another key altogether"));
    wait_for_problem(first, "wrong key");
    wait_eq(is_relaying, false);
    first
        .cli("status")
        .expect(0, "! node 198.18.2.3: wrong key");
    first.cli("events").expect(0, "down: ");

    restart(&format!(
        "xdp.enabled = false\n{}",
        file.replace("keep_connections = true", "")
    ));
    wait_for_problem(first, "the filters do not");
    restart(&file);
    wait_eq(|| first.metric("felis_site_node_up"), Some(1.0));

    second.host.write(
        "no.nft",
        "table inet t { chain c { type filter hook input priority 0; udp dport 59180 drop; }; }",
    );
    second.host.run("nft -f no.nft");
    wait_for_problem(first, "port 59180 is blocked");
    wait_for_problem(second, "a host's firewall blocks UDP port 59180");
    assert!(is_relaying());

    second.process.signal(Signal::KILL);
    wait_for_problem(first, "no greeting");
    assert!(!is_relaying());
    assert!(!format!("{}{}", first.status(), first.process.log()).contains(Fleet::KEY));
}

#[test]
fn unlisted_host_waits() {
    let site = Site::new();
    let keys = format!("site = {{ nodes = ['192.0.2.8'], key = '{}' }}", Fleet::KEY);
    let felis = start(&site, &format!("{keys}\n{HEAD}{}", Fleet::VIP));
    wait_until("the warning", || {
        felis.status()["warnings"]
            .to_string()
            .contains("none of the addresses")
    });
    site.edge.run("ip address add 192.0.2.8/32 dev lo");
    wait_eq(|| felis.status()["site"]["address"].clone(), "192.0.2.8");
}

#[test]
fn bad_site_is_refused() {
    let site = Site::new();
    let key = Fleet::KEY;
    let crowd: Vec<_> = (0..65)
        .map(|number| Site::address(number).to_string())
        .collect();
    for (keys, words) in [
        (String::new(), "`keep_connections` needs `site`"),
        (
            format!("xdp.enabled = false\nsite = {{ nodes = '192.0.2.2', key = '{key}' }}"),
            "needs the filter",
        ),
        (
            format!("site = {{ nodes = ['192.0.2.2', '2001:db8::3'], key = '{key}' }}"),
            "all IPv4 or all IPv6",
        ),
        (
            format!("site = {{ nodes = ['192.0.2.2', '192.0.2.2'], key = '{key}' }}"),
            "listed twice",
        ),
        (
            format!("site = {{ nodes = {crowd:?}, key = '{key}' }}"),
            "limit of 64 nodes",
        ),
        (
            format!("site = {{ nodes = [], key = '{key}' }}"),
            "`nodes` is empty",
        ),
        (
            format!("site = {{ nodes = '192.0.2.2', key = ['{key}', 'hunter2'] }}"),
            "at least 16 bytes",
        ),
        ("site.nodes = '192.0.2.2'".into(), "`key` is required"),
    ] {
        let finished = refusal(&site.edge, &format!("{keys}\n{HEAD}{}", Fleet::VIP));
        assert_eq!(finished.code, 2);
        assert!(
            !finished.text.contains(key) && !finished.text.contains("hunter2"),
            "{}",
            finished.text
        );
        assert_has(finished.text, words);
    }
}
