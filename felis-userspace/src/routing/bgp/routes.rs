//! The way from the engine's thread to the speaker's, and back.

use std::sync::{
    Arc,
    atomic::{AtomicU64, Ordering},
};

use tokio::sync::{oneshot, watch};

use super::{Rib, adj_rib_out::AdjRibOut};
use crate::{config::Name, sync::Mailbox};

/// A request for a copy of what a neighbor has been sent.
pub(super) struct SentRoutesRequest {
    pub neighbor: Name,
    pub reply: oneshot::Sender<Option<AdjRibOut>>,
}

pub struct Routes {
    wanted: watch::Sender<Arc<Rib>>,
    pub(super) is_configured: watch::Sender<bool>,
    pub(super) requests: Mailbox<u64, SentRoutesRequest>,
    requests_made: AtomicU64,
    withdrawals_written: AtomicU64,
    on_withdrawals_written: Box<dyn Fn() + Send + Sync>,
}

impl Routes {
    pub fn new(on_withdrawals_written: impl Fn() + Send + Sync + 'static) -> Self {
        Self {
            wanted: watch::Sender::default(),
            is_configured: watch::Sender::new(false),
            requests: Mailbox::default(),
            requests_made: AtomicU64::new(0),
            withdrawals_written: AtomicU64::new(0),
            on_withdrawals_written: Box::new(on_withdrawals_written),
        }
    }

    /// Hands the speaker the wanted routes, without waiting for it.
    pub fn publish(&self, rib: &Rib) {
        self.wanted.send_replace(Arc::new(rib.clone()));
    }

    /// Lets new sessions start. Until then the routes may be a predecessor's, which the file does
    /// not mean for them.
    pub fn note_configured(&self) {
        self.is_configured.send_replace(true);
    }

    pub fn wanted(&self) -> watch::Receiver<Arc<Rib>> {
        self.wanted.subscribe()
    }

    /// What a neighbor has been sent. `None` while the session is down.
    pub async fn sent_to(&self, neighbor: Name) -> Option<AdjRibOut> {
        let (reply, answer) = oneshot::channel();
        let number = self.requests_made.fetch_add(1, Ordering::Relaxed);
        self.requests
            .post_one(number, SentRoutesRequest { neighbor, reply });
        answer.await.ok()?
    }

    /// The version up to which every withdrawal has been written to every session that is reading.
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
