//! How a probe's packets travel, so that their replies get past the filter and are this node's own.

use std::{
    io,
    net::{IpAddr, SocketAddr},
};

use socket2::Socket;

use super::prober::Attempt;
use crate::host::{SocketFilter, socket};

const ONLY_SOURCE_IS_A_VIP: &str =
    "this host can send only from a VIP's address, whose replies may be dropped; see xdp.exempt";
const VIP_IS_ELSEWHERE: &str =
    "this host does not have that VIP's address, and another node's answer does not count";

pub struct Path {
    target: IpAddr,
    /// Whether the target is this host, by an address or by a `local` route.
    pub is_local: bool,
    /// The source to bind, if the kernel would pick a VIP's address. The reply to that would be
    /// dropped while the VIP is withdrawn, and the VIP could never recover.
    pub source: Option<IpAddr>,
    /// The limits that apply if the target is one of our VIPs, which other nodes have too.
    confinement: Option<Confinement>,
}

/// Keeps a probe within one hop, which is enough for DNAT and for a container.
struct Confinement {
    /// The routers' links. What answers from those is another node, however near.
    uplinks: Vec<u32>,
}

impl Path {
    pub fn to(target: SocketAddr, attempt: &mut Attempt) -> io::Result<Self> {
        let environment = &attempt.environment;
        let mut path = Self {
            target: target.ip(),
            is_local: environment
                .network
                .read(|network| network.is_local(target.ip())),
            source: None,
            confinement: None,
        };
        if path.is_local {
            return Ok(path);
        }

        let default_source = socket::default_source(target)?.ip();
        if default_source == path.target {
            path.is_local = true;
            return Ok(path);
        }

        environment.network.read(|network| {
            if network.is_vip(default_source) {
                path.source = network.plain_source(path.target);
                if path.source.is_none() {
                    attempt.caveat = Some(ONLY_SOURCE_IS_A_VIP);
                }
            }
            if !attempt.is_name_lookup && environment.is_anycast(path.target, network) {
                let uplinks = environment.uplinks_to_ignore(path.target, network);
                path.confinement = Some(Confinement { uplinks });
                attempt.caveat = Some(VIP_IS_ELSEWHERE);
            }
        });
        Ok(path)
    }

    pub fn is_confined(&self) -> bool {
        self.confinement.is_some()
    }

    pub fn confine(&self, socket: &Socket) -> io::Result<()> {
        let Some(Confinement { uplinks }) = &self.confinement else {
            return Ok(());
        };
        socket::set_ttl(socket, self.target, 1)?;
        SocketFilter::new(self.target)
            .not_through(uplinks)
            .attach(socket)
    }
}
