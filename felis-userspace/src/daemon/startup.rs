//! Start-up: takes everything that needs privileges or can be refused, gives up the privileges, and only then starts
//! the threads. Until they start, no router has heard of this node.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, mpsc},
    time::Instant,
};

use anyhow::{Context, Result, bail};
use rustix::fs::Access;
use tokio::{runtime::Runtime, sync::oneshot};

use super::{
    Daemon, Options, Setup,
    core::{self, Claims, Core},
    drain_lock::DrainLock,
    interfaces::{Interfaces, Scout},
    logging,
    reload::{self, Reloader},
    routing::Routing,
    runtime, spawn,
    upkeep::{self, Addresses},
};
use crate::{
    api::{self, Board, Events, Listener, Scope},
    bgp::Routes,
    config::{Config, LogLevel, limits},
    engine::{Engine, Plan},
    host::{self, Follower, Keeper, Netlink, privileges},
    probe::{Environment, Scheduler},
    text,
    xdp::{self, Filter, Gate, Meter, Own, Pins, Stager},
};

/// Must be called within the engine's runtime.
pub(super) fn start(options: &Options, setup: Setup, level: logging::Level) -> Result<Daemon> {
    let Setup { config, mut builder, watch } = setup;
    let descriptors = privileges::raise_limits();
    let state_lock = host::lock_directory(&config.paths.state_dir).context("paths.state_dir")?;
    let (drain_lock, drains) = DrainLock::open(&config.paths.state_dir)?;
    let (socket, socket_claim) = Listener::unix(&config.api.socket)?;

    let (service, network) = (runtime()?, host::Shared::default());
    network.set_vips(config.prefixes().map(|(prefix, _)| prefix));
    let netlink = service.block_on(async {
        let netlink = Netlink::open()?;
        tokio::spawn(Follower::start(netlink.clone(), network.clone()).await?.run());
        anyhow::Ok(netlink)
    })?;
    let mut filter = load_filter(options, &config, Scout::new(&config, netlink.clone(), network.clone()), &service)?;
    let mut listeners = bind_http(options, &config)?;
    listeners.push((socket, Scope::Everything));
    let events = Arc::new(Events::default());
    let routing = Routing::bind(&config, &network, events.clone())?;

    let (feeds, meter) = (routing.feeds(&config.bgp.neighbors), filter.meter.take());
    let board = Arc::new(Board::new(config.router, &options.path, feeds, meter, network.clone(), events));
    *crate::mailbox::lock(&board.drains) = drains.clone();
    filter.interfaces.as_mut().map(|interfaces| interfaces.attach(&board)).transpose()?;
    reduce_privileges(options, &config, filter.gate.is_some())?;

    let plan = Plan::between(&BTreeMap::new(), &config.vips);
    let addresses = Addresses::new(Keeper::new(netlink, network.clone(), &config.paths.state_dir));
    // What fails here is logged, and tried again, once the service thread runs.
    service.block_on(addresses.hold(reload::claims(&plan)));
    let (scheduler, findings) = Scheduler::new(Environment::new(network.clone(), &config, descriptors))?;
    let (handle, inputs) = core::channel(findings);
    let (routes, claims) = (Arc::new(Routes::default()), Arc::new(Claims::default()));
    let mut core = Core {
        engine: Engine::new(drains),
        scheduler,
        gate: filter.gate,
        routes: routes.clone(),
        claims: claims.clone(),
        board: board.clone(),
        durations: Default::default(),
    };
    for (path, exists) in &reload::files(&plan) {
        core.engine.handle_file(path, *exists, Instant::now());
    }
    core.scheduler.expect(plan.new_checks());
    reload::arrivals(&plan, &mut builder)?.into_iter().try_for_each(|(edit, probes)| core.edit(edit, probes))?;

    let ((reloads, messages), (orders, order_queue)) = (mpsc::channel(), tokio::sync::mpsc::channel(16));
    for (listener, scope) in listeners {
        let serving = api::serve(listener, scope, board.clone(), config.api.clone(), orders.clone());
        service.spawn(async { serving.await.expect("a bound socket can be polled") });
    }
    service.spawn(upkeep::take_orders(order_queue, drain_lock, reloads.clone(), handle.clone(), board.clone()));
    service.spawn(addresses.clone().keep(claims.clone(), network));
    service.spawn(upkeep::watch_files(claims, handle.clone()));
    service.spawn(upkeep::report_to_systemd(board.clone()));
    if let Some(interfaces) = filter.interfaces {
        service.spawn(interfaces.follow(board.clone(), reloads.clone()));
    }
    if let Some(logger) = filter.log {
        service.spawn(upkeep::relay_kernel_log(logger));
    }

    let (vips, neighbors) =
        (text::count(config.vips.len(), "VIP"), text::count(config.bgp.neighbors.len(), "neighbor"));
    tracing::info!(version = crate::VERSION, api = %config.api.listen, "started with {vips} and {neighbors}");
    let shutdown_wait = config.bgp.shutdown_wait;
    let reloader = Reloader {
        path: options.path.clone(),
        config,
        watch,
        stager: filter.stager,
        own: filter.own,
        addresses: addresses.clone(),
        service: service.handle().clone(),
        level: (!options.debug).then_some(level),
        core: handle,
        board: board.clone(),
    };
    let ((stop_routing, stop), (done, routing_done)) = (oneshot::channel(), oneshot::channel());
    spawn("felis-reload", move || reloader.run(&messages))?;
    spawn("felis-service", move || service.block_on(std::future::pending()))?;
    spawn("felis-routing", move || drop(done.send(routing.run(&routes, &board, stop))))?;
    let held = (state_lock, socket_claim, filter.pins);
    Ok(Daemon { core, inputs, reloads, addresses, shutdown_wait, stop_routing, routing_done, _held: held })
}

