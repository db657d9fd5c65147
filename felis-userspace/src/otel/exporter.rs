//! The exporter's thread, and each signal's round on it.

use std::{
    cell::RefCell,
    sync::{Arc, Mutex, atomic::Ordering},
    time::Duration,
};

use anyhow::Result;
use futures_util::{FutureExt, future::join_all};
use opentelemetry_proto::tonic::resource::v1::Resource;
use tokio::sync::watch;

use super::{
    logs,
    message::{self, BATCH},
    metrics,
    outbox::Outbox,
    spans::{self, SpanMaker, WrittenVersions},
};
use crate::{
    config::{Otel, Signal},
    host::{
        log_copies,
        threads::{self, ReservedThread, StopSignal, Worker},
    },
    routing::NeighborFeed,
    status::{StatusStore, telemetry::ExportStatus},
    sync::lock,
};

const INTERVAL: Duration = Duration::from_secs(1);
const METRICS_INTERVAL: Duration = Duration::from_secs(15);
/// How long what is left may take to be sent when felis stops.
const FINAL_FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

pub struct Exporter {
    store: Arc<StatusStore>,
    running: Mutex<Option<(Otel, Worker)>>,
}

impl Exporter {
    pub fn new(store: Arc<StatusStore>) -> Self {
        Self {
            store,
            running: Mutex::default(),
        }
    }

    /// Gets ready to export as `wanted` says, and returns what then switches over.
    pub fn prepare(self: &Arc<Self>, wanted: Option<&Otel>) -> Result<impl FnOnce() + use<>> {
        let is_changed = lock(&self.running).as_ref().map(|(otel, _)| otel) != wanted;
        let next = match wanted {
            Some(otel) if is_changed => Some((otel.clone(), ReservedThread::new("felis-otel")?)),
            _ => None,
        };
        let exporter = self.clone();
        Ok(move || {
            if is_changed {
                exporter.switch_to(next);
            }
        })
    }

    fn switch_to(&self, next: Option<(Otel, ReservedThread)>) {
        let mut running = lock(&self.running);
        let old = running.take().map(|(_, worker)| worker);

        let telemetry = &self.store.telemetry;
        let signals = next.iter().flat_map(|(otel, _)| otel.collectors.keys());
        let mut exports = lock(&telemetry.exports);
        *exports = signals
            .map(|signal| (*signal, ExportStatus::default()))
            .collect();
        telemetry
            .is_tracing
            .store(exports.contains_key(&Signal::Traces), Ordering::Relaxed);
        drop(exports);

        let Some((otel, thread)) = next else { return };
        let store = self.store.clone();
        let section = otel.clone();
        let worker = thread.run_async(async move |stop| {
            if let Some(old) = old {
                old.stop().await;
            }
            run(&section, &store, stop).await;
        });
        *running = Some((otel, worker));
    }

    pub async fn finish(&self) {
        let running = lock(&self.running).take();
        if let Some((_, worker)) = running {
            tokio::time::timeout(FINAL_FLUSH_TIMEOUT, worker.stop())
                .await
                .ok();
        }
    }
}

async fn run(otel: &Otel, store: &Arc<StatusStore>, stop: StopSignal) {
    let (is_stopping, stopping) = watch::channel(false);
    let rounds = ExportLoop {
        store,
        resource: message::resource(&otel.service_name),
        stopping,
    };
    let all = otel.collectors.iter().map(|(signal, collector)| {
        let outbox = Outbox::new(*signal, collector, store);
        match signal {
            Signal::Traces => rounds.export_spans(outbox).boxed_local(),
            Signal::Metrics => rounds.export_metrics(outbox).boxed_local(),
            Signal::Logs => rounds.export_logs(outbox).boxed_local(),
        }
    });
    let final_flush = async {
        stop.await.ok();
        // After a reload, what is left is for the new collector.
        if store.inputs.lifecycle.is_stopping() || store.inputs.lifecycle.is_replaced() {
            is_stopping.send_replace(true);
            tokio::time::sleep(FINAL_FLUSH_TIMEOUT).await;
        }
    };
    tokio::select! {
        _ = join_all(all) => {}
        () = final_flush => {}
    }
}

