//! The page during an incident.

use std::{net::IpAddr, time::Duration};

use felis_lab::{Fleet, FleetPlan, Flow, Site, frame::datagram, wait_eq, wait_until};
use serde_json::json;

use super::browser::Browser;
use crate::{HEAD, assert_has, binary, start};

/// VIPs from `v0` on, which are well and cost nothing. `keys` gives each one more.
fn quiet_vips(count: u32, keys: impl Fn(u32) -> &'static str) -> String {
    let vip = |number| {
        let vip = Site::constant_vip(&format!("v{number}"), &Site::address(number).to_string());
        vip.replace("'always'", "'always', interval = '1h'") + keys(number)
    };
    (0..count).map(vip).collect()
}

/// The rate before this word in a graph's caption, if it is not zero.
fn has_rate(browser: &Browser, graph: &str, kind: &str) -> bool {
    let caption = browser.text(graph);
    caption.contains(kind) && !caption.contains(&format!(" 0 {kind}"))
}

#[test]
fn a_flood_is_found_among_thousands() {
    let site = Site::new();
    let _bird = site.bird();
    let felis = start(&site, &format!("{HEAD}{}", quiet_vips(5000, |_| "")));
    let vip = IpAddr::from(Site::address(4321));
    let _flood = Flow::forged(&site.router, vip, 6000, move |random| {
        let from = ([100, 64, 7, random.u8(..)], random.u16(1024..));
        datagram(from.into(), (vip, 53).into(), &[0; 400])
    });
    let _client = Flow::start(&site.router, &vip.to_string(), Duration::from_millis(2));
    let browser = Browser::open(&site.edge);
    browser.wait_for_text("states", "5000 announced");
    browser.click("#busiest");
    wait_eq(|| browser.first_row(), "v4321");
    browser.click("#vips summary");
    let remedy = "block 100.64.7.0/24 --vip v4321";
    browser.wait_for_text("vips", &format!("To stop 100.64.7.0/24: felis {remedy}"));
    browser.screenshot("flood");
    browser.click("#busiest");
    wait_eq(|| browser.first_row(), "v0");

    felis
        .cli(&format!("{remedy} --reason <i>abuse</i>"))
        .expect(0, "blocked");
    browser.wait_for_text("banners", "Flooded, 1 of 5000 VIPs: v4321");
    wait_eq(|| browser.first_row(), "v4321");
    browser.wait_for_text("states", "4999 announced");
    browser.wait_for_text("blocks", "<i>abuse</i>");
    for graph in ["packets-now", "bits-now"] {
        wait_until("the filtered rate", || {
            has_rate(&browser, graph, "filtered")
        });
        assert!(!has_rate(&browser, graph, "dropped"));
    }
    assert_eq!(
        browser.eval("document.querySelector('#vips .badge').className"),
        "badge warn"
    );
    wait_until("the row's own rate", || {
        let rate = browser.eval("document.querySelector('#vips .rate').innerText");
        rate.to_string().contains("k filtered")
    });
    // Among the sources too, only a withdrawal drops.
    browser.click("#vips summary");
    let cells = "[...document.querySelectorAll('.sources tr:nth-child(2) td')].slice(0, 4)";
    wait_eq(
        || {
            browser.eval(&format!(
                "{cells}.map(cell => cell.innerText.replace(/.*k$/, 'many'))"
            ))
        },
        json!(["100.64.7.0/24", "0", "0", "many"]),
    );
    browser.eval("scrollTo(0, 0)");
    browser.screenshot("flood-blocked");
    browser.look_like(390, 1400, "light");
    browser.click("#banners button");
    wait_eq(|| browser.rows(), 1);
    assert_eq!(browser.eval("document.documentElement.scrollWidth"), 390);
    browser.screenshot("flood-phone");
}

#[test]
fn relayed_traffic_has_a_rate() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let _connections = fleet.busy_connections(20);
    let browser = Browser::open(&fleet.nodes[1].host);
    browser.wait_for_text("packets-now", "passed");
    assert!(!browser.text("node-view").contains("in use"));
    fleet.nodes[0].cli("drain --withdraw").expect(0, "drained");
    for graph in ["packets-now", "bits-now"] {
        wait_until("the relayed rate", || has_rate(&browser, graph, "relayed"));
    }
    browser.screenshot("relayed");
}