/// The filter's parts, or none of them.
#[derive(Default)]
struct Parts {
    pins: Option<Pins>,
    gate: Option<Gate>,
    stager: Option<Stager>,
    meter: Option<Arc<Meter>>,
    interfaces: Option<Interfaces>,
    log: Option<aya_log::EbpfLogger<&'static dyn log::Log>>,
    own: Own,
}

fn load_filter(options: &Options, config: &Config, scout: Scout, service: &Runtime) -> Result<Parts> {
    if !config.xdp.enabled {
        tracing::info!("xdp.enabled is false: running unfiltered");
        return Ok(Parts::default());
    } else if config.xdp.interfaces.is_none() && scout.all_are_local() {
        tracing::warn!(
            "no interface leads to a neighbor, as all are on this host: running unfiltered; see xdp.interfaces"
        );
        return Ok(Parts::default());
    }
    let wanted = reload::wanted(config);
    let multi_buffer = xdp::Options::kernel_has_multi_buffer();
    if !multi_buffer {
        tracing::warn!("this kernel lacks multi-buffer XDP (Linux 5.18): with jumbo frames, only generic mode will do");
    }
    let mut filter = Filter::load(xdp::Options {
        max_prefixes: config.xdp.max_prefixes.unwrap_or((2 * wanted.len()).clamp(1024, limits::PREFIXES)),
        exempt: config.xdp.exempt.clone(),
        debug: options.debug || config.logging.level == LogLevel::Debug,
        multi_buffer,
    })?;
    let pins = Pins::claim(&config.xdp.pin_path)?;
    filter.pin(&pins)?;
    let interfaces = service.block_on(Interfaces::choose(config, filter.program.clone(), scout))?;
    filter.install(&wanted, &interfaces.own)?;
    let Filter { gate, stager, meter, log, .. } = filter;
    let own = interfaces.own.clone();
    Ok(Parts {
        pins: Some(pins),
        gate: Some(gate),
        stager: Some(stager),
        meter: Some(meter),
        interfaces: Some(interfaces),
        log,
        own,
    })
}

fn bind_http(options: &Options, config: &Config) -> Result<Vec<(Listener, Scope)>> {
    let wanted = [
        (Some(config.api.listen), "api.listen", Scope::Everything),
        (options.metrics_address, "--metrics-bind-address", Scope::Metrics),
        (options.health_address, "--health-probe-bind-address", Scope::Health),
    ];
    let wanted: Vec<_> =
        wanted.into_iter().filter_map(|(address, setting, scope)| Some((address?, setting, scope))).collect();
    let overlap = |a: SocketAddr, b: SocketAddr| {
        let covers = |a: SocketAddr, b: SocketAddr| a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4());
        a.port() == b.port() && a.port() != 0 && (a.ip() == b.ip() || covers(a, b) || covers(b, a))
    };
    for (at, (address, setting, _)) in wanted.iter().enumerate() {
        if let Some((other, earlier, _)) = wanted[..at].iter().find(|(other, ..)| overlap(*address, *other)) {
            bail!("{setting} ({address}) clashes with {earlier} ({other}); give each a port of its own");
        }
    }
    wanted.into_iter().map(|(address, setting, scope)| Ok((Listener::tcp(address, setting)?, scope))).collect()
}

fn reduce_privileges(options: &Options, config: &Config, filter: bool) -> Result<()> {
    let mut files = vec![(options.path.as_path(), Access::READ_OK), (&config.paths.state_dir, Access::WRITE_OK)];
    let vips = config.vips.values();
    files.extend(vips.filter_map(|vip| Some((vip.policy.lower_priority_file.as_deref()?, Access::EXISTS))));
    let kept = privileges::reduce(&privileges::Needs { filter, files }).context("cannot give up privileges")?;
    let names: Vec<_> = kept.iter_names().map(|(name, _)| name).collect();
    tracing::debug!(kept = names.join(" "), "gave up the other capabilities");
    Ok(())
}