struct ExportLoop<'a> {
    store: &'a Arc<StatusStore>,
    resource: Resource,
    stopping: watch::Receiver<bool>,
}

impl ExportLoop<'_> {
    /// Waits for the next round, and returns whether it is the last.
    async fn wait(&self, time: Duration) -> bool {
        let mut stopping = self.stopping.clone();
        tokio::time::timeout(time, stopping.wait_for(|is| *is))
            .await
            .is_ok()
    }

    /// Waits for the next round of spans or lines. The last is worth a try even during a backoff.
    async fn wait_with(&self, outbox: &mut Outbox) -> bool {
        let is_last = self.wait(INTERVAL).await;
        if is_last {
            outbox.retry.end_own_delay();
        }
        is_last
    }

    async fn export_logs(&self, mut outbox: Outbox) {
        let mut is_last = false;
        while !is_last {
            is_last = self.wait_with(&mut outbox).await;
            let lines = log_copies::LINES.take();
            outbox.count_dropped(lines.dropped);
            outbox.add(
                lines
                    .items
                    .chunks(BATCH)
                    .map(|lines| logs::request(lines, &self.resource)),
            );
            drop(lines);
            outbox.send_all().await;
        }
    }

    async fn export_spans(&self, mut outbox: Outbox) {
        let written_versions = RefCell::<WrittenVersions>::default();
        let rounds = async {
            let mut maker = SpanMaker::new();
            let mut is_last = false;
            while !is_last {
                is_last = self.wait_with(&mut outbox).await;
                let activities = self.store.telemetry.activities.take();
                let spans = maker.make(
                    activities.items,
                    &self.store.inputs.neighbors.recipients(),
                    &written_versions.borrow(),
                );
                outbox.count_dropped(activities.dropped + std::mem::take(&mut maker.dropped));
                outbox.add(
                    spans
                        .chunks(BATCH)
                        .map(|spans| spans::request(spans, &self.resource)),
                );
                drop(spans);
                outbox.send_all().await;
            }
        };
        let sessions = self
            .store
            .neighbors()
            .map(|feed| follow_session(feed, &written_versions));
        tokio::select! {
            () = rounds => {}
            () = join_all(sessions).then(|_| std::future::pending()) => {}
        }
    }

    /// Exports the metrics at their interval. A request that fails is not kept, since the next
    /// round's counters include it.
    async fn export_metrics(&self, mut outbox: Outbox) {
        let milliseconds = std::env::var("OTEL_METRIC_EXPORT_INTERVAL").ok();
        let interval = milliseconds
            .and_then(|text| text.parse().ok())
            .map(Duration::from_millis);
        let interval = interval.map_or(METRICS_INTERVAL, |interval| interval.max(INTERVAL));

        let mut wait = INTERVAL;
        // There is no last round: after a take-over, these are no longer the node's.
        while !self.wait(wait).await {
            wait = interval;
            let store = self.store.clone();
            let resource = self.resource.clone();
            let requests = threads::blocking(move || metrics::requests(&store, resource));
            let mut is_taken = true;
            for request in requests.await.unwrap_or_default() {
                outbox.add([request]);
                is_taken = is_taken && outbox.send_all().await;
                outbox.drop_all();
                tokio::task::yield_now().await;
            }
        }
    }
}

async fn follow_session(feed: &NeighborFeed, written_versions: &RefCell<WrittenVersions>) {
    let mut status = feed.bgp.clone();
    loop {
        let written = status.borrow_and_update().written_version;
        if let Some(version) = written {
            written_versions
                .borrow_mut()
                .note(&feed.neighbor.name, version);
        }
        if status.changed().await.is_err() {
            return;
        }
    }
}
