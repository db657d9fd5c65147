//! The way to the engine's thread.

use std::{
    collections::BTreeSet,
    sync::{Arc, mpsc},
    time::Duration,
};

use anyhow::{Context, Result};
use ipnet::IpNet;
use tokio::sync::oneshot;

use crate::{
    dataplane::xdp::Staged,
    engine::{CheckId, Command, PublishedVips, Report, SavedEngine},
    probe::ProbeBuilder,
};

/// Work for the engine's thread. Each request is short, so that no check result waits long behind
/// one.
pub enum EngineRequest {
    Command(Command),
    /// Several commands whose effects are carried out together.
    Commands(Vec<Command>),
    /// This many checks are about to start, and the builder has verified them.
    ExpectChecks(usize, Box<ProbeBuilder>),
    SwitchTable(Arc<Staged>),
    /// Rewrites what bpftool shows of these prefixes.
    Relabel(Vec<IpNet>),
    /// Probes out of turn, and answers once the result has counted.
    ProbeNow {
        check: CheckId,
        asker: oneshot::Sender<Report>,
    },
    /// Gives its state, and then does nothing until `resume` has no sender.
    Pause {
        state: mpsc::Sender<EngineSnapshot>,
        resume: mpsc::Receiver<()>,
    },
    /// The engine has been restored, and its filter is now the one on the links.
    CountResults,
    /// There are results that should not wait, or withdrawals have been written.
    Wake,
}

pub struct EngineSnapshot {
    pub engine: SavedEngine,
    /// The prefixes whose filter is still open because their withdrawal is not written yet.
    pub closing: BTreeSet<IpNet>,
}

pub struct QueuedRequest {
    pub request: EngineRequest,
    /// Is told how long the request took, once all that follows from it has been carried out.
    pub done: Option<oneshot::Sender<Duration>>,
}

#[derive(Clone)]
pub struct EngineHandle {
    requests: mpsc::Sender<QueuedRequest>,
    pub vips: Arc<PublishedVips>,
}

impl EngineHandle {
    /// How many VIPs or prefixes one request may touch.
    pub const BATCH: usize = 32;

    pub fn channel() -> (Self, mpsc::Receiver<QueuedRequest>) {
        let (sender, receiver) = mpsc::channel();
        (
            Self {
                requests: sender,
                vips: Arc::default(),
            },
            receiver,
        )
    }

    /// A function that makes the engine look at its results and its pending closings.
    pub fn waker(&self) -> impl Fn() + use<> {
        let engine = self.clone();
        move || engine.send(EngineRequest::Wake)
    }

    pub fn send(&self, request: EngineRequest) {
        self.requests
            .send(QueuedRequest {
                request,
                done: None,
            })
            .ok();
    }

    pub fn call(&self, request: EngineRequest) -> oneshot::Receiver<Duration> {
        let (done, answer) = oneshot::channel();
        self.requests
            .send(QueuedRequest {
                request,
                done: Some(done),
            })
            .ok();
        answer
    }

    /// Waits for the request, and then rests for as long as it took. The kernel makes a thread that
    /// has had more than its share wait for a processor, and that must not happen to the engine's.
    pub fn call_blocking(&self, request: EngineRequest) -> Result<()> {
        let took = self
            .call(request)
            .blocking_recv()
            .context("felis is stopping")?;
        std::thread::sleep(took.min(Duration::from_millis(1)));
        Ok(())
    }
}