#[test]
fn troubled_vips_are_named_and_first() {
    let site = Site::new();
    let _bird = site.bird();
    let spare = "[[bgp.neighbors]]\nname = 'spare'\naddress = '192.0.2.9'\npeer_asn = 65000\nrequired = false\n";
    let vips = quiet_vips(300, |number| match number {
        277 => "neighbors = ['spare']\n",
        288 => "policy.on_change = ['false']\n",
        _ => "",
    });
    let _felis = start(&site, &format!("{HEAD}{spare}{vips}"));
    let browser = Browser::open(&site.edge);
    browser.wait_for_text("states", "298 announced");
    browser.wait_for_text("banners", "Held by no router, 1 of 300 VIPs: v277");
    browser.wait_for_text("banners", "on_change has failed, 1 of 300 VIPs: v288");
    assert_eq!(
        browser.eval("[...document.querySelectorAll('#vips b')].slice(0, 3).map(b => b.innerText)"),
        json!(["v277", "v288", "v0"])
    );
    browser.screenshot("troubled");
    browser.click("[data-show=on_change_failed]");
    wait_eq(
        || (browser.rows(), browser.first_row()),
        (1.into(), "v288".into()),
    );
}

#[test]
fn no_router_is_timed_from_the_loss() {
    let site = Site::new();
    let bird = site.bird();
    let mut felis = start(&site, &format!("{HEAD}{}", quiet_vips(1, |_| "")));
    let browser = Browser::open(&site.edge);
    let seconds = || {
        let since = browser.eval("document.querySelector('.since')?.innerText.match(/\\d+/)[0]");
        since.as_str().map_or(0, |text| text.parse().unwrap())
    };
    browser.wait_for_text("states", "1 announced");
    wait_until("some time to pass", || seconds() >= 8);
    let before = (jiff::Timestamp::now(), seconds());
    bird.ask("disable edge");
    browser.wait_for_text("vips", "no router");
    assert!(
        seconds() <= (jiff::Timestamp::now() - before.0).as_secs() + 1,
        "{before:?}"
    );

    let since = felis.vip("v0")["unheld_since"].clone();
    felis.cli("drain").expect(0, "drained");
    felis.take_over();
    let [since, still] = [since, felis.vip("v0")["unheld_since"].take()]
        .map(|time| time.as_str().unwrap().parse::<jiff::Timestamp>().unwrap());
    assert!(since.duration_since(still).as_millis().abs() < 100);
}

#[test]
fn opened_vips_agree_with_their_rows() {
    let site = Site::new();
    let _bird = site.bird();
    let check = "interval = '1s', timeout = '990ms', fall = 2";
    let _felis = start(&site, &format!("{HEAD}{}", Site::numbered_vips(12, check)));
    let browser = Browser::open(&site.edge);
    browser.wait_for_text("states", "12 announced");
    browser.eval("document.querySelectorAll('#vips details').forEach(row => row.open = true)");
    let rows_with = |words: &str| {
        let rows = "[...document.querySelectorAll('.vip-details')]";
        browser.eval(&format!(
            "{rows}.filter(row => row.innerText.includes('{words}')).length"
        ))
    };
    wait_eq(|| rows_with("via 192.0.2.2"), 12);
    for number in 0..11 {
        site.service.fail(&format!("/v{number}"));
    }
    wait_eq(|| rows_with("not sent: withdrawn"), 11);
    assert_eq!(rows_with("unhealthy"), 11);

    browser.devtools("Network.enable", &json!({}));
    browser.devtools(
        "Network.setBlockedURLs",
        &json!({ "urls": ["*/api/v1/vips/*"] }),
    );
    site.service.fail("/v11");
    browser.wait_for_text("states", "12 withdrawn");
    assert_eq!(
        [rows_with("unhealthy"), rows_with("via 192.0.2.2")],
        [12, 0]
    );
    wait_eq(|| rows_with("Not known: it cannot be reached"), 12);
    browser.screenshot("opened");
}

