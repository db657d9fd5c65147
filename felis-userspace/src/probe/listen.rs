//! `listen`: a socket is bound there. Nothing is sent.

use std::{
    fs::File,
    io::{self, BufRead, BufReader},
    net::{IpAddr, Ipv6Addr, SocketAddr},
    path::Path,
    sync::Arc,
};

use super::{
    cache::BuildCache,
    error::{Detail, ProbeError, failed},
    prober::{Attempt, Built, Prober, Probing},
};
use crate::{
    config::{Listen, Transport},
    host::socket_table::has_dual_stack_wildcard,
};

/// The kernel's states of a listening TCP socket and of a UDP socket that hears from anyone.
const fn waiting_state(transport: Transport) -> u8 {
    match transport {
        Transport::Tcp => 10,
        Transport::Udp => 7,
    }
}

pub(super) fn build(spec: Arc<Listen>, _: &mut BuildCache) -> Built {
    Ok(Box::new(spec))
}

impl Prober for Arc<Listen> {
    fn probe<'a>(&'a mut self, attempt: &'a mut Attempt) -> Probing<'a> {
        attempt.doing = "reading the socket table";
        let spec = self.clone();
        let procfs = attempt.environment.procfs.clone();
        Box::pin(
            attempt
                .stopwatch
                .run_blocking(move || search(&spec, &procfs)),
        )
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
            // The table does not say whether this wildcard takes IPv4 too. In our own namespace the
            // kernel will.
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
            Some((local, state)) if state == waiting_state(transport) && local.port() == port => {
                addresses.push(local.ip());
            }
            Some((_, state)) if state == waiting_state(transport) => {}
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
