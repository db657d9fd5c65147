//! Binding the sockets.

use std::{
    fs, io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::{
        fd::OwnedFd,
        unix::fs::{FileTypeExt, PermissionsExt},
    },
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use socket2::{Domain, SockAddr, Socket, Type};
use tokio::net::{TcpListener, UnixListener};

use crate::host::{self, socket::PortUse};

/// A listening socket. Binding may take privileges, so it is done before they are given up.
pub enum Listener {
    Tcp(TcpListener),
    Unix(UnixListener),
}

impl Listener {
    /// Registers the result of `bind_tcp` with the current runtime.
    pub fn tcp(socket: OwnedFd) -> io::Result<Self> {
        TcpListener::from_std(socket.into()).map(Self::Tcp)
    }

    /// Registers the result of `bind_unix` with the current runtime.
    pub fn unix(socket: OwnedFd) -> io::Result<Self> {
        UnixListener::from_std(socket.into()).map(Self::Unix)
    }

    /// Binds a TCP socket. `setting` is the key or the flag that gave the address.
    pub fn bind_tcp(address: SocketAddr, port: PortUse, setting: &str) -> Result<OwnedFd> {
        let bind = |address: SocketAddr| {
            let socket = Socket::new(
                Domain::for_address(address),
                Type::STREAM.nonblocking(),
                None,
            )?;
            socket.set_reuse_address(true)?;
            host::socket::allow_missing_address(&socket, address.ip())?;
            if address.is_ipv6() {
                socket.set_only_v6(false)?;
            }
            host::socket::listen(&socket, address, port).map(|()| socket.into())
        };

        let bound = bind(address).or_else(|error: io::Error| match error.raw_os_error() {
            Some(libc::EAFNOSUPPORT) if address.ip() == Ipv6Addr::UNSPECIFIED => {
                bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
            }
            _ => Err(error),
        });
        bound.with_context(|| format!("cannot listen on {address} for {setting}"))
    }

    /// The file whose lock holds the socket's path against a second daemon.
    pub fn lock_path(socket: &Path) -> PathBuf {
        socket.with_added_extension("lock")
    }

    /// Binds the Unix socket. The caller must hold the lock at `lock_path`.
    pub fn bind_unix(path: &Path) -> Result<OwnedFd> {
        match fs::symlink_metadata(path) {
            Ok(stale) if stale.file_type().is_socket() => fs::remove_file(path)?,
            Ok(_) => bail!(
                "api.socket: {} is there, and is not a socket",
                path.display()
            ),
            Err(_) => {}
        }

        let bind = || {
            let socket = Socket::new(Domain::UNIX, Type::STREAM.nonblocking(), None)?;
            socket.bind(&SockAddr::unix(path)?)?;
            // Nobody can connect before `listen`, so the mode is right in time.
            fs::set_permissions(path, fs::Permissions::from_mode(0o660))?;
            socket.listen(host::socket::BACKLOG).map(|()| socket.into())
        };
        bind().with_context(|| format!("cannot listen on {} for api.socket", path.display()))
    }
}
