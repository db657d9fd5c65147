//! Socket options. `like` is any address of the socket's family.
#![allow(unsafe_code, reason = "options that no crate wraps")]

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
    time::Duration,
};

use nix::sys::socket::{setsockopt, sockopt};
use socket2::{Domain, SockAddr, SockAddrStorage, Socket, Type};

/// How many connections may wait to be accepted.
pub const BACKLOG: i32 = 1024;

pub fn set_ttl(socket: &Socket, like: IpAddr, ttl: u8) -> io::Result<()> {
    if like.is_ipv4() {
        socket.set_ttl_v4(ttl.into())
    } else {
        socket.set_unicast_hops_v6(ttl.into())
    }
}

/// The address that the kernel would send from, with a port of 0. Connecting a UDP socket sends
/// nothing, and shows its choice.
pub fn default_source(target: SocketAddr) -> io::Result<SocketAddr> {
    let trial = Socket::new(Domain::for_address(target), Type::DGRAM, None)?;
    match trial.connect(&target.into()) {
        // From TCP, the same error would mean that the ports are used up.
        Err(error) if error.kind() == io::ErrorKind::AddrNotAvailable => {
            return Err(io::Error::other("this host has no address to send from"));
        }
        result => result?,
    }
    let mut source = std::net::UdpSocket::from(trial).local_addr()?;
    source.set_port(0);
    Ok(source)
}

/// The first and the last port that the kernel gives a socket that does not choose.
pub fn local_ports() -> io::Result<[u32; 2]> {
    let text = std::fs::read_to_string("/proc/sys/net/ipv4/ip_local_port_range")?;
    let ports: Result<Vec<u32>, _> = text.split_whitespace().map(str::parse).collect();
    let range = ports.ok().and_then(|ports| ports.try_into().ok());
    range.ok_or(io::ErrorKind::InvalidData.into())
}

/// Has the kernel drop TCP segments that arrive with a lower TTL (RFC 5082).
pub fn set_min_ttl(socket: &Socket, like: IpAddr, ttl: u8) -> io::Result<()> {
    const IPV6_MINHOPCOUNT: libc::c_int = 73;
    let (level, name) = if like.is_ipv4() {
        (libc::IPPROTO_IP, libc::IP_MINTTL)
    } else {
        (libc::IPPROTO_IPV6, IPV6_MINHOPCOUNT)
    };
    set(socket, level, name, &libc::c_int::from(ttl))
}

/// Sets DSCP CS6, so that congestion drops other traffic first (RFC 4594, section 3.2), and the
/// same standing in this host's own queues.
pub fn mark_as_network_control(socket: &Socket, like: IpAddr) -> io::Result<()> {
    const CS6: u32 = 0xc0;
    const CONTROL: u32 = 7;
    const HIGHEST_WITHOUT_PRIVILEGES: u32 = 6;
    if like.is_ipv4() {
        socket.set_tos_v4(CS6)?;
    } else {
        socket.set_tclass_v6(CS6)?;
    }
    // Last, because the type of service sets a priority of its own.
    socket
        .set_priority(CONTROL)
        .or_else(|_| socket.set_priority(HIGHEST_WITHOUT_PRIVILEGES))
}

/// Lets the socket bind to an address that the host does not have yet.
pub fn allow_missing_address(socket: &Socket, like: IpAddr) -> io::Result<()> {
    if like.is_ipv4() {
        socket.set_freebind_v4(true)
    } else {
        socket.set_freebind_v6(true)
    }
}

/// Has each datagram leave whole and marked not to be fragmented, whatever the kernel believes of
/// the path's MTU.
pub fn never_fragment(socket: &Socket, like: IpAddr) -> io::Result<()> {
    if like.is_ipv4() {
        set(
            socket,
            libc::IPPROTO_IP,
            libc::IP_MTU_DISCOVER,
            &libc::IP_PMTUDISC_PROBE,
        )
    } else {
        set(
            socket,
            libc::IPPROTO_IPV6,
            libc::IPV6_MTU_DISCOVER,
            &libc::IPV6_PMTUDISC_PROBE,
        )?;
        set(socket, libc::IPPROTO_IPV6, libc::IPV6_DONTFRAG, &1_i32)
    }
}

