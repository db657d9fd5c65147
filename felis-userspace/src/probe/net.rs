//! Sockets whose replies get past the filter.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use socket2::{Domain, Socket, Type};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

use super::{error::ProbeError, prober::Attempt};

pub async fn connect_to(
    server: SocketAddr,
    attempt: &mut Attempt,
) -> Result<TcpStream, ProbeError> {
    attempt.doing = "connecting";
    let connected = match open(server, Type::STREAM, attempt) {
        Ok(socket) => {
            TcpSocket::from_std_stream(socket.into())
                .connect(server)
                .await
        }
        Err(error) => Err(error),
    };
    connected.map_err(|error| ProbeError::io(format_args!("connect to {server}"), &error))
}

/// A UDP socket that hears only from `server`.
pub fn datagrams(server: SocketAddr, attempt: &mut Attempt) -> Result<UdpSocket, ProbeError> {
    attempt.doing = "waiting for a reply";
    let connected = open(server, Type::DGRAM, attempt).and_then(|socket| {
        socket.connect(&server.into())?;
        UdpSocket::from_std(socket.into())
    });
    connected.map_err(|error| ProbeError::io(format_args!("send to {server}"), &error))
}

fn open(server: SocketAddr, kind: Type, attempt: &mut Attempt) -> io::Result<Socket> {
    let source = source(server, attempt)?;
    let socket = Socket::new(Domain::for_address(server), kind.nonblocking(), None)?;
    if let Some(source) = source {
        // Lets `connect` choose the port, which it can share between servers.
        nix::sys::socket::setsockopt(
            &socket,
            nix::sys::socket::sockopt::IpBindAddressNoPort,
            &true,
        )?;
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    Ok(socket)
}

/// Another source address, if the kernel would pick a VIP's. The reply to that would be dropped
/// while the VIP is withdrawn, and the VIP could never recover.
fn source(server: SocketAddr, attempt: &mut Attempt) -> io::Result<Option<IpAddr>> {
    let network = &attempt.environment.network;
    if network.read(|network| network.is_local(server.ip())) {
        return Ok(None);
    }
    // Connecting a UDP socket sends nothing, and shows the kernel's choice.
    let trial = Socket::new(Domain::for_address(server), Type::DGRAM, None)?;
    trial.connect(&server.into())?;
    let usual = trial.local_addr()?.as_socket().map(|local| local.ip());
    if !usual.is_some_and(|usual| network.read(|network| network.is_vip(usual))) {
        return Ok(None);
    }

    let other = network.read(|network| network.plain_source(server.ip()));
    if other.is_none() {
        attempt.doing = "waiting for a reply to a VIP's address, the only source that this host \
                         has; see xdp.exempt";
    }
    Ok(other)
}
