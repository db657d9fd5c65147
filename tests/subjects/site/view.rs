//! The whole site, from one node.

use std::{io::Read, net::UdpSocket, time::Duration};

use felis_lab::{Felis, Fleet, FleetPlan, Flow, Signal, Site, Terminal, wait_eq, wait_until};
use serde_json::{Value, json};
use socket2::{Domain, Protocol, Socket, Type};

use super::{view, wait_for_warning};
use crate::{HEAD, assert_has, binary, start};

fn of_each(list: &Value, field: &str) -> Value {
    list.as_array()
        .unwrap()
        .iter()
        .map(|item| item[field].clone())
        .collect()
}

fn states(felis: &Felis) -> Value {
    of_each(&view(felis)["vips"][0]["nodes"], "state_name")
}

fn traffic(fleet: &Fleet) -> Flow {
    Flow::start(
        &fleet.client,
        Fleet::ADDRESSES[0],
        Duration::from_micros(200),
    )
}

#[test]
fn shows_drains_and_shares() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    let _traffic = traffic(&fleet);
    let mut command = fleet.nodes[0].command("drain --reason disks");
    assert!(
        command
            .env("SUDO_USER", "alice")
            .status()
            .unwrap()
            .success()
    );
    fleet.wait_for_routes_without(&[0]);

    let felis = &fleet.nodes[1];
    wait_eq(
        || states(felis),
        json!(["pessimized", "announced", "announced"]),
    );
    let site = view(felis);
    assert_eq!(
        of_each(&site["nodes"], "hostname"),
        json!(["node1", "node2", "node3"])
    );
    assert_eq!(of_each(&site["nodes"], "ready"), json!([true, true, true]));
    assert_eq!(site["nodes"][0]["drain"]["by"], "alice");
    let web = &site["vips"][0];
    assert_eq!(
        (&site["warnings"], &web["warnings"]),
        (&json!([]), &json!([]))
    );
    assert_eq!(
        (&web["serving"], &web["nodes"][0]["share"]),
        (&json!(2), &json!(0.0))
    );
    assert!(web["nodes"][2]["passed_pps"].as_u64() > Some(0));

    felis.cli("status --site").expect(0, "drained: disks (for ");
    felis
        .cli("status --site web --format json")
        .expect(0, "\"by\": \"alice\"");
    felis
        .cli("status --site wbe")
        .expect(1, "has a VIP named `wbe`");
    let top = Terminal::open(felis, "top --site");
    top.wait_for(&["PASSED bit/s", "node3", "pessimized", "by alice"]);
}

#[test]
fn dead_node_is_unknown() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let felis = &fleet.nodes[0];
    wait_eq(|| states(felis), json!(["announced", "announced"]));
    fleet.nodes[1].process.signal(Signal::KILL);

    let site = view(felis);
    assert_eq!(site["vips"][0]["nodes"][1]["state_name"], "unknown");
    assert_eq!(of_each(&site["nodes"], "up"), json!([true, false]));
    assert_eq!(site["nodes"][1]["ready"], Value::Null);
    assert_has(&site["warnings"], "no report from 198.18.2.3");
    assert_has(&site["vips"][0]["warnings"], "only one of 2 nodes");
}

#[test]
fn node_without_traffic_is_named() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let _traffic = traffic(&fleet);
    fleet
        .bird
        .host
        .run("ip route add 198.51.100.10 via 198.18.2.3 table 7");
    fleet.bird.host.run("ip rule add table 7");
    wait_for_warning(
        &fleet.nodes[1],
        "announced by node1, and only other nodes get its traffic",
    );
}

#[test]
fn too_few_nodes_are_named() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    for felis in &fleet.nodes[..2] {
        felis.cli("drain").expect(0, "drained");
    }
    let felis = &fleet.nodes[2];
    felis.reload(
        &fleet
            .plan
            .file(3)
            .replace("nodes =", "min_serving = 2, nodes ="),
    );
    wait_for_warning(felis, "served by 1 node, and site.min_serving is 2");
    felis.cli("drain --force").expect(0, "drained");
    wait_for_warning(felis, "no node serves it");
}

