//! The `tcp` table.

use bytes::Bytes;

use super::{
    payload::Payload,
    proxy_protocol::ProxyProtocol,
    scope::Scope,
    tls::{Tls, table_with_tls},
};
use crate::config::{Endpoint, Host, Pattern, reader::Reader, value::Port};

table_with_tls!(TcpTable {
    /// Where to connect. Default: the VIP.
    host: Host,
    /// The server's port.
    port: Port = required,
    /// What to send once connected: text, or a list of bytes.
    send: Payload,
    /// A regular expression that what the server sends must come to match.
    response_regex: Pattern,
    /// Whether to use TLS.
    tls: bool,
    /// Open the connection with a PROXY protocol header of this version, 1 or 2.
    proxy_protocol: ProxyProtocol,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Tcp {
    pub server: Endpoint,
    pub proxy_protocol: Option<ProxyProtocol>,
    pub tls: Option<Tls>,
    pub send: Bytes,
    pub regex: Option<Pattern>,
}

impl TcpTable {
    pub fn resolve(mut self, scope: &mut Scope, reader: &mut Reader) -> Option<Tcp> {
        let tls_keys = self.take_tls_keys();
        let server = scope.endpoint(self.host, self.port.value, reader)?;
        Some(Tcp {
            tls: tls_keys.resolve(self.tls.is_on().then(|| server.host.clone()), scope, reader),
            server,
            proxy_protocol: self.proxy_protocol.value,
            send: self.send.or(Payload::default()).0,
            regex: self.response_regex.value,
        })
    }
}
