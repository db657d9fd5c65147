//! The new daemon's side, as far as the switch. Whatever fails, nothing has changed.

use std::{
    collections::{BTreeMap, BTreeSet, HashSet},
    os::fd::OwnedFd,
    sync::Arc,
    time::Instant,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ipnet::IpNet;

use super::{
    format::{FilterState, NodeState, RoutingState, Word},
    predecessor::Predecessor,
};
use crate::{
    config::{Config, Vips},
    daemon::{
        holding::{Holding, Holdings},
        routing_thread::RoutingThread,
        signals::Signals,
    },
    dataplane::{
        SavedInterfaces,
        xdp::{PageId, SavedRelay},
    },
    engine::{Definitions, Drains, Engine},
    host::{
        descriptors::{self, Escrow},
        privileges, systemd,
    },
    probe::{Probe, ProbeBuilder},
    reconcile::{Generation, History, WantedServices},
    routing::{Fate, bgp::Rib},
    source::Recording,
    status::SavedStatus,
};

pub struct Succession {
    pub predecessor: Predecessor,
    pub history: History,
    pub fates: Vec<Fate>,
    pub began: Instant,
    running: Arc<Config>,
    wanted: Arc<Config>,
    governing: Vips,
}

/// What the successor has after the switch, beside the sessions.
pub struct Estate {
    pub engine: Engine,
    pub drains: Drains,
    pub probes: Vec<Probe>,
    pub closing: BTreeSet<IpNet>,
    pub rib: Rib,
    pub status: SavedStatus,
    pub filter: Option<FilterEstate>,
    pub holdings: Holdings,
}

pub struct FilterEstate {
    pub interfaces: SavedInterfaces,
    pub links: BTreeMap<u32, OwnedFd>,
    pub counters: BTreeMap<PageId, OwnedFd>,
    pub slots: Vec<(IpNet, u32)>,
    pub relay: Option<SavedRelay>,
    pub holders: Option<OwnedFd>,
}

impl Succession {
    /// Learns what runs, and becomes its user: its sockets share a port only with that user's.
    pub fn begin(
        predecessor: Predecessor,
        wanted: &Arc<Config>,
        recording: &Recording,
    ) -> Result<Self> {
        let began = Instant::now();
        let offer = &predecessor.offer;
        if let Some(unit) = offer
            .unit
            .as_ref()
            .filter(|_| offer.unit != systemd::unit())
        {
            bail!("{unit} runs felis, and would stop with it; use `felis restart`");
        }
        let credentials = predecessor.credentials;
        privileges::become_user(credentials.uid().into(), credentials.gid().into())?;

        let mut history = History::default();
        for (position, file) in predecessor.recordings.iter().enumerate() {
            let past: Recording = file.read()?;
            let config =
                if past == *recording {
                    wanted.clone()
                } else {
                    // It is not the operator's file that is wrong, so this is no `InvalidConfig`.
                    let config = past.replay(Some(wanted));
                    Arc::new(config.map_err(|error| {
                        anyhow!("cannot read the configuration that runs: {error}")
                    })?)
                };
            let specs = offer.services.get(position).cloned().unwrap_or_default();
            let generation = Generation::of_file(config, Some(file.clone()));
            let merged = WantedServices::new(specs).merge_with(
                &generation,
                history.0.last(),
                usize::MAX,
                &mut |_| Ok(()),
            );
            if let Some(refusal) = merged.refusals.first() {
                bail!("cannot read the configuration that runs: {refusal}");
            }
            history.0.push(merged.generation);
        }

        let mut governing = Vips::new();
        for (name, origin) in &offer.governing {
            let past = history.0.get(origin.generation);
            let definition = past.and_then(|past| past.config.vips.get(&origin.name));
            governing.insert(
                name.clone(),
                definition.context("a definition is missing")?.clone(),
            );
        }
        let running = history.running().context("the offer is not whole")?.clone();
        Ok(Self {
            fates: Fate::of_each(&running, wanted, &offer.sessions),
            began,
            predecessor,
            history,
            running,
            wanted: wanted.clone(),
            governing,
        })
    }

    /// For the checks that run now. One that is on its way out may no longer be possible to build,
    /// and then keeps its last verdict until it goes.
    fn build_probes(&self, builder: &mut ProbeBuilder) -> Result<Vec<Probe>> {
        let mut probes = Vec::new();
        let mut built = HashSet::new();
        for (name, vip) in self.running.vips.iter().chain(&self.governing) {
            for check in vip
                .checks
                .iter()
                .filter(|check| built.insert(Arc::as_ptr(check)))
            {
                let stays = || {
                    vip.is_service
                        || self
                            .wanted
                            .vips
                            .get(name)
                            .is_some_and(|vip| vip.checks.contains(check))
                };
                match builder.build(check) {
                    Ok(probe) => probes.extend(probe),
                    Err(error) if stays() => bail!("VIP {name}: {error}"),
                    Err(_) => {}
                }
            }
        }
        Ok(probes)
    }

    /// The last step that can fail. Afterwards nobody attends to the sessions until `routing` runs.
    pub fn take(
        &self,
        routing: &mut RoutingThread,
        builder: &mut ProbeBuilder,
        signals: &Signals,
    ) -> Result<Estate> {
        const OTHER_DESCRIPTORS: usize = 64;
        let probes = self.build_probes(builder)?;
        descriptors::make_room(4 * self.running.bgp.neighbors.len() + OTHER_DESCRIPTORS)
            .context("too few descriptors are left")?;

        self.predecessor.say(&Word::Prepared);
        let (state, _): (NodeState, _) = self.predecessor.receive()?;
        let drains = state.engine.drains.clone();
        let definitions = Definitions {
            latest: &self.running.vips,
            governing: &self.governing,
        };
        let engine = state.engine.restore(&definitions)?;
        let rib = state.routes.restore()?;

        let mut holdings = self.take_sessions(routing, &rib, signals)?;
        let filter = state
            .filter
            .map(|filter| FilterEstate::of(filter, &mut holdings));
        Ok(Estate {
            engine,
            drains,
            probes,
            closing: state.closing,
            rib,
            status: state.status,
            filter,
            holdings,
        })
    }

    fn take_sessions(
        &self,
        routing: &mut RoutingThread,
        rib: &Rib,
        signals: &Signals,
    ) -> Result<Holdings> {
        loop {
            self.predecessor.say(&Word::Ready);
            let (state, mut fds): (RoutingState, _) = self.predecessor.receive()?;
            let escrow = Escrow::from(fds.pop().context("the state is not whole")?);
            let farewells = routing
                .bgp
                .restore(&state.bgp, &self.wanted.bgp, &self.fates, rib)?;

            ensure!(
                !signals.has_been_told_to_stop(),
                "stopped before taking over; nothing has changed"
            );
            let Some(descriptors) = escrow.claim()? else {
                continue;
            };
            self.predecessor.say(&Word::Taken);

            let mut holdings: Holdings = state.holdings.into_iter().zip(descriptors).collect();
            routing.adopt(&self.fates, farewells, &state.bfd, &mut holdings);
            return Ok(holdings);
        }
    }
}

impl FilterEstate {
    fn of(state: FilterState, holdings: &mut Holdings) -> Self {
        let mut links = BTreeMap::new();
        let mut counters = BTreeMap::new();
        for (holding, descriptor) in std::mem::take(holdings) {
            match holding {
                Holding::Link(index) => {
                    links.insert(index, descriptor);
                }
                _ if let Some(page) = holding.counter_page() => {
                    counters.insert(page, descriptor);
                }
                other => {
                    holdings.insert(other, descriptor);
                }
            }
        }
        Self {
            slots: state.slots,
            interfaces: state.interfaces,
            links,
            counters,
            relay: state.relay,
            holders: holdings.remove(&Holding::Holders),
        }
    }
}
