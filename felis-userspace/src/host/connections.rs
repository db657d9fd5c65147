//! The TCP connections that this host has accepted, for its own sockets or for a container's.

use std::{
    collections::HashSet,
    net::{IpAddr, SocketAddr},
};

use anyhow::{Context, Result};

use super::{
    conntrack::{self, Translation},
    socket_table,
};

/// A connection's addresses, as its client has them.
pub struct Connection {
    pub client: SocketAddr,
    pub server: SocketAddr,
}

/// Goes through the open connections to the addresses that `is_wanted`. It takes a few seconds for
/// a million of them.
pub fn for_each(
    is_wanted: impl Fn(IpAddr) -> bool,
    mut visit: impl FnMut(Connection),
) -> Result<()> {
    // NAT may send a connection to a socket here, which is then no second connection.
    let mut redirected = HashSet::new();
    let translated = conntrack::for_each_translation(
        |Translation {
             original: [client, server],
             reply,
         }| {
            if is_wanted(server.ip()) {
                visit(Connection { client, server });
                if is_wanted(reply[0].ip()) {
                    redirected.insert(reply);
                }
            }
        },
    );
    socket_table::for_each_connected(|server, client| {
        if is_wanted(server.ip()) && !redirected.contains(&[server, client]) {
            visit(Connection { client, server });
        }
    })
    .context("cannot list the sockets")?;
    translated.context("cannot list the conntrack entries, which needs nf_conntrack_netlink")
}
