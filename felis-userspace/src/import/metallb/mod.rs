//! From MetalLB's resources to the values of felis's chart.

mod peers;
mod pools;
mod resources;

use anyhow::{Result, bail};
use serde_json::{Value, json};

pub use self::resources::CustomResources;
use self::{pools::NO_LAYER_2, resources::Resource};

pub struct ChartValues {
    pub values: Value,
    /// What could not be carried over, or now differs. None has a password.
    pub notes: Vec<String>,
}

impl ChartValues {
    /// `config`, with stand-ins for what the chart and the Secrets would fill in.
    pub fn file_of_a_node(&self) -> Value {
        let mut file = self.values["config"].clone();
        file["schema"] = "v1".into();
        file["router"]["router_id"] = "192.0.2.2".into();
        let neighbors = file["bgp"]["neighbors"]
            .as_array_mut()
            .into_iter()
            .flatten();
        for password in neighbors.filter_map(|neighbor| neighbor.get_mut("auth_password")) {
            *password = "secret".into();
        }
        file
    }
}

pub fn import(resources: &CustomResources) -> Result<ChartValues> {
    let mut notes = Vec::new();
    let pools = pools::import(resources, &mut notes)?;
    if pools.is_empty() || resources.peers.is_empty() {
        if !resources.l2_advertisements.is_empty() {
            bail!("{NO_LAYER_2}. Give MetalLB a BGPPeer and a BGPAdvertisement first");
        }
        let kind = if pools.is_empty() {
            "IPAddressPool"
        } else {
            "BGPPeer"
        };
        bail!("there is no {kind} among the resources");
    }

    let peers = peers::import(resources, &mut notes)?;
    note_other_keys(&resources.peers, &mut notes);
    note_other_keys(&resources.bfd_profiles, &mut notes);
    note_other_keys(&resources.pools, &mut notes);
    note_other_keys(&resources.bgp_advertisements, &mut notes);
    notes.push(
        "as with MetalLB, Services of different namespaces may share an address; remove \
         share_across_namespaces unless some do"
            .into(),
    );
    let mut values = json!({
        "config": {
            "router": { "asn": resources.peers[0].spec.my_asn },
            "bgp": peers.bgp,
            "kubernetes": { "namespaces": ["*"], "pools": pools, "share_across_namespaces": true },
        },
        // MetalLB's speakers could read no tenant's Secrets.
        "secretNames": [],
        "node": { "env": peers.env },
    });
    remove_unset(&mut values);
    Ok(ChartValues { values, notes })
}

fn note_other_keys<Spec>(resources: &[Resource<Spec>], notes: &mut Vec<String>) {
    for Resource {
        title, other_keys, ..
    } in resources
    {
        for key in other_keys {
            notes.push(match key.as_str() {
                "routerID" => format!("{title}: routerID is left out; each node has its own"),
                "nodeSelectors" => format!(
                    "{title}: nodeSelectors is left out, so every node announces; \
                     see node.nodeSelector"
                ),
                "dualStackAddressFamily" => continue,
                key => format!("{title}: {key} is left out; felis has no counterpart"),
            });
        }
    }
}

/// Removes the nulls, which Helm would take for deletions, and the tables that they leave empty.
fn remove_unset(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_unset),
        Value::Object(entries) => entries.retain(|_, value| {
            remove_unset(value);
            !value.is_null() && *value != json!({})
        }),
        _ => {}
    }
}
