//! From `BGPPeer` and `BFDProfile` to `bgp`.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::resources::{BfdProfile, BgpPeer, CustomResources, Resource};
use crate::config::parse_duration;

pub struct BgpValues {
    pub bgp: Value,
    /// The chart's `node.env`, if there are passwords.
    pub env: Option<Vec<Value>>,
}

pub fn import(resources: &CustomResources, notes: &mut Vec<String>) -> Result<BgpValues> {
    let (mut neighbors, mut env) = (Vec::new(), Vec::new());
    for peer in &resources.peers {
        let mut neighbor = neighbor(peer, resources, notes)?;
        if let Some(secret) = password_secret(peer, notes) {
            let variable = format!("BGP_PASSWORD_{}", env.len() + 1);
            neighbor["auth_password"] = format!("%{{{variable}}}").into();
            let source = json!({ "secretKeyRef": { "name": secret, "key": "password" } });
            env.push(json!({ "name": variable, "valueFrom": source }));
        }
        neighbors.push(neighbor);
    }

    // felis has one pair of timers for all, and the routers can still ask for a shorter hold time.
    let hold_time = |peer: &&Resource<BgpPeer>| {
        parse_duration(peer.spec.hold_time.as_deref().unwrap_or("90s")).ok()
    };
    let quickest = resources.peers.iter().min_by_key(hold_time);
    let quickest = quickest.context("there is no BGPPeer")?;
    if (resources.peers.iter()).any(|peer| hold_time(&peer) != hold_time(&quickest)) {
        notes.push(format!(
            "every neighbor gets the timers of {}",
            quickest.title
        ));
    }
    Ok(BgpValues {
        bgp: json!({
            "hold_time": quickest.spec.hold_time,
            "keepalive_time": quickest.spec.keepalive_time,
            // Like MetalLB, it then only dials, and leaves port 179 to a CNI's own speaker.
            "listen_port": -1,
            "neighbors": neighbors,
        }),
        env: (!env.is_empty()).then_some(env),
    })
}

fn neighbor(
    peer: &Resource<BgpPeer>,
    resources: &CustomResources,
    notes: &mut Vec<String>,
) -> Result<Value> {
    let Resource { title, spec, .. } = peer;
    let mut neighbor = json!({
        "name": peer.name,
        "address": spec.address,
        "interface": spec.interface,
        "peer_asn": spec.asn.map_or(json!(spec.dynamic_asn), Value::from),
        "local_asn": (spec.my_asn != resources.peers[0].spec.my_asn).then_some(spec.my_asn),
        "port": spec.port.filter(|port| *port != 179),
        "enable_multihop": spec.ebgp_multi_hop.then_some(true),
    });
    if let Some(address) = &spec.address
        && spec.disable_mp
    {
        neighbor["families"] = json!([if address.contains(':') {
            "ipv6"
        } else {
            "ipv4"
        }]);
    }
    if let Some(name) = &spec.bfd_profile {
        let mut profiles = resources.bfd_profiles.iter();
        let profile = profiles.find(|profile| profile.name == *name);
        let profile = profile.with_context(|| format!("{title}: there is no BFDProfile {name}"))?;
        neighbor["bfd"] = bfd(&profile.spec);
    }
    if spec.source_address.is_some() {
        notes.push(format!(
            "{title}: sourceAddress is left out, since all nodes have one file; \
             `local_address: '%{{NODE_IP}}'` gives each its own"
        ));
    }
    if !spec.node_selectors.is_empty() {
        neighbor["required"] = false.into();
        notes.push(format!(
            "{title}: nodeSelectors is left out, so every node dials it. For a router on each \
             rack, have one neighbor with `address: gateway`"
        ));
    }
    Ok(neighbor)
}

fn bfd(profile: &BfdProfile) -> Value {
    let duration = |interval: Option<u32>| interval.map(|milliseconds| format!("{milliseconds}ms"));
    json!({
        "enabled": true,
        "desired_minimum_tx_interval": duration(profile.transmit_interval),
        "required_minimum_receive": duration(profile.receive_interval),
        "detection_multiplier": profile.detect_multiplier,
    })
}

/// The Secret that is to hold a peer's password. In the values, all who can read pods would see it.
fn password_secret(peer: &Resource<BgpPeer>, notes: &mut Vec<String>) -> Option<String> {
    let title = &peer.title;
    if let Some(name) = (peer.spec.password_secret.as_ref()).and_then(|secret| secret.name.clone())
    {
        notes.push(format!(
            "{title}: copy the Secret {name} to felis's namespace"
        ));
        return Some(name);
    }
    peer.spec.password.as_ref()?;
    let name = format!("bgp-{}", peer.name);
    notes.push(format!(
        "{title}: put its password in a Secret, with \
         `kubectl --namespace felis create secret generic {name} --from-literal=password=…`"
    ));
    Some(name)
}
