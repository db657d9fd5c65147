//! The one owner of what the kernel keeps for the daemon: its locks, listening sockets, maps and
//! links. The threads work on handles of their own. A successor makes what its predecessor lacks,
//! and is handed the rest at the switch.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    net::SocketAddr,
    os::fd::OwnedFd,
    path::{Path, absolute},
};

use anyhow::{Context, Result, bail};
use socket2::SockRef;

use super::{
    fd_name::{FdName, NamedFds},
    options::Options,
    take_over::HandoverSocket,
};
use crate::{
    api::{Listener, Scope},
    config::Config,
    dataplane::{
        Attachments,
        xdp::{Attachment, KernelObjects, pins},
    },
    host::{
        self, Channel, SharedNetwork,
        socket::{self, PortUse},
    },
    routing::{bfd, bgp},
    sync::lock,
};

#[derive(Default)]
pub struct Resources {
    held: NamedFds,
    /// What a predecessor holds, and which of that this daemon needs.
    offered: BTreeSet<FdName>,
    awaited: BTreeSet<FdName>,
    pub http_scopes: Vec<(FdName, Scope)>,
    filter: Option<(KernelObjects, Attachments)>,
}

impl Resources {
    /// Takes the locks that keep a second daemon out.
    pub fn lock(config: &Config, offered: BTreeSet<FdName>) -> Result<Self> {
        let mut resources = Self::default();
        resources.offered = offered;

        let state_dir = &config.paths.state_dir;
        resources
            .obtain(FdName::StateLock(absolute(state_dir)?), || {
                host::lock_directory(state_dir)
            })
            .context("paths.state_dir")?;
        let socket = &config.api.socket;
        resources
            .obtain(FdName::ApiSocketLock(absolute(socket)?), || {
                host::lock_file(&Listener::lock_path(socket))
            })
            .context("api.socket")?;

        for HandoverSocket { name, .. } in HandoverSocket::all_of(config) {
            if let Err(error) = resources.obtain(FdName::HandoverSocket(name.clone()), || {
                Ok(Channel::listen(&name)?)
            }) {
                tracing::warn!("cannot listen on @{name}, so a take-over may fail: {error}");
            }
        }
        Ok(resources)
    }

    fn obtain<T: Into<OwnedFd>>(
        &mut self,
        name: FdName,
        make: impl FnOnce() -> Result<T>,
    ) -> Result<()> {
        if self.offered.contains(&name) {
            self.awaited.insert(name);
        } else {
            self.held.insert(name, make()?.into());
        }
        Ok(())
    }

    pub fn listen(
        &mut self,
        options: &Options,
        config: &Config,
        network: &SharedNetwork,
    ) -> Result<()> {
        let path = &config.api.socket;
        let socket = FdName::ApiSocket(absolute(path)?);
        if !path.exists() {
            self.offered.remove(&socket);
        }
        self.obtain(socket.clone(), || Listener::bind_unix(path))?;
        self.http_scopes.push((socket, Scope::Everything));
        self.listen_for_http(options, config)?;

        let neighbors = &config.bgp.neighbors;
        for address in bgp::listen_addresses(&config.bgp) {
            let port = self.use_of_port(address);
            self.obtain(FdName::BgpListener(address), || {
                bgp::listen(address, port, neighbors, network)
            })?;
        }
        for address in bfd::listen_addresses(neighbors) {
            self.obtain(FdName::BfdListener(address), || bfd::listen(address))?;
        }
        Ok(())
    }

    fn listen_for_http(&mut self, options: &Options, config: &Config) -> Result<()> {
        let settings = [
            ("api.listen", Some(config.api.listen), Scope::Everything),
            (
                "--metrics-bind-address",
                options.metrics_address,
                Scope::Metrics,
            ),
            (
                "--health-probe-bind-address",
                options.health_address,
                Scope::Health,
            ),
        ];
        let mut taken = Vec::new();
        for (setting, address, scope) in settings {
            let Some(address) = address else { continue };
            if let Some((earlier, other)) = taken
                .iter()
                .find(|(_, other)| *other == address || overlap(address, *other))
            {
                bail!(
                    "{setting} ({address}) clashes with {earlier} ({other}); \
                     give each a port of its own"
                );
            }
            taken.push((setting, address));

            let port = self.use_of_port(address);
            self.obtain(FdName::HttpListener(address), || {
                Listener::bind_tcp(address, port, setting)
            })?;
            self.http_scopes
                .push((FdName::HttpListener(address), scope));
        }
        Ok(())
    }

