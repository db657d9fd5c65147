//! `felis run` with `kubernetes`.

use std::{
    io::{Read, Write},
    net::UdpSocket,
};

use felis_lab::{ControlPlane, Service, Signal, wait_eq, wait_until};
use serde_json::{Value, json};

use super::{
    cluster::{Cluster, Stack, get},
    workload::Workload,
};
use crate::{assert_has, repository};

const WEB: &str = "198.51.100.1/32";
const WEB_V6: &str = "2001:db8:f::/128";
const GAME: &str = "198.51.100.2/32";
/// The lengths of the AS path.
const FULL: usize = 1;
const LOWER: usize = 7;

struct Scenario {
    cluster: Cluster,
}

#[test]
#[ignore = "`cargo xtask kube` runs it"]
fn routes_follow_the_cluster() {
    let cluster = Cluster::new(2, Stack::Dual);
    cluster.deploy(&cluster.values());
    let mut scenario = Scenario { cluster };

    let first = scenario.a_route_waits_for_kube_proxy();
    let _web = scenario.a_pod_is_replaced(&first);
    scenario.a_working_route_outlasts_kube_proxy();
    scenario.no_packet_loops();
    scenario.the_nodes_own_state_counts();
    let game = scenario.a_service_has_checks_and_a_filter();
    scenario.a_flapping_pod_keeps_its_hold_down();
    scenario.a_bad_service_costs_only_itself();
    scenario.a_check_passes_where_no_pod_is();
    scenario.a_reload_reaches_the_services();
    scenario.an_upgrade_is_unseen();
    scenario.the_api_server_is_lost();

    scenario.cluster.remove(&game.0);
    wait_eq(|| scenario.cluster.routes(GAME), [0, 0]);
    let delete = format!("DELETE {}", ControlPlane::service_path("shop/web"));
    scenario.cluster.plane.call(&delete, &Value::Null);
    wait_eq(|| scenario.cluster.routes(WEB), [0, 0]);
    wait_eq(|| scenario.cluster.nodes[1].vip("shop/web"), Value::Null);
}

impl Scenario {
    fn patch(&self, path: &str, body: &Value) {
        self.cluster.plane.call(&format!("PATCH {path}"), body);
    }

    fn annotate(&self, service: &str, text: &str) {
        let patch = json!({ "metadata": { "annotations": { "felis/vip": text } } });
        self.patch(&ControlPlane::service_path(service), &patch);
    }

    fn a_route_waits_for_kube_proxy(&mut self) -> Workload {
        let cluster = &mut self.cluster;
        for node in &mut cluster.nodes {
            node.proxy = None;
        }
        let spec =
            json!({ "externalTrafficPolicy": "Local", "ipFamilyPolicy": "RequireDualStack" });
        cluster.plane.add_service("shop/web", &Value::Null, &spec);
        let web = cluster.add_workload("web", 0);
        wait_until("felis to miss kube-proxy", || {
            let vip = cluster.nodes[0].vip("shop/web");
            vip["health_name"] == "healthy"
                && vip["reason"]
                    .to_string()
                    .contains("kube-proxy is not ready")
        });
        assert_eq!(cluster.routes(WEB), [0, 0]);

        for node in &mut cluster.nodes {
            node.start_proxy("");
        }
        for (prefix, server) in [(WEB, "198.51.100.1:80"), (WEB_V6, "[2001:db8:f::]:80")] {
            wait_eq(|| cluster.routes(prefix), [FULL, 0]);
            wait_eq(|| cluster.ask(server), Some(web.host.name.clone()));
        }
        // felis goes by when kube-proxy says that it last wrote its rules.
        let health = get(&cluster.nodes[0].host, "127.0.0.1:10256", "/healthz").unwrap();
        let health: Value = health.parse().unwrap();
        let [written, answered] =
            [&health["status"]["IPv6"], &health].map(|part| part["lastUpdated"].as_str().unwrap());
        assert!(written < answered, "{health}");
        assert_ne!(
            cluster.nodes[0].vip("shop/web")["traffic"]["passed_packets"],
            0
        );
        let reason = "no IPv4 endpoint on this node serves; no IPv6 endpoint on this node serves";
        wait_eq(
            || cluster.nodes[1].vip("shop/web")["reason"].clone(),
            reason,
        );
        cluster
            .plane
            .wait_for_event("shop/web", "announced on the node one");
        web
    }

