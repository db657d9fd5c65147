//! Everything in a start that can fail. No router or predecessor sees any of it.

use std::{
    sync::{Arc, Mutex, RwLock},
    time::Instant,
};

use anyhow::{Context, Result};
use rustix::fs::Access;
use tokio::sync::watch;

#[cfg(feature = "kubernetes")]
use super::cluster_thread::ClusterThread;
use super::{
    engine_thread::EngineThread,
    filter_setup,
    hooks::Hooks,
    last_good,
    launch::PreparedDaemon,
    options::Options,
    paths_thread::{self, PathsThread},
    pod::Pod,
    priority_files::PriorityFiles,
    reload_thread::ReloadThread,
    reloads::Reloads,
    resources::Resources,
    routing_thread::RoutingThread,
    shared::Daemon,
    site_thread::SiteThread,
    take_over::{Offer, Predecessor, Successor},
};
use crate::{
    config::Config,
    dataplane::{DiscardRoutes, ManagedAddresses, site::Greeter},
    host::{
        AddressManager, FoundRouter, InUse, Netlink, NetworkMonitor, SharedNetwork, SiteMembers,
        logging::LevelControl,
        privileges, systemd,
        threads::{self, ReservedThread},
    },
    lifecycle::Lifecycle,
    probe::{Environment, Lanes, Pace, ProbeBuilder},
    reconcile::{
        BlockKeeper, DrainGuard, DrainLock, EngineHandle, Generation, Node, PrepareReporting,
        Reconciler, TableKeeper,
    },
    routing::{bgp::Routes, discovery},
    source::FileSource,
    status::{ClusterFeed, Events, SiteFeed, StatusInputs, StatusStore, view},
};

/// The configuration to start with.
pub struct InitialConfig {
    pub source: FileSource,
    pub wanted: Generation,
    /// A builder that has verified every check of `wanted`.
    pub builder: ProbeBuilder,
    pub log_levels: LevelControl,
    /// Set if `wanted` is the stored copy, since the file is unusable.
    pub last_good: Option<view::LastGood>,
}

