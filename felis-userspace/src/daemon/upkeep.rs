//! Small standing duties of the service thread.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use aya_log::EbpfLogger;
use tokio::sync::Mutex;

use super::{
    core::{Claims, Handle},
    drain_lock::DrainLock,
    reload::Message,
};
use crate::{
    api::{Board, Order, view},
    bgp::SessionState,
    clock::Pulse,
    engine::{Claim, State},
    host::{self, Keeper, systemd},
    mailbox::lock,
    text,
};

/// The managed addresses.
#[derive(Clone)]
pub struct Addresses {
    keeper: Arc<Mutex<Keeper>>,
}

impl Addresses {
    /// How long an address outlives its route, so that the withdrawal has arrived before packets are refused.
    const GRACE: Duration = Duration::from_millis(500);

    pub fn new(keeper: Keeper) -> Self {
        Self { keeper: Arc::new(keeper.into()) }
    }

    /// Adds the addresses among `claims` now, before their checks begin. Returns what could not be done.
    pub async fn hold(&self, claims: impl Iterator<Item = Claim>) -> Vec<String> {
        let mut keeper = self.keeper.lock().await;
        for claim in claims {
            if let Claim::Address(interface, address) = claim {
                keeper.wanted.insert((interface, address), None);
            }
        }
        keeper.converge().await
    }

    /// Removes them all.
    pub async fn clear(&self) -> Vec<String> {
        let mut keeper = self.keeper.lock().await;
        keeper.wanted.clear();
        keeper.converge().await
    }

    pub async fn any(&self) -> bool {
        !self.keeper.lock().await.wanted.is_empty()
    }

    /// Follows the engine's claims, and restores what vanishes.
    pub async fn keep(self, claims: Arc<Claims>, network: host::Shared) {
        let (mut changes, mut known_errors) = (network.changes(), Vec::new());
        loop {
            tokio::select! {
                () = claims.addresses.posted() => {}
                _ = changes.changed() => {}
                () = tokio::time::sleep(Self::GRACE) => {}
            }
            let mut keeper = self.keeper.lock().await;
            let until = |held: bool| (!held).then(|| Instant::now() + Self::GRACE);
            keeper.wanted.extend(claims.addresses.take().into_iter().map(|(address, held)| (address, until(held))));
            let errors = keeper.converge().await;
            drop(keeper);
            if errors != known_errors && !errors.is_empty() {
                tracing::error!("manage_address: {}; felis keeps trying", text::some_of(&errors));
            }
            known_errors = errors;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

/// Tells the engine when a lower-priority file comes or goes.
pub async fn watch_files(claims: Arc<Claims>, core: Handle) {
    let mut known: BTreeMap<PathBuf, Option<bool>> = BTreeMap::new();
    loop {
        if known.is_empty() {
            claims.files.posted().await;
        }
        let mut news = Vec::new();
        for (path, held) in claims.files.take() {
            if held {
                known.insert(path, None);
            } else {
                known.remove(&path);
            }
        }
        let paths: Vec<_> = known.keys().cloned().collect();
        let Ok(found) =
            tokio::task::spawn_blocking(move || paths.iter().map(|path| path.exists()).collect::<Vec<_>>()).await
        else {
            return;
        };
        for ((path, before), exists) in known.iter_mut().zip(found) {
            news.extend((before.replace(exists) != Some(exists)).then(|| (path.clone(), exists)));
        }
        if !news.is_empty() {
            drop(core.call(move |core| {
                for (path, exists) in &news {
                    core.engine.handle_file(path, *exists, Instant::now());
                }
                Ok(())
            }));
        }
        tokio::time::sleep(Duration::from_millis(250)).await;
    }
}

/// Carries out the API's orders, each in a task of its own so that none waits for another kind.
pub async fn take_orders(
    mut orders: tokio::sync::mpsc::Receiver<Order>,
    drain_lock: DrainLock,
    reloader: mpsc::Sender<Message>,
    core: Handle,
    board: Arc<Board>,
) {
    let drain_lock = Arc::new(drain_lock);
    while let Some(order) = orders.recv().await {
        let (drain_lock, core, board) = (drain_lock.clone(), core.clone(), board.clone());
        match order {
            Order::Reload { dry_run, reply } => drop(reloader.send(Message::Reload { dry_run, reply: Some(reply) })),
            Order::Drain { vip, drain, reply } => {
                tokio::spawn(async move { reply.send(drain_lock.set(vip, drain, &board, &core).await) });
            }
            Order::Check { vip, check, reply } => {
                let asked = core.call(move |core| {
                    let runs =
                        core.engine.vip(&vip).into_iter().flat_map(|vip| vip.runs.iter().chain(vip.shadow_runs()));
                    let runs = runs.filter(|run| check.as_ref().is_none_or(|name| **name == *run.check.name));
                    Ok(runs.map(|run| (run.check.name.clone(), core.scheduler.ask(run.id))).collect::<Vec<_>>())
                });
                tokio::spawn(async move {
                    let mut probes = Vec::new();
                    for (name, answer) in asked.await.unwrap_or_default() {
                        probes.extend(answer.await.map(|report| view::Probe::new(name, &report)));
                    }
                    reply.send(probes)
                });
            }
        }
    }
}

/// Keeps systemd's status line current, and feeds its watchdog for as long as `/healthz` would pass.
pub async fn report_to_systemd(board: Arc<Board>) {
    let (mut ticker, mut last) = (Pulse::ticker(), String::new());
    loop {
        ticker.tick().await;
        if board.not_alive().is_empty() {
            systemd::feed_watchdog();
        }
        // This also folds the engine's news into the board when nobody else reads it.
        let line = status_line(&board);
        if line != last {
            systemd::status(&line);
            last = line;
        }
    }
}

fn status_line(board: &Board) -> String {
    let (mut states, mut pending) = ([0; 3], 0);
    board.with_vips(|vips| {
        for vip in vips.values() {
            states[vip.state as usize] += 1;
            pending += usize::from(vip.shadow.is_some());
        }
    });
    let counts = [State::Announced, State::Pessimized, State::Withdrawn]
        .map(|s| format!("{} {}", states[s as usize], s.as_str()));
    let up = board.neighbors.iter().filter(|feed| feed.bgp.borrow().state == SessionState::Established).count();
    let parts = [
        Some(format!("VIPs: {}", counts.join(", "))),
        Some(format!("neighbors: {up} of {} established", board.neighbors.len())),
        lock(&board.drains).node.is_some().then(|| "node drained".into()),
        (pending > 0).then(|| format!("{} pending", text::count(pending, "VIP"))),
        lock(&board.config).file_changed.then(|| "the file is edited and not loaded".into()),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join("; ")
}

/// Passes the XDP program's debug lines to the log.
pub async fn relay_kernel_log(mut logger: EbpfLogger<&'static dyn log::Log>) {
    let mut ticker = Pulse::ticker();
    loop {
        ticker.tick().await;
        logger.flush();
    }
}
