//! The header of the PROXY protocol. <https://www.haproxy.org/download/2.6/doc/proxy-protocol.txt>

use std::{io, net::SocketAddr};

use ppp::{v1, v2};

use super::error::ProbeError;
use crate::config::ProxyProtocol;

/// The header for a connection from the first address to the second. A Unix socket has none.
pub fn header(
    version: ProxyProtocol,
    addresses: Option<(SocketAddr, SocketAddr)>,
) -> io::Result<Vec<u8>> {
    match (version, addresses) {
        (ProxyProtocol::V1, _) => {
            let addresses = addresses.map_or(v1::Addresses::Unknown, Into::into);
            Ok(addresses.to_string().into())
        }
        (ProxyProtocol::V2, Some(addresses)) => {
            let command = v2::Version::Two | v2::Command::Proxy;
            v2::Builder::with_addresses(command, v2::Protocol::Stream, addresses).build()
        }
        (ProxyProtocol::V2, None) => {
            let command = v2::Version::Two | v2::Command::Local;
            v2::Builder::with_addresses(
                command,
                v2::Protocol::Unspecified,
                v2::Addresses::Unspecified,
            )
            .build()
        }
    }
}

pub fn unsent(error: &io::Error) -> ProbeError {
    ProbeError::io("send the PROXY header", error)
}