    fn use_of_port(&self, address: SocketAddr) -> PortUse {
        let mut theirs = self.offered.iter().filter_map(FdName::tcp_address);
        if theirs.any(|other| overlap(address, other)) {
            PortUse::BesidePredecessor
        } else {
            PortUse::Sole
        }
    }

    pub fn claim_pins(&mut self, directory: &Path) -> Result<()> {
        self.obtain(FdName::Pins(absolute(directory)?), || {
            pins::claim(directory)
        })
    }

    pub fn keep_filter(&mut self, objects: KernelObjects, links: Attachments) {
        self.filter = Some((objects, links));
    }

    /// Pins the maps, unless the directory is still a predecessor's.
    pub fn pin_maps(&self) -> Result<()> {
        for name in self.held.keys() {
            if let (FdName::Pins(directory), Some((objects, _))) = (name, &self.filter) {
                objects.pin(directory)?;
            }
        }
        Ok(())
    }

    /// Fails unless a predecessor that sends these has everything that this daemon awaits.
    pub fn ensure_none_is_missing(&self, sent: &[FdName]) -> Result<()> {
        match self.awaited.iter().find(|name| !sent.contains(name)) {
            Some(name) => bail!("the felis that runs no longer has {name}"),
            None => Ok(()),
        }
    }

    /// Keeps what was awaited. The rest of what was offered is given back to the kernel.
    pub fn inherit(&mut self, fds: &mut NamedFds) {
        for name in std::mem::take(&mut self.offered) {
            match fds.remove(&name) {
                Some(fd) if self.awaited.remove(&name) => {
                    self.held.insert(name, fd);
                }
                _ => clear_away(&name),
            }
        }
        // No connection is to be refused meanwhile. The task of each listener reports a failure.
        for name in self.held.keys().filter(|name| name.tcp_address().is_some()) {
            self.listener(name).ok();
        }
    }

    pub fn names(&self) -> BTreeSet<FdName> {
        self.held.keys().cloned().collect()
    }

    /// Another handle on each descriptor.
    pub fn duplicate(&self) -> io::Result<NamedFds> {
        self.held
            .iter()
            .map(|(name, fd)| Ok((name.clone(), fd.try_clone()?)))
            .collect()
    }

    /// Another handle on a listening socket.
    pub fn listener(&self, name: &FdName) -> io::Result<OwnedFd> {
        let socket = self.held.get(name).ok_or(io::ErrorKind::NotFound)?;
        // A socket that shares its port with a predecessor's is only bound at first.
        if name.tcp_address().is_some() {
            SockRef::from(socket).listen(socket::BACKLOG)?;
        }
        socket.try_clone()
    }

    /// Lets go of everything, and leaves the files to the successor.
    pub fn abandon(&mut self) {
        drop(self.take_attachments());
        self.held.clear();
    }

    pub fn release(&mut self) {
        self.take_attachments()
            .into_values()
            .for_each(Attachment::detach);
        while let Some((name, _held_meanwhile)) = self.held.pop_last() {
            clear_away(&name);
        }
    }

    fn take_attachments(&mut self) -> BTreeMap<u32, Attachment> {
        self.filter
            .take()
            .map(|(_, links)| std::mem::take(&mut *lock(&links)))
            .unwrap_or_default()
    }
}

impl Drop for Resources {
    fn drop(&mut self) {
        self.release();
    }
}

fn clear_away(name: &FdName) {
    match name {
        FdName::ApiSocket(path) => {
            fs::remove_file(path).ok();
        }
        FdName::Pins(directory) => pins::remove(directory),
        _ => {}
    }
}

fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let covers = |wide: SocketAddr, other: SocketAddr| {
        wide.ip().is_unspecified() && (wide.is_ipv6() || other.is_ipv4())
    };
    a.port() == b.port() && a.port() != 0 && (a.ip() == b.ip() || covers(a, b) || covers(b, a))
}
