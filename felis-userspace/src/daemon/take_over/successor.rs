//! The new daemon's side, as far as the commit. Whatever fails, nothing has changed.

use std::{collections::HashSet, sync::Arc, time::Instant};

use anyhow::{Context, Result, bail, ensure};

use super::{
    format::{HandoverMessage, NodeState, Offer, RoutingState},
    predecessor::Predecessor,
};
use crate::{
    config::Config,
    daemon::{
        baseline::UpgradeBaseline,
        engine_thread::InheritedEngine,
        fd_name::{self, NamedFds},
        routing_thread::RoutingThread,
        shared::Daemon,
        signals::Signals,
    },
    dataplane::{FilterFds, SavedFilter},
    engine::{Command, Drains},
    host::{
        descriptors::{self, FdTransfer},
        memory, privileges, systemd,
    },
    probe::ProbeBuilder,
    reconcile::{History, InheritedHistory, Plan, StagedDrains},
    routing::{NeighborChange, bgp::Rib},
    source::Recording,
    status::SavedStatus,
    sync::lock,
};

/// Descriptors for the listeners' handles and the first probes.
const SPARE_DESCRIPTORS: usize = 64;

pub struct Successor {
    predecessor: Predecessor,
    inherited: InheritedHistory,
    wanted: Arc<Config>,
    neighbor_changes: Vec<NeighborChange>,
    began: Instant,
}

/// What the successor has after the commit, beside the sessions and the `Resources`.
pub struct InheritedState {
    pub engine: InheritedEngine,
    pub status: SavedStatus,
    /// What a pod must match to be Ready. `None` outside a pod.
    pub baseline: Option<UpgradeBaseline>,
    pub remainder: TakeOverRemainder,
}

/// The part of a take-over that the reconciler's first run carries out and reports.
pub struct TakeOverRemainder {
    pub predecessor: Predecessor,
    pub began: Instant,
    pub generation: u64,
    pub neighbor_changes: Vec<NeighborChange>,
    /// The drains, under the predecessor's names of the VIPs.
    pub drains: Drains,
    pub staged_drains: StagedDrains,
    pub filter: Option<(SavedFilter, FilterFds)>,
}

impl Successor {
    /// Learns what runs, and becomes its user: its sockets share a port only with that user's.
    pub fn begin(
        predecessor: Predecessor,
        wanted: &Arc<Config>,
        recording: &Recording,
    ) -> Result<Self> {
        let began = Instant::now();
        let offer = &predecessor.offer;
        if let Some(unit) = &offer.unit
            && offer.unit != systemd::unit()
        {
            bail!("{unit} runs felis, and would stop with it; use `felis restart`");
        }
        let credentials = predecessor.credentials;
        privileges::become_user(credentials.uid().into(), credentials.gid().into())?;
        // Now too, so that a lack of memory is an error with a cause rather than an abort.
        ensure_memory(wanted)?;

        let inherited = InheritedHistory::restore(
            &predecessor.recordings,
            &offer.services,
            &offer.governing,
            wanted,
            recording,
        )?;
        Ok(Self {
            neighbor_changes: NeighborChange::of_each(&inherited.running, wanted, &offer.sessions),
            predecessor,
            inherited,
            wanted: wanted.clone(),
            began,
        })
    }

    pub fn offer(&self) -> &Offer {
        &self.predecessor.offer
    }

    pub fn history(&self) -> History {
        self.inherited.history.clone()
    }

