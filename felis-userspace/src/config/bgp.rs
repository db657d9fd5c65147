//! The `bgp` section.

use std::{
    net::{IpAddr, Ipv6Addr, SocketAddr},
    time::Duration,
};

use super::{
    Neighbor, Router,
    declare::table,
    family::Family,
    neighbor::{self, DefaultsTable, NeighborSummary, NeighborTable},
    reader::Reader,
    value::{Ignored, Number, Unsigned},
};

table!(BgpTable {
    /// How long a silent session lives: 0 for ever, or from 3s. Default 90s.
    hold_time: Duration,
    /// Default: a third of the hold time.
    keepalive_time: Duration,
    /// Where neighbors may connect. Default: `router.local_address` if every session uses it, or
    /// else every address.
    listen_address: IpAddr,
    /// Default 179; -1 accepts no connections.
    listen_port: Number<i32, -1, 65535>,
    /// Whether to send the graceful restart capability. It never asks a router to keep our routes.
    /// Default true.
    graceful_restart: bool,
    /// How long to keep passing traffic after the last withdrawal, when stopping. Default 5s.
    shutdown_wait: Duration,
    /// Install the default routes that the neighbors send.
    install_default: bool,
    /// Their metric. Default 20.
    install_metric: Unsigned,
    /// Keys for each neighbor that does not set them.
    neighbor_defaults: DefaultsTable,
    /// The routers.
    neighbors: Vec<NeighborTable> = required,
    /// pathosd's; it has no effect.
    gobgp_api: Ignored,
});

#[derive(Clone, Debug, PartialEq)]
pub struct Bgp {
    pub hold_seconds: u16,
    pub keepalive: Duration,
    pub listen: Option<SocketAddr>,
    pub graceful_restart: bool,
    pub shutdown_wait: Duration,
    /// The metric of the default routes, if they are installed.
    pub install_metric: Option<u32>,
    /// The neighbors, in order of name.
    pub neighbors: Vec<Neighbor>,
}

impl BgpTable {
    /// The neighbors as VIPs refer to them, those with errors elsewhere included.
    pub fn neighbor_summaries(&self) -> Vec<NeighborSummary> {
        let defaults = self.neighbor_defaults.value.as_ref();
        self.neighbors
            .value
            .iter()
            .flatten()
            .filter_map(|neighbor| neighbor.audience(defaults))
            .collect()
    }

    pub fn resolve(mut self, router: Option<&Router>, reader: &mut Reader) -> Bgp {
        if let Some(defaults) = &self.neighbor_defaults.value {
            for neighbor in self.neighbors.value.iter_mut().flatten() {
                neighbor.inherit(defaults);
            }
        }
        if self.install_metric.given && !self.install_default.is_on() {
            reader.warn(
                self.install_metric.span,
                "`install_metric` has no effect without `install_default`",
            );
        }
        let hold = self.hold_time.value.unwrap_or(Duration::from_secs(90));
        let hold_seconds = u16::try_from(hold.as_secs()).unwrap_or(1);
        if matches!(hold_seconds, 1 | 2) || hold.subsec_nanos() != 0 {
            reader.error(
                self.hold_time.span,
                "a hold time is 0, or whole seconds from 3s to 65535s",
            );
        }

        let keepalive = self
            .keepalive_time
            .value
            .filter(|time| !time.is_zero())
            .unwrap_or(hold / 3);
        if self.keepalive_time.given
            && !hold.is_zero()
            && !(Duration::from_secs(1)..hold).contains(&keepalive)
        {
            reader.error(
                self.keepalive_time.span,
                format!("expected at least 1s and less than the hold time ({hold:?})"),
            );
        }

        if self
            .gobgp_api
            .value
            .is_some_and(|api| api.enabled == Some(true))
        {
            reader.warn(
                self.gobgp_api.span,
                "`gobgp_api` has no effect: see the sessions with `felis status`",
            );
        }

        let port = self
            .listen_port
            .value
            .map(|port| port.0)
            .filter(|port| *port != 0);
        let router_address = router
            .and_then(|router| router.local_ipv4)
            .map(IpAddr::from);
        let uses_it = |neighbor: &NeighborTable| {
            let is_ipv4 = neighbor
                .address
                .value
                .as_ref()
                .is_some_and(|address| address.family() == Family::Ipv4);
            is_ipv4
                && neighbor
                    .local_address
                    .value
                    .is_none_or(|source| Some(source) == router_address)
        };

        let is_used_by_all = self.neighbors.value.iter().flatten().all(uses_it);
        let router_address = if is_used_by_all { router_address } else { None };
        let address = self
            .listen_address
            .value
            .or(router_address)
            .unwrap_or(Ipv6Addr::UNSPECIFIED.into());
        let listen = port
            .map_or(Ok(neighbor::BGP_PORT), u16::try_from)
            .ok()
            .map(|port| SocketAddr::new(address, port));
        Bgp {
            hold_seconds,
            keepalive,
            listen,
            graceful_restart: self.graceful_restart.or(true),
            shutdown_wait: self.shutdown_wait.or(Duration::from_secs(5)),
            install_metric: self
                .install_default
                .is_on()
                .then_some(self.install_metric.or(Number(20)).0),
            neighbors: neighbor::resolve(self.neighbors, router, listen, reader),
        }
    }
}
