//! `felis block`, on a real interface.

use std::{fs, net::IpAddr};

use felis_lab::{
    Felis, Finished, Fleet, FleetPlan, Flow, Host, RawSocket, Signal, Site, frame::datagram, http,
    wait_eq, wait_for, wait_until,
};
use serde_json::{Value, json};

use crate::{HEAD, assert_has, binary, start};

const WEB: &str = "198.51.100.10";
const WEB6: &str = "2001:db8:f::10";
const DNS: &str = "198.51.100.53";

fn file() -> String {
    let web = Site::constant_vip("web", &format!("{WEB} {WEB6}"));
    format!("{HEAD}{web}{}", Site::constant_vip("dns", DNS))
}

fn serving(site: &Site, file: &str) -> Felis {
    let felis = start(site, file);
    wait_eq(|| felis.status()["totals"]["withdrawn"].clone(), 0);
    felis
}

/// The packets that all VIPs have passed, and filtered.
fn counts(felis: &Felis) -> [f64; 2] {
    [
        "felis_vip_packets_total",
        "felis_vip_filtered_packets_total",
    ]
    .map(|series| felis.metric(series).unwrap_or(0.0))
}

/// Sends one packet, and returns whether the filter passes it.
fn passes(felis: &Felis, sender: &Host, from: &str, to: &str) -> bool {
    let [from, to]: [IpAddr; 2] = [from, to].map(|host| host.parse().unwrap());
    let before = counts(felis);
    assert!(RawSocket::open(sender, to).send(&datagram((from, 9).into(), (to, 9).into(), &[])));
    let after = wait_for("its count", || {
        Some(counts(felis)).filter(|now| *now > before)
    });
    after[0] > before[0]
}

fn list(felis: &Felis) -> Value {
    serde_json::from_str::<Value>(&felis.cli("blocks --format json").text).unwrap()["blocks"].take()
}

#[test]
fn blocks_cover_one_vip_or_all() {
    let site = Site::new();
    let felis = serving(&site, &file());
    let passes = |from, to| passes(&felis, &site.router, from, to);
    felis.cli("blocks").expect(0, "no blocks");
    assert_eq!(felis.metric("felis_blocks"), Some(0.0));

    let mut block = felis.command("block 203.0.113.0/24 2001:db8:bad::/48");
    Finished::of(
        block
            .args(["--reason", "ticket\x1b[2J"])
            .env("SUDO_USER", "ann"),
    )
    .expect(
        0,
        "blocked 203.0.113.0/24, 2001:db8:bad::/48 from all VIPs for 1h0m",
    );
    felis
        .cli("block ::ffff:100.64.0.1 --vip dns --for forever")
        .expect(0, "100.64.0.1/32 from VIP dns for ever");
    assert!(felis.vip("web")["filtered"].is_null());
    assert!(!passes("203.0.113.7", WEB) && !passes("203.0.113.255", DNS));
    assert!(!passes("2001:db8:bad:1::1", WEB6) && passes("2001:db8:bae::1", WEB6));
    assert!(!passes("100.64.0.1", DNS) && passes("100.64.0.1", WEB) && passes("100.64.0.2", DNS));

    let listed = felis.cli("blocks").text;
    let first: Vec<_> = listed.lines().nth(1).unwrap().split_whitespace().collect();
    assert_eq!(first[..3], ["203.0.113.0/24", "(all)", "2"]);
    assert!(
        first[3].starts_with("59m") && first[4..] == ["ann", "ticket\u{fffd}[2J"],
        "{listed}"
    );
    assert_eq!(felis.metric("felis_blocks"), Some(3.0));
    assert_eq!(felis.vip("dns")["filtered"]["source_packets"], 2);
    felis.cli("status").expect(0, "3 blocks in force");

    felis
        .cli("unblock 203.0.113.7")
        .expect(1, "still dropped by the block of 203.0.113.0/24");
    felis
        .cli("unblock 100.64.0.1 --vip web")
        .expect(0, "there was no block of");
    felis
        .cli("unblock 203.0.113.0/24 100.64.0.1")
        .expect(0, "lifted 2 blocks");
    assert!(passes("203.0.113.7", WEB) && passes("100.64.0.1", DNS));
    felis.cli("events").expect(0, "for 1h0m by ann: ticket");
    felis.cli("events").expect(0, "after dropping 3 packets");

    // A new block takes an old one's counter.
    felis.cli("block 100.64.0.9").expect(0, "blocked");
    assert_eq!(list(&felis)[1]["dropped_packets"], 0);
}

