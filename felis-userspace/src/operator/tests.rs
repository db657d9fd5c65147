use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::allocation::Rules;
use crate::{
    config::{InMemory, Name, SharingConflict, load_for_operator, tests::with_kubernetes},
    source::kubernetes::{AddressRequest, Service, tests::service},
};

fn rules() -> Rules {
    Rules {
        pools: with_kubernetes("", "[]").kubernetes.unwrap().pools,
        class: None,
        shares_across_namespaces: false,
    }
}

fn asking(second: u8, request: &str, has: &[&str]) -> Service {
    service(
        second,
        &json!({ "felis/addresses": request }),
        &Value::Null,
        has,
    )
}

/// For each Service of ours, its addresses and its problems.
fn assignments(rules: &Rules, services: Vec<Service>) -> Vec<String> {
    let named = (0..)
        .zip(services)
        .map(|(number, service)| (format!("shop/{number}").into(), service));
    let allocation = rules.allocate(&named.collect(), &BTreeMap::new());
    let assignments = allocation.assignments.into_values();
    assignments
        .map(|assignment| {
            format!(
                "{:?} {}",
                assignment.addresses,
                assignment.problems.join("; ")
            )
        })
        .collect()
}

#[test]
fn allocation_order() {
    let foreign = json!({ "loadBalancerClass": "other" });
    let services = vec![
        asking(0, "", &[]),
        asking(1, "198.51.100.0", &[]),
        asking(2, "198.51.100.1", &[]),
        asking(3, "", &["198.51.100.1"]),
        asking(4, "", &["198.51.100.1"]),
        asking(5, "192.0.2.9", &["198.51.100.7"]),
        asking(6, "198.51.100.300", &[]),
        asking(7, "", &["192.0.2.9"]),
        service(8, &Value::Null, &foreign, &["198.51.100.2"]),
    ];
    assert_eq!(
        assignments(&rules(), services),
        [
            "[198.51.100.3] ",
            "[198.51.100.0] ",
            "[] it asks for 198.51.100.1, and another Service has that",
            "[198.51.100.1] ",
            "[198.51.100.4] ",
            "[198.51.100.7] it asks for 192.0.2.9, and that is in none of the pools",
            "[] felis/addresses: `198.51.100.300` is not an IP address",
            "[192.0.2.9] it keeps 192.0.2.9, which is in none of the pools and so gets no route",
        ]
    );
}

#[test]
fn one_address_per_family() {
    let dual = |policy| {
        let spec = json!({ "ipFamilies": ["IPv6", "IPv4"], "ipFamilyPolicy": policy, "loadBalancerIP": "198.51.100.5" });
        vec![service(0, &Value::Null, &spec, &[])]
    };
    let mut rules = rules();
    assert_eq!(
        assignments(&rules, dual("RequireDualStack")),
        ["[2001:db8:f::, 198.51.100.5] "]
    );
    rules.pools.pop();
    assert_eq!(
        assignments(&rules, dual("PreferDualStack")),
        ["[198.51.100.5] "]
    );
    assert_eq!(
        assignments(&rules, dual("RequireDualStack")),
        ["[198.51.100.5] no pool has IPv6 addresses"]
    );
}

fn with_pools(pools: &str) -> Rules {
    let mut inputs = InMemory::default();
    let text = format!("kubernetes: {{ namespaces: '*', pools: [{pools}] }}");
    inputs.files.insert("felis.yaml".into(), text.into());
    let config = load_for_operator("felis.yaml".as_ref(), None, &mut inputs).unwrap();
    Rules {
        pools: config.pools,
        ..rules()
    }
}

#[test]
fn pools_are_asked_for_by_name() {
    let rules = with_pools(
        "{ name: closed, addresses: 198.18.1.0/30, namespaces: other },
         { name: inner, addresses: 198.18.0.0/31, auto_assign: false }, 198.51.100.0/28",
    );
    let of_pool = |second, name: &str, pool: &str, has: &[&str]| {
        service(second, &json!({ name: pool }), &Value::Null, has)
    };
    let outside = json!({ "felis/pool": "inner", "felis/addresses": "198.51.100.9" });
    let services = vec![
        asking(0, "", &[]),
        of_pool(1, "metallb.universe.tf/address-pool", "inner", &[]),
        of_pool(2, "felis/pool", " inner ", &["198.51.100.5"]),
        of_pool(3, "felis/pool", "inner", &["198.51.100.6"]),
        of_pool(4, "metallb.io/address-pool", "gone", &[]),
        of_pool(5, "felis/pool", "gone", &["198.51.100.7"]),
        of_pool(6, "felis/pool", "closed", &[]),
        asking(7, "198.18.1.1", &[]),
        asking(8, "", &["198.18.1.2"]),
        service(9, &outside, &Value::Null, &[]),
    ];
    assert_eq!(
        assignments(&rules, services),
        [
            "[198.51.100.0] ",
            "[198.18.0.0] ",
            "[198.18.0.1] ",
            "[] the pool inner has no free IPv4 address",
            "[] it asks for the pool gone, and there is none",
            "[198.51.100.7] it asks for the pool gone, and there is none",
            "[] it asks for the pool closed, which is not for its namespace",
            "[] it asks for 198.18.1.1, and that pool is not for its namespace",
            "[198.18.1.2] it keeps 198.18.1.2, which is in a pool of other namespaces and so gets no route",
            "[] it asks for 198.51.100.9, and that is not in the pool that it asks for",
        ]
    );
}

