//! The way to the reload thread.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, Ordering},
    mpsc,
};

use tokio::sync::oneshot;

use crate::{api::ReloadMode, config::ServiceSpec, status::view};

pub enum ReloadRequest {
    Api {
        mode: ReloadMode,
        reply: oneshot::Sender<view::Reload>,
    },
    Signal,
    /// Only wakes the thread.
    #[cfg(feature = "kubernetes")]
    Services,
}

pub struct Reloads {
    requests: mpsc::Sender<ReloadRequest>,
    pub signal_is_queued: AtomicBool,
    /// The latest Services, until they are applied.
    pub services: Mutex<Option<Vec<Arc<ServiceSpec>>>>,
}

impl Reloads {
    pub fn channel() -> (Self, mpsc::Receiver<ReloadRequest>) {
        let (requests, receiver) = mpsc::channel();
        (
            Self {
                requests,
                signal_is_queued: AtomicBool::new(false),
                services: Mutex::default(),
            },
            receiver,
        )
    }

    /// Asks for a reload. Each caller gets an attempt of its own.
    pub fn request(&self, mode: ReloadMode, reply: oneshot::Sender<view::Reload>) {
        self.requests.send(ReloadRequest::Api { mode, reply }).ok();
    }

    #[cfg(feature = "kubernetes")]
    pub fn set_services(&self, services: Vec<Arc<ServiceSpec>>) {
        if crate::sync::lock(&self.services)
            .replace(services)
            .is_none()
        {
            self.requests.send(ReloadRequest::Services).ok();
        }
    }

    /// Asks for a reload on SIGHUP. Nobody waits for a signal's outcome, so one attempt serves all
    /// that have come before it starts.
    pub fn signal(&self) {
        if !self.signal_is_queued.swap(true, Ordering::SeqCst) {
            self.requests.send(ReloadRequest::Signal).ok();
        }
    }
}