#[test]
fn a_block_ends_on_time() {
    let site = Site::new();
    let felis = serving(&site, &file());
    felis
        .cli("block 203.0.113.1 203.0.113.2 --for 2s")
        .expect(0, "for 2s");
    felis.cli("block 203.0.113.2 --for 1d").expect(0, "for 1d");
    let blocks = list(&felis);
    let until = blocks
        .as_array()
        .unwrap()
        .iter()
        .find(|block| block["prefix"] == "203.0.113.1/32");
    let until: jiff::Timestamp = until.unwrap()["until"].as_str().unwrap().parse().unwrap();
    wait_until("its end", || {
        passes(&felis, &site.router, "203.0.113.1", WEB)
    });
    assert!(jiff::Timestamp::now() >= until);
    assert!(!passes(&felis, &site.router, "203.0.113.2", WEB));
    wait_until("the event", || {
        felis
            .cli("events")
            .text
            .contains("203.0.113.1/32 has ended")
    });
    let stored = || fs::read_to_string(site.edge.path("state/blocks.json")).unwrap();
    wait_until("the file", || !stored().contains("203.0.113.1"));
}

#[test]
fn blocks_survive_reloads_and_restarts() {
    let site = Site::new();
    let mut felis = serving(&site, &file());
    felis
        .cli("block 203.0.113.0/24 --vip dns")
        .expect(0, "blocked");
    let dns: IpAddr = DNS.parse().unwrap();
    let packet = datagram("203.0.113.7:9".parse().unwrap(), (dns, 9).into(), &[]);
    let flood = Flow::forged(&site.router, dns, 5000, move |_| packet.clone());
    wait_until("the flood", || counts(&felis)[1] > 0.0);

    let grown = file().replace(DNS, &format!("{DNS}\", \"198.51.100.54"));
    assert_eq!(felis.reload(&grown)["outcome"], "applied");
    assert_eq!(
        felis.reload(&grown.replace("'dns'", "'ns'"))["renamed"][0]["to"],
        "ns"
    );
    assert_eq!(list(&felis)[0]["vip"], "ns");
    let before = list(&felis)[0]["dropped_packets"].as_u64();
    Felis::configure(&site.edge, &grown);
    felis.take_over();
    let sent = flood.stop();
    wait_eq(|| counts(&felis), [0.0, sent as f64]);
    assert!(list(&felis)[0]["dropped_packets"].as_u64() >= before);
    assert!(!passes(
        &felis,
        &site.router,
        "203.0.113.7",
        "198.51.100.54"
    ));

    wait_until("the new name on the disk", || {
        fs::read_to_string(site.edge.path("state/blocks.json"))
            .unwrap()
            .contains("\"dns\"")
    });
    felis
        .cli("block 100.64.0.1 --for 300ms")
        .expect(0, "blocked");
    felis.process.signal(Signal::KILL);
    felis.process.wait();
    let felis = serving(&site, &grown);
    assert!(!passes(&felis, &site.router, "203.0.113.7", DNS));
    wait_eq(|| felis.metric("felis_blocks"), Some(1.0));
}

