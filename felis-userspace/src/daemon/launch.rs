//! From a daemon that is built to one that runs: takes over if there is a predecessor, starts the
//! threads, and applies the first configuration.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use anyhow::Result;
use tokio::sync::{mpsc, watch};

#[cfg(feature = "kubernetes")]
use super::cluster_thread::ClusterThread;
use super::{
    engine_thread::EngineThread,
    first_run::{FilterSwap, FirstRun},
    handles::Handles,
    holding::Holding,
    options::Options,
    paths_thread,
    pod::Pod,
    reload_thread::ReloadThread,
    resources::Resources,
    routing_thread::{RoutingThread, Wiring},
    running::Daemon,
    signals::Signals,
    site_thread::SiteThread,
    take_over::{self, Estate, Giver, Succession, Switch},
};
use crate::{
    config::Config,
    dataplane::xdp::CounterImporter,
    engine::Command,
    host::{
        systemd,
        threads::{self, Worker},
    },
    probe::ProbeBuilder,
    reconcile::{Envelope, Prepared, Reconciler},
    routing::{bfd, default_route::DefaultStatus},
    source::FileSource,
    status::StatusStore,
    sync::lock,
    text,
};

/// Everything that a daemon is made of, with all that can fail behind it.
pub struct Assembly {
    pub config: Arc<Config>,
    pub source: FileSource,
    pub builder: ProbeBuilder,
    pub succession: Option<Succession>,
    pub resources: Resources,
    pub handles: Handles,
    pub reconciler: Reconciler,
    pub prepared: Prepared,
    pub engine_thread: EngineThread,
    pub requests: std::sync::mpsc::Receiver<Envelope>,
    pub routing: RoutingThread,
    pub site: Option<SiteThread>,
    pub probes: Worker,
    pub importer: Option<CounterImporter>,
    pub default_statuses: watch::Sender<Vec<DefaultStatus>>,
    pub address_mark: u32,
}

impl Assembly {
    pub async fn launch(
        mut self,
        options: &Options,
        pod: Option<&Pod>,
        signals: &Signals,
    ) -> Result<Daemon> {
        #[cfg(feature = "kubernetes")]
        let cluster = ClusterThread::of(&self.config).await?;
        let estate = self.take_over(signals)?;
        #[cfg(feature = "kubernetes")]
        let cluster = cluster.map(|cluster| cluster.after(estate.as_ref()));
        let handles = self.handles;
        let store = handles.store.clone();

        // First, since a predecessor's sessions are unattended until then.
        let defaults_changed = self.routing.defaults_changed();
        let (switches, wiring) = wire_routing(&self.resources, &store)?;
        let routing = self.routing.spawn(wiring)?;
        handles.screen_bgp_listeners(&self.resources, &self.config)?;
        let paths = paths_thread::spawn(
            &self.config.bgp,
            defaults_changed,
            self.default_statuses,
            store.clone(),
        )?;

        let resources = Arc::new(Mutex::new(self.resources));
        let mut swap = FilterSwap {
            old: None,
            importer: self.importer,
            site_hold: self
                .site
                .map(|site| site.spawn(store.clone()))
                .transpose()?,
            interfaces: handles.interfaces.clone(),
            resources: resources.clone(),
            store: store.clone(),
        };
        if let Some(estate) = estate {
            store.inherit(estate.status);
            handles.drain_lock.inherit(&estate.drains);
            self.engine_thread
                .resume(estate.engine, estate.rib, estate.probes, &estate.closing);
            swap.old = estate.filter;
        }
        threads::spawn("felis-engine", move || {
            self.engine_thread.run(&self.requests);
        })?;

        let reconciler = Arc::new(Mutex::new(self.reconciler));
        let first_run = FirstRun {
            prepared: self.prepared,
            succession: self.succession,
            is_awaited: options.is_awaited,
            swap,
            hooks: handles.hooks.clone(),
            engine: handles.engine.clone(),
            store: store.clone(),
        };
        let reload_thread = ReloadThread {
            source: self.source,
            reconciler: reconciler.clone(),
            store: store.clone(),
        };
        let reloads = reload_thread
            .start(|reconciler| first_run.apply(reconciler))
            .await?;

        #[cfg(feature = "kubernetes")]
        if let Some(cluster) = cluster {
            cluster.spawn(&handles, reloads.clone())?;
        }
        handles.spawn_host_tasks();
        let api = handles.serve_api(&lock(&resources), &self.config, reloads.clone())?;
        let giver = Giver {
            store: store.clone(),
            engine: handles.engine.clone(),
            reconciler,
            drain_lock: handles.drain_lock.clone(),
            addresses: handles.addresses.clone(),
            address_mark: self.address_mark,
            pod_start: pod.map(|pod| pod.first_start),
            interfaces: handles.interfaces.clone(),
            resources: resources.clone(),
            switches,
        };
        open_doors(&handles, &Arc::new(giver))?;

        say_that_it_has_started(&self.config);
        Ok(Daemon {
            resources,
            api,
            store,
            engine: handles.engine,
            reloads,
            hooks: handles.hooks,
            addresses: handles.addresses,
            routing,
            paths,
            probes: self.probes,
            shutdown_wait: self.config.bgp.shutdown_wait,
        })
    }

    fn take_over(&mut self, signals: &Signals) -> Result<Option<Estate>> {
        let Some(succession) = &self.succession else {
            return Ok(None);
        };
        // No VIP's address may become a next hop, even for a moment.
        let old_prefixes = succession
            .history
            .running()
            .into_iter()
            .flat_map(|old| old.prefixes());
        self.handles
            .store
            .network
            .set_vips(self.config.prefixes().chain(old_prefixes));
        let mut estate = succession.take(&mut self.routing, &mut self.builder, signals)?;
        if self.config.kubernetes.is_none() && estate.engine.cluster().cordon.is_some() {
            // Nobody would ever lift it.
            estate.engine.handle(Command::Cordon(None), Instant::now());
        }
        self.resources.inherit(&mut estate.holdings)?;
        self.handles.store.feeds.routes.publish(&estate.rib);
        Ok(Some(estate))
    }
}

fn wire_routing(
    resources: &Resources,
    store: &Arc<StatusStore>,
) -> Result<(mpsc::UnboundedSender<Switch>, Wiring)> {
    let (sender, switches) = mpsc::unbounded_channel();
    let bfd_listeners = resources.handles(|holding| matches!(holding, Holding::BfdListener(_)))?;
    let wiring = Wiring {
        bgp_listeners: resources.handles(|holding| matches!(holding, Holding::BgpListener(_)))?,
        bfd_listeners: bfd::Listeners(bfd_listeners),
        store: store.clone(),
        switches,
    };
    Ok((sender, wiring))
}

fn open_doors(handles: &Handles, giver: &Arc<Giver>) -> Result<()> {
    for door in lock(&giver.resources).handles(|holding| matches!(holding, Holding::Door(_)))? {
        handles.spawn_while_in_office(take_over::receive_successors(door, giver.clone()));
    }
    Ok(())
}

fn say_that_it_has_started(config: &Config) {
    let vips = text::count(config.vips.len(), "VIP");
    let neighbors = text::count(config.bgp.neighbors.len(), "neighbor");
    let address = config.api.listen;
    tracing::info!(version = crate::VERSION, api = %address, "started with {vips} and {neighbors}");
    systemd::ready();
}
