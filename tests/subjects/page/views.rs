//! What each part of the page shows.

use std::time::Duration;

use felis_lab::{Finished, Fleet, FleetPlan, Flow, Signal, Site, Terminal, wait_eq, wait_until};
use serde_json::{Value, json};

use super::browser::Browser;
use crate::{HEAD, assert_has, binary, start};

#[test]
fn page_follows_a_failover() {
    let site = Site::new();
    let _bird = site.bird();
    let vips = [
        ("web", "198.51.100.10 2001:db8:f::10"),
        ("api", "198.51.100.11"),
        ("dns", "198.51.100.53"),
        ("ntp", "198.51.100.123"),
    ];
    let vips = vips.map(|(name, prefixes)| {
        Site::vip_with(
            name,
            prefixes,
            "timeout = '900ms', interval = '1s', fall = 2",
            "fail_action = 'withdraw'",
        )
    });
    let felis = start(&site, &format!("{HEAD}{}", vips.concat()));
    let _flows = [(10, 400), (11, 900), (53, 1500)].map(|(host, pause)| {
        Flow::start(
            &site.router,
            &format!("198.51.100.{host}"),
            Duration::from_micros(pause),
        )
    });
    let browser = Browser::open(&site.edge);
    let fill_the_graphs_for_a_picture = |samples: u64| {
        if std::env::var_os("FELIS_SCREENSHOTS").is_some() {
            browser.wait_for_refreshes(samples);
        }
    };
    browser.wait_for_text("peers", "established");
    fill_the_graphs_for_a_picture(20);
    browser.wait_for_text("packets-now", " 0 dropped");

    site.service.fail("/api");
    felis.cli("drain ntp --reason upgrade").expect(0, "drained");
    browser.wait_for_text("vips", "status 503, expected 200");
    wait_until("the drops", || {
        let rates = browser.text("packets-now");
        rates.contains(" dropped") && !rates.contains(" 0 dropped")
    });
    browser.wait_for_text("events", "announced → withdrawn");
    browser.click("#vips summary");
    fill_the_graphs_for_a_picture(15);
    let opened = |part: &str| {
        let text = format!("document.querySelector('details[open] {part}')?.innerText");
        browser.eval(&text).to_string()
    };
    wait_until("its check", || opened(".row").contains("unhealthy"));
    wait_until("its sources", || {
        let tables = opened(".sources");
        tables.contains("192.0.2.1") && tables.contains("udp/9")
    });
    browser.screenshot("status-page");

    let background = || browser.eval("getComputedStyle(document.body).backgroundColor");
    let light = background();
    browser.look_like(390, 1200, "dark");
    browser.wait_for_refreshes(2);
    assert!(background() != light && browser.eval("document.documentElement.scrollWidth") == 390);
    browser.screenshot("phone");

    let markup = "<img src=x onerror=document.title=1>";
    Finished::of(felis.command("drain").args(["--reason", markup])).expect(0, "drained");
    wait_until("the reason, as text", || {
        browser.text("banners").contains(markup)
    });
    assert_eq!(browser.eval("document.images.length"), 0);
    drop(felis);
    wait_until("the loss to show", || {
        browser.text("lost").contains("No answer from felis")
    });
}

#[test]
fn page_with_ten_thousand_vips() {
    let site = Site::new();
    let _bird = site.bird();
    let vips = (0..10_000).map(|n| {
        Site::constant_vip(&format!("v{n}"), &Site::address(n).to_string())
            .replace("'always'", "'always', interval = '1h'")
    });
    let felis = start(&site, &format!("{HEAD}{}", vips.collect::<String>()));
    felis.cli("drain v7777").expect(0, "drained");

    let browser = Browser::open(&site.edge);
    wait_until("every VIP", || {
        browser.text("states").contains("9999 announced")
    });
    assert_eq!(browser.rows(), json!(100));
    assert_eq!(browser.first_row(), "v7777");
    browser.click("[data-state=pessimized]");
    wait_eq(|| browser.rows(), 1);
    browser.click("[data-state=pessimized]");
    browser.act("#filter", "value", &json!({ "text": "V987" }));
    wait_eq(|| browser.rows(), 11);
}

#[test]
fn page_shows_the_site() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let [first, second] = &fleet.nodes[..] else {
        unreachable!()
    };
    first.reload(&(fleet.plan.file(1) + "filter.allow = 'tcp/80'"));
    let browser = Browser::open(&first.host);
    wait_until("the other node", || {
        browser.text("site").contains("can relay, MTU 1500")
    });
    assert_has(browser.text("vips"), "0 packets relayed out");
    assert_has(browser.text("vips"), "allows tcp/80");

    second.process.signal(Signal::KILL);
    wait_until("its loss", || browser.text("site").contains("no greeting"));
    browser.screenshot("site");

    let top = Terminal::open(first, "top");
    top.wait_for(&["0 of 1 other nodes up", "FILTERED/s", "RELAY IN/s"]);
}

