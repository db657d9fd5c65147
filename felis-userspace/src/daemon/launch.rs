//! From a daemon that is prepared to one that runs.

use std::sync::Arc;

use anyhow::Result;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinHandle,
};

#[cfg(feature = "kubernetes")]
use super::cluster_thread::ClusterThread;
use super::{
    api_commands,
    engine_thread::EngineThread,
    fd_name::FdName,
    first_run,
    options::Options,
    paths_thread::PathsThread,
    reload_thread::ReloadThread,
    retries,
    routing_thread::RoutingThread,
    shared::Daemon,
    shutdown::{RunningDaemon, Workers},
    signals::Signals,
    site_thread::SiteThread,
    supervisor,
    take_over::{self, InheritedState, Successor},
};
use crate::{
    api::{self, Listener},
    config::{Config, PerFamily},
    dataplane,
    engine::Command,
    host::{
        systemd,
        threads::{self, ReservedThread, Worker},
    },
    reconcile::{EngineRequest, Prepared},
    routing::bgp,
    sync::lock,
    text,
};

/// A daemon that has all its threads, sockets and attachments, and has not used them yet. Dropping
/// it leaves the node as it was.
pub struct PreparedDaemon {
    pub config: Arc<Config>,
    pub daemon: Arc<Daemon>,
    /// The change from what runs now, which may be nothing, to `config`.
    pub first_change: Prepared,

    pub engine: EngineThread,
    pub probes: ReservedThread,
    pub routing: RoutingThread,
    pub reload: ReloadThread,
    pub paths: Option<PathsThread>,
    pub site: Option<SiteThread>,
    #[cfg(feature = "kubernetes")]
    pub cluster: Option<ClusterThread>,
}

impl PreparedDaemon {
    /// Commits the take-over. After `Ok` the predecessor is gone, and nobody attends to the
    /// sessions until `start`.
    pub fn take_over(&mut self, successor: Successor, signals: &Signals) -> Result<InheritedState> {
        successor.take_over(
            &self.daemon,
            &self.first_change.plan,
            &mut self.routing,
            signals,
        )
    }

    /// Starts the threads and applies the first configuration. This cannot fail: whatever the
    /// kernel still refuses is a `Fault`, which shows in status and is retried.
    pub async fn start(
        mut self,
        inherited: Option<InheritedState>,
        options: &Options,
    ) -> RunningDaemon {
        let (config, daemon) = (self.config, self.daemon);
        // First, since a predecessor's sessions are unattended until then.
        let (routing, switches) = self.routing.start(daemon.clone());
        screen_bgp_listeners(&daemon, &config);
        presume_default_routes(&daemon, &config, inherited.is_some());
        let workers = Workers {
            routing,
            paths: self.paths.map(|paths| paths.start(daemon.clone())),
            probes: start_probes(self.probes, daemon.clone()),
        };

        let mut take_over = None;
        if let Some(InheritedState {
            engine,
            status,
            remainder,
            ..
        }) = inherited
        {
            daemon.status.inherit(status);
            #[cfg(feature = "kubernetes")]
            if let Some(cluster) = &mut self.cluster {
                cluster.told = engine.engine.cluster().clone();
            }
            self.engine.resume(engine);
            take_over = Some(remainder);
        }
        self.engine.start();
        if let Some(filter) = &daemon.filter {
            let addresses = filter.host_addresses.clone();
            daemon.spawn(|daemon| retries::follow_host_addresses(daemon, addresses));
        }

        let (applied, has_applied) = oneshot::channel();
        self.reload.start(daemon.clone(), move |daemon| {
            let start_site = || self.site.map(|site| site.start(daemon.clone()));
            let predecessor = first_run::apply(daemon, self.first_change, take_over, start_site);
            applied.send(predecessor).ok();
        });
        let predecessor = has_applied.await.ok().flatten();
        let is_awaited = options.is_awaited;
        daemon.spawn(|daemon| first_run::finish(daemon, predecessor, is_awaited));

        #[cfg(feature = "kubernetes")]
        if let Some(cluster) = self.cluster {
            cluster.start(daemon.clone());
        }
        spawn_host_tasks(&daemon);
        let api = serve_api(&daemon, &config);
        for name in daemon.fd_names(|name| matches!(name, FdName::HandoverSocket(_))) {
            daemon.spawn(|daemon| take_over::accept_successors(daemon, name, switches.clone()));
        }

        let vips = text::count(config.vips.len(), "VIP");
        let neighbors = text::count(config.bgp.neighbors.len(), "neighbor");
        tracing::info!(version = crate::VERSION, api = %config.api.listen, "started with {vips} and {neighbors}");
        systemd::ready();
        RunningDaemon {
            daemon,
            api,
            workers,
            shutdown_wait: config.bgp.shutdown_wait,
        }
    }
}

