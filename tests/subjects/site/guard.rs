//! `felis drain` in a site.

use felis_lab::{
    Connection, Felis, Fleet, FleetPlan, Process, Service, Signal, Site, http, wait_eq, wait_for,
};

use crate::binary;

const LAST: &str = "last healthy route to web (198.51.100.10/32)";

fn with_token(nodes: usize) -> Fleet {
    let plan = FleetPlan {
        keys: "api.token = 'lab-token'",
        ..FleetPlan::of(nodes)
    };
    Fleet::start(binary(), plan)
}

fn order(felis: &Felis, request: &str) -> u16 {
    let token = ["Authorization: Bearer lab-token"];
    http::request(&felis.host, "127.0.0.1:59179", request, &token, "")
        .unwrap()
        .status
}

#[test]
fn the_last_healthy_route_is_taken_only_by_force() {
    let mut fleet = with_token(2);
    let [first, second] = &mut fleet.nodes[..] else {
        unreachable!()
    };

    first.cli("drain").expect(0, "drained");
    for command in ["drain", "drain web", "drain --withdraw"] {
        second.cli(command).expect(1, LAST);
    }
    assert_eq!(order(second, "PUT /api/v1/drain"), 409);
    assert_eq!(second.vip("web")["state_name"], "announced");

    second.cli("drain --force").expect(0, "drained");
    first.cli("drain --reason again").expect(0, "drained");
    first.cli("drain --withdraw").expect(1, LAST);
    for felis in [&*first, &*second] {
        felis.cli("undrain").expect(0, "undrained");
    }

    // Of hundreds of prefixes, the other node lacks one. A node's own address is nobody's concern.
    let many = |count| {
        let prefixes: Vec<_> = (0..count)
            .map(|number| Site::address(60_000 + number).to_string())
            .collect();
        Site::constant_vip("many", &prefixes.join(" "))
    };
    let own = Site::constant_vip("own", "198.51.100.1") + "policy.node_drain = false\n";
    let files = [
        fleet.plan.file(1) + &own + &many(301),
        fleet.plan.file(2) + &many(300),
    ];
    for (felis, file) in [&*first, &*second].into_iter().zip(files) {
        Felis::configure(&felis.host, &file);
        felis.cli("reload").expect(0, "many");
        felis.wait_for_state("many", "announced");
    }
    first.cli("drain").expect(
        1,
        &format!("route to many ({}/32): every other", Site::address(60_300)),
    );

    second.process.signal(Signal::KILL);
    second.process.wait();
    first
        .cli("drain web")
        .expect(1, "no answer from 198.18.2.3");
}

#[test]
fn concurrent_drains_leave_one_node() {
    let fleet = with_token(3);
    let start = std::sync::Barrier::new(3);
    for _ in 0..20 {
        std::thread::scope(|scope| {
            for felis in &fleet.nodes {
                scope.spawn(|| {
                    start.wait();
                    assert!([200, 409].contains(&order(felis, "PUT /api/v1/drain")));
                });
            }
        });
        assert!(fleet.metric("felis_vip_drained") < 3);
        for felis in &fleet.nodes {
            assert_eq!(order(felis, "DELETE /api/v1/drain"), 200);
        }
    }
}

#[test]
fn waiting_counts_idle_connections_down() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let all = (0..).map(|nth| Connection::plain(&fleet.client, &Fleet::endpoint(nth, 80)));
    let mut held: Vec<_> = all
        .filter(|connection| connection.holder == "node1")
        .take(3)
        .collect();

    let first = &fleet.nodes[0];
    first
        .cli("drain --wait --timeout 3s")
        .expect(1, "3 TCP connections still open after 3s");
    let mut waiting = Process::start(
        first.command("drain --wait --withdraw"),
        first.host.path("wait.log"),
    );
    for words in ["3 connections", "2 connections", "1 connection"] {
        waiting.wait_for_log(words);
        assert!(waiting.exited().is_none());
        assert_eq!(held.pop().unwrap().exchange().unwrap(), "node1");
    }
    wait_eq(
        || waiting.exited().map(|status| status.success()),
        Some(true),
    );
    waiting.wait_for_log("0 TCP connections still open");
}

#[test]
fn last_route_of_any_priority_is_guarded() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let services: Vec<_> = fleet
        .nodes
        .iter()
        .map(|felis| Service::http(&felis.host, 81))
        .collect();
    for (number, (felis, service)) in (1..).zip(fleet.nodes.iter().zip(&services)) {
        let vip = Site::vip_with("db", "198.51.100.5", "", "")
            .replace("url = '/db' }", "url = '/db', port = 81 }");
        felis.reload(&(fleet.plan.file(number) + &vip));
        felis.wait_for_state("db", "announced");
        service.fail("/db");
        felis.wait_for_state("db", "pessimized");
    }
    let [first, second] = &fleet.nodes[..] else {
        unreachable!()
    };
    first.cli("drain db --withdraw").expect(0, "drained");
    second.cli("drain db").expect(0, "drained");
    second
        .cli("drain db --withdraw")
        .expect(1, "the site's last route to db (198.51.100.5/32)");
}

