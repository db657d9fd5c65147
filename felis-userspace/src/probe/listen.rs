//! `listen`: a socket is bound there. Nothing is sent.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::Path,
};

use futures_util::future::BoxFuture;
use socket2::{Domain, Socket, Type};

use super::{Attempt, Detail, ProbeError, Prober, failed};
use crate::config::{Listen, Transport};

/// The kernel's states of a listening TCP socket and of a UDP socket that hears from anyone.
const fn waiting_state(transport: Transport) -> u8 {
    match transport {
        Transport::Tcp => 10,
        Transport::Udp => 7,
    }
}

impl Prober for Listen {
    fn measure<'a>(
        &'a mut self,
        attempt: &'a mut Attempt,
    ) -> BoxFuture<'a, Result<Detail, ProbeError>> {
        attempt.doing = "reading the socket table";
        let spec = self.clone();
        let procfs = attempt.environment.procfs.clone();
        let search = tokio::task::spawn_blocking(move || search(&spec, &procfs));
        Box::pin(async {
            search
                .await
                .map_err(|error| ProbeError::Unmade(error.to_string()))?
        })
    }
}

fn search(spec: &Listen, procfs: &Path) -> Result<Detail, ProbeError> {
    let Listen {
        transport,
        address,
        pid,
    } = *spec;
    let tables = procfs.join(pid.map_or_else(|| "net".into(), |pid| format!("{pid}/net")));
    for suffix in ["", "6"] {
        let path = tables.join(format!("{}{suffix}", transport.as_str()));
        let bound = match bound_to(address.port(), transport, &path) {
            // A kernel without IPv6 has no such table.
            Err(error) if suffix == "6" && error.kind() == io::ErrorKind::NotFound => Vec::new(),
            result => result
                .map_err(|error| ProbeError::io(format_args!("read {}", path.display()), &error))?,
        };
        let covers = |ip: &IpAddr| match (*ip, address.ip()) {
            // The table does not say whether this wildcard takes IPv4 too. In our own namespace the kernel will.
            (IpAddr::V6(Ipv6Addr::UNSPECIFIED), IpAddr::V4(_)) => {
                pid.is_some() || has_dual_stack_wildcard(address.port(), transport).unwrap_or(true)
            }
            (bound, wanted) => {
                bound == wanted || bound.is_unspecified() && bound.is_ipv4() == wanted.is_ipv4()
            }
        };
        if let Some(ip) = bound.into_iter().find(covers) {
            return Ok(format!("bound to {}", SocketAddr::new(ip, address.port())).into());
        }
    }
    failed(format!(
        "no {} socket is bound to {address}",
        transport.as_str().to_uppercase()
    ))
}

fn bound_to(port: u16, transport: Transport, table: &Path) -> io::Result<Vec<IpAddr>> {
    let mut addresses = Vec::new();
    for line in BufReader::new(File::open(table)?).lines().skip(1) {
        match socket(&line?) {
            Some((local, state)) if state == waiting_state(transport) => {
                if local.port() == port {
                    addresses.push(local.ip());
                }
            }
            // Listeners come first, and a busy host has a million connections after them.
            Some(_) if transport == Transport::Tcp => break,
            _ => {}
        }
    }
    Ok(addresses)
}

/// A line's local address and state. The address is in 32-bit words of the host's byte order.
fn socket(line: &str) -> Option<(SocketAddr, u8)> {
    let mut fields = line.split_whitespace();
    let (address, port) = fields.nth(1)?.split_once(':')?;
    let state = fields.nth(1)?;
    let words = (0..address.len())
        .step_by(8)
        .map(|at| u32::from_str_radix(address.get(at..at + 8)?, 16).ok());
    let bytes = words
        .map(|word| word.map(u32::to_ne_bytes))
        .collect::<Option<Vec<_>>>()?
        .concat();
    let ip = <[u8; 4]>::try_from(&*bytes)
        .map(IpAddr::from)
        .or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from));
    let local = SocketAddr::new(ip.ok()?.to_canonical(), u16::from_str_radix(port, 16).ok()?);
    Some((local, u8::from_str_radix(state, 16).ok()?))
}

/// Asks `sock_diag`(7) whether a socket on `[::]:port` has `IPV6_V6ONLY` off. `None` if it cannot tell.
fn has_dual_stack_wildcard(port: u16, transport: Transport) -> Option<bool> {
    const SOCK_DIAG_BY_FAMILY: u16 = 20;
    const DUMP_REQUEST: u16 = 0x301;
    const V6ONLY: u16 = 11;
    let protocol = if transport == Transport::Tcp { 6 } else { 17 };
    // An `nlmsghdr`, then an `inet_diag_req_v2` for AF_INET6 and one source port.
    let header = [
        &72_u32.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &DUMP_REQUEST.to_ne_bytes(),
        &[0; 8],
    ];
    let states = (1_u32 << waiting_state(transport)).to_ne_bytes();
    let request = [
        &header.concat()[..],
        &[10, protocol, 0, 0],
        &states,
        &port.to_be_bytes(),
        &[0; 46],
    ]
    .concat();
    let mut socket = Socket::new(
        Domain::from(libc::AF_NETLINK),
        Type::DGRAM,
        Some(libc::NETLINK_SOCK_DIAG.into()),
    )
    .ok()?;
    socket.write_all(&request).ok()?;
    let mut reply = vec![0; 32 << 10];
    let length = socket.read(&mut reply).ok()?;

    let number =
        |bytes: &[u8], at: usize| Some(u16::from_ne_bytes(*bytes.get(at..)?.first_chunk()?));
    let mut messages = &reply[..length];
    let mut answer = None;
    while number(messages, 4) == Some(SOCK_DIAG_BY_FAMILY) {
        let length = u32::from_ne_bytes(*messages.first_chunk()?) as usize;
        let message = messages.split_off(..length.max(16))?;
        // The source address is at 24, and the attributes follow the `inet_diag_msg` at 88.
        let mut attributes = message
            .get(88..)
            .filter(|_| message[24..40] == [0; 16])
            .unwrap_or_default();
        while let Some(attribute) = number(attributes, 0)
            .and_then(|n| attributes.split_off(..usize::from(n.max(4)).next_multiple_of(4)))
        {
            if number(attribute, 2) == Some(V6ONLY) {
                answer = answer.max(Some(attribute.get(4) == Some(&0)));
            }
        }
    }
    answer
}
