//! The requests of one signal that the collector has yet to take.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use super::{connection::Connection, message::Request, reply::FailureKind, retry::RetryTimer};
use crate::{
    config::{Collector, Signal},
    status::{StatusStore, telemetry::ExportStatus},
    sync::lock,
};

const MAX_BYTES: usize = 4 << 20;

pub struct Outbox {
    signal: Signal,
    connection: Connection,
    pub retry: RetryTimer,
    store: Arc<StatusStore>,
    waiting: VecDeque<Request>,
}

impl Outbox {
    pub fn new(signal: Signal, collector: &Collector, store: &Arc<StatusStore>) -> Self {
        Self {
            signal,
            connection: Connection::new(collector.clone(), signal, store.inputs.network.clone()),
            retry: RetryTimer::default(),
            store: store.clone(),
            waiting: VecDeque::new(),
        }
    }

    /// Queues requests. If the outbox is full, the oldest are dropped.
    pub fn add(&mut self, requests: impl IntoIterator<Item = Request>) {
        self.waiting.extend(requests);
        let mut bytes: usize = self.waiting.iter().map(|request| request.body.len()).sum();
        while bytes > MAX_BYTES
            && let Some(oldest) = self.waiting.pop_front()
        {
            bytes -= oldest.body.len();
            self.count_dropped(oldest.items as u64);
        }
    }

    /// Sends what is queued, and returns whether nothing is left.
    pub async fn send_all(&mut self) -> bool {
        while let Some(request) = self.waiting.front().cloned() {
            if !self.retry.allows(Instant::now()) {
                return false;
            }
            let result = self.connection.send(request.body).await;
            let failure = result.as_ref().err().map(|failure| failure.kind);
            self.note(result.map_err(|failure| failure.reason));
            self.count_dropped(match failure {
                None => 0,
                Some(FailureKind::Rejected) => request.items as u64,
                Some(FailureKind::PartlyRejected { items }) => items.min(request.items as u64),
                Some(FailureKind::Retryable { delay }) => {
                    self.retry.note_failure(delay, Instant::now());
                    return false;
                }
            });
            self.retry = RetryTimer::default();
            self.waiting.pop_front();
        }
        true
    }

    pub fn drop_all(&mut self) {
        let items: usize = self.waiting.drain(..).map(|request| request.items).sum();
        self.count_dropped(items as u64);
    }

    pub fn count_dropped(&self, count: u64) {
        if let Some(status) = lock(&self.store.telemetry.exports).get_mut(&self.signal) {
            status.dropped += count;
        }
    }

    /// Records an attempt's outcome. An outage costs one line of the log, and its end another,
    /// whichever signals it touches.
    fn note(&self, outcome: Result<(), String>) {
        let fails = |status: &ExportStatus| matches!(status.outcome, Some(Err(_)));
        let mut exports = lock(&self.store.telemetry.exports);
        let was_failing = exports.values().any(fails);
        if let Some(status) = exports.get_mut(&self.signal) {
            status.outcome = Some(outcome.clone());
        }
        let is_failing = exports.values().any(fails);
        drop(exports);

        match outcome {
            Err(error) if !was_failing => {
                tracing::warn!("cannot export to {error}; felis keeps trying");
            }
            Ok(()) if was_failing && !is_failing => tracing::info!("exporting again"),
            _ => {}
        }
    }
}
