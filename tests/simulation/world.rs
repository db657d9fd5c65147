//! The parts, wired as the daemon wires them, and the invariants.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::{Arc, LazyLock},
    time::{Duration, Instant},
};

use felis::{
    config,
    config::{Config, Context, Name, Route},
    engine::{CheckId, Drain, Drains, Edit, Effect, Engine, Measurements, Outcome, Plan, Report},
    routing::{
        bfd,
        bgp::{Action, Failure, LocalAddresses, Rib, Session, SessionState, Side},
    },
};
use ipnet::IpNet;

use crate::{
    history::{self, File, NAMES, Step},
    oracle::Oracle,
    router::{self, Router},
};

/// A fault to plant in the wiring, to show that an invariant can fail.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Bug {
    CountsResultsTwice,
    NeverOpensTheFilter,
    SendsEverythingAgain,
    LosesWithdrawals,
}

static CONFIG: LazyLock<Config> = LazyLock::new(|| {
    let neighbor = |n| {
        format!(
            "{{ name: r{n}, address: 192.0.2.1{n}, peer_asn: 65000, bfd: {{ enabled: true }} }}"
        )
    };
    let file = format!(
        "{{ schema: v1, router: {{ asn: 65001, router_id: 192.0.2.2 }}, vips: [], bgp: {{ neighbors: [{}, {}] }} }}",
        neighbor(0),
        neighbor(1)
    );
    config::parse(
        "felis.yaml".as_ref(),
        file.as_bytes(),
        Context {
            environment: &|_| None,
            running: None,
            verify: &mut |_| Ok(()),
        },
    )
    .unwrap()
    .config
});

const SIDE: Side = Side::Outgoing;

struct Link {
    session: Session,
    router: Router,
    bytes_at_a_time: usize,
}

pub struct World {
    bug: Option<Bug>,
    now: Instant,
    file: File,
    engine: Engine,
    oracle: Oracle,
    stopped: Vec<(Name, CheckId)>,
    /// The model filter: whether each prefix drops.
    filter: BTreeMap<IpNet, bool>,
    wanted: BTreeMap<IpNet, Arc<Route>>,
    rib: Rib,
    links: [Link; 2],
    /// Ours, and the first router's.
    bfd: [bfd::Session; 2],
    is_cut: bool,
}

fn ensure(holds: bool, complaint: impl FnOnce() -> String) -> Result<(), String> {
    if holds { Ok(()) } else { Err(complaint()) }
}

impl World {
    pub fn new(bug: Option<Bug>) -> Self {
        let now = Instant::now();
        let neighbors = &CONFIG.bgp.neighbors;
        let links = [0, 1].map(|n| {
            let session = Session::new(
                &CONFIG.router,
                &CONFIG.bgp,
                neighbors[n].clone(),
                n as u64,
                now,
            );
            Link {
                session,
                router: Router::default(),
                bytes_at_a_time: 4096,
            }
        });
        let bfd = [NonZeroU32::MIN, NonZeroU32::MAX]
            .map(|discriminator| bfd::Session::new(neighbors[0].bfd.unwrap(), discriminator));
        let (file, oracle, stopped, filter, wanted, rib) = Default::default();
        Self {
            bug,
            now,
            file,
            engine: Engine::new(Drains::default()),
            oracle,
            stopped,
            filter,
            wanted,
            rib,
            links,
            bfd,
            is_cut: false,
        }
    }

    pub fn live(mut self, steps: &[Step]) -> Result<(), String> {
        steps.iter().try_for_each(|step| self.take(step))?;
        for step in [
            Step::Cut(false),
            Step::Throttle {
                router: 0,
                bytes: 4096,
            },
            Step::Throttle {
                router: 1,
                bytes: 4096,
            },
        ] {
            self.take(&step)?;
        }
        let is_quiet = |world: &Self| {
            world
                .links
                .iter()
                .all(|link| link.session.status().state == SessionState::Established)
        };
        for _ in 0..200 {
            self.take(&Step::Wait { milliseconds: 200 })?;
            if is_quiet(&self) {
                break;
            }
        }
        for (link, name) in self.links.iter().zip(["r0", "r1"]) {
            let wanted = self.wanted.iter().filter(|(_, route)| route.is_for(name));
            let wanted = wanted.map(|(prefix, route)| {
                (
                    *prefix,
                    (
                        route.attributes.prepend + 1,
                        !route.attributes.communities.is_empty(),
                    ),
                )
            });
            ensure(link.router.table == wanted.collect(), || {
                format!(
                    "{name} does not hold what the engine wants: {:?}",
                    link.router.table
                )
            })?;
        }
        ensure(is_quiet(&self), || "a session never came back".into())
    }

