//! The `grpc` table.

use std::{collections::BTreeMap, path::PathBuf};

use http::uri::PathAndQuery;
use tonic::Code;

use super::{
    http::{Headers, headers},
    scope::Scope,
    tls::{Tls, TlsKeys},
};
use crate::config::{
    Endpoint, Host, Secret,
    declare::table,
    reader::Reader,
    value::{At, Port, Scalar, same_word},
};

table!(GrpcTable {
    /// Where to connect. Default: the VIP.
    host: Host,
    /// The server's port.
    port: Port = required,
    /// Whether to use TLS.
    tls: bool,
    /// A PEM file of the CAs to trust. Default: the system's.
    tls_ca_cert: PathBuf,
    /// Accept any certificate.
    tls_insecure: bool,
    /// The name to ask for and to verify. Default: the host.
    tls_server_name: Host,
    /// The service to ask the health service about. Default: the whole server.
    service: String,
    /// A unary method, such as `shop.v1.Orders/Ping`, to call with an empty message instead.
    method: MethodPath,
    /// The codes with which `method` passes. Default OK.
    ok_codes: Vec<Code>,
    /// Metadata to send with the call.
    metadata: BTreeMap<String, At<Secret>>,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Grpc {
    pub server: Endpoint,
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
    pub fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Grpc> {
        scope.note_key("tls_ca_cert", self.tls_ca_cert.span);
        let metadata = headers(self.metadata, reader);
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
        let keys = TlsKeys {
            ca_cert: self.tls_ca_cert,
            insecure: self.tls_insecure,
            server_name: self.tls_server_name,
        };
        let tls = keys.resolve(self.tls.is_on().then(|| server.host.clone()), reader);
        Some(Grpc {
            server,
            tls,
            call,
            metadata,
        })
    }
}