    fn a_pod_is_replaced(&self, old: &Workload) -> Workload {
        let cluster = &self.cluster;
        cluster.terminate(old);
        wait_eq(|| cluster.routes(WEB), [LOWER, 0]);
        assert_eq!(cluster.ask("198.51.100.1:80").unwrap(), old.host.name);

        let new = cluster.add_workload("web", 1);
        wait_eq(|| cluster.routes(WEB), [LOWER, FULL]);
        // The path is there as soon as the route is.
        let rules = cluster.nodes[1].host.run("nft list table ip kube-proxy");
        assert!(
            !rules.contains("198.51.100.1 . tcp . 80 comment \"shop/web\" : drop"),
            "{rules}"
        );
        wait_eq(
            || cluster.ask("198.51.100.1:80"),
            Some(new.host.name.clone()),
        );
        cluster.remove(old);
        wait_eq(|| cluster.routes(WEB), [0, FULL]);

        let policy = json!({ "spec": { "externalTrafficPolicy": "Cluster" } });
        self.patch(&ControlPlane::service_path("shop/web"), &policy);
        wait_eq(|| cluster.routes(WEB), [FULL, FULL]);
        new
    }

    fn a_working_route_outlasts_kube_proxy(&mut self) {
        let cluster = &mut self.cluster;
        cluster.nodes[0].proxy = None;
        wait_eq(|| cluster.routes(WEB), [LOWER, FULL]);
        cluster.nodes[1].proxy = None;
        wait_eq(|| cluster.routes(WEB), [LOWER, LOWER]);
        assert!(cluster.ask("198.51.100.1:80").is_some());
        cluster
            .cli(0, "status")
            .expect(0, "kube-proxy is not ready");
        for node in &mut cluster.nodes {
            node.start_proxy("");
        }
        wait_eq(|| cluster.routes(WEB), [FULL, FULL]);
    }

    fn no_packet_loops(&self) {
        let cluster = &self.cluster;
        let router = &cluster.bird.host;
        router.load_rules(
            "table ip count { chain c { type filter hook forward priority 0; \
             ip daddr 198.51.100.1 meta l4proto != tcp counter; }; }",
        );
        let filtered = || -> u64 {
            let nodes = cluster.nodes.iter();
            let counts = nodes.map(|node| node.vip("shop/web")["filtered"]["port_packets"].take());
            counts.filter_map(|count| count.as_u64()).sum()
        };
        let socket = cluster
            .client
            .enter(|| UdpSocket::bind("0.0.0.0:0"))
            .unwrap();
        for _ in 0..50 {
            socket.send_to(b"stray", "198.51.100.1:80").unwrap();
        }
        wait_eq(filtered, 50);

        // The filter lets an echo reply pass, and kube-proxy has no rule for it.
        let icmp = Some(socket2::Protocol::ICMPV4);
        let raw = || socket2::Socket::new(socket2::Domain::IPV4, libc::SOCK_RAW.into(), icmp);
        let raw = cluster.client.enter(raw).unwrap();
        let to: std::net::SocketAddr = "198.51.100.1:0".parse().unwrap();
        raw.send_to(&[0, 0, 0xff, 0xff, 0, 0, 0, 0], &to.into())
            .unwrap();
        assert!(cluster.ask("198.51.100.1:80").is_some());
        assert_has(router.run("nft list table ip count"), "counter packets 51 ");
    }

    fn a_check_passes_where_no_pod_is(&self) {
        let cluster = &self.cluster;
        let annotations = json!({
            "felis/vip": "check: { type: http, interval: 1s, timeout: 990ms, fall: 5 }",
            "felis/addresses": "198.51.100.9",
        });
        let spec = json!({ "internalTrafficPolicy": "Local", "selector": { "app": "web" } });
        cluster.plane.add_service("shop/inner", &annotations, &spec);
        wait_eq(|| cluster.routes("198.51.100.9/32"), [FULL, FULL]);
    }

    fn the_nodes_own_state_counts(&self) {
        let cluster = &self.cluster;
        cluster.plane.run("kubectl cordon two");
        wait_eq(|| cluster.routes(WEB), [FULL, LOWER]);
        assert_has(&cluster.bird.routes("two")[WEB].communities, "(65535,0)");
        cluster
            .cli(1, "status")
            .expect(0, "drained: the node is cordoned");
        // Through the other node.
        wait_until("an answer", || cluster.ask("198.51.100.1:80").is_some());
        cluster.plane.run("kubectl uncordon two");

        let label = "node.kubernetes.io/exclude-from-external-load-balancers";
        cluster
            .plane
            .run(&format!("kubectl label node one {label}="));
        wait_eq(|| cluster.routes(WEB), [0, FULL]);
        let unlabel = format!("kubectl label node one {label}=false --overwrite");
        cluster.plane.run(&unlabel);
        for (status, route) in [("True", 0), ("False", FULL)] {
            let conditions = [json!({ "type": "NetworkUnavailable", "status": status })];
            self.patch(
                "/api/v1/nodes/two/status",
                &json!({ "status": { "conditions": conditions } }),
            );
            wait_eq(|| cluster.routes(WEB), [FULL, route]);
        }

        cluster.cli(0, "drain --withdraw shop/web").expect(0, "");
        wait_eq(|| cluster.routes(WEB), [0, FULL]);
        cluster.cli(0, "undrain --wait shop/web").expect(0, "");
        cluster.cli(0, "routes").expect(0, WEB);
        cluster.cli(0, "reload").expect(0, "unchanged");
    }