#[test]
fn checks_keep_their_place() {
    let site = Site::new();
    let check = |number| {
        format!(
            "{{ name = 'c{number:02}', type = 'http', interval = '1s', timeout = '990ms', \
             http = {{ host = '127.0.0.1', url = '/c{number}' }} }},"
        )
    };
    let checks: String = (0..30).map(check).collect();
    let vip = format!("[[vips]]\nname = 'v'\nprefix = '198.51.100.1'\nchecks = [{checks}]\n");
    let _felis = start(&site, &format!("{HEAD}{vip}"));
    let browser = Browser::open(&site.edge);
    browser.wait_for_text("vips", "no router");
    browser.click("#vips summary");
    browser.wait_for_text("vips", "Settings");
    browser.eval(
        "(list = document.querySelector('.part'), list.scrollTop = 200, list.focus(), \
         getSelection().selectAllChildren(list.querySelectorAll('b')[12]))",
    );
    let place = || {
        let list = "document.querySelector('.part')";
        browser.eval(&format!(
            "[{list}.scrollTop >= 200, document.activeElement == {list}, String(getSelection())]"
        ))
    };
    browser.wait_for_refreshes(3);
    assert_eq!(place(), json!([true, true, "c12"]));

    site.service.fail("/c27");
    wait_eq(
        || browser.eval("document.querySelector('.part b').innerText"),
        "c27",
    );
    assert_eq!(place(), json!([true, true, "c12"]));
}

#[test]
fn a_phones_first_screen_shows_an_outage() {
    let site = Site::new();
    let _bird = site.bird();
    let vips = Site::numbered_vips(10, "interval = '1s', timeout = '990ms', fall = 2");
    let _felis = start(&site, &format!("{HEAD}{vips}"));
    let browser = Browser::open(&site.edge);
    browser.look_like(390, 660, "light");
    browser.wait_for_text("states", "10 announced");
    assert_eq!(browser.text("banners"), "");
    for number in 5..10 {
        site.service.fail(&format!("/v{number}"));
    }
    browser.wait_for_text("banners", "Withdrawn, 5 of 10 VIPs: v5, v6, v7 and 2 more");
    assert!(browser.top(".banner.bad") < 200.0);
    browser.screenshot("outage-phone");
}

#[test]
fn rates_show_over_a_slow_link() {
    let site = Site::new();
    let _felis = start(&site, &format!("{HEAD}{}", quiet_vips(1, |_| "")));
    let browser = Browser::open(&site.edge);
    browser.devtools("Network.enable", &json!({}));
    browser.devtools(
        "Network.emulateNetworkConditions",
        &json!({ "offline": false, "latency": 1500, "downloadThroughput": -1, "uploadThroughput": -1 }),
    );
    browser.wait_for_refreshes(3);
    assert_has(browser.text("packets-now"), "passed");
}

#[test]
fn dates_numbers_and_rows_read_plainly() {
    let site = Site::new();
    let _felis = start(&site, &format!("{HEAD}{}", quiet_vips(1, |_| "")));
    let browser = Browser::open(&site.edge);
    browser.wait_for_text("events", "announced");
    let date = "/^\\d{4}-\\d\\d-\\d\\d \\d\\d:/.test(document.querySelector('time').innerText)";
    assert_eq!(browser.eval(date), true);

    let arrow =
        || browser.eval("getComputedStyle(document.querySelector('summary'), '::before').rotate");
    let closed = arrow();
    browser.click("#vips summary");
    assert_ne!(arrow(), closed);

    let script = "const [values, done] = arguments;
        import('./page/common.js').then(({ quantity }) => done(values.map(quantity)))";
    let values = json!([0, 999.4, 999.6, 999_949, 999_960, 2e15]);
    assert_eq!(
        browser.call(
            "/execute/async",
            &json!({ "script": script, "args": [values] })
        ),
        json!(["0", "999", "1.0k", "999.9k", "1.0M", "2000.0T"])
    );
}
