//! How current our knowledge of a Kubernetes cluster is.

use std::{collections::BTreeMap, sync::Mutex, time::Instant};

use crate::sync::lock;

/// The state of each watch, by what it follows, such as "the Services of shop".
#[derive(Default)]
pub struct WatchHealth(Mutex<BTreeMap<String, Watch>>);

#[derive(Default)]
struct Watch {
    heard_at: Option<Instant>,
    error: Option<String>,
}

impl WatchHealth {
    pub fn expect(&self, what: &str) {
        lock(&self.0).entry(what.into()).or_default();
    }

    /// Notes that a watch has had an answer. Returns whether that ends an error.
    pub fn note_answer(&self, what: &str) -> bool {
        let mut watches = lock(&self.0);
        let watch = watches.entry(what.into()).or_default();
        watch.heard_at = Some(Instant::now());
        watch.error.take().is_some()
    }

    /// Notes that a watch has failed. Returns whether all was well until now.
    pub fn note_error(&self, what: &str, error: String) -> bool {
        let mut watches = lock(&self.0);
        let watch = watches.entry(what.into()).or_default();
        watch.error.replace(error).is_none()
    }

    /// When the quietest watch last had an answer. `None` until each has had one.
    pub fn heard_at(&self) -> Option<Instant> {
        lock(&self.0).values().map(|watch| watch.heard_at).min()?
    }

    pub fn error(&self) -> Option<String> {
        let watches = lock(&self.0);
        watches.iter().find_map(|(what, watch)| {
            Some(format!("cannot follow {what}: {}", watch.error.as_ref()?))
        })
    }
}