#[test]
fn each_prefix_is_judged() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let prefixes: Vec<_> = (0..12)
        .map(|host| format!("2001:db8:f::1:{host}"))
        .collect();
    let vip = Site::constant_vip(
        "a-vip-with-a-rather-long-name",
        &format!("198.51.100.5 {}", prefixes.join(" ")),
    );
    fleet.nodes[0].reload(&(fleet.plan.file(1) + &vip));
    let ipv4_only = fleet
        .plan
        .file(2)
        .replace("peer_asn", "families = 'ipv4', peer_asn");
    Felis::configure(&fleet.nodes[1].host, &(ipv4_only + &vip));
    fleet.nodes[1].take_over();
    wait_eq(
        || fleet.nodes[1].metric("felis_bgp_routes_advertised"),
        Some(2.0),
    );

    let refusal = fleet.nodes[0].cli("drain");
    refusal.expect(1, "last healthy route to web (2001:db8:f::10/128)");
    refusal.expect(1, "--force drains all the same");
}

#[test]
fn lowered_route_counts_as_healthy() {
    let fleet = Fleet::start(binary(), FleetPlan::of(2));
    let [first, second] = &fleet.nodes[..] else {
        unreachable!()
    };
    let busy = second.host.write("busy", "");
    second.reload(&format!(
        "{}policy.lower_priority_file = '{}'",
        fleet.plan.file(2),
        busy.display()
    ));
    second.wait_for_state("web", "pessimized");
    first.cli("drain").expect(0, "drained");
    second.cli("drain").expect(1, LAST);
}

fn with_floor(fleet: &Fleet, number: usize, floor: usize) -> String {
    fleet
        .plan
        .file(number)
        .replace("nodes =", &format!("min_serving = {floor}, nodes ="))
}

#[test]
fn floor_is_kept() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    let [first, second, _] = &fleet.nodes[..] else {
        unreachable!()
    };
    crate::assert_has(
        &second.reload(&with_floor(&fleet, 2, 3))["error"],
        "would refuse every drain",
    );
    assert_eq!(
        second.reload(&with_floor(&fleet, 2, 2))["outcome"],
        "applied"
    );

    first.cli("drain").expect(0, "drained");
    second.cli("drain").expect(
        1,
        "fewer than site.min_serving (2) healthy routes would be left to web",
    );
    second
        .cli("drain --wait-for-turn --timeout 1s")
        .expect(1, "no turn after 1s");
    let mut waiting = Process::start(
        second.command("drain --wait-for-turn"),
        second.host.path("turn.log"),
    );
    waiting.wait_for_log("waiting for a turn");
    first.cli("undrain").expect(0, "undrained");
    assert!(waiting.wait().success());
}

#[test]
fn every_node_reboots_at_once() {
    const NODES: usize = 6;
    const FLOOR: usize = 4;
    let mut fleet = Fleet::start(binary(), FleetPlan::of(NODES));
    let files: Vec<_> = (1..=NODES)
        .map(|number| with_floor(&fleet, number, FLOOR))
        .collect();
    for (felis, file) in fleet.nodes.iter().zip(&files) {
        felis.reload(file);
    }
    let serving = || {
        let routes = fleet
            .bird
            .ask("show route 198.51.100.10/32 where bgp_origin = ORIGIN_IGP");
        routes.matches("unicast").count()
    };
    assert_eq!(serving(), NODES);

    let run =
        |felis: &Felis, words| Process::start(felis.command(words), felis.host.path("roll.log"));
    let mut draining: Vec<_> = fleet
        .nodes
        .iter()
        .map(|felis| run(felis, "drain --wait-for-turn --wait"))
        .enumerate()
        .collect();
    let (mut undraining, mut least) = (Vec::new(), NODES);
    while !draining.is_empty() {
        let next = wait_for("a node to be drained", || {
            least = least.min(serving());
            draining
                .iter_mut()
                .position(|(_, drain)| drain.exited().is_some())
        });
        let (position, mut drain) = draining.remove(next);
        assert!(drain.wait().success(), "{}", drain.log());

        let felis = &mut fleet.nodes[position];
        felis.process.signal(Signal::TERM);
        felis.process.wait();
        least = least.min(serving());
        *felis = Felis::start(&felis.host, binary(), &files[position]);
        undraining.push(run(felis, "undrain --wait"));
    }
    assert!(
        undraining
            .iter_mut()
            .all(|undrain| undrain.wait().success())
    );
    wait_eq(serving, NODES);
    assert_eq!(least, FLOOR);
}