#[test]
fn a_bad_file_is_kept_and_shown() {
    let site = Site::new();
    fs::create_dir(site.edge.path("state")).unwrap();
    let later = r#"{"version": 2, "blocks": 7}"#;
    site.edge.write("state/blocks.json", later);
    let mut felis = serving(&site, &file());
    felis.cli("status").expect(0, "format version 2");
    felis.take_over();
    felis.cli("block 203.0.113.1").expect(0, "blocked");
    let aside = site.edge.path("state/blocks.json.unreadable");
    assert_eq!(fs::read_to_string(aside).unwrap(), later);
    assert_eq!(felis.status()["warnings"], json!([]));
    drop(felis);

    site.edge.write("state/blocks.json", "{");
    let felis = serving(&site, &file());
    felis
        .cli("status")
        .expect(0, "the stored blocks are not in force");
    let mended = r#"{"version": 1, "blocks": [{"vip": "web", "since": "2026-01-01T00:00:00Z",
        "until": null, "reason": "abuse", "by": "ann", "prefixes": ["100.64.0.0/10"]}]}"#;
    site.edge.write("state/blocks.json", mended);
    wait_until("the block", || {
        !passes(&felis, &site.router, "100.64.0.1", WEB)
    });
    felis.cli("blocks").expect(0, "forever  ann  abuse");
}

#[test]
fn a_block_does_not_need_the_disk() {
    let site = Site::new();
    let felis = serving(&site, &file());
    let obstacle = site.edge.path("state/blocks.new");
    fs::create_dir(&obstacle).unwrap();
    felis
        .cli("block 203.0.113.1")
        .expect(1, "a reboot would undo it");
    assert!(!passes(&felis, &site.router, "203.0.113.1", WEB));
    felis
        .cli("status")
        .expect(0, "the blocks would not survive a reboot");
    fs::remove_dir(obstacle).unwrap();
    wait_eq(|| felis.status()["warnings"].clone(), json!([]));
    assert!(site.edge.path("state/blocks.json").exists());
}

#[test]
fn blocks_cannot_lock_the_operator_out() {
    let site = Site::new();
    let own = Site::constant_vip("node", "198.51.100.2") + "policy.node_drain = false\n";
    let exempt = Site::constant_vip("mgmt", "198.51.100.3");
    let keys = "xdp.exempt = ['198.51.100.3']\n";
    let felis = serving(
        &site,
        &format!(
            "{keys}{}filter.trust = '10.1.0.0/16'\n{own}{exempt}",
            file()
        ),
    );
    let passes = |from, to| passes(&felis, &site.router, from, to);
    for (words, code, answer) in [
        ("block 10.0.0.0/8", 1, "use --force"),
        ("block 2001::/16", 1, "use --force"),
        ("block 10.0.0.1 --vip node", 1, "could lock you out"),
        ("block 10.0.0.1 --vip mgmt --force", 1, "xdp.exempt"),
        ("block 10.0.0.1 --vip nope", 1, "no VIP named `nope`"),
        ("block 10.0.0.1 --site", 1, "no `site`"),
        ("block 10.0.0.1 10.0.0.1/24", 2, "write 10.0.0.0/24"),
        ("block example.com", 2, "expected an address"),
        ("block 10.0.0.1 --for 0", 2, "would block nothing"),
        ("block 10.0.0.1 --for 5", 2, "needs a unit"),
    ] {
        felis.cli(words).expect(code, answer);
    }
    for method in ["PUT", "DELETE"] {
        let request = format!("{method} /api/v1/blocks");
        let reply = http::request(
            &site.edge,
            "127.0.0.1:59179",
            &request,
            &[],
            r#"{"prefixes": ["10.0.0.1"]}"#,
        );
        assert_eq!(reply.unwrap().status, 403);
    }
    assert_eq!(felis.metric("felis_blocks"), Some(0.0));

    let everybody = felis.cli("block 0.0.0.0/0 --force");
    for note in [
        "192.0.2.1 (neighbor tor)",
        "still reaches: dns",
        "own address: node",
        "xdp.exempt: mgmt",
    ] {
        everybody.expect(0, note);
    }
    assert!(!passes("10.1.0.1", WEB) && passes("10.1.0.1", DNS) && passes("192.0.2.1", WEB));
    assert!(passes("10.0.0.1", "198.51.100.2") && passes("10.0.0.1", "198.51.100.3"));
    felis
        .cli("block 10.0.0.1 --vip node --force")
        .expect(0, "blocked");
    assert!(!passes("10.0.0.1", "198.51.100.2"));
}

