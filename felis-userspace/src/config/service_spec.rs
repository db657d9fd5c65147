//! All that the VIP of a Kubernetes Service is made from.

use std::{collections::BTreeSet, net::IpAddr, sync::Arc};

use jiff::Timestamp;

use super::{
    document::placeholder::{self, Placeholder},
    limits,
    protocol_ports::ProtocolPorts,
    secret_key::{SecretKey, SecretValues},
    sharing::{AddressSharing, SharingTerms},
    value::Name,
};

#[derive(Clone, PartialEq)]
pub struct ServiceSpec {
    /// `NAMESPACE/NAME`.
    pub name: Name,
    pub created: Timestamp,
    /// The Service's addresses, at most one of each family.
    pub addresses: Vec<IpAddr>,
    /// The ports at those addresses. Empty if they are not known, as after a take-over from 0.2.0.
    pub ports: Vec<ProtocolPorts>,
    pub sharing: Option<Arc<AddressSharing>>,
    pub annotation: Option<Arc<Annotation>>,
    /// The Service's cluster IPs. Empty without an annotation.
    pub cluster_ips: ClusterIps,
}

/// `felis/vip`, with the Secrets that it names.
#[derive(PartialEq)]
pub struct Annotation {
    pub text: Arc<str>,
    pub secrets: SecretValues,
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct ClusterIps {
    pub addresses: Vec<IpAddr>,
    /// The Service's ports. Only these may be probed at a cluster IP: any other may reach the node
    /// itself.
    pub ports: Vec<u16>,
    /// Whether a check with no `host` goes to the cluster IPs, rather than to the endpoints on this
    /// node.
    pub are_default_target: bool,
}

/// Where a Service's checks with no `host` go just now. They change with its pods, so they are no
/// part of its definition.
pub type ProbeTargets = Arc<[ProbeTarget]>;

#[derive(Clone, Debug, PartialEq)]
pub struct ProbeTarget {
    pub address: IpAddr,
    /// The ports that may be probed. `None` is any, and is for a pod with an address of its own.
    /// Elsewhere, another port may be the node's.
    pub allowed_ports: Option<Vec<u16>>,
}

impl Annotation {
    /// The well-formed placeholders in `text`, as far as the limit.
    pub fn secret_keys(text: &str) -> BTreeSet<SecretKey> {
        let mut keys = BTreeSet::new();
        placeholder::expand(text, placeholder::any_at_start, |placeholder| {
            if let Placeholder::Secret(reference) = placeholder
                && keys.len() <= limits::SECRETS_PER_SERVICE
            {
                keys.extend(SecretKey::parse(reference));
            }
            String::new()
        });
        keys
    }
}

impl ServiceSpec {
    pub fn sharing_terms(&self) -> SharingTerms<'_> {
        SharingTerms {
            name: &self.name,
            sharing: self.sharing.as_deref(),
            ports: &self.ports,
            annotation: self.annotation.as_ref().map(|annotation| &*annotation.text),
        }
    }

    pub fn awaits_a_secret(&self) -> bool {
        self.annotation.as_ref().is_some_and(|annotation| {
            annotation.secrets.len() < Annotation::secret_keys(&annotation.text).len()
        })
    }
}
