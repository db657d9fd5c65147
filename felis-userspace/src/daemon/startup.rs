//! Start-up: takes everything that needs privileges or can be refused, gives up the privileges, and
//! only then starts the threads.

use std::sync::Arc;

use anyhow::{Context, Result};
use rustix::fs::Access;
use tokio::sync::mpsc;

use super::{
    closings::Closings,
    engine_thread::{EngineThread, Node},
    logging::{self, LevelControl},
    options::Options,
    orders, paths_thread,
    priority_files::PriorityFiles,
    probe_thread,
    reload_thread::{ReloadThread, Reloads},
    resources::{FilterHandles, HttpListener, Resources},
    routing_thread::RoutingThread,
    running::Daemon,
    signals::Signals,
    supervisor, table_task,
};
use crate::{
    api,
    config::{Api, Config, Loaded},
    dataplane::{ManagedAddresses, xdp::Gate},
    engine::Engine,
    host::{
        self, AddressManager, Netlink, NetworkMonitor, SharedNetwork, privileges, systemd, threads,
    },
    probe::{Environment, Lanes, ProbeBuilder, ResultQueue, Scheduler},
    reconcile::{
        DrainLock, EngineHandle, EngineRequest, Envelope, Reconciler, TableKeeper, Targets,
    },
    routing::{
        bgp::{Rib, Routes},
        discovery,
    },
    source::FileSource,
    status::{Events, Feeds, StatusStore},
    text,
};

/// Runs until a signal. A file that cannot be used gives an `InvalidConfig`.
pub fn run(options: &Options) -> Result<()> {
    let runtime = threads::runtime()?;
    let result = runtime.block_on(async {
        // First of all, or a SIGHUP during start-up would be fatal.
        let mut signals = Signals::listen()?;

        let mut source = FileSource::new(options.path.clone(), options.format);
        let mut builder = ProbeBuilder::default();
        let Loaded { config, warnings } = source.load(None, &mut |check| builder.verify(check))?;
        let level = logging::start(
            options.log_level(config.logging.level),
            config.logging.format,
        )?;
        logging::abort_on_panic();
        for warning in &warnings {
            tracing::warn!("{warning}");
        }

        let daemon = Box::pin(start(options, source, config, builder, level)).await?;
        systemd::ready();
        daemon.serve(&mut signals).await
    });
    logging::flush();
    // A task may be stuck in a file system.
    runtime.shutdown_background();
    result
}

async fn start(
    options: &Options,
    source: FileSource,
    config: Config,
    builder: ProbeBuilder,
    level: LevelControl,
) -> Result<Daemon> {
    let descriptors = privileges::raise_limits();
    let network = SharedNetwork::default();
    let netlink = Netlink::open()?;
    tokio::spawn(
        NetworkMonitor::start(netlink.clone(), network.clone())
            .await?
            .run(),
    );
    let events = Arc::new(Events::default());
    // So that the filter is on the gateway's link before there is a session.
    discovery::locate_gateways(
        &config.bgp.neighbors,
        &netlink,
        &network,
        &paths_thread::report_router(&events),
    )
    .await;
    let state_dir = &config.paths.state_dir;

    let state_lock = host::lock_directory(state_dir).context("paths.state_dir")?;
    let drains = DrainLock::read(state_dir)?;
    let (resources, filter) =
        Resources::acquire(state_lock, options, &config, &netlink, &network, &events).await?;
    reduce_privileges(&source, &config, filter.is_some())?;

    let routing = RoutingThread::new(&config, &resources, &network, events.clone())?;
    let probe_runtime = threads::runtime()?;
    let (engine, requests) = EngineHandle::channel();
    let routes = Arc::new(Routes::new(waker(&engine)));
    let (default_statuses, defaults) = tokio::sync::watch::channel(Vec::new());
    let feeds = Feeds {
        defaults,
        routes: routes.clone(),
        own_addresses: config.own_addresses(),
        neighbors: routing.feeds(),
        interfaces: filter.as_ref().map(|filter| filter.interfaces.statuses()),
        meter: filter.as_ref().map(|filter| filter.meter.clone()),
        lanes: Arc::new(Lanes::new(probe_runtime.handle().clone())),
        pace: Arc::default(),
    };
    let store = Arc::new(StatusStore::new(
        config.router,
        source.path(),
        drains.clone(),
        feeds,
        network.clone(),
        events,
    ));
    let probes = probe_thread::spawn(probe_runtime, store.clone())?;
    let handles = Handles {
        addresses: Arc::new(ManagedAddresses::new(AddressManager::new(
            netlink,
            network.clone(),
            state_dir,
        ))),
        priority_files: Arc::default(),
        drain_lock: Arc::new(DrainLock::new(state_dir, engine.clone(), store.clone())),
        routes,
        engine,
        store,
    };
    let (gate, table) = filter.map(|filter| handles.maintain_filter(filter)).unzip();

    let environment = Environment::new(network, &config, descriptors);
    handles.spawn_engine(Engine::new(drains), gate, environment, requests)?;

    resources.screen_bgp_listeners(&config, &handles.store.network)?;

    let paths = paths_thread::spawn(
        &config.bgp,
        routing.defaults_changed(),
        default_statuses,
        handles.store.clone(),
    )?;

    let api = config.api.clone();
    let shutdown_wait = config.bgp.shutdown_wait;
    let vips = text::count(config.vips.len(), "VIP");
    let neighbors = text::count(config.bgp.neighbors.len(), "neighbor");
    let reconciler = Reconciler::new(handles.targets(table, (!options.debug).then_some(level)));
    let reload_thread = ReloadThread {
        source,
        reconciler,
        store: handles.store.clone(),
    };
    let reloads = reload_thread.start(config, builder).await?;

    handles.spawn_host_tasks();
    handles.serve_api(&resources.http, &api, reloads.clone())?;
    let routing = routing.spawn(handles.routes, handles.store.clone())?;
    tracing::info!(version = crate::VERSION, api = %api.listen, "started with {vips} and \
                                                                 {neighbors}");

    Ok(Daemon {
        resources,
        store: handles.store,
        engine: handles.engine,
        reloads,
        addresses: handles.addresses,
        routing,
        paths,
        probes,
        shutdown_wait,
    })
}

