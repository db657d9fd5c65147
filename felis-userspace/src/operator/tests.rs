use std::collections::{BTreeMap, HashSet};

use serde_json::{Value, json};

use super::allocation::Rules;
use crate::{
    config::{Name, tests::with_kubernetes},
    source::kubernetes::{Service, tests::service},
};

fn rules() -> Rules {
    Rules {
        pools: with_kubernetes("", "[]").kubernetes.unwrap().pools,
        class: None,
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
                    let has_asked = service.requested != Ok(crate::config::PerFamily::default());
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
