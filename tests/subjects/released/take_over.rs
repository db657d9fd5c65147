//! What each release says in a take-over must always be understood.

use std::{io::Write, net::UdpSocket, path::Path, time::Duration};

use felis::{daemon::HandoverSocket, host::Channel, routing::bfd::Packet};
use felis_lab::{ControlPlane, Felis, Fleet, Flow, Site, TIMEOUT, wait_eq, wait_for};
use serde_json::json;

use super::{
    Facts, assert_still_offered,
    conversation::replay,
    outputs::{describe_json, hold_down},
    releases_with,
};
use crate::{
    HEAD, assert_has,
    scripted_peer::{Peer, message, open},
    start,
};

const SESSIONS: &str = "take-over-sessions.json";
const FEATURES: &str = "take-over-features.json";
const WEIGHTS_AND_BLOCKS: &str = "take-over-weights-and-blocks.json";

fn file(rise: u32) -> String {
    let check = format!("interval = '1h', timeout = '5s', detailed_metrics = true, rise = {rise}");
    [
        HEAD,
        "passive = true\nbfd.enabled = true\n",
        &Site::constant_vip("drained", "198.51.100.11"),
        &Site::vip_with(
            "failed",
            "198.51.100.12",
            "interval = '1h', timeout = '5s', fall = 1",
            "",
        ),
        &Site::vip_with(
            "web",
            "198.51.100.10 2001:db8:f::10",
            &check,
            "announce.communities = ['65001:1', '1:2:3']",
        ),
    ]
    .concat()
}

/// A router that sends one packet an hour, so that the session outlasts the test.
fn bring_bfd_up(site: &Site, felis: &Felis) -> UdpSocket {
    let socket = site
        .router
        .enter(|| UdpSocket::bind("192.0.2.1:3784"))
        .unwrap();
    socket.set_ttl(255).unwrap();
    socket.set_read_timeout(Some(TIMEOUT)).unwrap();
    let ours = next_bfd(&socket);
    let theirs = Packet {
        state: felis::routing::bfd::State::Init,
        my_discriminator: 7,
        your_discriminator: ours.my_discriminator,
        desired_transmit: Duration::from_hours(1),
        ..ours
    };
    socket.send_to(&theirs.encode(), "192.0.2.2:3784").unwrap();
    wait_eq(|| felis.metric("felis_bfd_session_up"), Some(1.0));
    socket
}

fn next_bfd(socket: &UdpSocket) -> Packet {
    let mut bytes = [0; 24];
    socket.recv(&mut bytes).unwrap();
    Packet::decode(&bytes).unwrap()
}

#[test]
fn sessions_are_taken_over() {
    for release in releases_with(SESSIONS) {
        take_over_sessions(&release.join(SESSIONS));
    }
}

fn take_over_sessions(recording: &Path) {
    let site = Site::new();
    site.service.fail("/failed");
    let mut felis = start(&site, &file(1));
    felis
        .cli("drain drained --reason recorded")
        .expect(0, "drained");
    felis.wait_for_state("web", "announced");
    felis.wait_for_state("drained", "pessimized");
    felis.reload(&file(9));
    wait_eq(
        || felis.vip("web")["checks"][1]["consecutive_passes"].clone(),
        1,
    );
    let bfd = bring_bfd_up(&site, &felis);
    let mut peer = Peer::establish(&site, &open(0, &[4, 2, 2, 2, 0]));
    while peer.next_of(2) != [0; 4] {}
    Flow::burst(&site.router, "198.51.100.12", 5, 22);
    wait_eq(|| felis.packets("failed"), (0, 5));

    let said = replay(&mut felis, recording);

    let status = felis.status();
    assert_eq!(status["config"]["generation"], 2);
    assert_eq!(status["vips"][0]["reason"], "drained: recorded");
    assert_eq!(felis.packets("failed"), (0, 5));
    assert_eq!(status["vips"][1]["dropping"], true);
    assert_eq!(status["vips"][2]["state_name"], "announced");
    wait_eq(
        || felis.vip("web")["checks"][1]["consecutive_passes"].clone(),
        2,
    );
    assert_eq!(status["peers"][0]["routes_advertised"], 2);
    assert_has(felis.cli("events").text, "reload applied");
    let recorded = &said["routing"]["Ok"]["bfd"]["tor"]["session"]["discriminator"];
    let packet = std::iter::repeat_with(|| next_bfd(&bfd))
        .take(100)
        .find(|packet| packet.my_discriminator == *recorded)
        .unwrap();
    assert_eq!(
        (packet.state.as_str(), packet.your_discriminator),
        ("up", 7)
    );

    peer.0.write_all(&message(4, &[])).unwrap();
    // A drained route has another ORIGIN in that release, so it is sent again.
    if said["greeting"]["version"] == "0.2.0" {
        let update = peer.next_of(2);
        assert_eq!(update[4..8], [0x40, 1, 1, 1]);
        assert!(update.ends_with(&[0xff, 0xff, 0, 0, 32, 198, 51, 100, 11]));
    }
    // The next UPDATE is the one that is asked for.
    felis.cli("drain drained --withdraw").expect(0, "drained");
    assert_eq!(peer.next_of(2), [0, 5, 32, 198, 51, 100, 11, 0, 0]);
}

