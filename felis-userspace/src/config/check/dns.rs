//! The `dns` table.

use std::net::{IpAddr, SocketAddr};

use hickory_proto::{
    op::Query,
    rr::{Name, RecordType},
};

use super::scope::Scope;
use crate::config::{
    declare::table,
    reader::Reader,
    value::{Port, Positive, Scalar},
};

table!(DnsTable {
    /// The names to ask for. Each must get an answer.
    names: Vec<Name> = required,
    /// The server, as `ip` or `ip:port`. Default: the VIP.
    resolver: Resolver,
    /// Default 53.
    port: Port,
    /// Such as A, AAAA, SOA or TXT. Default A.
    query_type: RecordType,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Dns {
    pub server: SocketAddr,
    pub queries: Vec<Query>,
}

pub(in crate::config) struct Resolver {
    address: IpAddr,
    port: Option<u16>,
}

impl Scalar for Resolver {
    fn parse(text: &str) -> Result<Self, String> {
        if let Ok(address) = IpAddr::parse(text) {
            return Ok(Self {
                address,
                port: None,
            });
        }
        match text.parse::<SocketAddr>() {
            Ok(server) => Ok(Self {
                address: server.ip(),
                port: Some(server.port()),
            }),
            Err(_) => Err(
                "expected an address such as 192.0.2.53, 192.0.2.53:5353 or [2001:db8::53]:5353"
                    .into(),
            ),
        }
    }
}

impl Scalar for Name {
    fn parse(text: &str) -> Result<Self, String> {
        let name = Self::from_str_relaxed(text)
            .ok()
            .filter(|_| !text.is_empty());
        let mut name = name.ok_or("expected a domain name")?;
        name.set_fqdn(true);
        Ok(name)
    }
}

impl Scalar for RecordType {
    fn parse(text: &str) -> Result<Self, String> {
        let word = Some(text.to_ascii_uppercase())
            .filter(|word| word.bytes().all(|c| c.is_ascii_alphanumeric()));
        word.and_then(|word| word.parse().ok())
            .ok_or_else(|| "expected a record type such as A, AAAA or SOA".into())
    }
}

impl DnsTable {
    pub fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Dns> {
        let without_port = |address| Resolver {
            address,
            port: None,
        };
        let Resolver { address, port } =
            scope.target(self.resolver, "resolver", without_port, reader)?;
        let mut names = self.names.value?;
        if names.is_empty() {
            return reader.refuse(self.names.span, "`names` is empty");
        }

        names.sort();
        names.dedup();
        let kind = self.query_type.or(RecordType::A);
        Some(Dns {
            server: SocketAddr::new(address, port.unwrap_or(self.port.or(Positive(53)).0)),
            queries: names
                .into_iter()
                .map(|name| Query::query(name, kind))
                .collect(),
        })
    }
}
