//! Telling of a reload.

use super::{store::StatusStore, view};
use crate::{sync::lock, text};

impl StatusStore {
    /// Puts a reload's outcome in the status, the metrics, the log and the events.
    pub fn record_reload(&self, report: &view::Reload) {
        lock(&self.reloads)[report.outcome as usize] += 1;
        let mut config = lock(&self.config);
        if config.generation != report.generation {
            config.generation = report.generation;
            config.loaded_at = report.at;
        }
        config.last_reload = Some(report.clone());
        drop(config);

        for warning in &report.warnings {
            tracing::warn!("{warning}");
        }
        let summary = summarize(report);
        let outcome = report.outcome.as_str();
        if report.outcome.is_success() {
            tracing::info!(outcome, generation = report.generation, "{summary}");
        } else {
            tracing::error!(outcome, generation = report.generation, "{summary}");
        }
        self.events.record("reload", None, summary);
    }
}

fn summarize(report: &view::Reload) -> String {
    let renamed = report
        .renamed
        .iter()
        .map(|rename| format!("{} to {}", rename.from, rename.to));
    let lists = [
        (
            "added",
            text::some_of(report.without_renames(&report.added)),
        ),
        (
            "removed",
            text::some_of(report.without_renames(&report.removed)),
        ),
        ("renamed", text::some_of(renamed)),
        ("changed", text::some_of(&report.changed)),
        ("pending", text::some_of(&report.pending)),
    ];

    let mut details = Vec::from_iter(report.error.clone());
    for (what, names) in lists {
        if !names.is_empty() {
            details.push(format!("{what} {names}"));
        }
    }
    let outcome = report.outcome.as_str();
    if details.is_empty() {
        format!("reload {outcome}")
    } else {
        format!("reload {outcome}: {}", details.join("; "))
    }
}
