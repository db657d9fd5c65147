//! Start-up: takes everything that needs privileges or can be refused, gives up the privileges, and
//! only then builds the threads. Nothing here is seen by a router or a predecessor.

use std::{sync::Arc, time::Instant};

use anyhow::{Context, Result};
use rustix::fs::Access;
use tokio::sync::watch;

use super::{
    filter_setup,
    handles::{Handles, waker},
    launch::Assembly,
    options::Options,
    pod::Pod,
    probe_thread,
    resources::Resources,
    routing_thread::RoutingThread,
    signals::Signals,
    site_thread::SiteThread,
    surroundings::Surroundings,
    take_over::{Door, Offer, Predecessor, Succession},
};
use crate::{
    config::{Config, InvalidConfig, Kubernetes, Loaded, Problem},
    dataplane::site::Greeter,
    host::{
        AddressManager, InUse,
        logging::{self, LevelControl},
        memory, privileges, threads,
    },
    probe::{Environment, Lanes, ProbeBuilder},
    reconcile::{DrainLock, EngineHandle, Generation, Reconciler},
    routing::bgp::Routes,
    source::FileSource,
    status::{ClusterFeed, Feeds, StatusStore},
};

/// Runs until a signal or a successor. A file that cannot be used gives an `InvalidConfig`.
pub fn run(options: &Options) -> Result<()> {
    memory::keep_little_unused();
    let runtime = threads::runtime()?;
    let result = runtime.block_on(async {
        // First of all, or a SIGHUP during start-up would be fatal.
        let mut signals = Signals::listen()?;
        let pod = options.pod_dir.as_deref().map(Pod::open).transpose()?;
        if let Some(pod) = &pod {
            let mut source = FileSource::new(options.path.clone(), options.format);
            let config = source.load(None, &mut |_| Ok(()))?.config;
            tokio::select! {
                result = pod.stand_by(&config) => result?,
                () = signals.until_stop(|| {}) => return Ok(()),
            }
        }

        let assembly = Box::pin(assemble(options, Intent::read(options)?)).await?;
        #[cfg(feature = "otel")]
        let exporter = assembly.handles.exporter.clone();
        let daemon = Box::pin(assembly.launch(options, pod.as_ref(), &signals)).await?;
        let _mark = pod.as_ref().map(Pod::mark_as_serving).transpose()?;
        let result = daemon.serve(&mut signals).await;
        #[cfg(feature = "otel")]
        exporter.finish().await;
        result
    });

    logging::flush();
    // A task may be stuck in a file system.
    runtime.shutdown_background();
    result
}

/// What the file asks for, and whose place that takes.
struct Intent {
    source: FileSource,
    wanted: Generation,
    builder: ProbeBuilder,
    succession: Option<Succession>,
    level: LevelControl,
}

impl Intent {
    fn read(options: &Options) -> Result<Self> {
        let mut source = FileSource::new(options.path.clone(), options.format);
        let mut builder = ProbeBuilder::default();
        let (Loaded { config, warnings }, recording) =
            source.load_and_record(None, &mut |check| builder.verify(check))?;
        let wanted = Generation::new(config, &recording);
        let config = &wanted.config;
        if config
            .kubernetes
            .as_ref()
            .is_some_and(|section| section.node_name.is_none())
        {
            let problem = Problem {
                file: options.path.clone(),
                message: Kubernetes::NEEDS_NODE_NAME.into(),
                place: None,
            };
            return Err(InvalidConfig {
                errors: vec![problem],
                omitted: 0,
            }
            .into());
        }

        let doors = if options.take_over {
            Door::all_of(config)
        } else {
            Vec::new()
        };
        let succession = Predecessor::find(&doors)?
            .map(|predecessor| Succession::begin(predecessor, config, &recording))
            .transpose()?;

        // This starts the first thread, and the user must not change after that.
        let level = logging::start(options.log_levels(config), config.logging.format)?;
        logging::abort_on_panic();
        for warning in &warnings {
            tracing::warn!("{warning}");
        }
        Ok(Self {
            source,
            wanted,
            builder,
            succession,
            level,
        })
    }
}

