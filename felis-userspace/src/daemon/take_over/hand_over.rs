//! The old daemon's side, as far as the switch. Whatever fails, it runs on as it was.

use std::{
    collections::BTreeMap,
    io,
    os::fd::AsFd,
    sync::{Arc, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::{
    format::{HandoverMessage, NodeState, Offer, Refusable},
    switch::Switch,
};
use crate::{
    config::{Config, Locator, ScopedAddress},
    daemon::{fd_name, shared::Daemon},
    dataplane::Interfaces,
    host::{self, Channel, systemd},
    lifecycle::Phase,
    reconcile::{EngineRequest, SavedBlocks},
    routing::bgp::SavedRib,
    status::view::EventKind,
    sync::lock,
};

/// How long a successor may prepare. It can be long, since only changed Services wait meanwhile.
const PREPARATION_TIMEOUT: Duration = Duration::from_mins(10);
const MAX_SERVICES_DELAY: Duration = Duration::from_secs(15);

/// The conversation with one successor.
pub struct HandOver {
    pub daemon: Arc<Daemon>,
    pub switches: tokio::sync::mpsc::UnboundedSender<Switch>,
    pub channel: Arc<Channel>,
}

impl HandOver {
    pub fn run(&self) -> Result<()> {
        let mut services_wait = Some(self.daemon.services_gate.read());
        let offered = self.offer()?;
        if !self.channel.wait(Instant::now() + MAX_SERVICES_DELAY) {
            services_wait.take();
        }
        // A dry run goes no further.
        expect(
            &self.channel,
            &HandoverMessage::Prepared,
            Instant::now() + PREPARATION_TIMEOUT,
        )?;

        let result = self.hand_over(&offered);
        if let Err(error) = &result
            && !self.daemon.node.lifecycle.is_replaced()
        {
            let message = format!("a take-over has failed, and nothing has changed: {error:#}");
            tracing::warn!("{message}");
            self.daemon
                .status
                .events
                .record(EventKind::TakeOver, None, message);
        }
        host::memory::release_unused();
        result
    }

    fn ensure_serving(&self) -> Result<()> {
        match self.daemon.node.lifecycle.phase() {
            Phase::Running | Phase::HandingOver => Ok(()),
            Phase::Stopping => bail!("it is stopping"),
            Phase::Replaced => bail!("another has just taken over"),
        }
    }

    /// Returns the configuration that the offer says runs.
    fn offer(&self) -> Result<Arc<Config>> {
        let daemon = &self.daemon;
        // This waits for a reload that is under way.
        let reconciler = lock(&daemon.reconciler);
        self.ensure_serving()?;
        let (history, vips) = (&reconciler.history, &daemon.node.engine.vips);
        let interfaces = daemon
            .filter
            .as_ref()
            .and_then(|filter| filter.pause().as_ref().map(Interfaces::save));
        let offer = Offer {
            unit: systemd::unit(),
            started: daemon.status.started.into(),
            fds: lock(&daemon.resources).names(),
            governing: history.origins(vips),
            sessions: daemon.neighbors.live_sessions(),
            found_routers: self.found_routers(),
            interfaces,
            address_mark: daemon.node.addresses.mark,
            services: history.save_services(vips),
            pod_start: daemon.pod_start,
            site_nodes: daemon
                .node
                .network
                .read(|network| network.site.nodes.clone()),
        };

        let process = pidfd_open(getpid(), PidfdFlags::empty())?;
        let mut fds = vec![process.as_fd()];
        for generation in &history.0 {
            let recording = generation.recording.as_ref();
            fds.push(recording.context("it has no copy of its files")?.as_fd());
        }
        self.channel.send(&Refusable::Ok(offer), &fds)?;
        history.running().cloned().context("it has not started")
    }

    fn found_routers(&self) -> BTreeMap<String, ScopedAddress> {
        let locators = self
            .daemon
            .neighbors
            .all()
            .iter()
            .map(|feed| &feed.neighbor.address);
        let sought = locators.filter(|locator| !matches!(locator, Locator::Address(_)));
        self.daemon.node.network.read(|network| {
            sought
                .filter_map(|locator| Some((locator.to_string(), network.locate(locator)?.clone())))
                .collect()
        })
    }

    fn hand_over(&self, offered: &Arc<Config>) -> Result<()> {
        let (daemon, node) = (&self.daemon, &self.daemon.node);
        let reconciler = lock(&daemon.reconciler);
        self.ensure_serving()?;
        let running = reconciler.history.running();
        ensure!(
            running.is_some_and(|running| Arc::ptr_eq(running, offered)),
            "a reload came in between; try again"
        );
        let mut interfaces = daemon.filter.as_ref().map(|filter| filter.pause());
        let mut addresses = node.addresses.pause();
        let _drains = node.drains.pause();
        let (blocks, _blocks_guard) = node.blocks.save()?;

        // A withdrawal waits for as long as the engine is paused.
        let prefixes = u32::try_from(offered.prefixes().count())?;
        let sources = u32::try_from(node.blocks.current().len())?;
        let deadline = Instant::now()
            + Duration::from_secs(1)
            + Duration::from_micros(100) * prefixes
            + Duration::from_micros(20) * sources;
        node.lifecycle.enter(Phase::HandingOver);
        let result = self.pause_and_switch(
            interfaces.as_deref().and_then(Option::as_ref),
            blocks,
            deadline,
        );
        node.lifecycle.enter(Phase::Running);
        if !node.lifecycle.is_replaced() {
            return result;
        }

        // All of this is the successor's to change from now on.
        lock(&daemon.resources).abandon();
        if let Some(interfaces) = interfaces.as_deref_mut().and_then(Option::take) {
            interfaces.abandon();
        }
        addresses.take();
        Ok(())
    }

    fn pause_and_switch(
        &self,
        interfaces: Option<&Interfaces>,
        blocks: SavedBlocks,
        deadline: Instant,
    ) -> Result<()> {
        let daemon = &self.daemon;
        let (state, snapshot) = mpsc::channel();
        let (_paused, resume) = mpsc::channel();
        daemon
            .node
            .engine
            .send(EngineRequest::Pause { state, resume });
        let snapshot = snapshot
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .context("the engine does not answer")?;

        let mut fds = lock(&daemon.resources).duplicate()?;
        let mut saved_filter = None;
        if let Some((filter, interfaces)) = daemon.filter.as_ref().zip(interfaces) {
            let (saved, filter_fds) = filter.save(interfaces)?;
            fds.extend(fd_name::name_filter_fds(filter_fds));
            saved_filter = Some(saved);
        }
        let fds = Arc::new(fds);
        let wanted = daemon.routes.wanted().borrow().clone();
        let state = NodeState {
            engine: snapshot.engine,
            closing: snapshot.closing,
            routes: SavedRib::of(&wanted),
            status: daemon.status.save(),
            filter: saved_filter,
            blocks: Some(blocks),
        };
        self.channel.send(&Refusable::Ok(state), &[])?;

        // On a busy host the successor may miss the moment, and ask for another.
        while !daemon.node.lifecycle.is_replaced() {
            expect(&self.channel, &HandoverMessage::Ready, deadline)?;
            self.ensure_serving()?;
            ensure!(
                Instant::now() < deadline,
                "the successor is too slow to take the sessions"
            );
            let (done, outcome) = mpsc::channel();
            let switch = Switch {
                channel: self.channel.clone(),
                fds: fds.clone(),
                wanted: wanted.clone(),
                done,
            };
            self.switches.send(switch).ok();
            outcome.recv().context("it is stopping")??;
        }
        Ok(())
    }
}

fn expect(channel: &Channel, expected: &HandoverMessage, deadline: Instant) -> Result<()> {
    match channel
        .receive(deadline)
        .and_then(|message| message.body.read::<HandoverMessage>())
    {
        Ok(said) if said == *expected => Ok(()),
        Ok(_) => bail!("the successor sent a message out of turn"),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            bail!("the successor took too long")
        }
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            bail!("the successor has gone")
        }
        Err(error) => Err(error.into()),
    }
}
