//! The `tcp`, `udp` and `rcon` tables: a host, a port and little else.

use super::Subject;
use crate::config::{
    Endpoint, Host, Pattern, Secret,
    declare::table,
    document::{Kind, Node},
    reader::{Reader, Value},
    value::{Number, Port, Positive},
};

table!(TcpTable {
    /// Where to connect. Default: the VIP.
    host: Host,
    /// The server's port.
    port: Port = required,
});

impl TcpTable {
    pub fn resolve(self, subject: &Subject, reader: &mut Reader) -> Option<Endpoint> {
        subject.endpoint(self.host, self.port.value, reader)
    }
}

table!(UdpTable {
    /// Where to send. Default: the VIP.
    host: Host,
    /// The server's port.
    port: Port = required,
    /// Text, or a list of bytes. Default: one zero byte.
    payload: Payload,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Udp {
    pub server: Endpoint,
    pub payload: Vec<u8>,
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
    pub fn resolve(self, subject: &Subject, reader: &mut Reader) -> Option<Udp> {
        let payload = self.payload.or(Payload(vec![0])).0;
        Some(Udp {
            server: subject.endpoint(self.host, self.port.value, reader)?,
            payload,
        })
    }
}

table!(RconTable {
    /// Where to connect. Default: the VIP.
    host: Host,
    /// Default 25575.
    port: Port,
    /// The RCON password.
    password: Secret = required,
    /// A command to run after logging in.
    command: Secret,
    /// A regular expression that the command's reply must match.
    response_regex: Pattern,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Rcon {
    pub server: Endpoint,
    pub password: Secret,
    pub command: Option<Secret>,
    pub regex: Option<Pattern>,
}

impl RconTable {
    pub fn resolve(self, subject: &Subject, reader: &mut Reader) -> Option<Rcon> {
        if self.response_regex.given && !self.command.given {
            reader.error(
                self.response_regex.span,
                "`response_regex` needs a `command` whose reply it can match",
            );
        }
        for key in [&self.password, &self.command] {
            if key
                .value
                .as_ref()
                .is_some_and(|text| text.expose().len() > 4000 || text.expose().contains('\0'))
            {
                reader.error(
                    key.span,
                    "an RCON packet holds at most 4,000 bytes, and no NUL",
                );
            }
        }
        Some(Rcon {
            server: subject.endpoint(self.host, Some(self.port.or(Positive(25575))), reader)?,
            password: self.password.value?,
            command: self.command.value,
            regex: self.response_regex.value,
        })
    }
}
