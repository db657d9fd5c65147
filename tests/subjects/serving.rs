//! A VIP is announced only while it can be served, and what can be served is not dropped.

use std::time::Duration;

use felis_lab::{Felis, Flow, Process, Signal, Site, wait_eq, wait_until};

use crate::{HEAD, assert_has, cli, start};

const WEB: &str = "198.51.100.10";
/// Only a probe that is asked for comes in a test's time.
const SELDOM: &str = "interval = '1h', timeout = '5s', rise = 2, fall = 3";

fn probe(felis: &Felis, vip: &str) {
    assert_eq!(
        felis.http(&format!("POST /api/v1/vips/{vip}/check")).status,
        200
    );
}

fn start_seldom_probed(site: &Site) -> Felis {
    let vip = Site::vip_with("web", WEB, SELDOM, "");
    let felis = start(site, &format!("{HEAD}{vip}"));
    probe(&felis, "web");
    probe(&felis, "web");
    felis.wait_for_state("web", "announced");
    felis
}

#[test]
fn undrain_waits_for_a_stopped_service() {
    let site = Site::new();
    let _bird = site.bird();
    let mut felis = start_seldom_probed(&site);
    for (drain, state) in [
        ("drain web", "pessimized"),
        ("drain --withdraw", "withdrawn"),
    ] {
        felis.cli(drain).expect(0, "drained");
        site.service.fail("/web");
        let undrain = if drain == "drain web" {
            "undrain web"
        } else {
            "undrain"
        };
        felis
            .cli(&format!("{undrain} --wait --timeout 1s"))
            .expect(1, "undrained, but check http has just failed");

        felis.take_over();
        site.service.mend("/web");
        probe(&felis, "web");
        assert_eq!(felis.vip("web")["state_name"], state);
        probe(&felis, "web");
        assert_eq!(felis.vip("web")["state_name"], "announced");
    }
}

#[test]
fn undrain_waits_for_the_daemon() {
    let site = Site::new();
    let _bird = site.bird();
    let config = format!("{HEAD}{}", Site::vip("web", WEB));
    let mut felis = start(&site, &config);
    felis.cli("drain").expect(0, "drained");
    felis.process.signal(Signal::TERM);
    felis.process.wait();
    felis
        .cli("undrain --wait --timeout 1s")
        .expect(1, "it is not running there");

    let mut waiting = Process::start(felis.command("undrain --wait"), site.edge.path("wait.log"));
    waiting.wait_for_log("felis is not running yet");
    let _felis = start(&site, &config);
    assert!(waiting.wait().success());
    waiting.wait_for_log("announced to 1 of 1 neighbor");
}

#[test]
fn withdraw_unless_earns_a_route() {
    let site = Site::new();
    let bird = site.bird();
    site.service.fail("/database");
    site.service.fail("/stopped");
    let vip = |name: &str, prefix: &str| {
        let check = |name: &str, url: &str| {
            format!(
                "{{ name = '{name}', type = 'http', interval = '200ms', timeout = '190ms', http = {{ host = '127.0.0.1', url = '/{url}' }} }}"
            )
        };
        format!(
            "[[vips]]\nname = '{name}'\nprefix = '{prefix}'\nchecks = [{}, {}]\npolicy.withdraw_unless = 'nginx'\n",
            check("nginx", name),
            check("database", "database")
        )
    };
    let felis = start(
        &site,
        &format!(
            "{HEAD}{}{}",
            vip("web", WEB),
            vip("stopped", "198.51.100.11")
        ),
    );
    assert_eq!(
        bird.wait_for_route("edge", "198.51.100.10/32").communities,
        "(65535,0)"
    );
    felis.wait_for_probes("stopped", 6);
    assert_eq!(felis.vip("stopped")["state_name"], "withdrawn");
}

#[test]
fn planned_withdrawal_passes_stragglers() {
    let site = Site::new();
    let bird = site.bird();
    let vips =
        Site::vip("web", WEB) + &Site::vip_with("strict", "198.51.100.11", "", "drop_after = '0s'");
    let felis = start(&site, &format!("{HEAD}{vips}"));
    wait_eq(|| bird.count("edge"), 2);

    felis.cli("drain --withdraw").expect(0, "drained");
    wait_eq(|| felis.vip("strict")["dropping"].clone(), true);
    Flow::burst(&site.router, WEB, 5, 22);
    wait_eq(|| felis.packets("web"), (5, 0));
    wait_eq(|| felis.vip("web")["dropping"].clone(), true);
    Flow::burst(&site.router, WEB, 2, 22);
    wait_eq(|| felis.packets("web"), (5, 2));
}

#[test]
fn covered_address_passes_until_its_verdict() {
    let site = Site::new();
    let cover = format!("{HEAD}{}", Site::constant_vip("cover", "198.51.100.0/24"));
    let mut felis = start(&site, &cover);
    felis.wait_for_state("cover", "announced");
    site.service.fail("/web");

    let flow = Flow::start(&site.router, WEB, Duration::from_micros(200));
    let undecided = "interval = '1h', timeout = '5s', rise = 9, fall = 4";
    let vips = Site::vip_with("web", WEB, undecided, "")
        + &Site::vip_with("apart", "198.18.0.1", undecided, "");
    assert_eq!(felis.reload(&(cover + &vips))["outcome"], "applied");
    felis.take_over();
    let sent = flow.sent();
    wait_until("more packets", || flow.sent() > sent + 100);
    assert!(matches!(felis.packets("web"), (1.., 0)));
    assert_eq!(felis.vip("apart")["dropping"], true);

    for _ in 0..4 {
        probe(&felis, "web");
    }
    wait_until("the drops", || felis.packets("web").1 > 0);
}

#[test]
fn filter_that_shuts_clients_out_is_named() {
    const LACKS: &str =
        "`filter.allow` lacks udp/53, so clients cannot reach what check dns probes";
    let site = Site::new();
    let file = |allow: &str| {
        format!(
            "{HEAD}[[vips]]\nname = 'dns'\nprefix = '198.51.100.53'\nmanage_address = true\n\
             check = {{ type = 'dns', timeout = '900ms', dns.names = ['example.com'] }}\nfilter.allow = [{allow}]"
        )
    };
    let _server = site.edge.start("dnsmasq", "dnsmasq -d --no-resolv --no-hosts --conf-file=/dev/null --host-record=example.com,192.0.2.7");
    let felis = start(&site, &file("'udp'"));
    felis.wait_for_state("dns", "announced");
    Flow::burst(&site.router, "198.51.100.53", 100, 22);
    wait_eq(|| felis.packets("dns"), (100, 0));
    assert!(!felis.cli("status").text.contains("`filter"));

    Felis::configure(&site.edge, &file("'udp/35', 'tcp/53'"));
    cli(&site.edge, "validate -c felis.toml").expect(0, LACKS);
    felis.cli("reload").expect(0, LACKS);
    Flow::burst(&site.router, "198.51.100.53", 40, 22);
    wait_until("the note", || {
        felis
            .cli("status")
            .text
            .contains("drops nearly all that it gets: 100%")
    });
    let status = felis.cli("status").text;
    let row = status
        .lines()
        .find(|line| line.contains("198.51.100.53/32"))
        .unwrap();
    assert_eq!(
        row.split_whitespace().skip(5).take(3).collect::<Vec<_>>(),
        ["100", "0", "40"]
    );
    assert_has(row, LACKS);
}
