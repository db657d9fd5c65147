//! The way from the engine's thread to the speaker's, and back.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use tokio::sync::watch;

use super::Rib;

pub struct Routes {
    wanted: watch::Sender<Arc<Rib>>,
    withdrawals_written: AtomicU64,
    on_withdrawals_written: Box<dyn Fn() + Send + Sync>,
}

impl Routes {
    pub fn new(on_withdrawals_written: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            wanted: watch::Sender::default(),
            withdrawals_written: AtomicU64::new(0),
            on_withdrawals_written: Box::new(on_withdrawals_written),
        }
    }

    /// Never waits for the speaker.
    pub fn publish(&self, rib: &Rib) {
        self.wanted.send_replace(Arc::new(rib.clone()));
    }

    pub fn wanted(&self) -> watch::Receiver<Arc<Rib>> {
        self.wanted.subscribe()
    }

    /// Up to this version, every withdrawal has been written to every session that is reading.
    pub fn withdrawals_written(&self) -> u64 {
        self.withdrawals_written.load(Ordering::SeqCst)
    }

    pub(super) fn note_withdrawals_written(&self, version: u64) {
        if self
            .withdrawals_written
            .fetch_max(version, Ordering::SeqCst)
            < version
        {
            (self.on_withdrawals_written)();
        }
    }
}
