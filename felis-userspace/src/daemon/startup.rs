//! Start-up: takes everything that needs privileges or can be refused, gives up the privileges, and only then starts
//! the threads. Until they start, no router has heard of this node.

use std::{
    collections::BTreeMap,
    net::SocketAddr,
    sync::{Arc, mpsc},
};

use anyhow::{Context, Result, bail};
use rustix::fs::Access;
use tokio::sync::oneshot;

use super::{
    Daemon, Options, Setup,
    addresses::ManagedAddresses,
    arrivals::PreparedVips,
    core::{self, Claims, Core},
    drain_lock::DrainLock,
    filter,
    interfaces::UplinkFinder,
    logging, orders, priority_files,
    reload::Reloader,
    routing::Routing,
    supervisor,
};
use crate::{
    api,
    api::{Listener, Scope},
    config::Config,
    engine::{Engine, Plan},
    host,
    host::{AddressManager, Netlink, NetworkMonitor, privileges, threads},
    probe::{Environment, Scheduler},
    routing::bgp::Routes,
    status::{Events, StatusStore},
    sync::lock,
    text,
};

/// Must be called within the engine's runtime.
pub(super) fn start(
    options: &Options,
    setup: Setup,
    level: logging::LevelControl,
) -> Result<Daemon> {
    let Setup {
        config,
        mut builder,
        watch,
    } = setup;
    let descriptors = privileges::raise_limits();
    let state_lock = host::lock_directory(&config.paths.state_dir).context("paths.state_dir")?;
    let (drain_lock, drains) = DrainLock::open(&config.paths.state_dir)?;
    let (socket, socket_claim) = Listener::unix(&config.api.socket)?;

    let service = threads::runtime()?;
    let network = host::SharedNetwork::default();
    network.set_vips(config.prefixes());
    let netlink = service.block_on(async {
        let netlink = Netlink::open()?;
        tokio::spawn(
            NetworkMonitor::start(netlink.clone(), network.clone())
                .await?
                .run(),
        );
        anyhow::Ok(netlink)
    })?;
    let mut filter = filter::load(
        options,
        &config,
        UplinkFinder::new(&config, netlink.clone(), network.clone()),
        &service,
    )?;
    let mut listeners = bind_http(options, &config)?;
    listeners.push((socket, Scope::Everything));
    let events = Arc::new(Events::default());
    let routing = Routing::bind(&config, &network, events.clone())?;

    let feeds = routing.feeds(&config.bgp.neighbors);
    let meter = filter.meter.take();
    let store = Arc::new(StatusStore::new(
        config.router,
        &options.path,
        feeds,
        meter,
        network.clone(),
        events,
    ));
    *lock(&store.drains) = drains.clone();
    filter
        .interfaces
        .as_mut()
        .map(|interfaces| interfaces.attach(&store))
        .transpose()?;
    reduce_privileges(options, &config, filter.gate.is_some())?;

    let plan = Plan::between(&BTreeMap::new(), &config.vips);
    let addresses = ManagedAddresses::new(AddressManager::new(
        netlink,
        network.clone(),
        &config.paths.state_dir,
    ));
    // What fails here is logged, and tried again, once the service thread runs.
    service.block_on(addresses.hold(&plan));
    let (scheduler, results) =
        Scheduler::new(Environment::new(network.clone(), &config, descriptors))?;
    let (handle, inputs) = core::channel(results);
    let routes = Arc::new(Routes::default());
    let claims = Arc::new(Claims::default());
    let mut core = Core {
        engine: Engine::new(drains),
        scheduler,
        gate: filter.gate,
        routes: routes.clone(),
        claims: claims.clone(),
        store: store.clone(),
        durations: Default::default(),
    };
    for errand in PreparedVips::build(&plan, &mut builder)?.errands() {
        errand(&mut core);
    }

    let (reloads, messages) = mpsc::channel();
    let (orders, order_queue) = tokio::sync::mpsc::channel(16);
    for (listener, scope) in listeners {
        let serving = api::serve(
            listener,
            scope,
            store.clone(),
            config.api.clone(),
            orders.clone(),
        );
        service.spawn(async { serving.await.expect("a bound socket can be polled") });
    }
    service.spawn(orders::take(
        order_queue,
        drain_lock,
        reloads.clone(),
        handle.clone(),
        store.clone(),
    ));
    service.spawn(addresses.clone().keep(claims.clone(), network));
    service.spawn(priority_files::follow(claims, handle.clone()));
    service.spawn(supervisor::report(store.clone()));
    if let Some(interfaces) = filter.interfaces {
        service.spawn(interfaces.follow(store.clone(), reloads.clone()));
    }
    if let Some(logger) = filter.log {
        service.spawn(filter::relay_log(logger));
    }

    let vips = text::count(config.vips.len(), "VIP");
    let neighbors = text::count(config.bgp.neighbors.len(), "neighbor");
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
        store: store.clone(),
    };
    let (stop_routing, stop) = oneshot::channel();
    let (done, routing_done) = oneshot::channel();
    threads::spawn("felis-reload", move || reloader.run(&messages))?;
    threads::spawn("felis-service", move || {
        service.block_on(std::future::pending())
    })?;
    threads::spawn("felis-routing", move || {
        drop(done.send(routing.run(&routes, &store, stop)))
    })?;
    let held = (state_lock, socket_claim, filter.pins);
    Ok(Daemon {
        core,
        inputs,
        reloads,
        addresses,
        shutdown_wait,
        stop_routing,
        routing_done,
        _held: held,
    })
}

fn bind_http(options: &Options, config: &Config) -> Result<Vec<(Listener, Scope)>> {
    let wanted = [
        (Some(config.api.listen), "api.listen", Scope::Everything),
        (
            options.metrics_address,
            "--metrics-bind-address",
            Scope::Metrics,
        ),
        (
            options.health_address,
            "--health-probe-bind-address",
            Scope::Health,
        ),
    ];
    let wanted: Vec<_> = wanted
        .into_iter()
        .filter_map(|(address, setting, scope)| Some((address?, setting, scope)))
        .collect();
    let overlap = |a: SocketAddr, b: SocketAddr| {
        let covers =
            |a: SocketAddr, b: SocketAddr| a.ip().is_unspecified() && (a.is_ipv6() || b.is_ipv4());
        a.port() == b.port() && a.port() != 0 && (a.ip() == b.ip() || covers(a, b) || covers(b, a))
    };
    for (at, (address, setting, _)) in wanted.iter().enumerate() {
        if let Some((other, earlier, _)) = wanted[..at]
            .iter()
            .find(|(other, ..)| overlap(*address, *other))
        {
            bail!(
                "{setting} ({address}) clashes with {earlier} ({other}); give each a port of its own"
            );
        }
    }
    wanted
        .into_iter()
        .map(|(address, setting, scope)| Ok((Listener::tcp(address, setting)?, scope)))
        .collect()
}

fn reduce_privileges(options: &Options, config: &Config, filter: bool) -> Result<()> {
    let mut files = vec![
        (options.path.as_path(), Access::READ_OK),
        (&config.paths.state_dir, Access::WRITE_OK),
    ];
    let vips = config.vips.values();
    files.extend(
        vips.filter_map(|vip| Some((vip.policy.lower_priority_file.as_deref()?, Access::EXISTS))),
    );
    let kept = privileges::reduce(&privileges::Needs { filter, files })
        .context("cannot give up privileges")?;
    let names: Vec<_> = kept.iter_names().map(|(name, _)| name).collect();
    tracing::debug!(kept = names.join(" "), "gave up the other capabilities");
    Ok(())
}
