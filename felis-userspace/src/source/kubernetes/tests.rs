use std::time::Instant;

use serde_json::{Value, json};

use super::{
    cluster::{Cluster, Decisions},
    endpoints::Slice,
    members,
    node::Node,
    proxy::ProxyUpdate,
    secrets::SecretUpdate,
    service::Service,
    watch::{Change, Summary},
};
use crate::{
    config::{Family, tests::with_kubernetes},
    engine::{
        ClusterState,
        Endpoints::{self, None as No, Ready, Terminating, Unreachable},
    },
};

fn summary<T: Summary>(object: Value) -> T {
    T::of(serde_json::from_value(object).unwrap()).unwrap()
}

/// An IPv4 Service, unless `spec` says otherwise.
pub fn service(second: u8, annotations: &Value, spec: &Value, addresses: &[&str]) -> Service {
    let mut whole =
        json!({ "type": "LoadBalancer", "ipFamilies": ["IPv4"], "clusterIPs": ["10.96.0.5"] });
    for (key, value) in spec.as_object().into_iter().flatten() {
        whole[key] = value.clone();
    }
    let ingress: Vec<_> = addresses.iter().map(|ip| json!({ "ip": ip })).collect();
    summary(json!({
        "metadata": {
            "uid": "u",
            "resourceVersion": "1",
            "creationTimestamp": format!("2026-01-01T00:00:{second:02}Z"),
            "annotations": annotations,
        },
        "spec": whole,
        "status": { "loadBalancer": { "ingress": ingress } },
    }))
}

/// Each endpoint is a node, and the conditions `ready`, `serving` and `terminating`.
fn slice(endpoints: &[(&str, [bool; 3])]) -> Slice {
    let endpoints = (2..)
        .zip(endpoints)
        .map(|(last, (node, [ready, serving, terminating]))| {
            json!({
                "addresses": [format!("10.244.0.{last}")],
                "nodeName": node,
                "conditions": { "ready": ready, "serving": serving, "terminating": terminating },
            })
        });
    summary(json!({
        "metadata": { "namespace": "shop", "labels": { "kubernetes.io/service-name": "web" } },
        "addressType": "IPv4",
        "ports": [{ "port": 8080 }],
        "endpoints": endpoints.collect::<Vec<_>>(),
    }))
}

const READY: [bool; 3] = [true, true, false];
const STARTING: [bool; 3] = [false, false, false];
const LEAVING: [bool; 3] = [false, true, true];
const LEFT: [bool; 3] = [false, false, true];

fn listed<T>(name: &str, object: T) -> Change<T> {
    Change::Listed {
        namespace: None,
        objects: vec![(name.into(), object)],
        is_first: true,
    }
}

fn web(policy: &str, annotation: &str) -> Service {
    let spec = json!({ "externalTrafficPolicy": policy, "ipFamilies": ["IPv4", "IPv6"] });
    service(
        0,
        &json!({ "felis/vip": annotation }),
        &spec,
        &["198.51.100.1", "2001:db8:f::1"],
    )
}

/// A cluster whose lists have all come, with one ready endpoint here.
fn cluster(keys: &str, service: Service, told: ClusterState) -> (Cluster, Decisions) {
    let section = with_kubernetes(keys, "[]").kubernetes.unwrap();
    let mut cluster = Cluster::new(&section, 3, told, Box::new(|_| false));
    cluster.learn(listed("here", summary::<Node>(json!({}))).into());
    cluster.learn(listed("shop/web", service).into());
    let early = cluster.decide(Instant::now());
    assert!(early.commands.is_empty() && early.services.is_none());

    cluster.learn(listed("shop/web-1", slice(&[("here", READY)])).into());
    let decisions = cluster.decide(Instant::now());
    (cluster, decisions)
}

fn endpoints(cluster: &Cluster) -> [Endpoints; 2] {
    Family::BOTH.map(|family| cluster.told().endpoint_states["shop/web"].endpoints[family])
}

fn change_slice(cluster: &mut Cluster, endpoints: &[(&str, [bool; 3])]) -> Decisions {
    cluster.learn(Change::Put("shop/web-1".into(), slice(endpoints)).into());
    cluster.decide(Instant::now())
}

#[test]
fn the_traffic_policy_says_whose_endpoints_count() {
    for (pods, local, anywhere) in [
        (&[("here", READY), ("here", LEAVING)][..], Ready, Ready),
        (&[("here", LEAVING), ("there", READY)], Terminating, Ready),
        (&[("here", STARTING), ("there", LEAVING)], No, Terminating),
        (&[("here", LEFT)], No, No),
    ] {
        for (policy, expected) in [("Local", local), ("Cluster", anywhere)] {
            let (mut cluster, _) = cluster(
                "wait_for_proxy: false",
                web(policy, ""),
                ClusterState::default(),
            );
            // No reload is needed for that.
            assert!(change_slice(&mut cluster, pods).services.is_none());
            assert_eq!(endpoints(&cluster), [expected, No], "{policy} {pods:?}");
        }
    }
}

