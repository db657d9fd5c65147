//! From MetalLB.

use felis_lab::{Finished, Lab};
use serde_json::{Value, json};

use super::import;
use crate::{assert_has, binary};

const METALLB: &str = "
apiVersion: v1
kind: List
items:
  - kind: BGPPeer
    metadata: { name: tor }
    spec: { myASN: 65001, peerASN: 65000, peerAddress: 192.0.2.1, peerPort: 179, holdTime: 9s,
            keepaliveTime: 0s, password: hunter2, bfdProfile: quick, disableMP: false, vrf: red }
  - kind: BGPPeer
    metadata: { name: core }
    spec: { myASN: 65002, dynamicASN: internal, peerAddress: '2001:db8::1', disableMP: true,
            passwordSecret: {}, nodeSelectors: [{ matchLabels: { rack: a } }] }
  - { kind: BFDProfile, metadata: { name: quick }, spec: { receiveInterval: 50, echoMode: false } }
---
# Nothing but a comment.
---
{ apiVersion: projectcalico.org/v3, kind: BGPPeer, metadata: { name: calico } }
---
kind: IPAddressPool
metadata: { name: public, labels: { zone: dmz } }
spec: { addresses: [198.18.0.7/23, '2001:db8:f::/64'], avoidBuggyIPs: true }
---
kind: IPAddressPool
metadata: { name: inner }
spec: { addresses: [198.51.100.1 - 198.51.100.9], serviceAllocation: { namespaces: [shop] } }
---
kind: IPAddressPool
metadata: { name: lan }
spec: { addresses: [192.0.2.240/28] }
---
kind: L2Advertisement
metadata: { name: lan }
spec: { ipAddressPools: [lan] }
---
kind: Community
metadata: { name: names }
spec: { communities: [{ name: vpn, value: 'large:1:2:3' }] }
---
kind: BGPAdvertisement
metadata: { name: dmz }
spec:
  ipAddressPoolSelectors: [{ matchExpressions: [{ key: zone, operator: In, values: [dmz] }] }]
  communities: [65000:1]
---
kind: BGPAdvertisement
metadata: { name: core }
spec: { ipAddressPools: [public, inner], peers: [core], communities: [vpn], localPref: 40 }
---
kind: BGPAdvertisement
metadata: { name: whole }
spec: { ipAddressPools: [public], aggregationLength: 23, communities: [65000:2] }
";

#[test]
fn metallb_resources_become_values() {
    let host = Lab::new().host("host");
    host.run("mkdir metallb");
    host.write("metallb/all.yml", METALLB);
    let (text, notes) = import(&host, "metallb metallb", "values.yaml");
    let script =
        "import json, sys, yaml; json.dump(yaml.safe_load(open('values.yaml')), sys.stdout)";
    let values = Finished::of(host.command("/usr/bin/python3").args(["-c", script]));
    let values: Value = values.text.parse().unwrap();

    let bgp = json!({
        "hold_time": "9s",
        "listen_port": -1,
        "neighbors": [
            { "name": "tor", "address": "192.0.2.1", "peer_asn": 65000,
              "auth_password": "%{BGP_PASSWORD_1}",
              "bfd": { "enabled": true, "required_minimum_receive": "50ms" } },
            { "name": "core", "address": "2001:db8::1", "peer_asn": "internal",
              "local_asn": 65002, "families": ["ipv6"], "required": false },
        ],
    });
    assert_eq!(values["config"]["bgp"], bgp);
    let pools = json!([
        { "name": "inner", "addresses": ["198.51.100.1 - 198.51.100.9"], "namespaces": ["shop"],
          "neighbors": ["core"],
          "policy": { "announce": { "communities": ["1:2:3"], "local_pref": 40 },
                      "lower_priority": { "local_pref": 20 } } },
        { "name": "public",
          "addresses": ["198.18.0.1-198.18.0.254", "198.18.1.1-198.18.1.254", "2001:db8:f::/64"],
          "policy": { "announce": { "communities": ["65000:1"], "local_pref": 40 },
                      "lower_priority": { "local_pref": 20 },
                      "by_neighbor": { "core": { "communities": ["1:2:3"] } } } },
    ]);
    assert_eq!(values["config"]["kubernetes"]["pools"], pools);
    for note in [
        "IPAddressPool lan is left out: layer 2 mode has no counterpart",
        "BGPAdvertisement whole: felis announces each address",
        "BGPPeer tor: vrf is left out",
        "create secret generic bgp-tor",
        "every neighbor gets the timers of BGPPeer tor",
    ] {
        assert_has(&notes, note);
    }
    assert!(!(text + &notes).contains("hunter2"));
}

#[test]
fn metallb_refusals_say_why() {
    let host = Lab::new().host("host");
    let pool = "kind: IPAddressPool\nmetadata: { name: a }\nspec: { addresses: [192.0.2.240/28] }";
    let old = "kind: ConfigMap\ndata: { config: 'address-pools: []' }";
    for (text, code, complaint) in [
        (
            format!("{pool}\n---\nkind: L2Advertisement\nmetadata: {{ name: a }}"),
            2,
            "layer 2 mode has no counterpart",
        ),
        (pool.into(), 2, "there is no BGPPeer"),
        (old.into(), 2, "before 0.13"),
        (
            METALLB.replace("myASN: 65001, ", ""),
            2,
            "BGPPeer tor: missing field `myASN`",
        ),
        (
            METALLB.replace("name: quick", "name: slow"),
            2,
            "no BFDProfile quick",
        ),
        (METALLB.replace("hunter2,", "'hunter2,"), 2, "line"),
        (
            METALLB.replace(" hunter2", "\u{a0}hunter2"),
            2,
            "no-break space",
        ),
        (METALLB.replace("[vpn]", "[vpm]"), 1, "felis would refuse"),
    ] {
        host.write("all.yaml", text);
        let mut command = host.command(binary());
        let input = std::fs::File::open(host.path("all.yaml")).unwrap();
        let finished = Finished::of(command.args(["import", "metallb", "-"]).stdin(input));
        finished.expect(code, complaint);
        assert!(!finished.text.contains("hunter2"), "{}", finished.text);
    }
}
