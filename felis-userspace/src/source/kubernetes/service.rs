//! What felis keeps of a `LoadBalancer` Service.

use std::{net::IpAddr, sync::Arc};

use jiff::Timestamp;
use k8s_openapi::api::core::v1;
use kube::{Api, Client};

use super::{
    annotations::{AddressRequest, ServiceAnnotations},
    watch::Summary,
};
use crate::config::{self, AddressSharing, Family, SharingTerms};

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
    pub requested: Result<AddressRequest, String>,
    pub sharing: Option<Arc<AddressSharing>>,
    /// The addresses in the Service's status.
    pub addresses: Vec<IpAddr>,
    /// Whether it has `externalTrafficPolicy: Local`.
    pub is_local: bool,
    /// Whether it has `internalTrafficPolicy: Local`.
    pub has_local_internal_policy: bool,
    pub health_port: Option<u16>,
    pub cluster_ips: Vec<IpAddr>,
    pub ports: Vec<config::ProtocolPorts>,
    pub annotation: Option<Arc<str>>,
}

impl Service {
    pub fn sharing_terms<'a>(&'a self, name: &'a str) -> SharingTerms<'a> {
        SharingTerms {
            name,
            sharing: self.sharing.as_deref(),
            ports: &self.ports,
            annotation: self.annotation.as_deref(),
        }
    }

    /// The numbers of its ports, whatever their protocol.
    pub fn port_numbers(&self) -> Vec<u16> {
        self.ports.iter().map(|port| port.first_port).collect()
    }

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
        let annotations = ServiceAnnotations(service.metadata.annotations.unwrap_or_default());
        let is_local = spec.external_traffic_policy.as_deref() == Some("Local");
        let sharing = annotations.sharing_key().map(|key| AddressSharing {
            key: key.into(),
            is_local,
            selector: spec.selector.unwrap_or_default(),
        });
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
            requested: annotations.request(spec.load_balancer_ip.as_deref()),
            sharing: sharing.map(Arc::new),
            addresses: parse_all(
                ingress
                    .iter()
                    .flatten()
                    .filter_map(|entry| entry.ip.as_ref()),
            ),
            is_local,
            has_local_internal_policy: spec.internal_traffic_policy.as_deref() == Some("Local"),
            health_port: spec
                .health_check_node_port
                .and_then(|port| port.try_into().ok()),
            cluster_ips: parse_all(spec.cluster_ips.iter().flatten()),
            ports: ports.filter_map(port_of).collect(),
            annotation: annotations.vip().map(Into::into),
            class: spec.load_balancer_class,
        })
    }
}

fn parse_all<'a>(texts: impl Iterator<Item = &'a String>) -> Vec<IpAddr> {
    texts.filter_map(|text| text.parse().ok()).collect()
}

fn port_of(port: &v1::ServicePort) -> Option<config::ProtocolPorts> {
    let protocol =
        config::ProtocolPorts::named(port.protocol.as_deref().unwrap_or("tcp"))?.protocol;
    Some(config::ProtocolPorts::port(
        protocol,
        port.port.try_into().ok()?,
    ))
}
