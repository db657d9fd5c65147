//! `felis capture`, and the busiest sources.

use std::time::Duration;

use felis::{
    dataplane::xdp::{Purpose, Subscription},
    status::sources::SampleCounts,
};
use felis_lab::{
    Felis, Flow, Process, Signal, Site, Terminal,
    frame::{UDP, frame, test_run},
    http, wait_eq, wait_until,
};

use super::{install, load};
use crate::{HEAD, assert_has, start};

fn three_vips(site: &Site, keys: &str) -> Felis {
    site.service.fail("/shut");
    let vips = [
        Site::constant_vip("open", "198.51.100.1 2001:db8:f::1"),
        Site::vip("shut", "198.51.100.2"),
        Site::constant_vip("filtered", "198.51.100.3") + "filter.allow = 'tcp'\n",
    ];
    let felis = start(site, &format!("{keys}\n{HEAD}{}", vips.concat()));
    for vip in ["open", "filtered"] {
        felis.wait_for_state(vip, "announced");
    }
    felis
}

fn capture(felis: &Felis, name: &str, words: &str) -> Process {
    let process = Process::start(
        felis.command(&format!("capture {words}")),
        felis.host.path(name),
    );
    process.wait_for_log("capturing");
    process
}

#[test]
fn capture_shows_verdicts() {
    let site = Site::new();
    let felis = three_vips(&site, "");
    let program = || site.edge.link("eth0")["xdp"]["prog"]["id"].take();
    let before = program();
    let mut all = capture(&felis, "all", "");
    let mut dropped = capture(
        &felis,
        "dropped",
        "--dropped --count 2 --write dropped.pcapng",
    );
    let mut one = capture(&felis, "one", "filtered --count 1");
    let mut nothing = capture(&felis, "nothing", "open --dropped --write nothing.pcapng");
    felis.cli("status").expect(0, "4 captures under way");

    for to in ["2001:db8:f::1", "198.51.100.2", "198.51.100.3"] {
        Flow::burst(&site.router, to, 1, 1000);
    }
    all.wait_for_log("eth0  filtered  drop port  udp 192.0.2.1:");
    assert_has(all.log(), "eth0  open  pass open  udp [2001:db8::1]:");
    assert_has(all.log(), " > [2001:db8:f::1]:9  1062 bytes");
    assert_has(all.log(), "eth0  shut  drop withdrawn");
    assert!(one.wait().success() && dropped.wait().success());
    assert_has(
        one.log(),
        " > 198.51.100.3:9  1042 bytes\n1 captured, 0 skipped",
    );
    let read = site.edge.run("tcpdump -nr dropped.pcapng");
    assert_has(&read, "> 198.51.100.2.9: UDP, length 1000");
    assert_eq!(read.lines().count(), 2);

    nothing.signal(Signal::INT);
    assert!(nothing.wait().success());
    assert_has(nothing.log(), "0 captured");
    assert_eq!(site.edge.run("tcpdump -nr nothing.pcapng"), "");
    all.signal(Signal::KILL);
    all.wait();
    wait_eq(|| felis.metric("felis_watchers"), Some(0.0));
    assert_eq!(program(), before);

    felis
        .cli("capture typo --write dropped.pcapng")
        .expect(1, "no VIP named `typo`");
    assert_eq!(site.edge.run("tcpdump -nr dropped.pcapng"), read);
}