#[test]
fn site_view_follows_the_nodes() {
    let fleet = Fleet::start(binary(), FleetPlan::of(4));
    for (number, felis) in (1..).zip(&fleet.nodes) {
        let more = (0..60)
            .map(|vip| Site::constant_vip(&format!("x{vip:02}"), &Site::address(vip).to_string()));
        felis.reload(&format!(
            "{}policy.announce.weight = 100\n{}",
            fleet.plan.file(number),
            more.collect::<String>()
        ));
    }
    let _flow = Flow::start(
        &fleet.client,
        Fleet::ADDRESSES[0],
        Duration::from_micros(500),
    );
    fleet.nodes[1]
        .cli("drain --force --reason <b>disks</b>")
        .expect(0, "drained");

    let browser = Browser::open(&fleet.nodes[0].host);
    browser.wait_for_text("views", "Site");
    browser.click("[data-view=site]");
    browser.wait_for_text("site-nodes", "<b>disks</b>");
    browser.wait_for_text("site-vips", "3 of 4 serving");
    fleet.nodes[3].process.signal(Signal::KILL);
    browser.wait_for_text("site-vips", "unknown");
    browser.screenshot("site-view");

    browser.click("#site-next");
    assert!(browser.top("#site-vips") > 0.0);
    browser.wait_for_text("site-vips", "x59");
    browser.act("#site-filter", "value", &json!({ "text": "WE" }));
    browser.wait_for_text("site-vips", "web");

    fleet.nodes[0].process.signal(Signal::KILL);
    wait_eq(|| browser.text("site-vips"), "");
}

/// 300 that are withdrawn, 300 that are well, and a few to be sought.
fn crowd(slow_check: &str) -> String {
    let rarely = |vip: String| vip.replace("'always'", "'always', interval = '1h'");
    let mut vips = HEAD.to_owned();
    for number in 0..600 {
        let vip = Site::constant_vip(&format!("v{number}"), &Site::address(number).to_string());
        vips += &if number < 300 {
            rarely(vip)
        } else {
            rarely(vip).replace("'1h'", "'1h', rise = 2")
        };
    }
    for (name, prefixes) in [
        ("wide", "'198.19.5.0/24'"),
        (
            "zone",
            "'2001:db8:100::53', '198.19.6.1', '198.19.6.2', '198.19.6.3'",
        ),
    ] {
        vips.extend([
            "[[vips]]\nname = '",
            name,
            "'\nprefixes = [",
            prefixes,
            "]\ncheck.type = 'always'\n",
        ]);
    }
    vips + slow_check
}

#[test]
fn search_among_many_vips() {
    let site = Site::new();
    let _bird = site.bird();
    let felis = start(&site, &crowd(""));
    let browser = Browser::open(&site.edge);
    browser.wait_for_text("states", "302 announced");
    assert!(browser.top("#peers") < 600.0);

    for (sought, owner) in [
        ("198.19.5.7", "wide"),
        ("2001:0db8:0100::53", "zone"),
        ("198.19.5.7:53", "wide"),
        ("[2001:db8:100::53]:53", "zone"),
        ("https://198.19.5.7:8443/a", "wide"),
        // Withdrawn VIPs have addresses that start with this one.
        ("198.18.1.5", "v260"),
    ] {
        browser.search(sought);
        wait_eq(|| browser.first_row(), owner);
    }
    browser.search("zone");
    wait_eq(|| browser.rows(), 1);
    browser.call("/refresh", &json!({}));
    wait_eq(|| browser.first_row(), "zone");
    browser.click("#vips summary");
    browser.wait_for_text("vips", "198.19.6.2/32 198.19.6.3/32");

    browser.search(" ");
    browser.click("[data-state=withdrawn]");
    let mut names = std::collections::BTreeSet::new();
    for range in ["1 to 100", "101 to 200", "201 to 300"] {
        browser.wait_for_text("more", &format!("{range} of 300"));
        let shown =
            browser.eval("[...document.querySelectorAll('#vips summary b')].map(b => b.innerText)");
        names.extend(shown.as_array().unwrap().iter().map(Value::to_string));
        browser.click("#next");
        assert!(range.starts_with("201") || browser.top("#vips").abs() < 200.0);
    }
    assert_eq!(names.len(), 300);

    browser.search("wide");
    browser.wait_for_text("list", "1 VIP that matches is hidden");
    browser.click("#show-others");
    wait_eq(|| browser.first_row(), "wide");
    browser.search(" ");

    felis.reload(&crowd("check.rise = 1000"));
    browser.click("[data-state=pending]");
    wait_eq(
        || (browser.rows(), browser.first_row()),
        (1.into(), "zone".into()),
    );
    felis.cli("drain").expect(0, "drained");
    browser.click("[data-state=pending]");
    browser.wait_for_text("states", "302 pessimized");
    wait_eq(|| browser.first_row(), "v300");

    // Far down the page, and in the tab.
    browser.eval("scrollTo(0, 3000)");
    drop(felis);
    browser.wait_for_text("lost", "it cannot be reached");
    assert!(browser.top("#lost").abs() < 1.0);
    assert_has(browser.eval("document.title"), "No answer since ");
    assert_has(
        browser.eval("getComputedStyle(document.querySelector('main')).filter"),
        "grayscale",
    );
    browser.screenshot("lost");
}