    /// Has the predecessor pause, restores its state, and commits. `plan` leads from what it runs to
    /// what this daemon is to run.
    pub fn take_over(
        self,
        daemon: &Daemon,
        plan: &Plan,
        routing: &mut RoutingThread,
        signals: &Signals,
    ) -> Result<InheritedState> {
        let (node, running) = (&daemon.node, &self.inherited.running);
        let (builder, check_count) = self.verify_running_checks()?;
        if builder.has_seen_heavy {
            node.lanes.reserve_heavy()?;
        }
        // Growing the table is slow, so do it while nothing waits.
        ensure_descriptors(self.offer().fds.len() + 4 * running.bgp.neighbors.len())?;
        // No VIP's address may become a next hop, even for a moment.
        let prefixes = self.wanted.prefixes().chain(running.prefixes());
        node.network.set_vips(prefixes, running.pool_prefixes());

        self.predecessor.send(&HandoverMessage::Prepared);
        let (state, _): (NodeState, _) = self.predecessor.receive()?;
        let drains = state.engine.drains.clone();
        let staged_drains = node.drains.stage_inherited(drains.clone(), plan)?;
        let mut engine = state.engine.restore(&self.inherited.definitions())?;
        if self.wanted.kubernetes.is_none() && engine.cluster().cordon.is_some() {
            // Without `kubernetes`, nothing would ever lift the cordon.
            engine.handle(Command::Cordon(None), Instant::now());
        }
        if let Some(blocks) = state.blocks {
            node.blocks.restore(blocks)?;
        }
        let rib = state.routes.restore()?;
        ensure_memory(&self.wanted)?;

        let baseline = daemon.pod_start.map(|_| {
            let (configs, sessions) = ([&**running, &*self.wanted], &self.offer().sessions);
            UpgradeBaseline::new(configs, &self.neighbor_changes, sessions, engine.vips())
        });

        let mut fds = self.commit(daemon, routing, &rib, signals)?;
        lock(&daemon.resources).inherit(&mut fds);
        daemon.routes.publish(&rib);
        Ok(InheritedState {
            engine: InheritedEngine {
                engine,
                rib,
                closing: state.closing,
                builder,
                check_count,
            },
            remainder: TakeOverRemainder {
                predecessor: self.predecessor,
                began: self.began,
                generation: state.status.generation(),
                neighbor_changes: self.neighbor_changes,
                drains,
                staged_drains,
                filter: state
                    .filter
                    .map(|saved| (saved, fd_name::into_filter_fds(fds))),
            },
            status: state.status,
            baseline,
        })
    }

    /// Returns a builder for the checks that run now, and their number. A file's check that cannot
    /// be built is on its way out, or reading the file would have failed; it fails until it goes.
    fn verify_running_checks(&self) -> Result<(ProbeBuilder, usize)> {
        let mut builder = ProbeBuilder::default();
        let mut seen = HashSet::new();
        let definitions = self.inherited.definitions();
        for (name, vip) in definitions.latest.iter().chain(definitions.governing) {
            for check in &vip.checks {
                if check.has_own_probe()
                    && seen.insert(Arc::as_ptr(check))
                    && let Err(error) = builder.verify(check)
                    && vip.is_service
                {
                    bail!("VIP {name}: {error}");
                }
            }
        }
        Ok((builder, seen.len()))
    }

    /// Asks for the descriptors until it has them, and gives the sessions theirs.
    fn commit(
        &self,
        daemon: &Daemon,
        routing: &mut RoutingThread,
        rib: &Rib,
        signals: &Signals,
    ) -> Result<NamedFds> {
        loop {
            self.predecessor.send(&HandoverMessage::Ready);
            let (state, mut transfer): (RoutingState, _) = self.predecessor.receive()?;
            let transfer = FdTransfer::from(transfer.pop().context("the state is not whole")?);
            let closing =
                routing
                    .bgp
                    .restore(&state.bgp, &self.wanted.bgp, &self.neighbor_changes, rib)?;
            lock(&daemon.resources).ensure_none_is_missing(&state.fds)?;
            ensure_descriptors(state.fds.len())?;
            ensure!(
                !signals.has_been_told_to_stop(),
                "stopped before taking over; nothing has changed"
            );

            // The commit point: one system call, after which the predecessor has nothing.
            let Some(fds) = transfer.claim()? else {
                continue;
            };
            self.predecessor.send(&HandoverMessage::Taken);
            let mut fds: NamedFds = state.fds.into_iter().zip(fds).collect();
            routing.adopt(&self.neighbor_changes, closing, &state.bfd, &mut fds);
            return Ok(fds);
        }
    }
}

fn ensure_descriptors(count: usize) -> Result<()> {
    descriptors::make_room(count + SPARE_DESCRIPTORS).context("too few descriptors are left")
}

/// Fails without room for what follows the commit, since running out of memory aborts the process.
fn ensure_memory(config: &Config) -> Result<()> {
    // glibc maps twice a heap's 64 MiB to align it.
    const NEW_HEAP: usize = 128 << 20;
    const PER_PREFIX: usize = 8 << 10;
    let bytes = NEW_HEAP + PER_PREFIX * config.prefixes().count();
    memory::ensure_room(bytes).with_context(|| {
        format!(
            "a take-over needs room for {} MiB more of address space; nothing has changed",
            bytes >> 20
        )
    })
}