async fn assemble(options: &Options, intent: Intent) -> Result<Assembly> {
    let Intent {
        source,
        wanted,
        mut builder,
        succession,
        level,
    } = intent;
    let config = wanted.config.clone();
    let state_dir = &config.paths.state_dir;
    let offer = succession
        .as_ref()
        .map(|succession| &succession.predecessor.offer);

    let descriptors = privileges::raise_limits();
    let surroundings = Surroundings::survey(&config, offer).await?;
    let mut resources = lock_out_others(options, &config, offer)?;
    let drains = DrainLock::read(state_dir)?;
    resources.listen(options, &config, &surroundings.network)?;
    let filter =
        filter_setup::set_up(options, &config, &surroundings, &mut resources, offer).await?;
    reduce_privileges(&source, &config, filter.is_some())?;

    let Surroundings {
        netlink,
        network,
        events,
    } = surroundings;
    let routing = RoutingThread::new(&config, &network, events.clone());
    let relay = filter.as_ref().and_then(|filter| filter.relay.clone());
    let site = config
        .site
        .as_ref()
        .map(|site| Greeter::new(site, relay.clone(), network.clone()));
    let probe_runtime = threads::runtime()?;
    let (engine, requests) = EngineHandle::channel();
    let (default_statuses, defaults) = watch::channel(Vec::new());
    let feeds = Feeds {
        defaults,
        routes: Arc::new(Routes::new(waker(&engine))),
        own_addresses: config.own_addresses(),
        neighbors: routing.feeds(),
        interfaces: filter.as_ref().map(|filter| filter.interfaces.statuses()),
        meter: filter.as_ref().map(|filter| filter.meter.clone()),
        tap: filter.as_ref().map(|filter| filter.tap.clone()),
        site: site.as_ref().map(|(greeter, _)| greeter.statuses()),
        relay,
        cluster: config
            .kubernetes
            .iter()
            .find_map(|section| section.node_name.clone())
            .map(ClusterFeed::new),
        lanes: Arc::new(Lanes::new(probe_runtime.handle().clone())),
        pace: Arc::default(),
    };
    let started = offer.map_or_else(Instant::now, |offer| offer.started.into());
    let store = Arc::new(StatusStore::new(
        config.router,
        started,
        source.path(),
        drains,
        feeds,
        network.clone(),
        events,
    ));

    let address_mark = offer.map_or(AddressManager::mark_for(state_dir), |offer| {
        offer.address_mark
    });
    let site = site.map(|(greeter, inquirer)| SiteThread::new(greeter, inquirer, &store));
    let guard = site.as_ref().map(|site| site.guard.clone());
    let addresses = AddressManager::new(netlink, network.clone(), address_mark);
    let drain_lock = DrainLock::new(state_dir, guard, engine.clone(), store.clone());
    let mut handles = Handles::new(engine, store, addresses, drain_lock);
    let (gate, importer) = filter.map(|filter| filter.start(&mut handles)).unzip();

    let history = succession
        .as_ref()
        .map(|succession| succession.history.clone());
    let mut reconciler =
        Reconciler::new(handles.targets(options, level), history.unwrap_or_default());
    Ok(Assembly {
        prepared: reconciler.prepare_first(&wanted, &mut builder)?,
        engine_thread: handles
            .engine_thread(gate, Environment::new(network, &config, descriptors))?,
        probes: probe_thread::spawn(probe_runtime, handles.store.clone())?,
        importer: importer.flatten(),
        config,
        source,
        builder,
        succession,
        resources,
        handles,
        reconciler,
        requests,
        routing,
        site,
        default_statuses,
        address_mark,
    })
}

fn lock_out_others(options: &Options, config: &Config, offer: Option<&Offer>) -> Result<Resources> {
    let offered = offer.map(|offer| offer.holdings.clone());
    match Resources::lock(config, offered.unwrap_or_default()) {
        Err(error) if options.take_over && offer.is_none() && error.is::<InUse>() => {
            anyhow::bail!(Predecessor::CANNOT_HAND_OVER)
        }
        locked => locked,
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