#[test]
fn details_show_problems() {
    let site = Site::new();
    let vips = ["api", "web"]
        .map(|name| crate::patient_vip(name, &format!("198.51.100.{}", name.as_bytes()[0])));
    let felis = start(
        &site,
        &format!("{HEAD}bfd.enabled = true\n{}", vips.concat()),
    );
    let browser = Browser::open(&site.edge);
    // The browser's clock is a day ahead.
    browser.eval("Date.now = (now => () => now() + 86400e3)(Date.now)");
    browser.wait_for_text("vips", "no router holds its route");
    wait_eq(
        || browser.eval("document.querySelectorAll('#vips .badge.good').length"),
        0,
    );

    let bird = site.bird();
    browser.wait_for_text("peers", "BFD down: no packet has come from the router");
    assert!(!browser.text("vips").contains("for 1d"));
    browser.eval("document.querySelectorAll('#vips summary')[1].focus()");
    site.service.fail("/web");
    wait_eq(|| browser.first_row(), "web");
    assert_has(
        browser.eval("document.activeElement.querySelector('b').innerText"),
        "web",
    );
    felis.cli("drain web --reason disks").expect(0, "drained");
    browser.wait_for_text("vips", "also drained: disks");
    felis.cli("drain web --withdraw").expect(0, "drained");
    browser.wait_for_text("vips", "also check http is unhealthy");

    browser.click("#vips details:last-child summary");
    for words in [
        "via 192.0.2.2, path 65001",
        "every 1s, timeout 990ms",
        "withdrawn → announced",
    ] {
        browser.wait_for_text("vips", words);
    }
    browser.screenshot("details");

    bird.ask("disable edge");
    browser.wait_for_text("peers", "Administrative Shutdown");
    let resets = || site.router.run("nstat -asz TcpOutRsts");
    for _ in 0..2 {
        let before = resets();
        wait_until("felis to dial the closed port", || resets() != before);
    }
    assert_has(felis.cli("status").text, "Administrative Shutdown");
    assert_has(browser.text("peers"), "switched off at the router");
}

#[test]
fn a_graph_has_a_gap_wherever_the_rate_is_not_known() {
    let site = Site::new();
    let vips = |count: u32| {
        let vips =
            (0..count).map(|n| Site::constant_vip(&format!("v{n}"), &Site::address(n).to_string()));
        format!("{HEAD}{}", vips.collect::<String>())
    };
    let felis = start(&site, &vips(2));
    let totals = || felis.status()["totals"]["counted"].clone();
    let before = totals();
    felis.reload(&vips(2).replace("v1", "renamed"));
    assert_eq!(totals(), before);
    felis.reload(&vips(1));
    assert_ne!(totals(), before);

    // Each reading is the daemon's time, the basis and a counter.
    let script = "const [readings, done] = arguments;
        import('./page/graphs.js').then(({ extend }) => {
            const add = (series, [at, basis, passed_packets]) => extend(series, { at, basis, traffic: { passed_packets } });
            done(readings.reduce(add, undefined).stretches.map(({ to, rate }) => [to, rate.passed_packets]));
        })";
    let readings = json!([
        [0, "a", 0],
        [1, "a", 100],
        [3, "a", 300], // A slow reply.
        [4, "b", 9000],
        [5, "b", 9100], // A prefix has come, with its past.
        [6, "b", 50],
        [7, "b", 150], // The counters have started again.
        [30, "b", 999],
        [31, "b", 1099], // An outage.
    ]);
    let browser = Browser::open(&site.edge);
    let stretches = browser.call(
        "/execute/async",
        &json!({ "script": script, "args": [readings] }),
    );
    assert_eq!(
        stretches,
        json!([[1, 100], [3, 100], [5, 100], [7, 100], [31, 100]])
    );
}
