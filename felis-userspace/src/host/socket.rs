//! Socket options for routing protocols. `like` is any address of the socket's family.
#![allow(unsafe_code, reason = "two options that no crate wraps")]

use std::{
    io,
    net::{IpAddr, SocketAddr},
    os::fd::AsRawFd,
};

use socket2::{SockAddr, SockAddrStorage, Socket};

pub fn set_ttl(socket: &Socket, like: IpAddr, ttl: u8) -> io::Result<()> {
    if like.is_ipv4() {
        socket.set_ttl_v4(ttl.into())
    } else {
        socket.set_unicast_hops_v6(ttl.into())
    }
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

/// DSCP CS6, so that congestion drops other traffic first (RFC 4594, section 3.2).
pub fn mark_as_network_control(socket: &Socket, like: IpAddr) -> io::Result<()> {
    const CS6: u32 = 0xc0;
    if like.is_ipv4() {
        socket.set_tos_v4(CS6)
    } else {
        socket.set_tclass_v6(CS6)
    }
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