#[expect(
    clippy::too_many_lines,
    reason = "the one place where the parts are connected"
)]
pub async fn prepare(
    options: &Options,
    initial: InitialConfig,
    successor: Option<&Successor>,
    pod: Option<&Pod>,
) -> Result<PreparedDaemon> {
    let InitialConfig {
        source,
        wanted,
        builder,
        log_levels,
        last_good,
    } = initial;
    let config = wanted.config.clone();
    let state_dir = &config.paths.state_dir;
    let offer = successor.map(Successor::offer);
    let events = Arc::new(Events::default());

    // First, all that needs privileges.
    let max_descriptors = privileges::raise_limits();
    systemd::discard_stored();
    let (netlink, network) = survey_network(&config, offer, &events).await?;
    let mut resources = lock_out_others(options, &config, offer)?;
    let drains = DrainLock::read(state_dir)?;
    resources.listen(options, &config, &network)?;
    let loaded = filter_setup::set_up(
        options,
        &config,
        &netlink,
        &network,
        &events,
        &mut resources,
        offer,
    )
    .await?;
    reduce_privileges(&source, &config, loaded.is_some())?;

    // A thread keeps the privileges that it starts with, so these come only now.
    threads::start_blocking_pool().await?;
    let probes = ReservedThread::new("felis-probes")?;
    let routing = RoutingThread::new(&config, &network, events.clone())?;
    let neighbors = routing.neighbors();
    let (default_statuses, defaults) = watch::channel(Vec::new());
    let paths = PathsThread::new(
        &config.bgp,
        &routing.bgp,
        &neighbors,
        &network,
        default_statuses,
    )?;

    let lifecycle = Arc::new(Lifecycle::default());
    let (engine, requests) = EngineHandle::channel();
    let (mut filter, mut gate, mut table, mut block_writer) = (None, None, None, None);
    if let Some((attached, its_gate, stager, its_block_writer)) = loaded {
        let host = attached.host_addresses.borrow().clone();
        table = Some(TableKeeper::new(
            stager,
            host,
            engine.clone(),
            lifecycle.clone(),
        ));
        (filter, gate) = (Some(Arc::new(attached)), Some(its_gate));
        block_writer = Some(its_block_writer);
    }
    let (mut site, mut guard, mut site_feed) = (None, None, None);
    if let Some(section) = &config.site {
        let relay = filter.as_ref().and_then(|filter| filter.relay.clone());
        let (greeter, coverage, rpc) =
            Greeter::new(section, relay, netlink.clone(), network.clone());
        let its_guard = DrainGuard::new(
            coverage,
            greeter.statuses(),
            section.settings.clone(),
            engine.vips.clone(),
            neighbors.clone(),
            lifecycle.clone(),
        );
        site_feed = Some(SiteFeed {
            status: greeter.statuses(),
            settings: its_guard.settings.subscribe(),
            rpc,
        });
        (site, guard) = (Some(SiteThread::new(greeter)?), Some(its_guard));
    }

    let address_mark = offer.map_or(AddressManager::mark_for(state_dir), |offer| {
        offer.address_mark
    });
    let discard_routes = DiscardRoutes::new(
        netlink.clone(),
        network.clone(),
        config
            .bgp
            .neighbors
            .iter()
            .map(|neighbor| neighbor.address.clone())
            .collect(),
        address_mark,
        lifecycle.clone(),
    );
    let addresses = AddressManager::new(netlink, network.clone(), address_mark);
    let node = Arc::new(Node {
        lanes: Arc::new(Lanes::new(probes.runtime.clone())),
        table,
        addresses: ManagedAddresses::new(addresses, lifecycle.clone()),
        drains: DrainLock::new(
            state_dir,
            drains,
            guard,
            engine.clone(),
            lifecycle.clone(),
            events.clone(),
        ),
        blocks: BlockKeeper::new(
            state_dir,
            block_writer,
            network.clone(),
            lifecycle.clone(),
            events.clone(),
        )?,
        refused_services: watch::Sender::default(),
        lifecycle,
        network,
        engine,
    });

    let routes = Arc::new(Routes::new(node.engine.waker()));
    let pace = Arc::new(Pace::default());
    let node_name = config
        .kubernetes
        .as_ref()
        .and_then(|section| section.node_name.clone());
    let inputs = StatusInputs {
        lifecycle: node.lifecycle.clone(),
        network: node.network.clone(),
        vips: node.engine.vips.clone(),
        drains: node.drains.subscribe(),
        blocks: node.blocks.subscribe(),
        neighbors: neighbors.clone(),
        routes: routes.clone(),
        defaults,
        filter: filter.clone(),
        site: site_feed,
        cluster: node_name.map(|name| ClusterFeed::new(name, node.refused_services.subscribe())),
        lanes: node.lanes.clone(),
        pace: pace.clone(),
        own_addresses: config.own_addresses(),
    };
    let started = offer.map_or_else(Instant::now, |offer| offer.started.into());
    let status = Arc::new(StatusStore::new(
        config.router,
        started,
        source.path(),
        inputs,
        events,
    ));
    if let Some(last_good) = last_good {
        status.record_fallback(last_good);
    }
    #[cfg(feature = "otel")]
    let exporter = Arc::new(crate::otel::Exporter::new(status.clone()));

    let reporting = prepare_reporting(
        options.clone(),
        log_levels,
        #[cfg(feature = "otel")]
        exporter.clone(),
    );
    let history = successor.map(Successor::history).unwrap_or_default();
    let mut reconciler = Reconciler::new(node.clone(), reporting, history);
    let first_change = reconciler.prepare(&wanted, builder)?;

    let environment = Environment::new(node.network.clone(), &config, max_descriptors);
    let (reloads, reload_requests) = Reloads::channel();
    let daemon = Arc::new(Daemon {
        hooks: Arc::new(Hooks::new(node.clone(), environment.clone())),
        node,
        reconciler: Mutex::new(reconciler),
        reloads,
        services_gate: RwLock::default(),
        resources: Mutex::new(resources),
        neighbors,
        routes,
        filter,
        discard_routes,
        priority_files: PriorityFiles::default(),
        pace,
        status,
        #[cfg(feature = "otel")]
        exporter,
        pod_start: pod.map(|pod| pod.first_start),
    });
    Ok(PreparedDaemon {
        engine: EngineThread::new(daemon.clone(), requests, gate, environment)?,
        reload: ReloadThread::new(
            source,
            reload_requests,
            last_good::is_kept(options, &config),
        )?,
        #[cfg(feature = "kubernetes")]
        cluster: ClusterThread::new(&config).await?,
        config,
        daemon,
        first_change,
        probes,
        routing,
        paths,
        site,
    })
}