#[test]
fn a_forced_block_spares_the_session() {
    let site = Site::new();
    let _bird = site.bird();
    let vip = Site::constant_vip("node", "192.0.2.2") + "filter.trust = '10.1.0.0/16'";
    let felis = serving(&site, &format!("{HEAD}{vip}"));
    felis.wait_until_ready();
    felis
        .cli("block 128.0.0.0/1 --vip node")
        .expect(1, "use --force");
    felis
        .cli("block 10.0.0.0/9 --vip node")
        .expect(1, "could lock you out");
    felis
        .cli("block 10.0.0.0/9 --vip node --force")
        .expect(1, "`filter.trust` has no effect");
    felis
        .cli("block 128.0.0.0/1 --vip node --force")
        .expect(0, "neighbor tor");

    let to = "192.0.2.2:9".parse().unwrap();
    let sender = RawSocket::open(&site.router, IpAddr::from([192, 0, 2, 2]));
    for from in ["192.0.2.1:9", "192.0.2.7:9"] {
        sender.send(&datagram(from.parse().unwrap(), to, &[]));
    }
    wait_eq(|| list(&felis)[0]["dropped_packets"].take(), 1);
}

#[test]
fn without_xdp_there_are_no_blocks() {
    let site = Site::new();
    let felis = start(&site, &format!("xdp.enabled = false\n{}", file()));
    felis.cli("block 10.0.0.1").expect(1, "runs without XDP");
}

#[test]
fn a_published_list_fills_the_node() {
    let site = Site::new();
    let mut felis = serving(&site, &file());
    let lines = (0..100_000_u32).map(|n| {
        format!(
            "{}/28 ; SBL{n}\r\n",
            std::net::Ipv4Addr::from_bits(0x6440_0000 + 32 * n)
        )
    });
    let path = site.edge.write(
        "list",
        format!("\u{feff}# A list\n\n{}", lines.collect::<String>()),
    );
    Finished::of(
        felis
            .command("block -")
            .stdin(fs::File::open(path).unwrap()),
    )
    .expect(0, "and 99990 more");
    felis
        .cli("block 203.0.113.1")
        .expect(1, "limit of 100,000 blocks");
    felis
        .cli("block 100.64.0.0/28 --for 2h")
        .expect(0, "blocked");

    felis.take_over();
    assert!(!passes(&felis, &site.router, "100.112.211.239", WEB));
    assert!(passes(&felis, &site.router, "100.112.211.240", WEB));
    let busiest = felis.http("GET /api/v1/blocks?limit=1").json();
    assert_eq!(busiest["total"], 100_000);
    assert_eq!(busiest["blocks"][0]["prefix"], "100.112.211.224/28");
}

#[test]
fn a_site_says_which_nodes_took_a_block() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    let first = &fleet.nodes[0];
    let many: Vec<_> = (0..999)
        .map(|n| format!("2001:db8:bad:ffff:ffff:ffff:ffff:{n:x}"))
        .collect();
    let block = format!("block --site 198.18.0.0/15 {}", many.join(" "));
    first
        .cli(&format!("{block} 10.0.0.1"))
        .expect(1, "limit of 1,000 prefixes");
    first.cli(&block).expect(0, "on 3 of 3 nodes");
    assert_eq!(fleet.metric("felis_blocks"), 3000);
    assert_has(&list(&fleet.nodes[2])[0]["by"], "on 198.18.1.2");
    // The block covers the routers and the nodes, which carry on.
    let connections = fleet.busy_connections(20);
    first.cli("drain --withdraw").expect(0, "drained");
    fleet.wait_for_routes_without(&[0]);
    assert_eq!(connections.broken(), [""; 0]);

    fleet.nodes[1].reload(&fleet.plan.file(2).replace("'web'", "'www'"));
    fleet.nodes[2].process.signal(Signal::KILL);
    let partial = first.cli("block 10.0.0.1 --vip web --site");
    for words in [
        "198.18.1.2  done",
        "refused  there is no VIP",
        "198.18.3.4  unknown",
        "on 1 of 3 nodes",
    ] {
        partial.expect(1, words);
    }
    first
        .cli("unblock 198.18.0.0/15 --site")
        .expect(1, "lifted 1 block on 2 of 3 nodes");
    assert_eq!(fleet.nodes[1].metric("felis_blocks"), Some(999.0));
}