#[test]
fn only_shared_values_must_agree() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let [first, second] = &fleet.nodes[..] else {
        unreachable!()
    };
    let own = "policy.announce.weight = 7 # large\n".to_owned()
        + &Site::constant_vip("own", "198.51.100.2")
        + "policy.node_drain = false\n";
    assert_eq!(
        second.reload(&(fleet.plan.file(2) + &own))["outcome"],
        "applied"
    );
    wait_eq(|| view(first)["warnings"].clone(), json!([]));
    assert_eq!(states(first), json!(["absent", "announced"]));

    second.reload(&(fleet.plan.file(2) + "policy.fail_action = 'withdraw'"));
    assert_has(
        &view(first)["warnings"],
        "the files differ by more than each node's own values",
    );
}

#[test]
fn many_vips_come_in_pages() {
    let fleet = Fleet::start(
        binary(),
        FleetPlan {
            keys: "xdp.max_prefixes = 2048",
            ..FleetPlan::of(2)
        },
    );
    for (number, felis) in (1..).zip(&fleet.nodes) {
        // Names that do not compress make a reply of several windows.
        let vips = (0..1200).filter(|vip| vip % 10 != number).map(|vip| {
            let noise = fastrand::Rng::with_seed(vip.into()).u128(..);
            Site::constant_vip(
                &format!("v{vip:04}-{noise:x}"),
                &Site::address(60_000 + vip).to_string(),
            )
            .replace("'always'", "'always', interval = '1h'")
        });
        felis.reload(&(fleet.plan.file(number as usize) + &vips.collect::<String>()));
    }
    let felis = &fleet.nodes[0];
    let page = |query: &str| felis.http(&format!("GET /api/v1/site?{query}")).json();
    let count = |site: &Value| site["vips"].as_array().unwrap().len();

    let first = page("");
    assert!(
        first["nodes"][1]["ready"].is_boolean(),
        "{}",
        first["nodes"][1]
    );
    assert_eq!(count(&first), 1000);
    assert_eq!(first["vips"][2]["nodes"][1]["state_name"], "absent");
    let next = first["next"].as_str().unwrap();
    assert!(next.starts_with("v0999-"));
    let second = page(&format!("after={next}"));
    assert_eq!((count(&second), &second["next"]), (201, &Value::Null));
    assert_eq!(count(&page("q=V001")), 10);
    assert_eq!(count(&page("vip=web&vip=none")), 1);
    felis
        .cli("status --site")
        .expect(0, "There are more: felis status --site --after v0999-");

    assert_has(&page("limit=0")["error"], "a limit from 1 to 1000");
    assert_eq!(count(&page(&"vip=a-long-name&".repeat(100))), 0);
}

/// The payloads of the packets between daemons that reach a node.
struct Sniffer(Socket);

impl Sniffer {
    fn on(felis: &Felis) -> Self {
        let socket = felis
            .host
            .enter(|| Socket::new(Domain::IPV4, Type::RAW.nonblocking(), Some(Protocol::UDP)));
        Self(socket.unwrap())
    }

    fn take(&self, kind: u8) -> Vec<Vec<u8>> {
        let mut buffer = [0; 1500];
        let packets = std::iter::from_fn(|| {
            let length = (&self.0).read(&mut buffer).ok()?;
            Some(buffer[28..length].to_vec())
        });
        packets
            .filter(|payload| payload.starts_with(&[1, kind]))
            .collect()
    }
}

#[test]
fn replayed_request_gets_no_reply() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let [first, second] = &fleet.nodes[..] else {
        unreachable!()
    };
    let [at_first, at_second] = [first, second].map(Sniffer::on);
    wait_eq(|| states(first), json!(["announced", "announced"]));
    let request = at_second.take(20).pop().unwrap();

    at_first.take(16);
    let mut greetings = 0;
    wait_until("the request to grow old", || {
        greetings += at_first.take(16).len();
        greetings > 6
    });
    assert!(at_second.take(20).is_empty(), "nobody looks");
    let socket = first.host.enter(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.send_to(&request, "198.18.2.3:59180").unwrap();

    // A later request is answered later.
    assert_eq!(states(first), json!(["announced", "announced"]));
    let replies = at_first.take(21);
    assert!(!replies.is_empty());
    assert!(replies.iter().all(|reply| reply[2..10] != request[2..10]));
}

#[test]
fn view_needs_a_site() {
    let site = Site::new();
    let felis = start(&site, &format!("vips = []\n{HEAD}"));
    felis
        .cli("status --site")
        .expect(1, "this node has no `site` in its file");
}
