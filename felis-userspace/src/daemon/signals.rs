//! The signals that the daemon acts on.

use std::{
    io,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
};

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
    hangup: Signal,
    was_told_to_stop: Arc<AtomicBool>,
}

impl Signals {
    pub fn listen() -> io::Result<Self> {
        let was_told_to_stop = Arc::default();
        for number in [libc::SIGTERM, libc::SIGINT] {
            signal_hook::flag::register(number, Arc::clone(&was_told_to_stop))?;
        }
        Ok(Self {
            was_told_to_stop,
            terminate: signal(SignalKind::terminate())?,
            interrupt: signal(SignalKind::interrupt())?,
            hangup: signal(SignalKind::hangup())?,
        })
    }

    /// Whether SIGTERM or SIGINT has come. This is up to date even while the runtime is blocked.
    pub fn has_been_told_to_stop(&self) -> bool {
        self.was_told_to_stop.load(Ordering::SeqCst)
    }

    /// Returns at the next request to stop.
    pub async fn until_stop(&mut self, on_hangup: impl Fn()) {
        loop {
            tokio::select! {
                biased;
                _ = self.terminate.recv() => return,
                _ = self.interrupt.recv() => return,
                _ = self.hangup.recv() => on_hangup(),
            }
        }
    }
}