#[test]
fn dual_stack_service_has_one_policy() {
    let rules = with_pools(
        "{ addresses: 198.18.0.0/28, policy: {} }, 198.51.100.0/28,
         { addresses: '2001:db8:1::/64', policy: {} }, '2001:db8:2::/64'",
    );
    let dual = json!({ "ipFamilies": ["IPv4", "IPv6"] });
    let services = vec![service(0, &Value::Null, &dual, &[]), asking(1, "", &[])];
    assert_eq!(
        assignments(&rules, services),
        ["[198.51.100.0, 2001:db8:2::] ", "[198.18.0.0] "]
    );
}

fn sharer(second: u8, request: &str, port: &str, local_app: Option<&str>) -> Service {
    let (protocol, port) = port.split_once('/').unwrap();
    let spec = json!({
        "ports": [{ "protocol": protocol, "port": port.parse::<u16>().unwrap() }],
        "externalTrafficPolicy": if local_app.is_some() { "Local" } else { "Cluster" },
        "selector": { "app": local_app.unwrap_or("dns") },
    });
    let annotations = json!({ "felis/share": "key", "felis/addresses": request });
    service(second, &annotations, &spec, &[])
}

#[test]
fn who_may_share() {
    let services = vec![
        sharer(0, "", "TCP/53", None),
        sharer(1, "", "UDP/53", None),
        sharer(2, "", "UDP/53", None),
        sharer(3, "198.51.100.9", "TCP/53", Some("dns")),
        sharer(4, "198.51.100.9", "UDP/53", Some("dns")),
        sharer(5, "198.51.100.9", "TCP/80", Some("web")),
        sharer(6, "198.51.100.9", "TCP/80", None),
        asking(7, "198.51.100.9", &[]),
    ];
    let taken = "[] it asks for 198.51.100.9, and another Service has that";
    let other_pods = format!("{taken}: {}", SharingConflict::Pods);
    assert_eq!(
        assignments(&rules(), services),
        [
            "[198.51.100.0] ",
            "[198.51.100.0] ",
            "[198.51.100.1] ",
            "[198.51.100.9] ",
            "[198.51.100.9] ",
            &other_pods,
            &other_pods,
            taken,
        ]
    );
}

#[test]
fn sharing_across_namespaces_needs_consent() {
    let mut services = BTreeMap::from([
        ("shop/a".into(), sharer(0, "198.51.100.9", "TCP/80", None)),
        ("other/b".into(), sharer(1, "198.51.100.9", "TCP/81", None)),
    ]);
    let of_guest = |shares_across_namespaces, services: &BTreeMap<Name, Service>| {
        let rules = Rules {
            shares_across_namespaces,
            ..rules()
        };
        let allocation = rules.allocate(services, &BTreeMap::new());
        allocation.assignments["other/b"].addresses.clone()
    };
    assert!(of_guest(false, &services).is_empty());
    let shared = of_guest(true, &services);
    assert_eq!(shared.len(), 1);

    // A file that lacks the key by mistake takes no address away.
    for service in services.values_mut() {
        service.addresses.clone_from(&shared);
    }
    assert_eq!(of_guest(false, &services), shared);
}

/// Services come, go and change their minds, while writes land late or are refused.
#[test]
fn no_address_is_given_twice() {
    let rules = rules();
    for seed in 0..50 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut services = BTreeMap::<Name, Service>::new();
        let mut promised = BTreeMap::new();
        for _ in 0..300 {
            let name = Name::from(format!("shop/{}", random.u8(..24)));
            let write = promised.remove(&name);
            match (random.u8(..6), write) {
                (0, _) => {
                    services.remove(&name);
                }
                (_, Some(addresses)) => services.get_mut(&name).unwrap().addresses = addresses,
                (choice, None) => {
                    let wish = format!("198.51.100.{}", random.u8(..16));
                    let new = asking(random.u8(..60), if choice == 1 { &wish } else { "" }, &[]);
                    services.entry(name).or_insert(new.clone()).requested = new.requested.clone();
                }
            }

            for (name, assignment) in rules.allocate(&services, &promised).assignments {
                let service = &services[&name];
                if assignment.addresses != service.addresses {
                    let has_asked = service.requested != Ok(AddressRequest::default());
                    assert!(service.addresses.is_empty() || has_asked, "seed {seed}");
                    promised.insert(name, assignment.addresses);
                }
            }
            let mut held = services.values().flat_map(|service| &service.addresses);
            let mut seen = HashSet::new();
            assert!(held.all(|address| seen.insert(address)), "seed {seed}");
        }
    }
}
