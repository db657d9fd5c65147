//! The `tcp` table.

use super::scope::Scope;
use crate::config::{Endpoint, Host, declare::table, reader::Reader, value::Port};

table!(TcpTable {
    /// Where to connect. Default: the VIP.
    host: Host,
    /// The server's port.
    port: Port = required,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Tcp {
    pub server: Endpoint,
}

impl TcpTable {
    pub fn resolve(self, scope: &mut Scope, reader: &mut Reader) -> Option<Tcp> {
        let server = scope.endpoint(self.host, self.port.value, reader)?;
        Some(Tcp { server })
    }
}