/// Tells the engine what to go by until the default routes have been read, if they ever are. A
/// predecessor's findings stand meanwhile.
fn presume_default_routes(daemon: &Daemon, config: &Config, has_predecessor: bool) {
    let is_installing = config.bgp.install_metric.is_some();
    if !(is_installing && has_predecessor) {
        let missing = PerFamily::from_fn(|_| is_installing);
        daemon
            .node
            .engine
            .send(EngineRequest::Command(Command::MissingDefaultRoutes(
                missing,
            )));
    }
}

/// Starts the thread of the cheap probes.
fn start_probes(thread: ReservedThread, daemon: Arc<Daemon>) -> Worker {
    thread.run_async(async move |stop| {
        threads::request_short_slices();
        tokio::select! {
            () = daemon.node.lanes.keep_beating(&daemon.node.lifecycle.heartbeats.probes) => {}
            _ = stop => {}
        }
    })
}

fn screen_bgp_listeners(daemon: &Arc<Daemon>, config: &Config) {
    for name in daemon.fd_names(|name| matches!(name, FdName::BgpListener(_))) {
        let neighbors = config.bgp.neighbors.clone();
        daemon.spawn(async move |daemon| {
            let listener = daemon.listener(&name, |fd| Ok(fd.into())).await;
            bgp::screen(listener, neighbors, daemon.node.network.clone()).await;
        });
    }
}

/// Starts the tasks that maintain the host. Call it only after the first configuration is applied,
/// or the addresses that a crash has left would be removed first.
fn spawn_host_tasks(daemon: &Arc<Daemon>) {
    daemon.spawn(async |daemon| daemon.node.addresses.maintain(&daemon.node.network).await);
    daemon.spawn(async |daemon| daemon.discard_routes.maintain().await);
    if let Some(filter) = daemon.filter.clone() {
        if let Some(relay) = filter.relay.clone() {
            daemon.spawn(async move |daemon| {
                dataplane::renew_flows(&relay.maps, &daemon.node.lifecycle.faults).await;
            });
        }
        daemon.spawn(async move |daemon| {
            let sessions = || daemon.neighbors.local_addresses();
            filter
                .maintain(&daemon.node.network, sessions, &daemon.node.lifecycle)
                .await;
        });
    }
    daemon.spawn(async |daemon| {
        let heartbeat = &daemon.node.lifecycle.heartbeats.priority_files;
        daemon
            .priority_files
            .watch(&daemon.node.engine, heartbeat)
            .await;
    });
    daemon.spawn(async |daemon| supervisor::report(&daemon).await);
    daemon.spawn(retries::maintain_blocks);
    daemon.spawn(retries::retry_take_over_faults);
}

/// Starts a task for each listener. Each ends once the daemon has been replaced and has finished
/// its replies.
fn serve_api(daemon: &Arc<Daemon>, config: &Config) -> Vec<JoinHandle<()>> {
    let (commands, queue) = mpsc::channel(16);
    tokio::spawn(api_commands::dispatch(queue, daemon.clone()));

    let scopes = lock(&daemon.resources).http_scopes.clone();
    let servers = scopes.into_iter().map(|(name, scope)| {
        let (daemon, section, commands) = (daemon.clone(), config.api.clone(), commands.clone());
        let register = match name {
            FdName::ApiSocket(_) => Listener::unix,
            _ => Listener::tcp,
        };
        tokio::spawn(async move {
            let listener = daemon.listener(&name, register).await;
            api::serve(listener, scope, daemon.status.clone(), section, commands).await;
        })
    });
    servers.collect()
}