    fn a_service_has_checks_and_a_filter(&self) -> (Workload, Service) {
        const CHECKS: &str = "
checks:
  - { type: rcon, interval: 1s, timeout: 900ms, rcon: { password: %{secret:game/rcon} } }
  - { type: http, interval: 500ms, timeout: 450ms, fall: 4, http: { port: 8080, url: /up } }
filter: { allow: [tcp/80] }
policy: { announce: { communities: ['65000:7'] } }
";
        let cluster = &self.cluster;
        let local = json!({ "externalTrafficPolicy": "Local" });
        cluster
            .plane
            .add_service("shop/game", &json!({ "felis/vip": CHECKS }), &local);
        let game = cluster.add_workload("game", 0);
        let rcon = Service::custom(&game.host, 25575, |mut stream| {
            let mut packet = [0; 128];
            let length = stream.read(&mut packet).unwrap_or(0);
            let is_right = packet[..length].ends_with(b"hunter22\0\0");
            let id = if is_right { &packet[4..8] } else { &[0xff; 4] };
            stream
                .write_all(&[&[10, 0, 0, 0], id, &[2, 0, 0, 0, 0, 0]].concat())
                .ok();
        });
        let event = cluster
            .plane
            .wait_for_event("shop/game", "the key rcon of the Secret game");
        assert_eq!(event["type"], "Warning");
        assert_eq!(cluster.routes(GAME), [0, 0]);

        cluster
            .plane
            .run("kubectl -n shop create secret generic game --from-literal=rcon=hunter22");
        wait_eq(|| cluster.routes(GAME), [FULL, 0]);
        assert_has(&cluster.bird.routes("one")[GAME].communities, "(65000,7)");
        wait_eq(
            || cluster.ask("198.51.100.2:80"),
            Some(game.host.name.clone()),
        );
        assert_eq!(cluster.ask("198.51.100.2:81"), None);
        assert_ne!(
            cluster.nodes[0].vip("shop/game")["filtered"]["port_packets"],
            0
        );
        cluster.cli(0, "check --vip shop/game").expect(0, "rcon");
        cluster
            .cli(1, "check --vip shop/game")
            .expect(1, "no endpoint");

        game.server.fail("/up");
        wait_eq(|| cluster.routes(GAME), [0, 0]);
        cluster.plane.wait_for_event("shop/game", "503");
        game.server.mend("/up");
        wait_eq(|| cluster.routes(GAME), [FULL, 0]);
        (game, rcon)
    }

    fn a_flapping_pod_keeps_its_hold_down(&self) {
        const VIP: &str = "
check: { type: http, interval: 500ms, timeout: 450ms, http: { port: 8080 } }
policy: { hold_down: { initial: 10m, max: 1h } }
";
        let cluster = &self.cluster;
        let local = json!({ "externalTrafficPolicy": "Local" });
        cluster
            .plane
            .add_service("shop/flap", &json!({ "felis/vip": VIP }), &local);
        let pod = cluster.add_workload("flap", 0);
        let vip = || cluster.nodes[0].vip("shop/flap");
        wait_eq(|| vip()["state_name"].clone(), "announced");
        wait_until("a hold-down", || {
            if vip()["state_name"] == "announced" {
                pod.server.fail("/");
            } else {
                pod.server.mend("/");
            }
            vip()["held_until"].is_string()
        });
        pod.server.mend("/");

        pod.server.fail("/ready");
        wait_until("no endpoint", || {
            vip()["reason"].to_string().contains("no IPv4 endpoint")
        });
        pod.server.mend("/ready");
        wait_eq(|| vip()["checks"][0]["health_name"].clone(), "healthy");
        assert!(vip()["held_until"].is_string());
        assert_eq!(vip()["state_name"], "withdrawn");
    }

