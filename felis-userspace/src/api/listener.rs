//! Binding the sockets.

use std::{
    fs::{self, File},
    io,
    net::{Ipv4Addr, Ipv6Addr, SocketAddr},
    os::unix::fs::{FileTypeExt, PermissionsExt},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};
use socket2::{Domain, SockAddr, Socket, Type};

use crate::host;

/// A bound socket. Binding may take privileges, so it is done before they are given up.
pub enum Listener {
    Tcp(std::net::TcpListener),
    Unix(std::os::unix::net::UnixListener),
}

/// The socket's path, held against a second daemon. Dropping it removes the socket.
pub struct SocketClaim {
    path: PathBuf,
    _lock: File,
}

impl Drop for SocketClaim {
    fn drop(&mut self) {
        fs::remove_file(&self.path).ok();
    }
}

impl Listener {
    /// Another handle on the same socket.
    pub fn try_clone(&self) -> io::Result<Self> {
        Ok(match self {
            Self::Tcp(listener) => Self::Tcp(listener.try_clone()?),
            Self::Unix(listener) => Self::Unix(listener.try_clone()?),
        })
    }

    /// `setting` is the key or the flag that gave the address.
    pub fn tcp(address: SocketAddr, setting: &str) -> Result<Self> {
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
            socket.bind(&address.into())?;
            socket.listen(1024).map(|()| Self::Tcp(socket.into()))
        };

        let bound = bind(address).or_else(|error: io::Error| match error.raw_os_error() {
            Some(libc::EAFNOSUPPORT) if address.ip() == Ipv6Addr::UNSPECIFIED => {
                bind((Ipv4Addr::UNSPECIFIED, address.port()).into())
            }
            _ => Err(error),
        });
        bound.with_context(|| format!("cannot listen on {address} for {setting}"))
    }

    pub fn unix(path: &Path) -> Result<(Self, SocketClaim)> {
        let lock = host::lock_file(&path.with_added_extension("lock")).context("api.socket")?;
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
            socket
                .listen(1024)
                .map(|()| Self::Unix(std::os::fd::OwnedFd::from(socket).into()))
        };

        let listener = bind()
            .with_context(|| format!("cannot listen on {} for api.socket", path.display()))?;
        Ok((
            listener,
            SocketClaim {
                path: path.to_owned(),
                _lock: lock,
            },
        ))
    }
}
