use std::sync::Arc;

use super::{
    Generation, Plan,
    merge::{Merged, WantedServices},
};
use crate::config::{
    AddressSharing, ProtocolPorts, ServiceSpec,
    tests::{service, with_kubernetes},
};

fn merge(specs: Vec<ServiceSpec>, running: Option<&Merged>, room: usize) -> Merged {
    let vips = "[{ name: dns, prefix: 198.51.100.1, check: { type: always } }]";
    let file = Generation::of_file(Arc::new(with_kubernetes("", vips)), None);
    let mut wanted = WantedServices::new(specs.into_iter().map(Arc::new).collect());
    let running = running.map(|running| &running.generation);
    wanted.merge_with(&file, running, room, &mut |_| Ok(()))
}

fn refusals(merged: &Merged) -> Vec<String> {
    merged.refusals.iter().map(ToString::to_string).collect()
}

#[test]
fn service_takes_no_owned_prefix() {
    let mut younger = service("shop/a", "198.51.100.2", None);
    younger.created = jiff::Timestamp::MAX;
    let specs = vec![
        younger,
        service("shop/b", "198.51.100.2", None),
        service("shop/c", "198.51.100.1", None),
        service("shop/d", "192.0.2.2", None),
    ];
    let merged = merge(specs, None, 100);
    assert_eq!(
        refusals(&merged),
        [
            "shop/c is not announced: a VIP in the node's file has 198.51.100.1",
            "shop/d is not announced: 192.0.2.2 is in none of the pools",
            "shop/a is not announced: an older Service has 198.51.100.2",
        ]
    );
    let names = merged.generation.config.vips.keys().map(|name| &**name);
    assert_eq!(names.collect::<Vec<_>>(), ["dns", "shop/b"]);
}

#[test]
fn running_service_keeps_its_address() {
    let incumbent = service("shop/z", "198.51.100.2", None);
    let running = merge(vec![incumbent.clone()], None, 2);
    for (address, complaint) in [("198.51.100.2", "older"), ("198.51.100.3", "no room")] {
        let specs = vec![service("shop/a", address, None), incumbent.clone()];
        let refusals = refusals(&merge(specs, Some(&running), 2));
        assert!(
            matches!(&refusals[..], [only] if only.starts_with("shop/a") && only.contains(complaint))
        );
    }
}

#[test]
fn a_wrong_edit_keeps_the_old_checks() {
    let good = service(
        "shop/a",
        "198.51.100.2",
        Some("check: { type: tcp, tcp: { port: 1 } }"),
    );
    let running = merge(vec![good], None, 100);
    let wrong = service("shop/a", "198.51.100.2", Some("check: 7: 7"));

    let merged = merge(vec![wrong], Some(&running), 100);
    assert!(merged.refusals[0].keeps_previous);
    let check = &merged.generation.config.vips["shop/a"].checks[0];
    assert_eq!(&*check.name, "tcp");
}

#[test]
fn moved_address_is_no_rename() {
    let [old, new] = ["shop/a", "shop/b"].map(|name| {
        merge(vec![service(name, "198.51.100.2", None)], None, 100)
            .generation
            .config
    });
    let plan = Plan::between(&old.vips, &new.vips);
    assert_eq!(
        [plan.added.len(), plan.removed.len(), plan.changed.len()],
        [1, 1, 0]
    );
}

/// A Service that may share, with one TCP port.
fn sharer(name: &str, addresses: &str, port: u16, annotation: Option<&str>) -> ServiceSpec {
    let sharing = AddressSharing {
        key: "key".into(),
        is_local: false,
        selector: [].into(),
    };
    ServiceSpec {
        ports: vec![ProtocolPorts::port(6, port)],
        sharing: Some(sharing.into()),
        ..service(name, addresses, annotation)
    }
}

/// For each Service's VIP: its name, prefixes, sharers and `allow`.
fn vips(merged: &Merged) -> Vec<String> {
    let vips = merged.generation.config.vips.values();
    let describe = |vip: &Arc<crate::config::Vip>| {
        let allow = vip.filter.iter().flat_map(|filter| &filter.allow).flatten();
        let allow: Vec<_> = allow.map(ToString::to_string).collect();
        let (prefixes, sharers) = (vip.prefixes.to_vec(), vip.sharers());
        format!("{} {prefixes:?} {sharers:?} {}", vip.name, allow.join(" "))
    };
    vips.filter(|vip| vip.is_service).map(describe).collect()
}