#[test]
fn address_waits_for_its_path() {
    let (mut first, _) = cluster("", web("Local", ""), ClusterState::default());
    assert_eq!(endpoints(&first), [Unreachable, No]);
    let ((name, _), path) = first.proxy_queries().paths.pop_first().unwrap();
    first.learn(ProxyUpdate::HasPath(name.clone(), path).into());
    first.decide(Instant::now());
    assert_eq!(endpoints(&first), [Ready, No]);

    let (_, decisions) = cluster("", web("Local", ""), first.told().clone());
    assert!(decisions.commands.is_empty());

    // An answer about the last pod says nothing of the next.
    change_slice(&mut first, &[]);
    change_slice(&mut first, &[("here", READY)]);
    first.learn(ProxyUpdate::HasPath(name, path).into());
    first.decide(Instant::now());
    assert_eq!(endpoints(&first), [Unreachable, No]);
}

#[test]
fn check_targets_follow_policy() {
    for (policy, target) in [("Local", "10.244.0.2"), ("Cluster", "10.96.0.5")] {
        let service = web(policy, "password: %{secret:game/rcon}");
        let (mut cluster, _) = cluster("", service, ClusterState::default());
        change_slice(
            &mut cluster,
            &[("here", READY), ("there", READY), ("here", LEAVING)],
        );
        let secret = cluster.wanted_secrets().pop_first().unwrap();
        assert_eq!(secret.namespace, "shop");

        let value = Ok("x".into());
        cluster.learn(SecretUpdate { secret, value }.into());
        let spec = &cluster.decide(Instant::now()).services.unwrap()[0];
        assert!(!spec.awaits_a_secret());
        let targets = cluster.told().endpoint_states["shop/web"]
            .targets
            .clone()
            .unwrap();
        let addresses: Vec<_> = targets
            .iter()
            .map(|target| target.address.to_string())
            .collect();
        assert_eq!(addresses, [target]);
    }
}

#[test]
fn other_class_is_ignored() {
    let (_, decisions) = cluster(
        "load_balancer_class: felis",
        web("Local", ""),
        ClusterState::default(),
    );
    assert_eq!(decisions.services.unwrap().len(), 0);

    let (mut cluster, _) = cluster("", web("Local", ""), ClusterState::default());
    for (scope, left) in [("sho", 1), ("shop", 0)] {
        let list = Change::<Service>::Listed {
            namespace: Some(scope.into()),
            objects: Vec::new(),
            is_first: false,
        };
        cluster.learn(list.into());
        cluster.decide(Instant::now());
        assert_eq!(cluster.told().endpoint_states.len(), left);
    }

    cluster.learn(Change::<Node>::Gone("here".into()).into());
    cluster.decide(Instant::now());
    assert_eq!(
        cluster.told().exclusion.as_deref(),
        Some("the cluster has no node named here")
    );
}

#[test]
fn exclude_label_has_a_value() {
    let label = "node.kubernetes.io/exclude-from-external-load-balancers";
    for (value, ignores_label, is_excluded) in [
        ("", false, true),
        ("true", false, true),
        ("False", false, false),
        ("", true, false),
    ] {
        let node: Node = summary(json!({ "metadata": { "labels": { label: value } } }));
        assert_eq!(node.exclusion_reason(ignores_label).is_some(), is_excluded);
    }
}

#[test]
fn site_has_the_oldest_nodes() {
    let node = |minute: u8, addresses: &[String]| {
        let internal = |address| json!({ "type": "InternalIP", "address": address });
        summary(json!({
            "metadata": { "creationTimestamp": format!("2026-01-01T{:02}:{:02}:00Z", minute / 60, minute % 60) },
            "status": { "addresses": addresses.iter().map(internal).collect::<Value>() },
        }))
    };
    let mut nodes = std::collections::BTreeMap::new();
    for number in 0..66 {
        let addresses = [format!("2001:db8::{number}"), format!("192.0.2.{number}")];
        nodes.insert(format!("n{number}").into(), node(70 - number, &addresses));
    }
    nodes.insert("six".into(), node(0, &["2001:db8::600".into()]));

    let members = members::choose(&nodes, "n9");
    assert_eq!(members.nodes.len(), 64);
    assert_eq!(members.nodes[0].to_string(), "192.0.2.2");
    assert!(members.warnings[0].contains("n1, n0") && members.warnings[1].contains("lacks six"));
    for (own, reason) in [("n0", "only the oldest 64"), ("other", "does not pick")] {
        assert!(
            members::choose(&nodes, own)
                .problem
                .unwrap()
                .contains(reason)
        );
    }
}