fn waker(engine: &EngineHandle) -> impl Fn() + use<> {
    let engine = engine.clone();
    move || engine.send(EngineRequest::Wake)
}

/// What more than one thread has a handle on.
struct Handles {
    engine: EngineHandle,
    store: Arc<StatusStore>,
    routes: Arc<Routes>,
    addresses: Arc<ManagedAddresses>,
    priority_files: Arc<PriorityFiles>,
    drain_lock: Arc<DrainLock>,
}

impl Handles {
    /// Starts the filter's tasks. Returns the engine's part of it, and the reconciler's.
    fn maintain_filter(&self, filter: FilterHandles) -> (Gate, Arc<TableKeeper>) {
        let mut host_addresses = filter.interfaces.host_addresses();
        let host = host_addresses.borrow_and_update().clone();
        let table = Arc::new(TableKeeper::new(
            filter.stager,
            host,
            self.engine.clone(),
            self.store.clone(),
        ));
        tokio::spawn(table_task::run(
            table.clone(),
            host_addresses,
            self.store.clone(),
        ));

        let store = self.store.clone();
        tokio::spawn(async move {
            filter
                .interfaces
                .maintain(|| store.sessions(), &store.heartbeats.interfaces)
                .await;
        });
        if let Some(log) = filter.log {
            tokio::spawn(logging::relay(log));
        }
        (filter.gate, table)
    }

    fn spawn_engine(
        &self,
        engine: Engine,
        gate: Option<Gate>,
        environment: Arc<Environment>,
        requests: std::sync::mpsc::Receiver<Envelope>,
    ) -> Result<()> {
        let results = Arc::new(ResultQueue::new(waker(&self.engine)));
        let Feeds { lanes, pace, .. } = &self.store.feeds;
        let node = Node {
            gate,
            closings: Closings::default(),
            rib: Rib::default(),
            routes: self.routes.clone(),
            scheduler: Scheduler::new(lanes.clone(), pace.clone(), environment, results.clone())?,
            probes_to_start: Vec::new(),
            addresses: self.addresses.clone(),
            priority_files: self.priority_files.clone(),
            store: self.store.clone(),
        };
        let thread = EngineThread::new(engine, node, results);
        threads::spawn("felis-engine", move || thread.run(&requests))
    }

    /// Without a level control, reloads leave the log level alone.
    fn targets(&self, table: Option<Arc<TableKeeper>>, level: Option<LevelControl>) -> Targets {
        Targets {
            engine: self.engine.clone(),
            table,
            addresses: self.addresses.clone(),
            drain_lock: self.drain_lock.clone(),
            store: self.store.clone(),
            set_log_level: Box::new(move |new| {
                if let Some(level) = &level {
                    level.set(new);
                }
            }),
            runtime: tokio::runtime::Handle::current(),
        }
    }

    /// Only after the first configuration is applied, or the addresses that a crash has left would
    /// be removed first.
    fn spawn_host_tasks(&self) {
        let addresses = self.addresses.clone();
        let store = self.store.clone();
        tokio::spawn(async move {
            addresses
                .maintain(&store.network, &store.heartbeats.managed_addresses)
                .await;
        });

        let files = self.priority_files.clone();
        let engine = self.engine.clone();
        let store = self.store.clone();
        tokio::spawn(async move { files.watch(&engine, &store.heartbeats.priority_files).await });

        tokio::spawn(supervisor::report(self.store.clone()));
    }

    fn serve_api(&self, listeners: &[HttpListener], api: &Api, reloads: Reloads) -> Result<()> {
        let (orders, queue) = mpsc::channel(16);
        tokio::spawn(orders::dispatch(
            queue,
            reloads,
            self.drain_lock.clone(),
            self.engine.clone(),
        ));
        for HttpListener { listener, scope } in listeners {
            let serving = api::serve(
                listener.try_clone()?,
                *scope,
                self.store.clone(),
                api.clone(),
                orders.clone(),
            );
            tokio::spawn(async { serving.await.expect("a bound socket can be polled") });
        }
        Ok(())
    }
}

fn reduce_privileges(source: &FileSource, config: &Config, filter: bool) -> Result<()> {
    let mut files = vec![(&*config.paths.state_dir, Access::WRITE_OK)];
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
    let kept = privileges::reduce(&privileges::Needs {
        filter,
        low_port,
        files,
    })
    .context("cannot give up privileges")?;
    let names: Vec<_> = kept.iter_names().map(|(name, _)| name).collect();
    tracing::debug!(kept = names.join(" "), "gave up the other capabilities");
    Ok(())
}
