//! What a type's table is resolved within.

use std::{net::IpAddr, sync::Arc, time::Duration};

use crate::config::{
    Endpoint, Host, Interface, Name, Prefixes,
    document::Span,
    host_address,
    reader::{Key, Reader},
    value::Port,
};

/// The addresses without which a check fails.
#[derive(Clone, Debug, PartialEq)]
pub struct AddressGuard {
    pub prefixes: Prefixes,
    /// `None` is any interface.
    pub interface: Option<Interface>,
}

/// The VIP that a check belongs to.
pub(in crate::config) struct CheckedVip<'a> {
    pub name: &'a Name,
    pub prefixes: &'a Prefixes,
    pub guard: Option<Arc<AddressGuard>>,
}

pub(in crate::config) struct Scope<'a> {
    pub vip: &'a CheckedVip<'a>,
    pub timeout: Duration,
    noted_keys: Vec<(&'static str, Span)>,
}

impl<'a> Scope<'a> {
    pub fn new(vip: &'a CheckedVip, timeout: Duration) -> Self {
        Self {
            vip,
            timeout,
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

    /// Whether a check of this host is sure to stay on the node.
    pub fn is_surely_local(&self, host: &Host) -> bool {
        match host {
            Host::Name(name) => name == "localhost",
            Host::Address(address) => {
                let is_guarded =
                    self.vip.guard.is_some() && self.vip.prefixes.contains(&(*address).into());
                address.is_loopback() || is_guarded
            }
        }
    }

    /// What `key` gives, or else the VIP's own address.
    pub fn target<T>(
        &self,
        key: Key<T>,
        name: &str,
        wrap: fn(IpAddr) -> T,
        reader: &mut Reader,
    ) -> Option<T> {
        if key.given {
            return key.value;
        }
        let first = self.vip.prefixes.first()?;
        let Some(address) = host_address(first) else {
            return reader.refuse(
                key.span,
                format!("`{name}` is required, because {first} is not one address"),
            );
        };
        Some(wrap(address))
    }

    pub fn endpoint(
        &self,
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
