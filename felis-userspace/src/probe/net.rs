//! The probes' sockets.

use std::{io, net::SocketAddr};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, Socket, Type};
use tokio::net::{TcpSocket, TcpStream, UdpSocket};

use super::{error::ProbeError, path::Path, prober::Attempt};
use crate::host::socket;

pub async fn connect_to(
    server: SocketAddr,
    attempt: &mut Attempt,
) -> Result<TcpStream, ProbeError> {
    attempt.doing = "connecting";
    let connected = async {
        let path = Path::to(server, attempt)?;
        attempt.is_local = path.is_local;
        let socket = open(server, Type::STREAM, &path)?;
        socket::skip_time_wait(&socket)?;
        TcpSocket::from_std_stream(socket.into())
            .connect(server)
            .await
    };
    let connected = connected.await;
    attempt.note_any_answer(&connected);
    connected.map_err(|error| explain("connect to", server, error))
}

/// A UDP socket that hears only from `server`.
pub fn datagrams(
    server: SocketAddr,
    attempt: &mut Attempt,
) -> Result<(UdpSocket, Path), ProbeError> {
    attempt.doing = "waiting for a reply";
    let connected = Path::to(server, attempt).and_then(|path| {
        let socket = open(server, Type::DGRAM, &path)?;
        socket::report_every_icmp_error(&socket, server.ip())?;
        socket.connect(&server.into())?;
        Ok((UdpSocket::from_std(socket.into())?, path))
    });
    connected.map_err(|error| explain("send to", server, error))
}

fn open(server: SocketAddr, kind: Type, path: &Path) -> io::Result<Socket> {
    let socket = Socket::new(Domain::for_address(server), kind.nonblocking(), None)?;
    path.confine(&socket)?;
    if let Some(source) = path.source {
        // Lets `connect` choose the port, which it can share between servers.
        setsockopt(&socket, sockopt::IpBindAddressNoPort, &true)?;
        socket.bind(&SocketAddr::new(source, 0).into())?;
    }
    Ok(socket)
}

/// Tells a lack of ports, which passes, from a lack of addresses, as when IPv6 is off.
fn explain(action: &str, server: SocketAddr, mut error: io::Error) -> ProbeError {
    if error.kind() == io::ErrorKind::AddrNotAvailable
        && let Err(no_source) = socket::default_source(server)
        && no_source.kind() == io::ErrorKind::Other
    {
        error = no_source;
    }
    ProbeError::io(format_args!("{action} {server}"), &error)
}
