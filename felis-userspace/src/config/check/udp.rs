//! The `udp` table.

use super::scope::Scope;
use crate::config::{
    Endpoint, Host,
    declare::table,
    document::{Kind, Node},
    reader::{Reader, Value},
    value::{Number, Port},
};

table!(UdpTable {
    /// Where to send. Default: the VIP.
    host: Host,
    /// The server's port.
    port: Port = required,
    /// Text, or a list of bytes. Default: one zero byte.
    payload: Payload,
    /// Fail unless a datagram comes back. Otherwise silence passes too.
    require_reply: bool,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Udp {
    pub server: Endpoint,
    pub payload: Vec<u8>,
    pub require_reply: bool,
}

pub(in crate::config) struct Payload(Vec<u8>);

impl Value for Payload {
    fn read(node: &Node, reader: &mut Reader) -> Option<Self> {
        let bytes = match node.kind {
            Kind::List(_) => Vec::<Number<u8, 0, 255>>::read(node, reader)?
                .iter()
                .map(|byte| byte.0)
                .collect(),
            _ => reader.text(node)?.as_bytes().to_vec(),
        };
        if bytes.len() > 65_507 {
            return reader.refuse(node.span, "past the limit of 65,507 bytes for a datagram");
        }
        Some(Self(bytes))
    }

    fn schema() -> serde_json::Value {
        serde_json::json!({ "type": ["string", "array"], "items": Number::<u8, 0, 255>::schema() })
    }
}

impl UdpTable {
    pub fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Udp> {
        let payload = self.payload.or(Payload(vec![0])).0;
        let server = scope.endpoint(self.host, self.port.value, reader)?;
        if !self.require_reply.given && !scope.is_surely_local(&server.host) {
            let message = "silence passes a `udp` check, and proves nothing unless the server is \
                           on this host; set `require_reply` to true, \
                           or to false if it never replies";
            reader.warn(self.span, message);
        }

        Some(Udp {
            server,
            payload,
            require_reply: self.require_reply.is_on(),
        })
    }
}