    fn take(&mut self, step: &Step) -> Result<(), String> {
        match *step {
            Step::Result { nth, passes, late } => self.result(nth, passes, late)?,
            Step::Reload { .. } | Step::Tweak { .. } => {
                self.reload(history::edited(&self.file, step))?
            }
            Step::Drain { vip, withdraw } => {
                let vip = vip.map(|vip| Name::from(NAMES[vip]));
                let drain = withdraw.map(|withdraw| {
                    Drain {
                        withdraw,
                        reason: None,
                        since: jiff::Timestamp::UNIX_EPOCH,
                    }
                    .into()
                });
                self.engine.handle_drain(vip.as_ref(), drain, self.now);
                self.oracle.drains.remove(&vip);
                self.oracle
                    .drains
                    .extend(withdraw.map(|withdraw| (vip, withdraw)));
            }
            Step::Reset { router } => {
                self.links[router]
                    .session
                    .fail(SIDE, Failure::Lost(None), self.now)
            }
            Step::Throttle { router, bytes } => self.links[router].bytes_at_a_time = bytes,
            Step::Cut(is_cut) => self.is_cut = is_cut,
            Step::Wait { milliseconds } => {
                self.now += Duration::from_millis(milliseconds);
                self.engine.handle_timeout(self.now);
            }
        }
        let stopped = self.carry_out()?;
        self.compare(stopped)?;
        self.exchange_bfd();
        (0..self.links.len()).try_for_each(|link| self.exchange_bgp(link))
    }

    fn result(&mut self, nth: usize, passes: bool, late: bool) -> Result<(), String> {
        let running: Vec<_> = self
            .oracle
            .running
            .iter()
            .map(|(id, run)| (run.vip.clone(), *id))
            .collect();
        let checks = if late { &self.stopped } else { &running };
        let Some((vip, id)) = checks.iter().cycle().nth(nth) else {
            return Ok(());
        };
        let outcome = if passes { Outcome::Pass } else { Outcome::Fail };
        for _ in 0..=usize::from(passes && self.bug == Some(Bug::CountsResultsTwice)) {
            self.engine.handle_report(
                vip,
                *id,
                Report {
                    outcome,
                    detail: "".into(),
                    took: Duration::ZERO,
                    measurements: Measurements::default(),
                },
                self.now,
            );
        }
        self.oracle.result(*id, passes);
        ensure(!late || self.engine.take_effects().is_empty(), || {
            "a late result had an effect".into()
        })
    }

    fn reload(&mut self, file: File) -> Result<(), String> {
        let vips = history::vips(&file);
        let plan = Plan::between(
            &history::vips(&std::mem::replace(&mut self.file, file)),
            &vips,
        );
        for edit in plan.releases().into_iter() {
            self.engine.handle_edit(edit, self.now);
        }
        let stopped = self.carry_out()?;
        self.forget(stopped);
        let prefixes = vips.values().flat_map(|vip| {
            vip.prefixes
                .iter()
                .map(|prefix| (*prefix, vip.policy.drop_after.is_some()))
        });
        self.filter = prefixes
            .map(|(prefix, closed)| (prefix, *self.filter.get(&prefix).unwrap_or(&closed)))
            .collect();
        ensure(
            self.wanted
                .keys()
                .all(|prefix| self.filter.contains_key(prefix)),
            || "a prefix left the filter before its route".into(),
        )?;
        for vip in plan.definitions() {
            self.engine.handle_edit(Edit::Put(vip.clone()), self.now);
        }
        self.oracle.reload(&vips);
        Ok(())
    }

