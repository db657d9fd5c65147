//! The `grpc` table.

use std::collections::BTreeMap;

use http::uri::PathAndQuery;
use tonic::Code;

use super::{
    headers::{self, Headers},
    proxy_protocol::ProxyProtocol,
    scope::Scope,
    tls::{Tls, table_with_tls},
};
use crate::config::{
    Endpoint, Host, Secret,
    reader::Reader,
    value::{At, Port, Scalar, same_word},
};

table_with_tls!(GrpcTable {
    /// Where to connect. Default: the VIP.
    host: Host,
    /// The server's port.
    port: Port = required,
    /// Whether to use TLS.
    tls: bool,
    /// The service to ask the health service about. Default: the whole server.
    service: String,
    /// A unary method, such as `shop.v1.Orders/Ping`, to call with an empty message instead.
    method: MethodPath,
    /// The codes with which `method` passes. Default OK.
    ok_codes: Vec<Code>,
    /// Metadata to send with the call.
    metadata: BTreeMap<String, At<Secret>>,
    /// Open the connection with a PROXY protocol header of this version, 1 or 2.
    proxy_protocol: ProxyProtocol,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Grpc {
    pub server: Endpoint,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub tls: Option<Tls>,
    pub call: GrpcCall,
    pub metadata: Headers,
}

#[derive(Clone, Debug, PartialEq)]
pub enum GrpcCall {
    Health {
        service: String,
    },
    Method {
        path: PathAndQuery,
        ok_codes: Vec<Code>,
    },
}

#[derive(Clone)]
pub(in crate::config) struct MethodPath(PathAndQuery);

impl Scalar for MethodPath {
    fn parse(text: &str) -> Result<Self, String> {
        let is_name = |name: &str| {
            !name.is_empty()
                && name
                    .bytes()
                    .all(|c| c.is_ascii_alphanumeric() || b"._".contains(&c))
        };
        let names = text
            .trim_start_matches('/')
            .split_once('/')
            .filter(|(a, b)| is_name(a) && is_name(b));
        let path = names.and_then(|(service, method)| format!("/{service}/{method}").parse().ok());
        path.map(Self)
            .ok_or_else(|| "expected a method such as shop.v1.Orders/Ping".into())
    }
}

impl Scalar for Code {
    fn parse(text: &str) -> Result<Self, String> {
        // Go spells it with one L.
        let text = if same_word(text, "canceled") {
            "cancelled"
        } else {
            text
        };
        let found = (0..=16).find(|n| {
            same_word(&format!("{:?}", Self::from_i32(*n)), text) || text.parse() == Ok(*n)
        });
        found
            .map(Self::from_i32)
            .ok_or_else(|| "expected a gRPC status code such as OK or NOT_FOUND".into())
    }

    fn schema() -> serde_json::Value {
        serde_json::json!({ "type": ["string", "integer"] })
    }
}

impl GrpcTable {
    pub fn resolve(mut self, scope: &mut Scope, reader: &mut Reader) -> Option<Grpc> {
        let tls_keys = self.take_tls_keys();
        let metadata = headers::resolve(self.metadata, reader);
        let mut ok_codes = self
            .ok_codes
            .value
            .filter(|codes| !codes.is_empty())
            .unwrap_or_else(|| vec![Code::Ok]);
        ok_codes.sort_by_key(|code| i32::from(*code));
        ok_codes.dedup();
        if !self.method.given && ok_codes != [Code::Ok] {
            reader.warn(
                self.ok_codes.span,
                "`ok_codes` has no effect without `method`",
            );
        }

        let call = match self.method.value {
            Some(MethodPath(path)) => GrpcCall::Method { path, ok_codes },
            None => GrpcCall::Health {
                service: self.service.or(String::new()),
            },
        };
        let server = scope.endpoint(self.host, self.port.value, reader)?;
        let tls = tls_keys.resolve(self.tls.is_on().then(|| server.host.clone()), scope, reader);
        Some(Grpc {
            server,
            proxy_protocol: self.proxy_protocol.value,
            tls,
            call,
            metadata,
        })
    }
}
