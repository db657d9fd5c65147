//! The old daemon's side, as far as the switch. Whatever fails, it runs on as it was.

use std::{
    collections::BTreeMap,
    io,
    os::fd::AsFd,
    sync::{Arc, Mutex, mpsc},
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};
use rustix::process::{PidfdFlags, getpid, pidfd_open};

use super::{
    format::{FilterState, NodeState, Offer, Refusable, Word},
    switch::Switch,
};
use crate::{
    config::{Config, Locator, Name, ScopedAddress},
    daemon::{
        holding::{Holding, Holdings},
        resources::Resources,
    },
    dataplane::{Interfaces, ManagedAddresses},
    host::{self, Channel, systemd},
    reconcile::{DrainLock, EngineHandle, EngineRequest, Generation, Reconciler},
    routing::{LiveSession, bgp::SavedRib},
    status::{Feeds, StatusStore, TakeOverStage},
    sync::lock,
};

/// Nothing waits for a successor that is preparing.
const PREPARATION: Duration = Duration::from_mins(10);

pub struct Giver {
    pub store: Arc<StatusStore>,
    pub engine: EngineHandle,
    pub reconciler: Arc<Mutex<Reconciler>>,
    pub drain_lock: Arc<DrainLock>,
    pub addresses: Arc<ManagedAddresses>,
    pub address_mark: u32,
    pub pod_start: Option<jiff::Timestamp>,
    pub interfaces: Option<Arc<tokio::sync::Mutex<Interfaces>>>,
    pub resources: Arc<Mutex<Resources>>,
    pub switches: tokio::sync::mpsc::UnboundedSender<Switch>,
}

impl Giver {
    pub(super) fn converse(&self, channel: &Arc<Channel>) -> Result<()> {
        let _services_wait = lock(&self.reconciler).note_offer();
        let offered = self.offer(channel)?;
        // A dry run goes no further.
        expect(channel, &Word::Prepared, Instant::now() + PREPARATION)?;

        let result = self.hand_over(channel, &offered);
        if let Err(error) = &result
            && !self.store.is_replaced()
        {
            let message = format!("a take-over has failed, and nothing has changed: {error:#}");
            tracing::warn!("{message}");
            self.store.events.record("take-over", None, message);
        }
        host::memory::release_unused();
        result
    }

    fn ensure_in_office(&self) -> Result<()> {
        ensure!(!self.store.is_replaced(), "another has just taken over");
        ensure!(!self.store.is_stopping(), "it is stopping");
        Ok(())
    }

    /// Returns the configuration that it has said runs.
    fn offer(&self, channel: &Channel) -> Result<Arc<Config>> {
        // This waits for a reload that is under way.
        let reconciler = lock(&self.reconciler);
        self.ensure_in_office()?;
        let history = &reconciler.history;
        let offer = Offer {
            unit: systemd::unit(),
            started: self.store.started.into(),
            holdings: lock(&self.resources).names(),
            governing: history.origins(&self.store),
            sessions: self.live_sessions(),
            found_routers: self.found_routers(),
            interfaces: self
                .interfaces
                .as_ref()
                .map(|interfaces| interfaces.blocking_lock().save()),
            address_mark: self.address_mark,
            services: history.0.iter().map(Generation::specs).collect(),
            pod_start: self.pod_start,
        };

        let process = pidfd_open(getpid(), PidfdFlags::empty())?;
        let mut fds = vec![process.as_fd()];
        for generation in &history.0 {
            fds.push(
                generation
                    .recording
                    .as_ref()
                    .context("it has no copy of its files")?
                    .as_fd(),
            );
        }
        channel.send(&Refusable::Ok(offer), &fds)?;
        history.running().cloned().context("it has not started")
    }

    fn live_sessions(&self) -> BTreeMap<Name, LiveSession> {
        let sessions = self.store.neighbors().filter_map(|feed| {
            let negotiated = feed.bgp.borrow().negotiated?;
            let session = LiveSession {
                asn: negotiated.asn,
                local_address: negotiated.local_address,
                has_route_refresh: negotiated.capabilities.contains(&("route-refresh", true)),
            };
            Some((feed.neighbor.name.clone(), session))
        });
        sessions.collect()
    }

    fn found_routers(&self) -> BTreeMap<String, ScopedAddress> {
        let locators = self.store.neighbors().map(|feed| &feed.neighbor.address);
        let sought = locators.filter(|locator| !matches!(locator, Locator::Address(_)));
        self.store.network.read(|network| {
            sought
                .filter_map(|locator| Some((locator.to_string(), network.locate(locator)?.clone())))
                .collect()
        })
    }

