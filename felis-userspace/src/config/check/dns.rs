//! The `dns` table.

use hickory_proto::{
    op::{Query, ResponseCode},
    rr::{DNSClass, Name, RecordType},
};

use super::{
    proxy_protocol::ProxyProtocol,
    scope::Scope,
    tls::{Tls, table_with_tls},
};
use crate::config::{
    Endpoint, Host, Pattern,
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
    /// The server: an address or a host name, with or without `:port`. Default: the VIP.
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
    /// Open the connection with a PROXY protocol header of this version, 1 or 2.
    proxy_protocol: ProxyProtocol,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Dns {
    pub server: Endpoint,
    pub transport: DnsTransport,
    pub proxy_protocol: Option<ProxyProtocol>,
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
    host: Host,
    port: Option<Port>,
}

impl Scalar for Resolver {
    fn parse(text: &str) -> Result<Self, String> {
        if let Ok(host) = Host::parse(text) {
            return Ok(Self { host, port: None });
        }
        // An IPv6 address with a port needs its brackets.
        let parts = text
            .rsplit_once(':')
            .filter(|(host, _)| !host.contains(':') || host.ends_with(']'));
        match parts.map(|(host, port)| (Host::parse(host), Port::parse(port))) {
            Some((Ok(host), Ok(port))) => Ok(Self {
                host,
                port: Some(port),
            }),
            _ => Err(
                "expected a server such as 192.0.2.53, localhost:5353 or [2001:db8::53]:5353"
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
            host: Host::Address(address),
            port: None,
        };
        let Resolver { host, port } =
            scope.target(self.resolver, "resolver", without_port, reader)?;
        let transport = self.transport.or(DnsTransport::Udp);
        let uses_tls = transport == DnsTransport::Tls;
        let port = port
            .unwrap_or(self.port.or(Positive(if uses_tls { 853 } else { 53 })))
            .0;
        if self.proxy_protocol.given && transport == DnsTransport::Udp {
            let message = "`proxy_protocol` needs a `transport` of tcp or tls";
            return reader.refuse(self.proxy_protocol.span, message);
        }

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
            tls: tls_keys.resolve(uses_tls.then(|| host.clone()), scope, reader),
            server: Endpoint { host, port },
            transport,
            proxy_protocol: self.proxy_protocol.value,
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
