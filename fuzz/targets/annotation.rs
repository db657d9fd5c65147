//! A Service's `felis/vip`. Whatever is taken must run no command, and go only to the Service.
#![no_main]

use std::sync::{Arc, LazyLock};

use felis::config::{
    Annotation, CheckType, ClusterIps, Kubernetes, ProbeTarget, SecretValues, ServiceSpec,
    ServiceVips, parse,
};

const FILE: &str = "schema: v1
router: { asn: 1, router_id: 192.0.2.2 }
bgp: { neighbors: [{ name: a, address: 192.0.2.1, peer_asn: 2 }] }
kubernetes: { namespaces: a, pools: 198.51.100.0/24 }";

static SECTION: LazyLock<Kubernetes> = LazyLock::new(|| {
    let loaded = parse("felis.yaml", FILE).expect("it is valid");
    loaded.config.kubernetes.expect("it has the section")
});

libfuzzer_sys::fuzz_target!(|text: &str| {
    let keys = Annotation::secret_keys(text).into_iter();
    let secrets: SecretValues = keys.map(|key| (key, Ok("7".into()))).collect();
    let pod = [10, 244, 0, 2].into();
    let spec = ServiceSpec {
        name: "a/b".into(),
        created: Default::default(),
        addresses: vec![[198, 51, 100, 1].into()],
        ports: Vec::new(),
        sharing: None,
        annotation: Some(Arc::new(Annotation {
            text: text.into(),
            secrets,
        })),
        cluster_ips: ClusterIps::default(),
    };
    if let Ok(vip) = ServiceVips::new(&SECTION, &mut |_| Ok(())).resolve(&spec) {
        assert!(vip.policy.on_change.is_none() && vip.policy.lower_priority_file.is_none());
        for check in &vip.checks {
            assert!(check.spec.kind() != CheckType::Exec);
            let target = ProbeTarget {
                address: pod,
                allowed_ports: None,
            };
            let aimed = check.at(&[target]).expect("any port is allowed");
            assert!(check.follows_endpoints || check.each_address.is_empty());
            assert!(
                aimed
                    .each_address
                    .iter()
                    .all(|target| target.address == pod)
            );
        }
    }
});