    fn hand_over(&self, channel: &Arc<Channel>, offered: &Arc<Config>) -> Result<()> {
        let reconciler = lock(&self.reconciler);
        self.ensure_in_office()?;
        ensure!(
            reconciler
                .history
                .running()
                .is_some_and(|running| Arc::ptr_eq(running, offered)),
            "a reload came in between; try again"
        );
        let interfaces = self
            .interfaces
            .as_ref()
            .map(|interfaces| interfaces.blocking_lock());
        let addresses = self.addresses.pause();
        let _drains = self.drain_lock.pause();

        // A withdrawal waits for as long as the engine is paused.
        let prefixes = u32::try_from(offered.prefixes().count())?;
        let deadline =
            Instant::now() + Duration::from_secs(1) + Duration::from_micros(100) * prefixes;
        self.store
            .take_over_stage
            .send_replace(TakeOverStage::HandingOver);
        let result = self.pause_and_switch(channel, interfaces.as_deref(), deadline);
        if !self.store.is_replaced() {
            self.store
                .take_over_stage
                .send_replace(TakeOverStage::Serving);
            return result;
        }

        lock(&self.resources).abandon();
        // From now on the interfaces and the addresses are the successor's to change.
        std::mem::forget((interfaces, addresses));
        Ok(())
    }

    fn pause_and_switch(
        &self,
        channel: &Arc<Channel>,
        interfaces: Option<&Interfaces>,
        deadline: Instant,
    ) -> Result<()> {
        let holdings = Arc::new(self.holdings(interfaces)?);
        let (state, snapshot) = mpsc::channel();
        let (_paused, resume) = mpsc::channel();
        self.engine.send(EngineRequest::Pause { state, resume });
        let snapshot = snapshot
            .recv_timeout(deadline.saturating_duration_since(Instant::now()))
            .context("the engine does not answer")?;

        let wanted = self.store.feeds.routes.wanted().borrow().clone();
        let meter = self.store.feeds.meter.as_ref();
        let state = NodeState {
            engine: snapshot.engine,
            closing: snapshot.closing,
            routes: SavedRib::of(&wanted),
            status: self.store.save(),
            filter: interfaces
                .zip(meter)
                .map(|(interfaces, meter)| FilterState {
                    interfaces: interfaces.save(),
                    slots: meter.slots(),
                    relay: self.store.feeds.relay.as_ref().map(|relay| relay.save()),
                }),
        };
        channel.send(&Refusable::Ok(state), &[])?;

        // On a busy host the successor may miss the moment, and ask for another.
        while !self.store.is_replaced() {
            expect(channel, &Word::Ready, deadline)?;
            self.ensure_in_office()?;
            ensure!(
                Instant::now() < deadline,
                "the successor is too slow to take the sessions"
            );
            let (done, outcome) = mpsc::channel();
            let switch = Switch {
                channel: channel.clone(),
                holdings: holdings.clone(),
                wanted: wanted.clone(),
                done,
            };
            self.switches.send(switch).ok();
            outcome.recv().context("it is stopping")??;
        }
        Ok(())
    }

    /// All but the sessions' sockets, which the routing thread adds.
    fn holdings(&self, interfaces: Option<&Interfaces>) -> Result<Holdings> {
        let resources = lock(&self.resources);
        let mut holdings: Holdings = resources
            .names()
            .into_iter()
            .zip(resources.handles(|_| true)?)
            .collect();
        for (index, link) in interfaces
            .map(Interfaces::links)
            .transpose()?
            .unwrap_or_default()
        {
            holdings.insert(Holding::Link(index), link);
        }
        let Feeds { meter, relay, .. } = &self.store.feeds;
        if let Some(relay) = relay {
            holdings.insert(Holding::Holders, relay.holders_map().try_clone_to_owned()?);
        }
        for (page, map) in meter
            .as_ref()
            .map(|meter| meter.descriptors())
            .transpose()?
            .unwrap_or_default()
        {
            holdings.insert(Holding::of_counters(page), map);
        }
        Ok(holdings)
    }
}

fn expect(channel: &Channel, word: &Word, deadline: Instant) -> Result<()> {
    match channel
        .receive(deadline)
        .and_then(|message| message.body.read::<Word>())
    {
        Ok(said) if said == *word => Ok(()),
        Ok(said) => bail!("the successor said {said:?} out of turn"),
        Err(error) if error.kind() == io::ErrorKind::TimedOut => {
            bail!("the successor took too long")
        }
        Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => {
            bail!("the successor has gone")
        }
        Err(error) => Err(error.into()),
    }
}
