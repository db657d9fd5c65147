//! A timeout that counts only the service's time.
//!
//! On a busy host, felis may read a reply long after it came. So time counts only while felis is
//! known to be waiting: it looks at growing intervals, and charges a span if it then sees that
//! nothing has come, or if something comes and felis is there on time. Its own work, and its waits
//! for a processor, are free.

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex},
    task::{Context, Poll, Wake, Waker},
    time::{Duration, Instant},
};

use tokio::{sync::OwnedSemaphorePermit, task::yield_now, time::sleep_until};

use super::error::ProbeError;
use crate::{host::threads, sync::lock};

const FIRST_LOOK: Duration = Duration::from_millis(2);
/// How late a timer may be on an idle host.
const SLACK: Duration = Duration::from_millis(2);
/// How long felis's own part of a probe may take, such as reading a file that hangs.
const OWN_WORK_TIMEOUT: Duration = Duration::from_secs(10);

/// How many steps of felis's own work are free. A server that causes more is flooding, and is
/// charged for it.
const FREE_STEPS: u32 = 256;

pub enum Expiry {
    /// The service has had all its time.
    Timeout,
    /// felis's own part has taken too long.
    Starved,
}

#[derive(Clone)]
pub struct Stopwatch(Arc<Shared>);

struct Shared {
    limit: Duration,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    charged: Duration,
    pauses: u32,
    /// The longest that felis has been late at once.
    longest_delay: Duration,
    /// A place among the probes that are at work. A probe that is only waiting gives it up.
    slot: Option<OwnedSemaphorePermit>,
    /// How much waiting may be charged before the slot is given up.
    slot_timeout: Duration,
    woken_at: Option<Instant>,
    task: Option<Waker>,
}

impl Wake for Shared {
    fn wake(self: Arc<Self>) {
        let mut state = lock(&self.state);
        state.woken_at.get_or_insert_with(Instant::now);
        let task = state.task.take();
        drop(state);
        if let Some(task) = task {
            task.wake();
        }
    }
}

impl Stopwatch {
    pub fn new(limit: Duration, slot: Option<OwnedSemaphorePermit>) -> Self {
        let state = Mutex::new(State {
            slot,
            ..State::default()
        });
        Self(Arc::new(Shared { limit, state }))
    }

    pub fn time_left(&self) -> Duration {
        self.0.limit.saturating_sub(lock(&self.0.state).charged)
    }

    pub fn longest_delay(&self) -> Duration {
        lock(&self.0.state).longest_delay
    }

    pub fn give_up_slot(&self) {
        lock(&self.0.state).slot = None;
    }

    /// Keeps the slot for a while, for a service on this host. Its work takes this host's
    /// processors too, and otherwise felis could itself bring the service more than it can answer
    /// in time.
    pub fn keep_slot_while_waiting(&self) {
        lock(&self.0.state).slot_timeout = self.0.limit.min(Duration::from_millis(100));
    }

    /// Runs `work` without charging its time: felis's own work, or what keeps its own time.
    pub async fn excluding<T>(&self, work: impl Future<Output = T>) -> T {
        struct Pause<'a>(&'a Shared);
        impl Drop for Pause<'_> {
            fn drop(&mut self) {
                lock(&self.0.state).pauses -= 1;
            }
        }

        lock(&self.0.state).pauses += 1;
        let _pause = Pause(&self.0);
        work.await
    }

    /// Does work of felis's own that may block, in time that is not the service's.
    pub async fn run_blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce() -> Result<T, ProbeError> + Send + 'static,
    ) -> Result<T, ProbeError> {
        let done = self.excluding(threads::blocking(work)).await;
        done.map_err(|error| ProbeError::Unmade(error.to_string()))?
    }

    /// Gives `work` part of the time that is left, and carries on when that is up.
    pub async fn within<T>(&self, limit: Duration, work: impl Future<Output = T>) -> Option<T> {
        let slot = lock(&self.0.state).slot.take();
        let part = Self::new(limit.min(self.time_left()), slot);
        let result = self.excluding(part.run(work)).await;

        let mut part = lock(&part.0.state);
        let mut state = lock(&self.0.state);
        state.charged += part.charged;
        state.slot = part.slot.take();
        result.ok()
    }

    pub async fn run<T>(&self, work: impl Future<Output = T>) -> Result<T, Expiry> {
        let give_up_at = Instant::now() + self.0.limit + OWN_WORK_TIMEOUT;
        let waker = Waker::from(self.0.clone());
        let mut work = pin!(work);
        let mut steps = 0_u32;
        loop {
            let started = Instant::now();
            if let Poll::Ready(value) = work.as_mut().poll(&mut Context::from_waker(&waker)) {
                return Ok(value);
            }
            steps = steps.saturating_add(1);
            if steps > FREE_STEPS {
                lock(&self.0.state).charged += started.elapsed();
            }

            if lock(&self.0.state).pauses > 0 {
                tokio::time::timeout_at(give_up_at.into(), self.woken())
                    .await
                    .map_err(|_| Expiry::Starved)?;
            } else {
                self.wait_for_service().await?;
            }
        }
    }

    async fn wait_for_service(&self) -> Result<(), Expiry> {
        let mut since = Instant::now();
        let mut span = FIRST_LOOK;
        loop {
            let time_left = self.time_left();
            if time_left.is_zero() {
                return Err(Expiry::Timeout);
            }

            let look_at = since + span.min(time_left);
            let mut looked_at = look_at;
            let woken_at = tokio::select! {
                biased;
                woken_at = self.woken() => Some(woken_at),
                () = sleep_until(look_at.into()) => {
                    // The runtime asks the kernel afresh before this returns.
                    looked_at = Instant::now();
                    yield_now().await;
                    lock(&self.0.state).woken_at.take()
                }
            };

            let mut state = lock(&self.0.state);
            state.longest_delay = state.longest_delay.max(look_at.elapsed());
            if let Some(woken_at) = woken_at {
                if woken_at <= look_at + SLACK {
                    state.charged += woken_at.saturating_duration_since(since);
                }
                return Ok(());
            }
            state.charged += looked_at - since;
            if state.charged >= state.slot_timeout {
                state.slot = None;
            }
            since = looked_at;
            span = (span * 4).min(self.0.limit / 4).max(FIRST_LOOK);
        }
    }

    async fn woken(&self) -> Instant {
        poll_fn(|context| {
            let mut state = lock(&self.0.state);
            state.task = Some(context.waker().clone());
            state.woken_at.take().map_or(Poll::Pending, Poll::Ready)
        })
        .await
    }
}
