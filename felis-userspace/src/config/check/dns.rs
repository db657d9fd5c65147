//! The `dns` table.

use std::net::{IpAddr, SocketAddr};

use hickory_proto::{
    op::{Query, ResponseCode},
    rr::{DNSClass, Name, RecordType},
};

use super::{
    scope::Scope,
    tls::{Tls, table_with_tls},
};
use crate::config::{
    Host, Pattern,
    declare::keywords,
    reader::Reader,
    value::{Port, Positive, Scalar, same_word},
};

keywords!(DnsTransport {
    Udp = "udp",
    Tcp = "tcp",
    Tls = "tls",
});

table_with_tls!(DnsTable {
    /// The names to ask for. Each must get an answer.
    names: Vec<Name> = required,
    /// The server, as `ip` or `ip:port`. Default: the VIP.
    resolver: Resolver,
    /// Default 53, or 853 for tls.
    port: Port,
    /// Default udp, which asks again over TCP if a reply is truncated.
    transport: DnsTransport,
    /// Such as A, AAAA, SOA or TXT. Default A.
    query_type: RecordType,
    /// IN, CH or HS. Default IN.
    class: DNSClass,
    /// Default true.
    recursion_desired: bool,
    /// The code that passes. Default NOERROR; any other needs no answer.
    rcode: ResponseCode,
    /// Fail unless the answer is authoritative.
    authoritative: bool,
    /// Record data that must all be in the answer.
    expect: Vec<String>,
    /// A regular expression that the data of a record in the answer must match.
    expect_regex: Pattern,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Dns {
    pub server: SocketAddr,
    pub transport: DnsTransport,
    pub tls: Option<Tls>,
    pub queries: Vec<Query>,
    pub recursion_desired: bool,
    pub expected: DnsExpectation,
}

/// What the reply to each query must be.
#[derive(Clone, Debug, PartialEq)]
pub struct DnsExpectation {
    pub code: ResponseCode,
    pub is_authoritative: bool,
    /// The record data that must be in the answer, sorted.
    pub data: Vec<String>,
    pub regex: Option<Pattern>,
}

#[derive(Clone)]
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
        let mut name = match Self::from_str_relaxed(text) {
            Ok(name) if !text.is_empty() => name,
            _ => return Err("expected a domain name".into()),
        };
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

impl Scalar for DNSClass {
    fn parse(text: &str) -> Result<Self, String> {
        match text.to_ascii_uppercase().as_str() {
            "IN" => Ok(Self::IN),
            "CH" | "CHAOS" => Ok(Self::CH),
            "HS" => Ok(Self::HS),
            _ => Err("expected IN, CH or HS".into()),
        }
    }
}

impl Scalar for ResponseCode {
    fn parse(text: &str) -> Result<Self, String> {
        // A higher code takes EDNS, which a check does not offer.
        (0..=10)
            .map(Self::from_low)
            .find(|code| same_word(&format!("{code:?}"), text))
            .ok_or_else(|| "expected a code such as NOERROR, NXDOMAIN or REFUSED".into())
    }
}

impl DnsTable {
    pub fn resolve(mut self, scope: &mut Scope, reader: &mut Reader) -> Option<Dns> {
        let tls_keys = self.take_tls_keys();
        let without_port = |address| Resolver {
            address,
            port: None,
        };
        let Resolver { address, port } =
            scope.target(self.resolver, "resolver", without_port, reader)?;
        let transport = self.transport.or(DnsTransport::Udp);
        let uses_tls = transport == DnsTransport::Tls;
        let port = port.unwrap_or(self.port.or(Positive(if uses_tls { 853 } else { 53 })).0);

        let mut names = self.names.value?;
        if names.is_empty() {
            return reader.refuse(self.names.span, "`names` is empty");
        }
        names.sort();
        names.dedup();
        let kind = self.query_type.or(RecordType::A);
        let class = self.class.or(DNSClass::IN);
        let queries = names.into_iter().map(|name| {
            let mut query = Query::query(name, kind);
            query.set_query_class(class);
            query
        });

        let mut data = self.expect.or(Vec::new());
        data.sort();
        data.dedup();
        Some(Dns {
            server: SocketAddr::new(address, port),
            transport,
            tls: tls_keys.resolve(uses_tls.then_some(Host::Address(address)), scope, reader),
            queries: queries.collect(),
            recursion_desired: self.recursion_desired.or(true),
            expected: DnsExpectation {
                code: self.rcode.or(ResponseCode::NoError),
                is_authoritative: self.authoritative.is_on(),
                data,
                regex: self.expect_regex.value,
            },
        })
    }
}
