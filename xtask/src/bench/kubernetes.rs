//! One node of a cluster with 5,000 Services.

use std::{
    net::Ipv4Addr,
    path::Path,
    time::{Duration, Instant},
};

use felis_lab::{ControlPlane, Felis, Site, wait_until};
use serde_json::{Value, json};

use super::{Report, daemon::milliseconds, observer::Observer};

const SERVICES: u32 = 5000;
const SUBJECT: &str = "5,000 Services";
const SLICES: &str = "/apis/discovery.k8s.io/v1/namespaces/default/endpointslices";
const SECTION: &str = "kubernetes = { namespaces = ['default'], node_name = 'edge', \
                       pools = ['198.18.0.0/19'], kubeconfig = 'admin.conf', wait_for_proxy = false }";

pub fn run(binary: &Path, report: &mut Report) {
    let site = Site::new();
    let plane = ControlPlane::start(&site.router, "192.0.2.1");
    plane.write_kubeconfig(&site.edge, "admin.conf");
    plane.call(
        "POST /api/v1/nodes",
        &json!({ "metadata": { "name": "edge" } }),
    );
    eprintln!("making {SUBJECT}");
    for number in 0..SERVICES {
        add_service(&plane, number);
    }

    // Copies of their own, or the two would share pages, and each seem smaller.
    let [for_operator, for_node] = ["operator", "felis"].map(|name| {
        let copy = site.edge.path(name);
        std::fs::copy(binary, &copy).expect("room in the lab");
        copy
    });
    let observer = Observer::start(&site.router);
    let config = format!("{SECTION}\n{}", Site::HEAD);
    let felis = Felis::start(&site.edge, &for_node, &config);
    let started = Instant::now();
    let line = format!("{} operator --config felis.toml", for_operator.display());
    let operator = site.edge.start("operator", &line);
    let wait_for_routes = || {
        for goal in (1..=10).map(|tenths| tenths * SERVICES as usize / 10) {
            wait_until("the routes", || observer.table().routes.len() >= goal);
        }
    };
    wait_for_routes();
    report.add(
        "Allocating and announcing all",
        "s",
        SUBJECT,
        started.elapsed().as_secs_f64(),
    );

    for number in (0..SERVICES).step_by(25) {
        let took = withdraw_and_restore(&plane, &observer, number);
        report.add(
            "An endpoint's change to the router",
            "ms",
            SUBJECT,
            milliseconds(took),
        );
    }
    felis.http("GET /metrics");
    let megabytes = |process: &felis_lab::Process| process.usage().pss_bytes as f64 / 1e6;
    report.add(
        "A node's memory (PSS)",
        "MB",
        SUBJECT,
        megabytes(&felis.process),
    );
    report.add(
        "The operator's memory (PSS)",
        "MB",
        SUBJECT,
        megabytes(&operator),
    );

    drop(felis);
    wait_until("the routes to go", || observer.table().routes.is_empty());
    let started = Instant::now();
    let felis = Felis::start(&site.edge, &for_node, &config);
    wait_for_routes();
    report.add(
        "A node's start to its last route",
        "s",
        SUBJECT,
        started.elapsed().as_secs_f64(),
    );
    report.add(
        "A node's memory (PSS)",
        "MB",
        SUBJECT,
        megabytes(&felis.process),
    );
}

/// A slice with three endpoints, of which the first is on this node.
fn endpoints(number: u32, is_ready: bool) -> Value {
    let nodes = (0..).zip(["edge", "second", "third"]);
    let endpoints = nodes.map(|(position, node)| {
        let address = Ipv4Addr::from(0x0af4_0000 + 3 * number + position);
        json!({ "addresses": [address], "nodeName": node, "conditions": { "ready": is_ready || node != "edge" } })
    });
    endpoints.collect()
}

fn add_service(plane: &ControlPlane, number: u32) {
    let name = format!("s{number}");
    let spec = json!({
        "selector": null,
        "externalTrafficPolicy": "Local",
        "allocateLoadBalancerNodePorts": false,
    });
    plane.add_service(&format!("default/{name}"), &Value::Null, &spec);
    let slice = json!({
        "metadata": { "name": name, "labels": { "kubernetes.io/service-name": name } },
        "addressType": "IPv4",
        "ports": [{ "port": 8080 }],
        "endpoints": endpoints(number, true),
    });
    plane.call(&format!("POST {SLICES}"), &slice);
}

/// From before the API server is asked, to the withdrawal's arrival.
fn withdraw_and_restore(plane: &ControlPlane, observer: &Observer, number: u32) -> Duration {
    let address: Ipv4Addr = plane.addresses(&format!("default/s{number}"))[0]
        .parse()
        .expect("an address");
    let set_ready = |is_ready| {
        let patch = json!({ "endpoints": endpoints(number, is_ready) });
        plane.call(&format!("PATCH {SLICES}/s{number}"), &patch);
        wait_until("the route to follow", || {
            observer.table().routes.contains(&address) == is_ready
        });
    };
    let asked_at = Instant::now();
    set_ready(false);
    set_ready(true);
    observer.table().withdrawn_at[&address] - asked_at
}