    fn a_bad_service_costs_only_itself(&self) {
        let cluster = &self.cluster;
        let changes = cluster.bird.changes("one");
        let command = json!({ "felis/vip": "check: { type: exec, exec: { command: [id] } }" });
        cluster
            .plane
            .add_service("shop/bad", &command, &Value::Null);
        cluster.plane.wait_for_event(
            "shop/bad",
            "is not announced: felis/vip:1:16: a Service cannot run a command",
        );
        self.annotate("shop/game", "chekcs: []");
        cluster
            .plane
            .wait_for_event("shop/game", "runs on with its previous settings");

        cluster
            .cli(0, "status")
            .expect(0, "shop/bad is not announced");
        assert_eq!(
            cluster.nodes[0].vip("shop/game")["checks"][1]["name"],
            "rcon"
        );
        assert_eq!(cluster.bird.changes("one"), changes);
    }

    fn a_reload_reaches_the_services(&self) {
        let cluster = &self.cluster;
        let path = format!("/api/v1/namespaces/felis/pods/{}", cluster.pod_on(1).name);
        let pod = cluster.plane.get(&path);
        let file = pod["metadata"]["annotations"]["felis/config"]
            .as_str()
            .unwrap();
        let reload = |old: &str, new: &str, outcome: &str| {
            let annotations = json!({ "felis/config": file.replace(old, new) });
            self.patch(
                &path,
                &json!({ "metadata": { "annotations": annotations } }),
            );
            wait_until(outcome, || cluster.cli(1, "reload").text.contains(outcome));
        };
        cluster
            .cli(1, "status shop/web")
            .expect(0, "an IPv4 endpoint is ready");
        reload("- shop", "- other", "restart required: kubernetes changed");
        let with_med = "kubernetes:\n  policy: { announce: { med: 9 } }\n";
        reload("kubernetes:\n", with_med, "shop/web");
        wait_eq(|| cluster.bird.routes("two")[WEB].med.clone(), "9");
    }

    fn an_upgrade_is_unseen(&self) {
        let cluster = &self.cluster;
        let changes = cluster.bird.changes("one");
        let mut values = cluster.values();
        values["node"] = json!({ "maxSurge": 2 });
        values["config"]["logging"] = json!({ "level": "debug" });
        cluster.deploy(&values);

        let probes =
            || cluster.nodes[0].vip("shop/game")["checks"][1]["consecutive_passes"].as_u64();
        let goal = probes().map(|count| count + 3);
        wait_until("more probes", || probes() >= goal);
        assert_eq!(cluster.nodes[0].status()["take_overs"], 1);
        assert_eq!(cluster.bird.changes("one"), changes);
        assert!(!cluster.log(&cluster.pod_on(0)).contains("hunter22"));
    }

    fn the_api_server_is_lost(&mut self) {
        let cluster = &mut self.cluster;
        let changes = cluster.bird.changes("one");
        let is_synced =
            |cluster: &Cluster| cluster.nodes[0].status()["kubernetes"]["synced"].clone();
        let operator = format!("{}:8080", cluster.pods("operator")[0].address);
        cluster.plane.kill_api_server();
        wait_eq(|| is_synced(cluster), false);
        let warnings = cluster.nodes[0].status()["warnings"].take();
        assert_has(warnings, "old, and routes stay as they are");
        let metrics = get(&cluster.nodes[0].host, "127.0.0.1:59179", "/metrics").unwrap();
        assert_has(&metrics, "felis_kubernetes_synced 0");
        let metrics = metrics + &get(&cluster.bird.host, &operator, "/metrics").unwrap();
        let manual = std::fs::read_to_string(repository().join("docs/kubernetes.md")).unwrap();
        for name in manual.split('`').filter(|word| word.starts_with("felis_")) {
            assert_has(&metrics, &format!("\n{name}"));
        }
        assert!(get(&cluster.nodes[0].host, "127.0.0.1:59179", "/readyz").is_some());
        assert!(cluster.ask("198.51.100.2:80").is_some());

        // One that starts now decides nothing.
        let node = &cluster.nodes[1];
        node.signal("--under-init", Signal::TERM);
        wait_until("the reason", || {
            node.status()["not_ready"]
                .to_string()
                .contains("no full lists")
        });
        assert_eq!(cluster.routes(WEB), [FULL, 0]);

        cluster.plane.restart_api_server();
        wait_eq(|| is_synced(cluster), true);
        wait_eq(|| cluster.routes(WEB), [FULL, FULL]);
        assert_eq!(cluster.bird.changes("one"), changes);
    }
}
