//! Wiring: the only module that knows all the others.
//!
//! | Thread | Runs |
//! |---|---|
//! | main | the engine, the probes, and the filter's gate |
//! | routing | BGP and BFD |
//! | service | the API, netlink, managed addresses, attaching |
//! | reload | reading the file, building probes and tables |
//! | log | writing to standard output |

mod addresses;
mod arrivals;
mod core;
mod drain_lock;
mod filter;
mod interfaces;
mod logging;
mod orders;
mod priority_files;
mod reload;
mod routing;
mod shutdown;
mod signals;
mod startup;
mod supervisor;
mod watch;

use std::{fs::File, net::SocketAddr, path::PathBuf, sync::mpsc, time::Duration};

use anyhow::{Context, Result};
use tokio::sync::oneshot;

use self::{
    addresses::ManagedAddresses,
    core::{Core, Inputs},
    reload::Message,
    signals::{Request, Signals},
    watch::Watch,
};
use crate::{
    api::SocketClaim,
    config,
    config::{Config, Loaded, LogLevel},
    dataplane::xdp::Pins,
    host,
    host::{systemd, threads},
    probe::ProbeBuilder,
};

pub struct Options {
    pub path: PathBuf,
    pub debug: bool,
    pub metrics_address: Option<SocketAddr>,
    pub health_address: Option<SocketAddr>,
}

/// What reading the file has given.
struct Setup {
    config: Config,
    builder: ProbeBuilder,
    watch: Watch,
}

struct Daemon {
    core: Core,
    inputs: Inputs,
    reloads: mpsc::Sender<Message>,
    addresses: ManagedAddresses,
    shutdown_wait: Duration,
    stop_routing: oneshot::Sender<()>,
    routing_done: oneshot::Receiver<Result<()>>,
    /// Given back when the daemon ends.
    _held: (File, SocketClaim, Option<Pins>),
}

/// Runs until a signal. A file that cannot be used gives a `config::Invalid`.
pub fn run(options: &Options) -> Result<()> {
    let runtime = threads::runtime()?;
    let context = runtime.enter();
    // First of all, or a SIGHUP during start-up would be fatal.
    let mut signals = Signals::listen()?;
    let mut builder = ProbeBuilder::default();
    let mut watch = Watch::default();
    watch.has_moved(&options.path);
    let Loaded { config, warnings } =
        config::load(&options.path, None, &mut |check| builder.verify(check))?;
    let level = logging::start(
        if options.debug {
            LogLevel::Debug
        } else {
            config.logging.level
        },
        config.logging.format,
    )?;
    logging::abort_on_panic();
    for warning in &warnings {
        tracing::warn!("{warning}");
    }

    let result = startup::start(
        options,
        Setup {
            config,
            builder,
            watch,
        },
        level,
    )
    .and_then(|daemon| {
        host::memory::release_unused();
        threads::wake_promptly();
        systemd::ready();
        runtime.block_on(daemon.serve(&mut signals))
    });
    logging::flush();
    drop(context);
    // A probe may be stuck in a file system.
    runtime.shutdown_background();
    result
}

impl Daemon {
    async fn serve(mut self, signals: &mut Signals) -> Result<()> {
        let reloads = self.reloads.clone();
        let until_stopped = async {
            while signals.next().await == Request::Reload {
                reloads
                    .send(Message::Reload {
                        dry_run: false,
                        reply: None,
                    })
                    .ok();
            }
        };
        tokio::select! {
            () = self.core.run_until(&mut self.inputs, until_stopped) => {}
            ended = &mut self.routing_done => return ended?.context("the routing thread has failed"),
        }
        self.shut_down(signals).await
    }
}
