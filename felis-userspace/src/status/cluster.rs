//! What readers see of the Kubernetes cluster.

use std::{
    sync::{Arc, Mutex},
    time::Instant,
};

use tokio::sync::watch;

use super::{exposition::Exposition, view};
use crate::{clock, engine::Drain, source::WatchHealth, sync::lock, text};

pub struct ClusterFeed {
    pub node_name: String,
    pub watch_health: Arc<WatchHealth>,
    /// What the engine has last been told of the node.
    pub cordon: Mutex<Option<Arc<Drain>>>,
    pub exclusion: Mutex<Option<Arc<str>>>,
    pub proxy_problem: Mutex<Option<Arc<str>>>,
    /// How the last Services were applied. `None` until the first full lists have been.
    applied: Mutex<Option<Result<(), String>>>,
    refusals: watch::Receiver<Vec<view::Refusal>>,
}

impl ClusterFeed {
    pub fn new(node_name: String, refusals: watch::Receiver<Vec<view::Refusal>>) -> Self {
        Self {
            node_name,
            watch_health: Arc::default(),
            cordon: Mutex::default(),
            exclusion: Mutex::default(),
            proxy_problem: Mutex::default(),
            applied: Mutex::default(),
            refusals,
        }
    }

    /// Notes how the latest Services were applied, and logs an error that is news.
    pub fn note_applied(&self, result: &anyhow::Result<()>) {
        let result = result
            .as_ref()
            .copied()
            .map_err(|error| format!("{error:#}"));
        let before = lock(&self.applied).replace(result.clone());
        if let Err(error) = &result
            && before.as_ref() != Some(&result)
        {
            tracing::error!("cannot apply the Services: {error}");
        }
    }

    fn is_synced(&self) -> bool {
        *lock(&self.applied) == Some(Ok(())) && self.watch_health.error().is_none()
    }

    pub(super) fn why_not_ready(&self) -> Option<String> {
        lock(&self.applied)
            .is_none()
            .then(|| match self.watch_health.error() {
                Some(error) => format!("no full lists from Kubernetes yet: {error}"),
                None => "no full lists from Kubernetes yet".into(),
            })
    }

    pub(super) fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let applied = lock(&self.applied).clone();
        if applied.is_some()
            && let Some(error) = self.watch_health.error()
        {
            let age = self
                .watch_health
                .heard_at()
                .map(|at| text::age(at.elapsed()));
            let age = age.map_or("out of date".into(), |age| age + " old");
            warnings.push(format!(
                "what felis knows of Kubernetes is {age}, and routes stay as they are: {error}"
            ));
        }
        if let Some(Err(error)) = applied {
            warnings.push(format!("cannot apply the Services: {error}"));
        }
        if let Some(exclusion) = &*lock(&self.exclusion) {
            warnings.push(format!("no Service is announced: {exclusion}"));
        }
        if let Some(problem) = &*lock(&self.proxy_problem) {
            warnings.push(format!(
                "the Services' routes have a lower priority, and new ones wait: {problem}"
            ));
        }
        warnings
    }

    pub(super) fn view(&self) -> view::Kubernetes {
        let heard_at = self.watch_health.heard_at();
        view::Kubernetes {
            node_name: self.node_name.clone(),
            synced: self.is_synced(),
            heard_at: heard_at.map(clock::wall),
            age_seconds: heard_at.map(|at| at.elapsed().as_secs_f64()),
            error: self.watch_health.error(),
            cordoned: lock(&self.cordon).is_some(),
            refused: self.refusals.borrow().clone(),
        }
    }

    pub(super) fn write_metrics(&self, page: &mut Exposition, started: Instant) {
        let help = "Whether the Services have been applied, and are being followed.";
        page.gauge("kubernetes_synced", help)
            .add(&[], self.is_synced());

        let heard_at = self.watch_health.heard_at().unwrap_or(started);
        let help = "How long ago the quietest watch had an answer. Up to 30 is usual.";
        page.gauge("kubernetes_age_seconds", help)
            .add(&[], heard_at.elapsed().as_secs_f64());

        let refused = self.refusals.borrow().len();
        page.gauge(
            "kubernetes_refused_services",
            "The Services that are not applied as they are written.",
        )
        .add(&[], refused as f64);
    }
}
