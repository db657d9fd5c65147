//! What felis keeps of a `LoadBalancer` Service.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::{Api, Client};

use super::watch::Summary;
use crate::{
    config::{Family, PerFamily, VIP_ANNOTATION},
    text::one_line,
};

/// The annotations that ask for addresses. The first that is there counts, and
/// `spec.loadBalancerIP` only without any.
const ADDRESS_ANNOTATIONS: [&str; 3] = [
    "felis/addresses",
    "metallb.io/loadBalancerIPs",
    "metallb.universe.tf/loadBalancerIPs",
];

#[derive(Clone, Debug)]
pub struct Service {
    pub uid: String,
    pub version: String,
    pub created: Timestamp,
    pub class: Option<String>,
    /// The Service's families, the primary one first.
    pub families: Vec<Family>,
    /// Whether it can do without its second family.
    pub prefers_dual_stack: bool,
    pub requested: Result<PerFamily<Option<IpAddr>>, String>,
    /// The addresses in the Service's status.
    pub addresses: Vec<IpAddr>,
    /// Whether it has `externalTrafficPolicy: Local`.
    pub is_local: bool,
    pub health_port: Option<u16>,
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<u16>,
    pub annotation: Option<Arc<str>>,
}

impl Service {
    /// The first address of this family in the Service's status.
    pub fn address(&self, family: Family) -> Option<IpAddr> {
        if !self.families.contains(&family) {
            return None;
        }
        let mut addresses = self.addresses.iter().copied();
        addresses.find(|address| Family::of_address(*address) == family)
    }
}

impl Summary for Service {
    type Object = v1::Service;

    fn api(client: Client, namespace: Option<&str>) -> Api<v1::Service> {
        match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        }
    }

    fn of(service: v1::Service) -> Option<Self> {
        let spec = service
            .spec
            .filter(|spec| spec.type_.as_deref() == Some("LoadBalancer"))?;
        let annotations = service.metadata.annotations.unwrap_or_default();
        let given = |name: &str| annotations.get(name).filter(|text| !text.trim().is_empty());
        let request = ADDRESS_ANNOTATIONS
            .into_iter()
            .find_map(|name| Some((name, given(name)?)))
            .or(spec
                .load_balancer_ip
                .as_ref()
                .map(|text| ("spec.loadBalancerIP", text)));
        let requested = match request {
            Some((name, text)) => parse_request(text).map_err(|error| format!("{name}: {error}")),
            None => Ok(PerFamily::default()),
        };

        let ingress = service
            .status
            .and_then(|status| status.load_balancer?.ingress);
        let families = spec
            .ip_families
            .iter()
            .flatten()
            .map(|family| match family.as_str() {
                "IPv6" => Family::Ipv6,
                _ => Family::Ipv4,
            });
        let ports = spec.ports.iter().flatten();
        Some(Self {
            uid: service.metadata.uid?,
            version: service.metadata.resource_version?,
            created: Timestamp::from_second(service.metadata.creation_timestamp?.0.as_second())
                .ok()?,
            families: families.collect(),
            prefers_dual_stack: spec.ip_family_policy.as_deref() == Some("PreferDualStack"),
            requested,
            addresses: parse_all(
                ingress
                    .iter()
                    .flatten()
                    .filter_map(|entry| entry.ip.as_ref()),
            ),
            is_local: spec.external_traffic_policy.as_deref() == Some("Local"),
            health_port: spec
                .health_check_node_port
                .and_then(|port| port.try_into().ok()),
            cluster_ips: parse_all(spec.cluster_ips.iter().flatten()),
            ports: ports.filter_map(|port| port.port.try_into().ok()).collect(),
            annotation: given(VIP_ANNOTATION).map(|text| text.as_str().into()),
            class: spec.load_balancer_class,
        })
    }
}

fn parse_all<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<IpAddr> {
    texts.filter_map(|text| text.parse().ok()).collect()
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
