//! When a pod first becomes Ready, and so lets a rolling update go on.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use super::folder::Pod;
use crate::{
    daemon::{baseline::UpgradeBaseline, shared::Daemon},
    lifecycle::Fault,
};

const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// For how long all must be well after a take-over. A router may yet refuse what it has been sent.
const SETTLE_TIME: Duration = Duration::from_secs(5);

/// Why the pod does not serve. That is all that is asked of one with no baseline.
fn why_not_serving(daemon: &Daemon) -> Vec<String> {
    let mut reasons = Vec::from_iter(daemon.status.why_no_services());
    if daemon.neighbors.local_addresses().is_empty() {
        reasons.extend(daemon.status.missing_sessions(|_| true));
    }
    reasons
}

/// Keeps the pod's reasons current until it has none left, and then makes it Ready.
pub async fn watch(daemon: Arc<Daemon>, pod: Arc<Pod>, baseline: Option<UpgradeBaseline>) {
    let settle_time = baseline.as_ref().map_or(Duration::ZERO, |_| SETTLE_TIME);
    let mut last_trouble = Instant::now();
    let mut last_reasons = String::new();
    while !pod.is_ready() {
        let mut reasons = why_not_serving(&daemon);
        if let Some(baseline) = &baseline
            && reasons.is_empty()
        {
            reasons = baseline.regressions(&daemon);
        }
        if !reasons.is_empty() {
            last_trouble = Instant::now();
        } else if last_trouble.elapsed() < settle_time {
            reasons.push("felis has taken over, and waits a moment to see that all is well".into());
        }

        let reasons = reasons.join("\n");
        let result = if reasons.is_empty() {
            tracing::info!("this pod is Ready");
            pod.set_ready()
        } else if reasons == last_reasons {
            Ok(())
        } else {
            pod.set_not_ready(&reasons)
        };
        daemon
            .node
            .lifecycle
            .faults
            .note(&Fault::PodFolder, &result);
        last_reasons = reasons;
        tokio::time::sleep(POLL_INTERVAL).await;
    }
}
