//! What a Service's annotations ask of the operator.

use std::{collections::BTreeMap, net::IpAddr};

use crate::{
    config::{Family, PerFamily, VIP_ANNOTATION},
    text::one_line,
};

// Each has our name and then MetalLB's two. The first that is there counts.
const ADDRESSES: [&str; 3] = [
    "felis/addresses",
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
];
const POOL: [&str; 3] = [
    "felis/pool",
    "metallb.io/address-pool",
    "metallb.universe.tf/address-pool",
];
const SHARE: [&str; 3] = [
    "felis/share",
    "metallb.io/allow-shared-ip",
    "metallb.universe.tf/allow-shared-ip",
];
const OURS: [&str; 4] = [ADDRESSES[0], POOL[0], SHARE[0], VIP_ANNOTATION];

#[derive(Clone, Debug, Default, PartialEq)]
pub struct AddressRequest {
    pub addresses: PerFamily<Option<IpAddr>>,
    pub pool: Option<String>,
}

pub struct ServiceAnnotations(pub BTreeMap<String, String>);

impl ServiceAnnotations {
    /// The name and the text of the first of these that is not blank.
    fn first_of(&self, names: &[&'static str]) -> Option<(&'static str, &str)> {
        names.iter().find_map(|name| {
            let text = self.0.get(*name)?;
            (!text.trim().is_empty()).then_some((*name, text.as_str()))
        })
    }

    pub fn vip(&self) -> Option<&str> {
        Some(self.first_of(&[VIP_ANNOTATION])?.1)
    }

    pub fn sharing_key(&self) -> Option<&str> {
        Some(self.first_of(&SHARE)?.1.trim())
    }

    /// `load_balancer_ip` counts only if no annotation gives addresses.
    pub fn request(&self, load_balancer_ip: Option<&str>) -> Result<AddressRequest, String> {
        let is_unknown = |name: &&String| name.starts_with("felis/") && !OURS.contains(&&***name);
        if let Some(name) = self.0.keys().find(is_unknown) {
            return Err(format!(
                "felis has no annotation {name}; it has {}",
                OURS.join(", ")
            ));
        }
        let in_spec = load_balancer_ip.map(|text| ("spec.loadBalancerIP", text));
        let (name, addresses) = self.first_of(&ADDRESSES).or(in_spec).unwrap_or_default();
        Ok(AddressRequest {
            addresses: parse_request(addresses).map_err(|error| format!("{name}: {error}"))?,
            pool: self.first_of(&POOL).map(|(_, pool)| pool.trim().into()),
        })
    }
}

fn parse_request(text: &str) -> Result<PerFamily<Option<IpAddr>>, String> {
    let mut addresses = PerFamily::<Option<IpAddr>>::default();
    let words = text.split(|c: char| c == ',' || c.is_whitespace());
    for word in words.filter(|word| !word.is_empty()) {
        let address = word
            .parse()
            .map_err(|_| format!("`{}` is not an IP address", one_line(word)))?;
        let family = Family::of_address(address);
        if addresses[family].replace(address).is_some() {
            return Err(format!("a Service has only one {} address", family.name()));
        }
    }
    Ok(addresses)
}
