//! Wiring: the only module that knows all the others.
//!
//! | Thread | Runs |
//! |---|---|
//! | main | the engine, the probes, and the filter's gate |
//! | routing | BGP and BFD |
//! | service | the API, netlink, managed addresses, attaching |
//! | reload | reading the file, building probes and tables |
//! | log | writing to standard output |

mod core;
mod drain_lock;
mod interfaces;
mod logging;
mod reload;
mod routing;
mod startup;
mod upkeep;
mod watch;

use std::{
    fs::File,
    io,
    net::SocketAddr,
    path::PathBuf,
    sync::{atomic::Ordering, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use tokio::{
    runtime::Runtime,
    signal::unix::{Signal, SignalKind, signal},
    sync::oneshot,
};

use self::{
    core::{Core, Inputs},
    reload::Message,
    upkeep::Addresses,
    watch::Watch,
};
use crate::{
    api::{Board, SocketClaim},
    config::{self, Config, Loaded, LogLevel},
    engine::State,
    host::{self, systemd},
    probe::Builder,
    xdp::Pins,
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
    builder: Builder,
    watch: Watch,
}

struct Daemon {
    core: Core,
    inputs: Inputs,
    reloads: mpsc::Sender<Message>,
    addresses: Addresses,
    shutdown_wait: Duration,
    stop_routing: oneshot::Sender<()>,
    routing_done: oneshot::Receiver<Result<()>>,
    /// Given back when the daemon ends.
    _held: (File, SocketClaim, Option<Pins>),
}

/// A runtime for one thread.
pub fn runtime() -> io::Result<Runtime> {
    tokio::runtime::Builder::new_current_thread()
        .enable_all()
        .thread_name("felis-aside")
        .max_blocking_threads(64)
        .build()
}

fn spawn(name: &str, work: impl FnOnce() + Send + 'static) -> Result<()> {
    std::thread::Builder::new().name(name.into()).spawn(work).map(drop).context("cannot start a thread")
}

/// Runs until a signal. A file that cannot be used gives a `config::Invalid`.
pub fn run(options: &Options) -> Result<()> {
    let runtime = runtime()?;
    let context = runtime.enter();
    // First of all, or a SIGHUP during start-up would be fatal.
    let mut signals = Signals::new()?;
    let (mut builder, mut watch) = (Builder::default(), Watch::default());
    watch.has_moved(&options.path);
    let Loaded { config, warnings } = config::load(&options.path, &mut |check| builder.verify(check))?;
    let level =
        logging::start(if options.debug { LogLevel::Debug } else { config.logging.level }, config.logging.format)?;
    logging::abort_on_panic();
    for warning in &warnings {
        tracing::warn!("{warning}");
    }

    let result = startup::start(options, Setup { config, builder, watch }, level).and_then(|daemon| {
        host::memory::release_unused();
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
            while signals.next().await == SignalKind::hangup() {
                reloads.send(Message::Reload { dry_run: false, reply: None }).ok();
            }
        };
        tokio::select! {
            result = self.core.run_until(&mut self.inputs, until_stopped) => result?,
            ended = &mut self.routing_done => return ended?.context("the routing thread has failed"),
        }
        self.shut_down(signals).await
    }

    /// Withdraws everything, and keeps passing traffic until the routers have moved it.
    async fn shut_down(mut self, signals: &mut Signals) -> Result<()> {
        let board = self.core.board.clone();
        systemd::stopping();
        board.stopping.store(true, Ordering::Relaxed);
        tracing::info!("stopping: withdrawing every route");
        let had_routes = board.vips().iter().any(|vip| vip.state != State::Withdrawn);
        self.core.engine.handle_stop(Instant::now());
        self.core.carry_out(&mut Vec::new())?;

        // Without the filter, going takes nothing away from the traffic but the managed addresses.
        let is_in_the_way = had_routes && (board.is_counting() || self.addresses.any().await);
        let quiet = tokio::time::timeout(self.shutdown_wait, until_quiet(&board, is_in_the_way));
        let waited = async {
            tokio::select! {
                _ = quiet => {}
                () = async { while signals.next().await == SignalKind::hangup() {} } => {}
            }
        };
        self.core.run_until(&mut self.inputs, waited).await?;

        self.stop_routing.send(()).ok();
        let last_steps = async {
            self.routing_done.await.ok();
            self.addresses.clear().await.iter().for_each(|error| tracing::error!("manage_address: {error}"));
        };
        tokio::time::timeout(Duration::from_secs(20), last_steps).await.context("stopping took too long")?;
        tracing::info!("stopped");
        Ok(())
    }
}

/// Returns once the withdrawals are out and, if that matters, no VIP's packet has passed for half a second.
async fn until_quiet(board: &Board, watch_traffic: bool) {
    while board.neighbors.iter().any(|feed| feed.bgp.borrow().routes > 0) {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    let passed = || board.traffic().filter(|_| board.is_counting()).map(|reading| reading.grand_total().passed_packets);
    let mut before = passed();
    if !watch_traffic {
        return;
    }
    loop {
        tokio::time::sleep(Duration::from_millis(500)).await;
        if std::mem::replace(&mut before, passed()).is_some_and(|earlier| Some(earlier) == before) {
            return;
        }
    }
}

struct Signals([(SignalKind, Signal); 3]);

impl Signals {
    fn new() -> io::Result<Self> {
        let listen = |kind| signal(kind).map(|signal| (kind, signal));
        Ok(Self([listen(SignalKind::terminate())?, listen(SignalKind::interrupt())?, listen(SignalKind::hangup())?]))
    }

    async fn next(&mut self) -> SignalKind {
        std::future::poll_fn(|context| {
            let ready =
                self.0.iter_mut().find_map(|(kind, signal)| signal.poll_recv(context).is_ready().then_some(*kind));
            ready.map_or(std::task::Poll::Pending, std::task::Poll::Ready)
        })
        .await
    }
}
