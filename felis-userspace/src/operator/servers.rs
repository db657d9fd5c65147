//! The operator's metrics and probes.

use std::{
    os::fd::OwnedFd,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use axum::{Router, extract::State, http::StatusCode, routing::get};
use hyper::server::conn::http1;
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tokio::{net::TcpListener, task::JoinSet};

use crate::{
    clock::Heartbeat,
    config::{Family, Pool},
    source::WatchHealth,
    status::{Exposition, TextFormat},
    sync::lock,
    text,
};

/// How long a reconcile may take before it counts as stuck. Each of its requests has a timeout far
/// below this.
const RECONCILE_TIMEOUT: Duration = Duration::from_mins(1);

/// What the controller lets be seen.
#[derive(Default)]
pub struct ControllerStatus {
    pub heartbeat: Heartbeat,
    pub watch_health: Arc<WatchHealth>,
    /// The gauges. `None` before the first full lists.
    pub gauges: Mutex<Option<Gauges>>,
    pub failed_writes: AtomicU64,
}

/// The gauges of one whole snapshot.
#[derive(Default)]
pub struct Gauges {
    pub leads: bool,
    pub assigned: usize,
    pub pending: usize,
    /// Each pool, with how many of its addresses are taken.
    pub pools: Vec<(Pool, usize)>,
}

pub fn metrics(status: Arc<ControllerStatus>) -> Router {
    let page = async |State(status): State<Arc<ControllerStatus>>| {
        (
            [(http::header::CONTENT_TYPE, prometheus::TEXT_FORMAT)],
            status.render(),
        )
    };
    Router::new()
        .route("/metrics", get(page))
        .with_state(status)
}

pub fn probes(status: Arc<ControllerStatus>) -> Router {
    let answer = |complaint: Option<String>| match complaint {
        Some(complaint) => (StatusCode::SERVICE_UNAVAILABLE, complaint + "\n"),
        None => (StatusCode::OK, "ok\n".into()),
    };
    let health =
        async move |State(status): State<Arc<ControllerStatus>>| answer(status.why_unhealthy());
    let readiness =
        async move |State(status): State<Arc<ControllerStatus>>| answer(status.why_not_ready());
    Router::new()
        .route("/healthz", get(health))
        .route("/readyz", get(readiness))
        .with_state(status)
}

impl ControllerStatus {
    fn why_unhealthy(&self) -> Option<String> {
        let silence = self
            .heartbeat
            .stuck_for()
            .filter(|silence| *silence > RECONCILE_TIMEOUT)?;
        Some(format!(
            "a reconcile has been stuck for {}",
            text::age(silence)
        ))
    }

    fn why_not_ready(&self) -> Option<String> {
        lock(&self.gauges).is_none().then(|| {
            self.watch_health
                .error()
                .unwrap_or("no full lists from Kubernetes yet".into())
        })
    }

    fn render(&self) -> String {
        let mut text = TextFormat::default();
        let mut page = Exposition(&mut text);
        let build = [("version", crate::VERSION), ("commit", crate::COMMIT)];
        page.gauge("build_info", "The version that runs.")
            .add(&build, 1);
        page.counter(
            "operator_failed_writes_total",
            "Writes to a Service's status that failed.",
        )
        .add(&[], self.failed_writes.load(Ordering::Relaxed) as f64);

        let gauges = lock(&self.gauges);
        page.gauge(
            "kubernetes_synced",
            "Whether the Services have been listed, and are being followed.",
        )
        .add(&[], gauges.is_some() && self.watch_health.error().is_none());
        if let Some(gauges) = &*gauges {
            gauges.write(&mut page);
        }
        text.0
    }
}

impl Gauges {
    fn write(&self, page: &mut Exposition) {
        page.gauge("operator_leader", "Whether this operator holds the Lease.")
            .add(&[], self.leads);
        let mut family = page.gauge(
            "services",
            "Our Services, by whether they have all that they ask for.",
        );
        family.add(&[("state", "assigned")], self.assigned as f64);
        family.add(&[("state", "pending")], self.pending as f64);

        let mut family = page.gauge("pool_addresses", "Each pool's addresses.");
        for (pool, used) in &self.pools {
            let name = &*pool.name;
            let size: f64 = Family::BOTH
                .map(|family| pool.size(family) as f64)
                .iter()
                .sum();
            let used = *used as f64;
            family.add(&[("pool", name), ("state", "used")], used);
            family.add(&[("pool", name), ("state", "free")], size - used);
        }
    }
}

/// Serves one request on each connection, within a short time, so that idle clients keep nobody
/// out.
pub async fn serve(socket: OwnedFd, router: Router) -> std::io::Result<()> {
    const CONNECTIONS: usize = 256;
    const REQUEST_TIMEOUT: Duration = Duration::from_secs(5);
    let listener = TcpListener::from_std(socket.into())?;
    let mut open = JoinSet::new();
    loop {
        while open.try_join_next().is_some() {}
        if open.len() >= CONNECTIONS {
            open.join_next().await;
        }
        let Ok((stream, _)) = listener.accept().await else {
            tokio::time::sleep(Heartbeat::INTERVAL).await;
            continue;
        };
        let service = TowerToHyperService::new(router.clone());
        let connection = http1::Builder::new()
            .keep_alive(false)
            .serve_connection(TokioIo::new(stream), service);
        open.spawn(tokio::time::timeout(REQUEST_TIMEOUT, connection));
    }
}

#[test]
fn ready_after_first_lists() {
    let status = ControllerStatus::default();
    status.heartbeat.beat();
    status.watch_health.note_error("services", "refused".into());
    assert_eq!(
        status.why_not_ready().unwrap(),
        "cannot follow services: refused"
    );
    assert!(!status.render().contains("felis_services"));

    *lock(&status.gauges) = Some(Gauges::default());
    assert_eq!(status.why_not_ready().or(status.why_unhealthy()), None);
    assert!(status.render().contains("felis_kubernetes_synced 0"));
}