/// Reads the host's links and addresses, follows them from then on, and locates the routers.
async fn survey_network(
    config: &Config,
    offer: Option<&Offer>,
    events: &Events,
) -> Result<(Netlink, SharedNetwork)> {
    let network = SharedNetwork::default();
    let netlink = Netlink::open()?;
    let monitor = NetworkMonitor::start(netlink.clone(), network.clone()).await?;
    tokio::spawn(monitor.run());

    if let Some(site) = &config.site {
        network.set_site(match (&site.node_selector, offer) {
            (None, _) => SiteMembers::of(site.nodes.clone()),
            (_, Some(offer)) if !offer.site_nodes.is_empty() => {
                SiteMembers::of(offer.site_nodes.clone())
            }
            _ => SiteMembers::outside("the Nodes have not been listed yet"),
        });
    }

    let neighbors = &config.bgp.neighbors;
    for locator in neighbors.iter().map(|neighbor| &neighbor.address) {
        if let Some(router) = offer.and_then(|offer| offer.found_routers.get(&locator.to_string()))
        {
            let found = FoundRouter {
                address: Some(router.clone()),
                problem: None,
            };
            network.set_router(locator, found);
        }
    }
    // So that the filter is on the gateway's link before there is a session.
    discovery::locate_gateways(
        neighbors,
        &netlink,
        &network,
        &paths_thread::report_router(events),
    )
    .await;
    Ok((netlink, network))
}

fn lock_out_others(options: &Options, config: &Config, offer: Option<&Offer>) -> Result<Resources> {
    let offered = offer.map(|offer| offer.fds.clone());
    match Resources::lock(config, offered.unwrap_or_default()) {
        Err(error) if options.take_over && offer.is_none() && error.is::<InUse>() => {
            anyhow::bail!(Predecessor::CANNOT_HAND_OVER)
        }
        locked => locked,
    }
}

fn reduce_privileges(source: &FileSource, config: &Config, filter: bool) -> Result<()> {
    let mut files = vec![(&*config.paths.state_dir, Access::WRITE_OK)];
    files.extend(
        config
            .api
            .socket
            .parent()
            .map(|path| (path, Access::WRITE_OK)),
    );
    files.extend(filter.then_some((&*config.xdp.pin_path, Access::WRITE_OK)));
    files.extend(source.dependencies().map(|path| (path, Access::READ_OK)));
    for vip in config.vips.values() {
        if let Some(path) = &vip.policy.lower_priority_file {
            files.push((path, Access::EXISTS));
        }
    }

    let mut bfd = config
        .bgp
        .neighbors
        .iter()
        .filter_map(|neighbor| neighbor.bfd);
    let low_port = bfd.any(|bfd| bfd.port < 1024);
    let kept = privileges::reduce(&privileges::NeededPrivileges {
        filter,
        low_port,
        files,
    })
    .context("cannot give up privileges")?;
    let names: Vec<_> = kept.iter_names().map(|(name, _)| name).collect();
    tracing::debug!(kept = names.join(" "), "gave up the other capabilities");
    Ok(())
}

fn prepare_reporting(
    options: Options,
    log_levels: LevelControl,
    #[cfg(feature = "otel")] exporter: Arc<crate::otel::Exporter>,
) -> PrepareReporting {
    let log_levels = Arc::new(log_levels);
    Box::new(move |config| {
        #[cfg(feature = "otel")]
        let switch_exporter = exporter.prepare(config.otel.as_ref())?;
        let (log_levels, levels) = (log_levels.clone(), options.log_levels(config));
        Ok(Box::new(move || {
            log_levels.set(levels);
            #[cfg(feature = "otel")]
            switch_exporter();
        }))
    })
}
