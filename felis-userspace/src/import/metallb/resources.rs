//! MetalLB's custom resources, as far as they bear on felis.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::Value;

#[derive(Default)]
pub struct CustomResources {
    pub(super) peers: Vec<Resource<BgpPeer>>,
    pub(super) pools: Vec<Resource<AddressPool>>,
    pub(super) bgp_advertisements: Vec<Resource<Advertisement>>,
    pub(super) l2_advertisements: Vec<Resource<Advertisement>>,
    pub(super) bfd_profiles: Vec<Resource<BfdProfile>>,
    pub(super) communities: Vec<Resource<CommunityAliases>>,
}

pub(super) struct Resource<Spec> {
    /// Such as `BGPPeer tor`.
    pub title: String,
    pub name: String,
    pub labels: BTreeMap<String, String>,
    pub spec: Spec,
    /// The keys that are set, and that `Spec` lacks.
    pub other_keys: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct BgpPeer {
    #[serde(rename = "myASN")]
    pub my_asn: u32,
    #[serde(rename = "peerASN")]
    pub asn: Option<u32>,
    #[serde(rename = "dynamicASN")]
    pub dynamic_asn: Option<String>,
    #[serde(rename = "peerAddress")]
    pub address: Option<String>,
    #[serde(rename = "peerPort")]
    pub port: Option<u16>,
    pub interface: Option<String>,
    pub source_address: Option<String>,
    pub hold_time: Option<String>,
    pub keepalive_time: Option<String>,
    pub password: Option<Value>,
    pub password_secret: Option<SecretReference>,
    pub bfd_profile: Option<String>,
    #[serde(default)]
    pub ebgp_multi_hop: bool,
    #[serde(default, rename = "disableMP")]
    pub disable_mp: bool,
    #[serde(default)]
    pub node_selectors: Vec<LabelSelector>,
}

#[derive(Deserialize)]
pub(super) struct SecretReference {
    pub name: Option<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct AddressPool {
    pub addresses: Vec<String>,
    pub auto_assign: Option<bool>,
    #[serde(default, rename = "avoidBuggyIPs")]
    pub avoid_buggy_ips: bool,
    pub service_allocation: Option<ServiceAllocation>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct ServiceAllocation {
    pub priority: u32,
    pub namespaces: Vec<String>,
    pub namespace_selectors: Vec<LabelSelector>,
    pub service_selectors: Vec<LabelSelector>,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct Advertisement {
    ip_address_pools: Vec<String>,
    ip_address_pool_selectors: Vec<LabelSelector>,
    pub aggregation_length: Option<u8>,
    pub aggregation_length_v6: Option<u8>,
    pub communities: Vec<String>,
    pub local_pref: u32,
    pub peers: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct BfdProfile {
    pub receive_interval: Option<u32>,
    pub transmit_interval: Option<u32>,
    pub detect_multiplier: Option<u8>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct CommunityAliases {
    pub communities: Vec<CommunityAlias>,
}

#[derive(Deserialize)]
pub(super) struct CommunityAlias {
    pub name: String,
    pub value: String,
}

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(super) struct LabelSelector {
    match_labels: BTreeMap<String, String>,
    match_expressions: Vec<SelectorRequirement>,
}

#[derive(Deserialize)]
struct SelectorRequirement {
    key: String,
    operator: SelectorOperator,
    #[serde(default)]
    values: Vec<String>,
}

#[derive(Deserialize)]
enum SelectorOperator {
    In,
    NotIn,
    Exists,
    DoesNotExist,
}

impl CustomResources {
    /// Adds the resources of a YAML or JSON file. Those of other programs are skipped.
    pub fn add_file(&mut self, text: &str) -> Result<()> {
        // An excerpt might show a password.
        let options = serde_saphyr::options! { with_snippet: false, strict_booleans: true };
        let documents: Vec<Value> = serde_saphyr::from_multiple_with_options(text, options)?;
        documents.iter().try_for_each(|object| self.add(object))
    }

    fn add(&mut self, object: &Value) -> Result<()> {
        if let Some(items) = object["items"].as_array() {
            return items.iter().try_for_each(|item| self.add(item));
        }
        let version = object["apiVersion"].as_str().unwrap_or("metallb.io");
        let group = version.split('/').next().unwrap_or_default();
        let old_config = object["data"]["config"].as_str().unwrap_or_default();
        match object["kind"].as_str().unwrap_or_default() {
            // Calico has a BGPPeer too.
            _ if !["metallb.io", "v1"].contains(&group) => {}
            "BGPPeer" => self.peers.push(Resource::read(object)?),
            "IPAddressPool" => self.pools.push(Resource::read(object)?),
            "BGPAdvertisement" => self.bgp_advertisements.push(Resource::read(object)?),
            "L2Advertisement" => self.l2_advertisements.push(Resource::read(object)?),
            "BFDProfile" => self.bfd_profiles.push(Resource::read(object)?),
            "Community" => self.communities.push(Resource::read(object)?),
            kind if kind == "AddressPool" || old_config.contains("address-pools:") => bail!(
                "this {kind} is for MetalLB before 0.13; convert it with MetalLB's configmaptocrs"
            ),
            _ => {}
        }
        Ok(())
    }
}

impl<Spec: DeserializeOwned> Resource<Spec> {
    fn read(object: &Value) -> Result<Self> {
        #[derive(Deserialize)]
        struct SpecAndOtherKeys<Spec> {
            #[serde(flatten)]
            spec: Spec,
            #[serde(flatten)]
            rest: BTreeMap<String, Value>,
        }
        let kind = object["kind"].as_str().unwrap_or_default();
        let name = object["metadata"]["name"].as_str();
        let name = name.with_context(|| format!("a {kind} has no name"))?;
        let title = format!("{kind} {name}");

        let mut spec = object["spec"].as_object().cloned().unwrap_or_default();
        // Such a key is not shown, since it may have swallowed a password.
        ensure!(
            spec.keys()
                .all(|key| key.chars().all(|c| c.is_ascii_alphanumeric())),
            "{title}: a key lacks the space after its colon, or has a no-break space"
        );
        spec.retain(|_, value| is_set(value) || value == false);
        let SpecAndOtherKeys { spec, mut rest } =
            serde_json::from_value(spec.into()).with_context(|| title.clone())?;
        rest.retain(|_, value| is_set(value));
        Ok(Self {
            labels: Option::deserialize(&object["metadata"]["labels"])
                .with_context(|| title.clone())?
                .unwrap_or_default(),
            title,
            name: name.into(),
            spec,
            other_keys: rest.into_keys().collect(),
        })
    }
}

/// The API server fills in empty values, which mean nothing.
fn is_set(value: &Value) -> bool {
    match value {
        Value::Null | Value::Bool(false) => false,
        Value::Bool(true) => true,
        Value::Number(_) => value != 0,
        Value::String(text) => !["", "0s"].contains(&text.as_str()),
        Value::Array(items) => !items.is_empty(),
        Value::Object(entries) => !entries.is_empty(),
    }
}

impl Advertisement {
    /// One that picks no pool is for all.
    pub fn is_for(&self, pool: &Resource<AddressPool>) -> bool {
        let selectors = &self.ip_address_pool_selectors;
        self.ip_address_pools.is_empty() && selectors.is_empty()
            || self.ip_address_pools.contains(&pool.name)
            || selectors
                .iter()
                .any(|selector| selector.picks(&pool.labels))
    }

    pub fn is_aggregate(&self) -> bool {
        self.aggregation_length.is_some_and(|length| length < 32)
            || self
                .aggregation_length_v6
                .is_some_and(|length| length < 128)
    }
}

impl LabelSelector {
    fn picks(&self, labels: &BTreeMap<String, String>) -> bool {
        let holds = |requirement: &SelectorRequirement| {
            let value = labels.get(&requirement.key);
            let is_in = value.is_some_and(|value| requirement.values.contains(value));
            match requirement.operator {
                SelectorOperator::In => is_in,
                SelectorOperator::NotIn => !is_in,
                SelectorOperator::Exists => value.is_some(),
                SelectorOperator::DoesNotExist => value.is_none(),
            }
        };
        let mut wanted = self.match_labels.iter();
        wanted.all(|(key, value)| labels.get(key) == Some(value))
            && self.match_expressions.iter().all(holds)
    }
}
