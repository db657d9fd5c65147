//! What a type's table is resolved within.

use std::{net::IpAddr, sync::Arc, time::Duration};

use crate::config::{
    Endpoint, Host, Interface, Name, Prefixes, Secret,
    document::Span,
    host_address,
    reader::{Key, Reader},
    service_spec::ClusterIps,
    value::Port,
};

/// The addresses without which a check fails.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressGuard {
    pub prefixes: Prefixes,
    /// The interface that must have them. `None` is any.
    pub interface: Option<Interface>,
}

/// The VIP that a check belongs to.
pub(in crate::config) struct CheckedVip<'a> {
    pub name: &'a Name,
    pub prefixes: &'a Prefixes,
    pub guard: Option<Arc<AddressGuard>>,
    /// The cluster IPs, if this is the VIP of a Kubernetes Service.
    pub confined_to: Option<&'a ClusterIps>,
}

pub(in crate::config) struct Scope<'a> {
    /// The check's VIP. `None` for a top-level check.
    pub vip: Option<&'a CheckedVip<'a>>,
    pub timeout: Duration,
    /// The address that the table is being resolved for, if the check goes to several.
    pub address: Option<IpAddr>,
    /// Whether the table has taken the VIP's address for its target.
    pub targets_vip: bool,
    /// What the check's details must not show.
    pub secrets: Vec<String>,
    noted_keys: Vec<(&'static str, Span)>,
}

impl<'a> Scope<'a> {
    pub fn new(vip: Option<&'a CheckedVip>, timeout: Duration, secrets: Vec<String>) -> Self {
        Self {
            vip,
            timeout,
            address: None,
            targets_vip: false,
            secrets,
            noted_keys: Vec::new(),
        }
    }

    /// Remembers where a key is that may turn out to keep the probe from being built.
    pub fn note_key(&mut self, name: &'static str, span: Span) {
        self.noted_keys.push((name, span));
    }

    pub fn span_of(&self, key: &str) -> Option<Span> {
        self.noted_keys
            .iter()
            .find(|(name, _)| *name == key)
            .map(|(_, span)| *span)
    }

    /// Keeps a password out of the details, even if a server repeats it.
    pub fn redact(&mut self, password: &Key<Secret>) {
        if let Some(password) = &password.value {
            self.secrets.push(password.expose().into());
        }
    }

    /// Whether a check of this host is sure to stay on the node.
    pub fn is_surely_local(&self, host: &Host) -> bool {
        match host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => {
                let guards = |vip: &CheckedVip| {
                    vip.guard.is_some() && vip.prefixes.contains(&(*address).into())
                };
                address.is_loopback() || self.vip.is_some_and(guards)
            }
        }
    }

    /// What `key` gives, or else the VIP's own address.
    pub fn target<T>(
        &mut self,
        key: Key<T>,
        name: &str,
        wrap: fn(IpAddr) -> T,
        reader: &mut Reader,
    ) -> Option<T> {
        if key.given {
            return key.value;
        }
        let Some(vip) = self.vip else {
            return reader.refuse(
                key.span,
                format!("`{name}` is required, because a top-level check has no VIP"),
            );
        };
        let first = vip.prefixes.first()?;
        let Some(address) = self.address.or(host_address(first)) else {
            return reader.refuse(
                key.span,
                format!("`{name}` is required, because {first} is not one address"),
            );
        };
        self.targets_vip = true;
        Some(wrap(address))
    }

    pub fn endpoint(
        &mut self,
        host: Key<Host>,
        port: Option<Port>,
        reader: &mut Reader,
    ) -> Option<Endpoint> {
        Some(Endpoint {
            host: self.target(host, "host", Host::Address, reader)?,
            port: port?.0,
        })
    }
}