#[test]
fn weights_and_blocks_are_taken_over() {
    for release in releases_with(WEIGHTS_AND_BLOCKS) {
        let site = Site::new();
        site.router.add_to_loopback("203.0.113.7/32");
        let web = Site::constant_vip("web", "198.51.100.10");
        let policy = "policy = { announce.weight = 200, ramp_up = '1h' }";
        let mut felis = start(&site, &format!("{HEAD}{web}{policy}"));
        felis.wait_for_state("web", "announced");
        felis.cli("weight 50%").expect(0, "50%");
        felis
            .cli("block 203.0.113.0/24 --for forever")
            .expect(0, "blocked");
        let source = site.router.enter(|| UdpSocket::bind("203.0.113.7:0"));
        source.unwrap().send_to(b"x", "198.51.100.10:9").unwrap();
        let block = |felis: &Felis| felis.http("GET /api/v1/blocks").json()["blocks"][0].clone();
        wait_eq(|| block(&felis)["dropped_packets"].clone(), 1);

        // All that the successor knows is then from the recording.
        site.edge.run("rm state/drain.json state/blocks.json");
        replay(&mut felis, &release.join(WEIGHTS_AND_BLOCKS));

        // Half of the ramp's first step.
        assert_eq!(felis.vip("web")["weight"], 10.0);
        assert_eq!(block(&felis)["prefix"], "203.0.113.0/24");
        assert_eq!(block(&felis)["dropped_packets"], 1);
    }
}

/// Every feature that has state of its own, beside those of the tests above.
fn file_with_every_feature() -> String {
    let hourly = "interval = '1h', timeout = '5s'";
    let node = format!(
        "api.token = 'token'\ninclude = 'conf.d/*.toml'\nbgp.install_default = true\n\
         site = {{ nodes = ['192.0.2.2', '192.0.2.9'], key = '%{{file:site.key}}' }}\n\
         kubernetes = {{ namespaces = 'default', pools = '198.51.100.128/28', node_name = 'edge', \
         kubeconfig = 'admin.conf', wait_for_proxy = false }}\n\
         {}passive = true\nannounce.communities = ['65001:9']\n",
        HEAD.replace("'192.0.2.1'", "'gateway'")
    );
    let policy = "hold_down = { initial = '10m', max = '1h' }, node_drain = false, \
                  on_change_timeout = '1h', on_change = ['flock', 'gate', 'true']";
    [
        node,
        Site::vip_with("held", "198.51.100.10", hourly, policy),
        Site::constant_vip("guarded", "198.51.100.11"),
        "keep_connections = true\nmanage_address = true\nfilter.allow = 'tcp/80'\n\
         neighbors = ['tor']\npolicy = { node_drain = false, lower_priority_file = 'gate' }\n"
            .into(),
    ]
    .concat()
}

const INCLUDED: &str = "checks = [{ name = 'shared', type = 'always' }]
[[vips]]
name = 'covering'
prefix = '198.51.100.0/25'
checks = ['shared', { type = 'vips', vips.names = ['guarded'] }]";

/// A cordoned node, and Services: one plain, one with checks and a Secret, one with checks and no
/// endpoint, and one that is refused.
fn fill_cluster(plane: &ControlPlane) {
    let node = json!({ "metadata": { "name": "edge" }, "spec": { "unschedulable": true } });
    plane.call("POST /api/v1/nodes", &node);
    let secret = json!({ "metadata": { "name": "web" }, "stringData": { "path": "checked" } });
    plane.call("POST /api/v1/namespaces/default/secrets", &secret);

    let checks = "check: { type: http, interval: 1h, timeout: 5s, \
                  http: { url: '/%{secret:web/path}' } }";
    for (name, host, annotation) in [
        ("plain", 129, None),
        ("checked", 130, Some(checks)),
        ("empty", 131, Some(checks)),
        ("wrong", 132, Some("typo: 1")),
    ] {
        let service = format!("default/{name}");
        let annotations = annotation.map(|text| json!({ "felis/vip": text }));
        let local = json!({ "externalTrafficPolicy": "Local" });
        plane.add_service(&service, &annotations.into(), &local);
        let ingress = json!([{ "ip": format!("198.51.100.{host}") }]);
        plane.call(
            &format!("PATCH {}/status", ControlPlane::service_path(&service)),
            &json!({ "status": { "loadBalancer": { "ingress": ingress } } }),
        );
        let slice = json!({
            "metadata": { "name": name, "labels": { "kubernetes.io/service-name": name } },
            "addressType": "IPv4",
            "ports": [{ "port": 80 }],
            "endpoints": [{
                "addresses": ["192.0.2.2"],
                "nodeName": "edge",
                "conditions": { "ready": name != "empty" },
            }],
        });
        let slices = "POST /apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
        plane.call(slices, &slice);
    }
}

