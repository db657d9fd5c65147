//! The local address guard, managed addresses, and the lower-priority file.

use felis_lab::{Signal, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, cli, start};

fn has(site: &Site, interface: &str, address: &str) -> bool {
    site.edge
        .run(&format!("ip address show dev {interface}"))
        .contains(&format!(" {address}/"))
}

#[test]
fn missing_address_fails_checks() {
    let site = Site::new();
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}require_local_address = true\nlocal_interface = 'eth0'",
            Site::vip("web", "2001:db8:f::10")
        ),
    );
    let detail = || felis.vip("web")["checks"][0]["last_detail"].clone();
    site.edge.add_to_loopback("2001:db8:f::10/128");
    wait_eq(detail, "eth0 does not have 2001:db8:f::10");
    cli(&site.edge, "check --config felis.toml").expect(1, "eth0 does not have");
    cli(&site.edge, "check --config felis.toml --skip-local-address").expect(0, "healthy");

    site.edge.sysctl("ipv6/conf/eth0/accept_dad", "1");
    site.edge.sysctl("ipv6/conf/eth0/dad_transmits", "2");
    site.edge.run("ip address add 2001:db8:f::10/128 dev eth0");
    wait_eq(detail, "2001:db8:f::10 is still tentative");
    felis.wait_for_state("web", "announced");
    assert_eq!(felis.metric("felis_vip_local_address_assigned"), Some(1.0));
    site.edge
        .run("ip address delete 2001:db8:f::10/128 dev eth0");
    felis.wait_for_state("web", "withdrawn");
}

#[test]
fn managed_address_lifecycle() {
    let site = Site::new();
    let bird = site.bird();
    site.edge.run("ip address add 198.51.100.99/32 dev lo");
    let managed = |name, prefixes| crate::patient_vip(name, prefixes) + "manage_address = true\n";
    let web = managed("web", "198.51.100.10 2001:db8:f::10");
    let theirs = managed("theirs", "198.51.100.99");
    let felis = start(
        &site,
        &format!("{HEAD}{web}{theirs}{}", managed("old", "198.51.100.11")),
    );
    wait_eq(|| bird.count("edge"), 4);
    assert_eq!(
        felis.metric(r#"felis_check_total{vip="web",check="http",result="fail"}"#),
        Some(0.0)
    );

    site.edge.run("ip address delete 198.51.100.10/32 dev lo");
    wait_until("the address to return", || {
        has(&site, "lo", "198.51.100.10")
    });
    site.service.fail("/web");
    felis.wait_for_state("web", "withdrawn");
    felis.wait_for_probes("web", 2);
    assert!(has(&site, "lo", "2001:db8:f::10"));

    // After a crash it knows its own, even one that has left the file meanwhile.
    felis.process.signal(Signal::KILL);
    drop(felis);
    site.service.mend("/web");
    let mut felis = start(
        &site,
        &format!("{HEAD}{web}{theirs}{}", managed("new", "198.51.100.12")),
    );
    assert!(!has(&site, "lo", "198.51.100.11"));
    wait_eq(|| bird.count("edge"), 4);
    felis.reload(&format!("{HEAD}{web}{theirs}"));
    wait_until("the address to go", || !has(&site, "lo", "198.51.100.12"));
    assert_eq!(bird.count("edge"), 3);

    felis.process.signal(Signal::TERM);
    felis.process.wait();
    assert_eq!(
        ["198.51.100.10", "2001:db8:f::10", "198.51.100.99"]
            .map(|address| has(&site, "lo", address)),
        [false, false, true]
    );
}

#[test]
fn failed_address_is_retried() {
    let site = Site::new();
    let felis = start(&site, &format!("vips = []\n{HEAD}"));
    let web = Site::vip("web", "198.51.100.10") + "manage_address = true\nlocal_interface = 'br0'";
    felis_lab::Felis::configure(&site.edge, &format!("{HEAD}{web}"));
    let reply = felis.http("POST /api/v1/reload");
    assert_eq!(reply.status, 500);
    assert_eq!(reply.json()["outcome"], "failed");
    assert_has(&reply.json()["error"], "there is no interface br0");
    assert_has(
        &felis.status()["warnings"],
        "the managed addresses are out of date",
    );
    site.edge.run("ip link add br0 type bridge");
    felis.wait_for_state("web", "announced");
    wait_eq(
        || felis.status()["warnings"].to_string().contains("managed"),
        false,
    );
}

#[test]
fn priority_file_counts_from_start() {
    let site = Site::new();
    let bird = site.bird();
    let file = site.edge.write("maintenance", "");
    let policy = format!("lower_priority_file = '{}'", file.display());
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}",
            Site::vip_with(
                "web",
                "198.51.100.10",
                "interval = '1h', timeout = '9s'",
                &policy
            )
        ),
    );

    let hops = || {
        bird.wait_for_route("edge", "198.51.100.10/32")
            .path
            .split(' ')
            .count()
    };
    assert_eq!(hops(), 7);
    assert_eq!(
        felis.metric(r#"felis_vip_transitions_total{vip="web",to="announced"}"#),
        Some(0.0)
    );
    std::fs::remove_file(file).unwrap();
    wait_eq(hops, 1);
    site.edge.write("maintenance", "");
    wait_eq(hops, 7);
    assert_has(&felis.vip("web")["reason"], "maintenance exists");
}

#[test]
fn a_managed_address_is_never_chosen_as_a_source() {
    let site = Site::new();
    let other = site.lab.host("other");
    site.lab.cable(
        (&site.edge, "up0", "fe80::2/64"),
        (&other, "eth0", "fe80::1/64"),
    );
    site.edge.run("ip -6 address flush dev eth0 scope global");
    site.edge.add_to_loopback("2001:db8:a::2/128");
    site.edge.run("ip -6 route add default via fe80::1 dev up0");
    site.edge
        .run("ip -4 route add default via inet6 fe80::1 dev up0");

    let config = format!(
        "{HEAD}{}manage_address = true",
        Site::vip("dns", "198.51.100.53 2001:db8:a::53")
    );
    let sources_are_the_hosts = || {
        let felis = start(&site, &config);
        felis.wait_for_state("dns", "announced");
        assert_has(
            site.edge.run("ip route get 2001:db8:a::55"),
            "src 2001:db8:a::2 ",
        );
        assert_has(site.edge.run("ip route get 203.0.113.9"), "src 192.0.2.2 ");
        site.router.wait_for_port("198.51.100.53:80");
        site.edge.wait_for_port("[2001:db8:a::53]:80");
    };
    sources_are_the_hosts();

    // As 0.1.0 left them after a crash.
    let listed = site.edge.run("ip address show dev lo");
    let metric = listed
        .split("metric ")
        .nth(1)
        .unwrap()
        .split(' ')
        .next()
        .unwrap();
    for address in ["198.51.100.53/32", "2001:db8:a::53/128"] {
        site.edge
            .run(&format!("ip address delete {address} dev lo"));
        site.edge
            .run(&format!("ip address add {address} dev lo metric {metric}"));
    }
    sources_are_the_hosts();
}
