//! The threads that probes run on, and the queues in which they wait when felis cannot keep up.
//!
//! Cheap checks share one thread. Heavy ones have threads of their own, up to one a processor, made
//! as they are needed. Only so many probes are at work at a time. The rest wait in the order in
//! which they came, so all checks slow down alike, and a probe that has begun is soon done.

use std::{
    num::NonZero,
    sync::{Arc, Mutex},
};

use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
};

use super::prober::Weight;
use crate::{clock::Heartbeat, host::threads, sync::lock};

/// Where one check runs.
#[derive(Clone)]
pub struct Lane {
    pub runtime: Handle,
    pub slots: Slots,
}

/// The places among the probes that are at work.
#[derive(Clone)]
pub struct Slots {
    regular: Arc<Semaphore>,
    /// The places for services that have begun to fail, which do not queue behind those that are
    /// well. They are bounded too, or failures would overload a server and so breed more.
    suspects: Arc<Semaphore>,
}

impl Slots {
    fn new(count: usize) -> Self {
        Self {
            regular: Arc::new(Semaphore::new(count)),
            suspects: Arc::new(Semaphore::new(count)),
        }
    }

    pub async fn take(&self, is_suspect: bool) -> Option<OwnedSemaphorePermit> {
        let queue = if is_suspect {
            &self.suspects
        } else {
            &self.regular
        };
        queue.clone().acquire_owned().await.ok()
    }
}

pub struct Lanes {
    light: Lane,
    heavy: Mutex<HeavyLanes>,
    /// The places for probes in helper processes, which all lanes share.
    helper_slots: Slots,
    processors: usize,
}

#[derive(Default)]
struct HeavyLanes {
    lanes: Vec<Lane>,
    /// How many checks have been dealt out.
    dealt: usize,
}

impl Lanes {
    const LIGHT_SLOTS: usize = 64;
    const HEAVY_SLOTS: usize = 4;
    const MAX_HEAVY_LANES: usize = 16;
    /// How many checks a lane gets before another thread is started.
    const CHECKS_PER_LANE: usize = 8;

    pub fn new(light: Handle) -> Self {
        let processors = std::thread::available_parallelism().map_or(1, NonZero::get);
        Self {
            light: Lane {
                runtime: light,
                slots: Slots::new(Self::LIGHT_SLOTS),
            },
            heavy: Mutex::default(),
            helper_slots: Slots::new((4 * processors).clamp(8, 32)),
            processors,
        }
    }

    pub(super) fn assign(&self, weight: Weight) -> Lane {
        match weight {
            Weight::Light => self.light.clone(),
            Weight::Handshake => self.next_heavy(),
            Weight::Helper => Lane {
                slots: self.helper_slots.clone(),
                ..self.next_heavy()
            },
        }
    }

    /// The runtime for a command that is no check, and takes no check's slot.
    pub fn for_commands(&self) -> Handle {
        let first = lock(&self.heavy).lanes.first().cloned();
        first.unwrap_or_else(|| self.next_heavy()).runtime
    }

    /// Starts the first thread for heavy checks, without which they would hold up the cheap ones.
    pub fn reserve_heavy(&self) -> anyhow::Result<()> {
        if lock(&self.heavy).lanes.is_empty() {
            let lane = Lane::heavy()?;
            lock(&self.heavy).lanes.push(lane);
        }
        Ok(())
    }

    fn next_heavy(&self) -> Lane {
        let mut heavy = lock(&self.heavy);
        let count = heavy.lanes.len();
        if count < self.processors.min(Self::MAX_HEAVY_LANES)
            && heavy.dealt >= count * Self::CHECKS_PER_LANE
        {
            match Lane::heavy() {
                Ok(lane) => heavy.lanes.push(lane),
                Err(error) => tracing::warn!("{error:#}; heavy checks make do with fewer"),
            }
        }

        heavy.dealt += 1;
        let turn = heavy.dealt.checked_rem(heavy.lanes.len());
        turn.map_or(&self.light, |turn| &heavy.lanes[turn]).clone()
    }

    fn heavy_runtimes(&self) -> Vec<Handle> {
        lock(&self.heavy)
            .lanes
            .iter()
            .map(|lane| lane.runtime.clone())
            .collect()
    }

    pub fn tasks(&self) -> usize {
        let runtimes = self.heavy_runtimes();
        runtimes
            .iter()
            .chain([&self.light.runtime])
            .map(|runtime| runtime.metrics().num_alive_tasks())
            .sum()
    }

    /// Runs on the light lane, and beats for as long as every other answers.
    pub async fn keep_beating(&self, heartbeat: &Heartbeat) {
        let mut ticker = Heartbeat::ticker();
        loop {
            ticker.tick().await;
            for runtime in self.heavy_runtimes() {
                runtime.spawn(async {}).await.ok();
            }
            heartbeat.beat();
        }
    }
}

impl Lane {
    /// Starts a thread for heavy checks. Each has a runtime to itself, because a stopwatch relies
    /// on its own thread asking the kernel.
    fn heavy() -> anyhow::Result<Self> {
        let thread = threads::ReservedThread::new("felis-heavy")?;
        let runtime = thread.runtime.clone();
        thread.run_async(|_| std::future::pending::<()>());
        Ok(Self {
            runtime,
            slots: Slots::new(Lanes::HEAVY_SLOTS),
        })
    }
}