#[test]
#[ignore = "`cargo xtask kube` runs it"]
fn every_released_feature_is_taken_over() {
    for release in releases_with(FEATURES) {
        take_over_features(&release.join(FEATURES));
    }
}

fn take_over_features(recording: &Path) {
    let site = Site::new();
    let mut plane = ControlPlane::start(&site.router, "192.0.2.1");
    plane.write_kubeconfig(&site.edge, "admin.conf");
    fill_cluster(&plane);
    site.edge
        .run("ip route add default via 192.0.2.1 metric 500");
    site.edge.run("mkdir conf.d");
    site.edge.write("conf.d/more.toml", INCLUDED);
    site.edge.write("site.key", Fleet::KEY);
    let gate = std::fs::File::create(site.edge.path("gate")).unwrap();
    gate.lock().unwrap();

    let mut felis = start(&site, &file_with_every_feature());
    felis.wait_for_state("held", "announced");
    for vip in ["guarded", "covering", "default/plain", "default/checked"] {
        felis.wait_for_state(vip, "pessimized");
    }
    hold_down(&site, &felis, "held");
    let mut peer = Peer::establish(&site, &open(0, &[4, 2, 2, 2, 0]));
    while peer.next_of(2) != [0; 4] {}
    let default_route = [
        0, 0, 0, 18, 0x40, 1, 1, 0, 0x40, 2, 4, 2, 1, 0xfd, 0xe8, 0x40, 3, 4, 192, 0, 2, 1, 0,
    ];
    peer.0.write_all(&message(2, &default_route)).unwrap();
    wait_eq(|| felis.metric("felis_default_route_next_hops"), Some(1.0));
    Flow::burst(&site.router, "198.51.100.11", 7, 22);
    let filtered = |felis: &Felis| felis.vip("guarded")["filtered"]["port_packets"].clone();
    wait_eq(|| filtered(&felis), 7);
    assert_still_offered("kubernetes", || {
        let mut facts = Facts::new();
        describe_json("kubernetes", &felis.status()["kubernetes"], &mut facts);
        facts
    });

    // All that the successor knows of the cluster is then from the recording.
    plane.kill_api_server();
    replay(&mut felis, recording);

    assert_eq!(filtered(&felis), 7);
    assert_has(&felis.vip("guarded")["reason"], "gate exists");
    assert_has(&felis.vip("covering")["reason"], "the node is cordoned");
    let held = felis.vip("held");
    assert!(held["held_until"].is_string());
    assert_has(&held["checks"][0]["recent_failures"][0]["detail"], "503");
    assert_eq!(felis.vip("default/plain")["state_name"], "pessimized");
    assert_eq!(felis.vip("default/empty")["state_name"], "withdrawn");
    wait_eq(
        || felis.vip("default/checked")["checks"][0]["consecutive_passes"].clone(),
        2,
    );
    assert_eq!(site.service.requests("/checked").len(), 2);
    wait_eq(|| felis.metric("felis_default_route_next_hops"), Some(1.0));
    let peer = &felis.status()["peers"][0];
    assert_eq!(
        (&peer["flaps"], &peer["routes_advertised"]),
        (&json!(0), &json!(5))
    );

    drop(gate);
    wait_eq(|| felis.vip("held")["on_change"]["succeeded"].clone(), 4);
}

#[test]
fn a_later_format_is_refused_by_its_number() {
    let site = Site::new();
    let mut felis = start(&site, &format!("vips = []\n{HEAD}"));
    felis.process.signal(felis_lab::Signal::KILL);
    felis.process.wait();

    let socket = HandoverSocket::of_socket(&site.edge.path("felis.sock")).unwrap();
    let listener = site.edge.enter(|| Channel::listen(&socket.name)).unwrap();
    let mut successor = felis.start_successor("");
    let channel = wait_for("the successor", || Channel::accept(&listener).ok());
    channel
        .send(
            &json!({ "format": 99, "version": "9.0.0", "more": [] }),
            &[],
        )
        .unwrap();
    assert_eq!(successor.wait().code(), Some(1));
    assert_has(successor.log(), "(9.0.0) hands over in format 99");
}
