//! `felis events`, and `felis status VIP`.

use felis_lab::{Felis, Finished, Process, Signal, Site, wait_eq};
use serde_json::Value;

use crate::{HEAD, assert_has, binary, patient_vip, start};

fn parse(text: &str) -> Vec<Value> {
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

#[test]
fn event_selection() {
    let site = Site::new();
    let felis = start(
        &site,
        &format!("{HEAD}{}", patient_vip("web", "198.51.100.10")),
    );
    felis.wait_for_state("web", "announced");
    felis.wait_for_probes("web", 1);
    let now = felis.status()["now"].as_str().unwrap().to_owned();
    let new = Process::start(felis.command("events --new"), site.edge.path("new.log"));
    wait_eq(
        || {
            felis.cli("reload");
            new.log().contains("reload unchanged")
        },
        true,
    );
    assert!(!new.log().contains("announced"));

    felis.cli("drain web").expect(0, "drained");
    let transitions = |since: &str| {
        let events = parse(
            &felis
                .cli(&format!("events --format json --since {since}"))
                .text,
        );
        let transitions = events.iter().filter(|event| event["kind"] == "transition");
        transitions
            .map(|event| format!("{} {}", event["from"], event["to"]))
            .collect::<Vec<_>>()
    };
    assert_eq!(transitions(&now), [r#""announced" "pessimized""#]);
    assert_eq!(transitions("1h").len(), 2);
    // The daemon's clock counts.
    let mut skewed = site.edge.command("faketime");
    skewed
        .args(["-f", "+3h"])
        .arg(binary())
        .args(["events", "--since", "1h", "-c", "felis.toml"]);
    Finished::of(&mut skewed).expect(0, "pessimized");
    felis.cli("events --since noon").expect(2, "such as 10m");
}

#[test]
fn follow_across_restart() {
    let site = Site::new();
    let vips = |count: u32| {
        (0..count)
            .map(|n| Site::constant_vip(&format!("v{n}"), &Site::address(n).to_string()))
            .collect::<String>()
    };
    let mut felis = start(&site, &format!("{HEAD}{}", vips(1)));
    let follower = Process::start(
        felis.command("events --follow --format json"),
        site.edge.path("follow.log"),
    );
    follower.wait_for_log("announced");
    let before = felis.http("GET /api/v1/events").json()["events"].take();
    felis.process.signal(Signal::KILL);
    felis.process.wait();
    follower.wait_for_log("waiting for felis to come back");

    // The new daemon has more events than the old had, under the same IDs.
    follower.signal(Signal::STOP);
    let felis = Felis::start(
        &site.edge,
        binary(),
        &format!("xdp.max_prefixes = 3000\n{HEAD}{}", vips(20)),
    );
    wait_eq(|| felis.status()["totals"]["announced"].clone(), 20);
    follower.signal(Signal::CONT);
    let expected = || {
        let after = felis.http("GET /api/v1/events").json()["events"].take();
        [&before, &after]
            .map(|list| list.as_array().unwrap().clone())
            .concat()
    };
    wait_eq(|| parse(&follower.log()) == expected(), true);
    assert_has(follower.log(), "felis has started again");

    follower.signal(Signal::STOP);
    felis.reload(&format!(
        "xdp.max_prefixes = 3000\n{HEAD}{}",
        vips(3000).replace("'always'", "'always', interval = '1h'")
    ));
    wait_eq(|| felis.status()["totals"]["announced"].clone(), 3000);
    felis.cli("drain").expect(0, "drained");
    follower.signal(Signal::CONT);
    follower.wait_for_log("went by too fast to be shown");
}

#[test]
fn the_status_of_one_vip_has_all_its_details() {
    let site = Site::new();
    let bird = site.bird();
    let vip = patient_vip("shop/web", "198.51.100.10 2001:db8:f::10") + "filter.allow = 'tcp/80'";
    let felis = start(&site, &format!("{HEAD}{vip}"));
    bird.wait_for_route("edge", "198.51.100.10/32");
    felis
        .cli("drain shop/web --reason disks")
        .expect(0, "drained");
    wait_eq(
        || felis.cli("status shop/web").text.contains("65535:0"),
        true,
    );
    let details = felis.cli("status shop/web").text;
    for words in [
        "shop/web: pessimized for",
        "prefixes: 198.51.100.10/32 2001:db8:f::10/128",
        "http, every 1s, timeout 990ms, rise 1, fall 2",
        "65001 65001 65001",
        "announced → pessimized",
        "FILTERED BY SOURCE",
    ] {
        assert_has(&details, words);
    }

    site.service.fail("/shop/web");
    let details = || {
        felis
            .cli("status shop/web --format json")
            .text
            .parse::<Value>()
            .unwrap()
    };
    wait_eq(|| details()["notes"][0].clone(), "also drained: disks");
    wait_eq(
        || {
            details()["not_sent"][0]["reason"]
                .to_string()
                .contains("status 503")
        },
        true,
    );
    felis.cli("drain shop/web --withdraw").expect(0, "drained");
    assert_has(&details()["notes"], "also check http is unhealthy");
    felis
        .cli("status nothing")
        .expect(1, "there is no VIP named `nothing`");
}
