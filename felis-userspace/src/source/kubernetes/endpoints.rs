//! What felis keeps of an `EndpointSlice`, and which endpoints count.

use std::net::IpAddr;

use k8s_openapi::api::discovery::v1;
use kube::{Api, Client};

use super::watch::Summary;
use crate::{
    config::{Family, Name, is_routable},
    engine::Endpoints,
};

pub struct Slice {
    /// The Service, as `NAMESPACE/NAME`.
    pub service: Name,
    pub family: Family,
    pub ports: Vec<u16>,
    /// The endpoints that serve.
    pub endpoints: Vec<Endpoint>,
}

pub struct Endpoint {
    pub address: IpAddr,
    pub node: Option<Box<str>>,
    /// Ready or terminating.
    pub condition: Endpoints,
}

impl Summary for Slice {
    type Object = v1::EndpointSlice;

    fn api(client: Client, namespace: Option<&str>) -> Api<v1::EndpointSlice> {
        match namespace {
            Some(namespace) => Api::namespaced(client, namespace),
            None => Api::all(client),
        }
    }

    fn labels(_namespace: Option<&str>) -> Option<String> {
        Some("!service.kubernetes.io/headless".into())
    }

    fn of(slice: v1::EndpointSlice) -> Option<Self> {
        let service = slice
            .metadata
            .labels?
            .remove("kubernetes.io/service-name")?;
        let family = match slice.address_type.as_str() {
            "IPv4" => Family::Ipv4,
            "IPv6" => Family::Ipv6,
            _ => return None,
        };
        let ports = slice.ports.iter().flatten();
        let ports: Vec<u16> = ports
            .filter_map(|port| port.port?.try_into().ok())
            .collect();
        // kube-proxy sends nothing to a slice without a port.
        if ports.is_empty() {
            return None;
        }
        let mut endpoints: Vec<_> = slice
            .endpoints
            .into_iter()
            .filter_map(Endpoint::of)
            .collect();
        endpoints.shrink_to_fit();
        Some(Self {
            service: format!("{}/{service}", slice.metadata.namespace?).into(),
            family,
            ports,
            endpoints,
        })
    }
}

impl Endpoint {
    /// An endpoint, if it serves. The conditions' defaults are kube-proxy's.
    fn of(endpoint: v1::Endpoint) -> Option<Self> {
        let conditions = endpoint.conditions.unwrap_or_default();
        let condition = if conditions.ready != Some(false) {
            Endpoints::Ready
        } else if conditions.serving != Some(false) && conditions.terminating == Some(true) {
            Endpoints::Terminating
        } else {
            return None;
        };

        // The API server refuses these too, but a check must not depend on that.
        let address = endpoint
            .addresses
            .first()?
            .parse::<IpAddr>()
            .ok()?
            .to_canonical();
        let is_special = !is_routable(address)
            || matches!(address, IpAddr::V4(address) if address.is_link_local());
        (!is_special).then(|| Self {
            address,
            node: endpoint.node_name.map(Into::into),
            condition,
        })
    }
}

/// The endpoints that kube-proxy sends one family's traffic to.
#[derive(Default)]
pub struct InUse {
    pub condition: Endpoints,
    /// The endpoints' addresses, sorted.
    pub addresses: Vec<IpAddr>,
}

impl InUse {
    /// Finds the endpoints in use. With a node, only those on it count.
    pub fn among(slices: &[&Slice], family: Family, node: Option<&str>) -> Self {
        let endpoints = slices
            .iter()
            .filter(|slice| slice.family == family)
            .flat_map(|slice| &slice.endpoints)
            .filter(|endpoint| node.is_none() || endpoint.node.as_deref() == node);
        let Some(condition) = endpoints.clone().map(|endpoint| endpoint.condition).max() else {
            return Self::default();
        };

        let best = endpoints.filter(|endpoint| endpoint.condition == condition);
        let mut addresses: Vec<_> = best.map(|endpoint| endpoint.address).collect();
        addresses.sort_unstable();
        addresses.dedup();
        Self {
            condition,
            addresses,
        }
    }
}
