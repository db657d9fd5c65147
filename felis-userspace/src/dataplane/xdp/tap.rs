//! Has the filter sample packets for as long as somebody watches, and hands them out.

use std::{
    collections::{HashMap, HashSet},
    os::fd::AsFd,
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use aya::maps::{Map, MapData, RingBuf};
use felis_ebpf::tap::{Controls, RING_BYTES, Sample};
use ipnet::IpNet;
use tokio::sync::mpsc::{self, error::TrySendError};

use super::{
    layout::Layout,
    meter::Meter,
    on_demand::OnDemand,
    root::SharedWords,
    sampled::SampledPacket,
    sys::{self, MapKind},
};
use crate::{clock::Moment, config::Name, host::threads, sync::lock};

const POLL: Duration = Duration::from_millis(10);
const TICK: Duration = Duration::from_millis(100);

/// The samples that are wanted in a tick, from all lanes of all CPUs.
const BUDGET: u64 = 2000;
const MIN_QUOTA: u64 = 8;
const QUEUE: usize = 4096;

/// The most watchers for each purpose, so that those who may only read cannot keep a capture out.
const MAX_WATCHERS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
pub enum Purpose {
    Capture,
    Sources,
}

#[derive(Debug, thiserror::Error)]
#[error("past the limit of 16 watchers at once")]
pub struct TooManyWatchers;

/// Which packets a watcher is shown.
pub struct Subscription {
    pub purpose: Purpose,
    /// The VIPs to watch. `None` is all.
    pub vips: Option<ChosenVips>,
    pub only_dropped: bool,
}

/// The chosen VIPs, by name and by prefix, so that neither a rename nor a new prefix is missed.
#[derive(Default)]
pub struct ChosenVips {
    pub names: HashSet<Name>,
    pub prefixes: HashSet<IpNet>,
}

pub struct Tap {
    root: MapData,
    meter: Arc<Meter>,
    ring: Mutex<OnDemand>,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    watchers: Vec<Watcher>,
    /// The ring and its reader. `Some` for as long as the thread runs.
    session: Option<Session>,
    tick: u64,
}

struct Watcher {
    subscription: Subscription,
    since: u64,
    slots: HashSet<u32>,
    queue: mpsc::Sender<SampledPacket>,
    /// How many samples its queue had no room for.
    skipped: u64,
}

struct Session {
    root: SharedWords,
    ring: RingBuf<MapData>,
    layout: Arc<Layout>,
    /// The VIP of each slot that is watched.
    vips: HashMap<u32, Name>,
    ticked: Instant,
    samples: u64,
}

impl Tap {
    pub(super) fn new(root: MapData, ring: OnDemand, meter: Arc<Meter>) -> Self {
        Self {
            root,
            meter,
            ring: Mutex::new(ring),
            state: Mutex::default(),
        }
    }

    pub fn watchers(&self, purpose: Purpose) -> usize {
        lock(&self.state).count(purpose)
    }

    /// Starts sampling packets, until the result is dropped, or its VIPs are gone. It may block for
    /// some milliseconds.
    pub fn watch(
        self: &Arc<Self>,
        subscription: Subscription,
    ) -> Result<mpsc::Receiver<SampledPacket>> {
        let ring = lock(&self.ring)
            .get_or_create(MapKind::Ring, 0, RING_BYTES)?
            .fd()
            .as_fd()
            .try_clone_to_owned()?;
        let mut state = lock(&self.state);
        ensure!(
            state.count(subscription.purpose) < MAX_WATCHERS,
            TooManyWatchers
        );
        if state.session.is_none() {
            let session = Session {
                root: SharedWords::map(&self.root)?,
                ring: Map::RingBuf(MapData::from_fd(ring)?).try_into()?,
                layout: Arc::default(),
                vips: HashMap::new(),
                ticked: Instant::now(),
                samples: 0,
            };
            let tap = self.clone();
            threads::spawn("felis-tap", move || tap.serve())?;
            state.begin(session);
        }

        let (queue, samples) = mpsc::channel(QUEUE);
        state.watchers.push(Watcher {
            subscription,
            since: Moment::from(Instant::now()).nanoseconds(),
            slots: HashSet::new(),
            queue,
            skipped: 0,
        });
        state.update_watched_slots(self.meter.layout());
        Ok(samples)
    }

    fn serve(&self) {
        threads::lower_priority();
        while lock(&self.state).poll(self.meter.layout()) {
            std::thread::sleep(POLL);
        }
    }
}

impl State {
    fn count(&self, purpose: Purpose) -> usize {
        self.watchers
            .iter()
            .filter(|watcher| watcher.subscription.purpose == purpose)
            .count()
    }

    fn begin(&mut self, session: Session) {
        // The lanes then forget the last session.
        self.tick += 1000;
        session.root.tap().quota.set(BUDGET);
        session.root.tap().tick.set(self.tick);
        self.session = Some(session);
    }

    /// Tells the filter which slots are watched.
    fn update_watched_slots(&mut self, layout: Arc<Layout>) {
        let Some(session) = &mut self.session else {
            return;
        };
        session.vips.clear();
        for watcher in &mut self.watchers {
            watcher.slots.clear();
            for (prefix, slot) in &layout.slots {
                let is_chosen = |chosen: &ChosenVips| {
                    chosen.names.contains(&slot.vip) || chosen.prefixes.contains(prefix)
                };
                if watcher.subscription.vips.as_ref().is_none_or(is_chosen) {
                    watcher.slots.insert(slot.number);
                    session.vips.insert(slot.number, slot.vip.clone());
                }
            }
        }
        self.watchers
            .retain(|watcher| watcher.subscription.vips.is_none() || !watcher.slots.is_empty());
        session.layout = layout;

        let watched = &session.root.tap().watched;
        let mut words = vec![0; watched.len()];
        for slot in session.vips.keys() {
            words[*slot as usize / 64] |= 1 << (slot % 64);
        }
        for (place, word) in watched.iter().zip(words) {
            place.set(word);
        }
    }

    /// Hands out what the ring has, and returns whether anybody still watches.
    fn poll(&mut self, layout: Arc<Layout>) -> bool {
        let Some(session) = &mut self.session else {
            return false;
        };
        session.hand_out(&mut self.watchers);
        if session.ticked.elapsed() >= TICK {
            self.tick += 1;
            session.ticked = Instant::now();
            adjust_quota(session.root.tap(), std::mem::take(&mut session.samples));
            session.root.tap().tick.set(self.tick);
        }

        let before = self.watchers.len();
        self.watchers.retain(|watcher| !watcher.queue.is_closed());
        if self.watchers.is_empty() {
            session.root.tap().tick.set(0);
            self.session = None;
            return false;
        }
        if self.watchers.len() != before || !Arc::ptr_eq(&layout, &session.layout) {
            self.update_watched_slots(layout);
        }
        true
    }
}

impl Session {
    fn hand_out(&mut self, watchers: &mut [Watcher]) {
        // A ring that is filled as fast as it is read must not keep the quota from falling.
        for _ in 0..QUEUE {
            let Some(sample) = self
                .ring
                .next()
                .and_then(|item| sys::value_in::<Sample>(&item))
            else {
                return;
            };
            self.samples += 1;
            let vip = self.vips.get(&sample.slot).cloned();
            if let Some(sampled) = vip.and_then(|vip| SampledPacket::of(&sample, vip)) {
                for watcher in watchers.iter_mut() {
                    watcher.offer(sample.slot, &sampled);
                }
            }
        }
    }
}

impl Watcher {
    fn offer(&mut self, slot: u32, sampled: &SampledPacket) {
        let is_wanted = self.slots.contains(&slot)
            && sampled.at >= self.since
            && (sampled.verdict.is_drop() || !self.subscription.only_dropped);
        if !is_wanted {
            return;
        }
        let sampled = SampledPacket {
            stands_for: sampled.stands_for + std::mem::take(&mut self.skipped),
            ..sampled.clone()
        };
        if let Err(TrySendError::Full(unsent)) = self.queue.try_send(sampled) {
            self.skipped = unsent.stands_for;
        }
    }
}

fn adjust_quota(controls: &Controls, samples: u64) {
    let quota = controls.quota.get();
    if samples > 2 * BUDGET {
        controls.quota.set(MIN_QUOTA.max(quota * BUDGET / samples));
    } else if samples < BUDGET / 2 {
        controls.quota.set(BUDGET.min(quota * 2));
    }
}