#[test]
fn shared_address_is_one_vip() {
    let specs = vec![
        sharer("shop/a", "198.51.100.2 2001:db8:f::a", 80, None),
        sharer(
            "shop/b",
            "198.51.100.2",
            81,
            Some("policy: { drop_after: 1s }"),
        ),
        sharer("shop/c", "198.51.100.2", 22, None),
        sharer("shop/d", "198.51.100.2", 22, None),
        sharer("shop/e", "198.51.100.2", 25, Some("filter: { allow: tcp }")),
        sharer("store/a", "198.51.100.2", 26, None),
    ];
    // Room for the file's prefix, and two more.
    let merged = merge(specs, None, 3);
    assert_eq!(
        vips(&merged),
        [
            "shop/a [2001:db8:f::a/128] {} tcp/80",
            r#"shop/b [198.51.100.2/32] {"shop/a", "shop/c"} tcp/22 tcp/80-81"#,
        ]
    );
    let refusals = refusals(&merged);
    assert_eq!(refusals.len(), 3);
    for (refusal, reason) in refusals.iter().zip(["tcp/22", "differ", "namespaces"]) {
        assert!(refusal.contains(reason), "{refusal}");
    }
}

#[test]
fn shared_vip_does_not_depend_on_history() {
    let [a, b, c] = [("shop/a", 22), ("shop/b", 80), ("shop/c", 25)]
        .map(|(name, port)| sharer(name, "198.51.100.2", port, None));
    let first = merge(vec![c.clone()], None, 100);
    let all = vec![a, b, c];
    let [later, afresh] = [Some(&first), None].map(|running| merge(all.clone(), running, 100));
    assert_eq!(later.generation.config, afresh.generation.config);
}

#[test]
fn sharers_are_edited_one_at_a_time() {
    let both = |first, second| {
        vec![
            sharer("shop/a", "198.51.100.2", 80, Some(first)),
            sharer("shop/b", "198.51.100.2", 22, Some(second)),
        ]
    };
    let (old, new) = ("policy: { drop_after: 1s }", "policy: { drop_after: 2s }");
    let before = merge(both(old, old), None, 100);
    let between = merge(both(old, new), Some(&before), 100);
    assert!(between.refusals[0].keeps_previous);
    let after = merge(both(new, new), Some(&between), 100);
    assert!(after.refusals.is_empty());
    assert!(vips(&between) == vips(&before) && vips(&after) == vips(&before));
}

#[test]
fn shared_address_passes_to_the_next_name() {
    let a = |addresses| sharer("shop/a", addresses, 80, None);
    let b = || sharer("shop/b", "198.51.100.2", 22, None);
    let config = |specs| merge(specs, None, 100).generation.config;
    let both = config(vec![a("198.51.100.2 2001:db8:f::a"), b()]);
    let (alone, apart) = (config(vec![b()]), config(vec![a("198.51.100.3"), b()]));
    for (old, new, from, added) in [
        (&both, &alone, "shop/a", 0),
        (&both, &apart, "shop/a", 1),
        (&alone, &both, "shop/b", 0),
    ] {
        let plan = Plan::between(&old.vips, &new.vips);
        let renamed: Vec<_> = plan.renames().map(|change| &*change.old.name).collect();
        assert_eq!(renamed, [from]);
        assert_eq!((plan.added.len(), plan.removed.len()), (added, 0));
    }
}

#[test]
fn ports_never_cost_a_service_its_route() {
    let mut many = service("shop/many", "198.51.100.2", None);
    many.ports = (1..=100)
        .map(|nth| ProtocolPorts::port(17, 10 * nth))
        .collect();
    assert_eq!(
        vips(&merge(vec![many], None, 100)),
        ["shop/many [198.51.100.2/32] {} udp/10-1000"]
    );

    let own_port = |port: u16| ServiceSpec {
        ports: vec![ProtocolPorts::port(6, port)],
        ..service(
            &format!("shop/{port}"),
            &format!("2001:db8:f::{port}"),
            None,
        )
    };
    let mut specs: Vec<_> = (1..=4100).map(own_port).collect();
    specs.push(service(
        "shop/z",
        "198.51.100.2",
        Some("filter: { deny: 192.0.2.7 }"),
    ));
    let merged = merge(specs, None, 5000);
    assert!(merged.refusals.is_empty());
    let filter = merged.generation.config.vips["shop/z"]
        .filter
        .as_ref()
        .unwrap();
    assert_eq!(filter.allow, Some(vec![ProtocolPorts::port(6, 80)]));
    assert_eq!(filter.sources.len(), 1);
}