#[test]
fn capture_needs_rights() {
    let site = Site::new();
    let keys = "api.listen = ':59179'\napi.write_timeout = '3s'";
    let mut felis = three_vips(&site, keys);
    assert_eq!(felis.http("GET /api/v1/capture").status, 403);
    let file = std::fs::read_to_string(site.edge.path("felis.toml")).unwrap();
    site.edge
        .write("felis.toml", format!("api.token = 'secret'\n{file}"));

    let mut local = capture(&felis, "local", "shut");
    felis.take_over();
    local.wait_for_log("capturing again");
    Flow::burst(&site.router, "198.51.100.2", 1, 22);
    local.wait_for_log("drop withdrawn");
    local.signal(Signal::TERM);
    assert!(local.wait().success());

    let ask = |request| {
        http::request(&site.router, "192.0.2.2:59179", request, &[], "")
            .unwrap()
            .status
    };
    assert_eq!(ask("GET /api/v1/capture"), 401);
    assert_eq!(ask("GET /api/v1/sources"), 200);
    let line = format!(
        "env FELIS_TOKEN=secret {} capture --addr \
                        192.0.2.2:59179",
        felis.binary.display()
    );
    let remote = site.router.start("remote", &line);
    let _flow = Flow::start(&site.router, "198.51.100.2", Duration::from_millis(10));
    remote.wait_for_log("drop withdrawn");
    site.router.write(
        "no.nft",
        "table inet t { chain c { type filter hook input priority 0; drop; }; }",
    );
    site.router.run("nft -f no.nft");
    wait_eq(|| felis.metric("felis_watchers"), Some(0.0));
}

#[test]
fn samples_account_for_a_flood() {
    let mut filter = load();
    install(
        &mut filter,
        &(Site::constant_vip("loud", "198.51.100.1")
            + &Site::constant_vip("quiet", "198.51.100.2")),
    );
    let interest = Subscription {
        purpose: Purpose::Sources,
        vips: None,
        only_dropped: false,
    };
    let mut receiver = filter.tap.watch(interest).unwrap();
    let send = |vip: u8, source: u32, repeat| {
        let mut frame = frame(&[], [198, 51, 100, vip].into(), UDP, &[0, 1, 0, 53], 64);
        frame[26..30].copy_from_slice(&(0xc612_0000 + source).to_be_bytes());
        test_run(&*filter.objects.program, &frame, repeat);
    };

    // One source sends two thirds, and 200,000 others the rest.
    let mut counts = SampleCounts::default();
    let [mut samples, mut quiet, mut accounted] = [0, 0, 0];
    let mut read = || {
        while let Ok(sampled) = receiver.try_recv() {
            counts.add(&sampled);
            samples += 1;
            accounted += sampled.stands_for;
            quiet += u64::from(sampled.frame[33] == 2);
        }
        accounted
    };
    let mut packets = 600_020;
    for nth in 1..=200_000 {
        if nth % 20_000 == 1 {
            send(1, 0, 20_000);
        }
        send(1, 0, 1);
        send(1, nth, 1);
        if nth % 10_000 == 0 {
            send(2, 0, 1);
        }
        read();
    }
    wait_until("a sample that stands for the last ones", || {
        send(1, 0, 1);
        packets += 1;
        read() >= 600_020
    });
    assert!(accounted <= packets);
    assert!(
        samples < accounted * 3 / 4 && quiet >= 15,
        "{samples} and {quiet} for {accounted}"
    );

    let found = counts.finish(Duration::from_secs(1), None, |_, _| None);
    assert_eq!(found.sources[0].name, "198.18.0.0");
    assert!((320_000.0..480_000.0).contains(&found.sources[0].passed_pps));
    assert_eq!(found.sources.last().unwrap().name, "others");
}

#[test]
fn busiest_senders_are_named() {
    let site = Site::new();
    let felis = three_vips(&site, "");
    let _flows = ["2001:db8:f::1", "198.51.100.3"]
        .map(|to| Flow::start(&site.router, to, Duration::from_millis(5)));
    let once = felis.cli("top --sources open");
    once.expect(0, "2001:db8::/64");
    assert!(once.text.contains("udp/9") && !once.text.contains("192.0.2.1"));

    // Even what its filter drops is traffic that has not gone.
    felis
        .cli("drain filtered --wait --timeout 1s")
        .expect(1, "still sending: 192.0.2.1 (");
    felis
        .cli("drain --wait --timeout 1s")
        .expect(1, "2001:db8::/64 (");

    let top = Terminal::open(&felis, "top --sources");
    top.wait_for(&["192.0.2.1", "udp/9", "estimated from"]);
    top.press("q");
    wait_eq(|| felis.metric("felis_watchers"), Some(0.0));
}