/// Who else has a TCP port.
#[derive(Clone, Copy, PartialEq)]
pub enum PortUse {
    Sole,
    /// The daemon that this one is to replace listens on it, at another address.
    BesidePredecessor,
}

/// Binds and listens. Beside a predecessor it only binds, since listening would take that one's
/// connections.
pub fn listen(socket: &Socket, address: SocketAddr, port: PortUse) -> io::Result<()> {
    socket.set_reuse_port(port == PortUse::BesidePredecessor)?;
    socket.bind(&address.into())?;
    if port == PortUse::Sole {
        socket.listen(BACKLOG)?;
    }
    // Only now, so that a successor can share the port and a second daemon cannot.
    socket.set_reuse_port(true)
}

/// Frees the port as soon as the peer has acknowledged our FIN, rather than after TIME-WAIT. The
/// peer still reads an orderly end, which it would not with `SO_LINGER`.
pub fn skip_time_wait(socket: &Socket) -> io::Result<()> {
    set(socket, libc::IPPROTO_TCP, libc::TCP_LINGER2, &-1_i32)
}

/// Sets `IP_RECVERR`. Without it, a UDP socket hears of a closed port, but not of a host that
/// cannot be reached.
pub fn report_every_icmp_error(socket: &Socket, like: IpAddr) -> io::Result<()> {
    if like.is_ipv4() {
        Ok(setsockopt(socket, sockopt::Ipv4RecvErr, &true)?)
    } else {
        Ok(setsockopt(socket, sockopt::Ipv6RecvErr, &true)?)
    }
}

/// How long ago the peer last acknowledged anything.
pub fn time_since_last_ack(socket: &Socket) -> io::Result<Duration> {
    // `struct tcp_info` as far as `tcpi_last_ack_recv`.
    let mut info = [0_u32; 15];
    let mut length: libc::socklen_t = 15 * 4;
    // SAFETY: the kernel writes no more than `length` bytes to `info`.
    let result = unsafe {
        libc::getsockopt(
            socket.as_raw_fd(),
            libc::IPPROTO_TCP,
            libc::TCP_INFO,
            info.as_mut_ptr().cast(),
            &raw mut length,
        )
    };
    if result != 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(Duration::from_millis(info[14].into()))
}

/// Signs and verifies every segment exchanged with `peer` (RFC 2385).
pub fn set_md5_key(socket: &Socket, peer: IpAddr, secret: &[u8]) -> io::Result<()> {
    /// `struct tcp_md5sig`.
    #[repr(C)]
    struct Signature {
        address: SockAddrStorage,
        flags_and_prefix: u16,
        length: u16,
        interface: u32,
        key: [u8; 80],
    }

    let mut key = [0; 80];
    key.get_mut(..secret.len())
        .ok_or(io::ErrorKind::InvalidInput)?
        .copy_from_slice(secret);
    let address = SockAddr::from(SocketAddr::new(peer, 0)).as_storage();
    let length = secret.len().try_into().map_err(io::Error::other)?;
    set(
        socket,
        libc::IPPROTO_TCP,
        libc::TCP_MD5SIG,
        &Signature {
            address,
            flags_and_prefix: 0,
            length,
            interface: 0,
            key,
        },
    )
}

fn set<T>(socket: &Socket, level: libc::c_int, name: libc::c_int, value: &T) -> io::Result<()> {
    let length = size_of::<T>().try_into().map_err(io::Error::other)?;
    // SAFETY: the kernel reads `length` bytes, which is `value`; none of these options holds a
    // pointer.
    let result = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            level,
            name,
            std::ptr::from_ref(value).cast(),
            length,
        )
    };
    if result == 0 {
        Ok(())
    } else {
        Err(io::Error::last_os_error())
    }
}