    /// Returns the checks that were stopped.
    fn carry_out(&mut self) -> Result<Vec<CheckId>, String> {
        let mut stopped = Vec::new();
        let mut changed = Vec::new();
        for output in self.engine.take_effects() {
            match output {
                Effect::Open(_) if self.bug == Some(Bug::NeverOpensTheFilter) => {}
                Effect::Open(prefix) => {
                    self.filter.insert(prefix, false);
                }
                Effect::Close(prefix) => {
                    self.filter.insert(prefix, true);
                }
                Effect::Route(prefix, route) => {
                    ensure(!changed.contains(&prefix), || {
                        format!("{prefix} flapped within one step")
                    })?;
                    changed.push(prefix);
                    self.route(prefix, route);
                }
                Effect::Start { id, vip, check } => self.oracle.start(id, vip, check, self.now),
                Effect::Stop(id) => stopped.push(id),
                _ => {}
            }
            let dropped = self
                .wanted
                .keys()
                .find(|prefix| self.filter.get(prefix) != Some(&false));
            ensure(dropped.is_none(), || {
                format!("{dropped:?} is dropped while it is wanted announced")
            })?;
        }
        Ok(stopped)
    }

    fn route(&mut self, prefix: IpNet, route: Option<Arc<Route>>) {
        self.wanted.remove(&prefix);
        self.wanted
            .extend(route.clone().map(|route| (prefix, route)));
        if route.is_some() || self.bug != Some(Bug::LosesWithdrawals) {
            self.rib.set(prefix, route);
            for link in &mut self.links {
                link.session.reconsider(prefix, &self.rib);
            }
        }
    }

    fn forget(&mut self, stopped: Vec<CheckId>) {
        self.stopped.extend(
            stopped
                .into_iter()
                .filter_map(|id| Some((self.oracle.running.remove(&id)?.vip, id))),
        );
    }

    fn compare(&mut self, stopped: Vec<CheckId>) -> Result<(), String> {
        let (expected, checks) = self.oracle.conclude(self.now);
        self.forget(stopped);
        for (prefix, (route, drops)) in &expected {
            let found = self.wanted.get(prefix);
            ensure(found.is_none() || found == route.as_ref(), || {
                format!("{prefix} has a route that it has not earned")
            })?;
            ensure(found == route.as_ref(), || {
                format!("{prefix} lacks the route that it should have")
            })?;
            ensure(self.filter.get(prefix) == Some(drops), || {
                format!("{prefix} should have dropping {drops}")
            })?;
        }
        ensure(self.oracle.running.len() == checks, || {
            format!("{checks} checks should run; one has not earned its place, or lost it")
        })?;
        ensure(
            self.engine.poll_timeout().is_none_or(|at| at > self.now),
            || "the engine has an overdue timer".into(),
        )
    }

    fn exchange_bfd(&mut self) {
        for (from, to) in [(1, 0), (0, 1), (1, 0)] {
            let mut changes = Vec::new();
            while let Some(packet) = self.bfd[from].poll_transmit(self.now) {
                let arrived = bfd::Packet::decode(&packet.encode()).filter(|_| !self.is_cut);
                changes.extend(arrived.and_then(|packet| self.bfd[to].receive(&packet, self.now)));
            }
            changes.extend(self.bfd[to].handle_timeout(self.now));
            if to == 0
                && changes
                    .iter()
                    .any(|change| matches!(change, bfd::Change::Failed(_)))
            {
                self.links[0].session.bfd_down(self.now);
            }
        }
    }

    fn exchange_bgp(&mut self, link: usize) -> Result<(), String> {
        let Link {
            session,
            router,
            bytes_at_a_time,
        } = &mut self.links[link];
        let now = self.now;
        let rib = &self.rib;
        session.handle_timeout(now);
        while let Some(action) = session.poll_action() {
            match action {
                Action::Dial => {
                    let ipv4 = Some(CONFIG.router.id);
                    let ipv6 = Some([0x2001, 0xdb8, 0, 0, 0, 0, 0, 2].into());
                    router.connected = session.connected(
                        SIDE,
                        LocalAddresses {
                            local: CONFIG.router.id.into(),
                            ipv4,
                            ipv4_is_configured: false,
                            ipv6,
                        },
                        now,
                    );
                    session.receive(SIDE, &router::open(), rib, now);
                }
                Action::Close(..) => *router = Router::default(),
                _ => {}
            }
        }
        if router.connected {
            session.receive(SIDE, &router::message(4, &[]), rib, now);
        }
        if self.bug == Some(Bug::SendsEverythingAgain) {
            session.receive(SIDE, &router::message(5, &[0, 1, 0, 1]), rib, now);
        }
        for _ in 0..4 {
            let waiting = session.transmit(SIDE, rib, now);
            let count = waiting.len().min(*bytes_at_a_time);
            router.receive(&waiting[..count])?;
            session.written(SIDE, count);
        }
        Ok(())
    }
}
