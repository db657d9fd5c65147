//! The one owner of what the kernel keeps for the daemon: its locks, listening sockets, maps and
//! links. The threads work on handles of their own, and nothing is given back until this is
//! dropped.

use std::{
    fs::File,
    net::{SocketAddr, TcpListener},
    sync::Arc,
};

use anyhow::{Result, bail};
use aya_log::EbpfLogger;

use super::options::Options;
use crate::{
    api::{Listener, Scope, SocketClaim},
    config::{Config, LogLevel},
    dataplane::{
        Attachments, Interfaces, UplinkFinder,
        xdp::{self, Filter, Gate, KernelObjects, Meter, Pins, Stager},
    },
    host::{Netlink, SharedNetwork},
    routing::{bfd, bgp},
    status::Events,
};

pub struct Resources {
    pub http: Vec<HttpListener>,
    pub bgp: Vec<TcpListener>,
    pub bfd: bfd::Listeners,
    _filter: Option<FilterResources>,
    _socket_claim: SocketClaim,
    _state_lock: File,
}

pub struct HttpListener {
    pub listener: Listener,
    pub scope: Scope,
}

struct FilterResources {
    _links: Attachments,
    _objects: KernelObjects,
    _pins: Option<Pins>,
}

/// The threads' handles on the filter.
pub struct FilterHandles {
    pub gate: Gate,
    pub stager: Stager,
    pub meter: Arc<Meter>,
    pub interfaces: Interfaces,
    pub log: Option<EbpfLogger<&'static dyn log::Log>>,
}

impl Resources {
    /// Takes everything else that needs privileges, or that another program may hold. The filter,
    /// if there is one, comes last and with an empty table, since attaching may reset a link.
    pub async fn acquire(
        state_lock: File,
        options: &Options,
        config: &Config,
        netlink: &Netlink,
        network: &SharedNetwork,
        events: &Arc<Events>,
    ) -> Result<(Self, Option<FilterHandles>)> {
        let (socket, socket_claim) = Listener::unix(&config.api.socket)?;
        let finder = UplinkFinder::new(&config.bgp, netlink.clone(), network.clone());
        let loaded = wants_filter(config, &finder)
            .then(|| load_filter(options, config))
            .transpose()?;

        let mut http = bind_http(options, config)?;
        http.push(HttpListener {
            listener: socket,
            scope: Scope::Everything,
        });
        let bgp = bgp::listen(&config.bgp, network)?;
        let bfd = bfd::Listeners::bind(&config.bgp.neighbors)?;

        let mut filter = None;
        let mut handles = None;
        if let Some((
            Filter {
                objects,
                gate,
                stager,
                meter,
                log,
            },
            pins,
        )) = loaded
        {
            let events = events.clone();
            let on_change = Box::new(move |name: &str, message| {
                events.record("interface", Some(name.into()), message);
            });
            let interfaces = Interfaces::attach(
                &config.xdp,
                objects.program.clone(),
                finder,
                network.clone(),
                on_change,
            )
            .await?;
            filter = Some(FilterResources {
                _links: interfaces.attachments(),
                _objects: objects,
                _pins: pins,
            });
            handles = Some(FilterHandles {
                gate,
                stager,
                meter,
                interfaces,
                log,
            });
        }

        let resources = Self {
            http,
            bgp,
            bfd,
            _filter: filter,
            _socket_claim: socket_claim,
            _state_lock: state_lock,
        };
        Ok((resources, handles))
    }
    pub fn screen_bgp_listeners(&self, config: &Config, network: &SharedNetwork) -> Result<()> {
        for listener in &self.bgp {
            tokio::spawn(bgp::screen(
                listener.try_clone()?,
                config.bgp.neighbors.clone(),
                network.clone(),
            ));
        }
        Ok(())
    }
}

fn wants_filter(config: &Config, finder: &UplinkFinder) -> bool {
    if !config.xdp.enabled {
        tracing::info!("xdp.enabled is false: running unfiltered");
        return false;
    }
    if config.xdp.interfaces.is_none() && finder.all_are_local() {
        tracing::warn!(
            "no interface leads to a neighbor, as all are on this host: running unfiltered; \
             see xdp.interfaces"
        );
        return false;
    }
    true
}

fn load_filter(options: &Options, config: &Config) -> Result<(Filter, Option<Pins>)> {
    let usual_max_prefixes = xdp::Options::default_max_prefixes(config.prefixes().count());
    let filter = Filter::load(xdp::Options {
        max_prefixes: config.xdp.max_prefixes.unwrap_or(usual_max_prefixes),
        exempt: config.xdp.exempt.clone(),
        debug: options.log_level(config.logging.level) == LogLevel::Debug,
        multi_buffer: true,
    })?;

    let pinned =
        Pins::claim(&config.xdp.pin_path).and_then(|pins| filter.objects.pin(&pins).map(|()| pins));
    match pinned {
        // They are only for show, and not worth the routes.
        Err(error) if is_read_only(&error) => {
            tracing::warn!("{error:#}; running without pinned maps, which only bpftool needs");
            Ok((filter, None))
        }
        pinned => Ok((filter, Some(pinned?))),
    }
}

fn is_read_only(error: &anyhow::Error) -> bool {
    let mut causes = error
        .chain()
        .filter_map(|cause| cause.downcast_ref::<std::io::Error>());
    causes.any(|cause| cause.kind() == std::io::ErrorKind::ReadOnlyFilesystem)
}

fn bind_http(options: &Options, config: &Config) -> Result<Vec<HttpListener>> {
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
    let mut listeners = Vec::new();
    for (setting, address, scope) in settings {
        let Some(address) = address else {
            continue;
        };
        if let Some((earlier, other)) = taken.iter().find(|(_, other)| overlap(address, *other)) {
            bail!(
                "{setting} ({address}) clashes with {earlier} ({other}); \
                 give each a port of its own"
            );
        }
        taken.push((setting, address));
        listeners.push(HttpListener {
            listener: Listener::tcp(address, setting)?,
            scope,
        });
    }
    Ok(listeners)
}

fn overlap(a: SocketAddr, b: SocketAddr) -> bool {
    let covers = |wide: SocketAddr, other: SocketAddr| {
        wide.ip().is_unspecified() && (wide.is_ipv6() || other.is_ipv4())
    };
    a.port() == b.port() && a.port() != 0 && (a.ip() == b.ip() || covers(a, b) || covers(b, a))
}
