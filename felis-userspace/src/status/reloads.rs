//! Reporting a reload or a take-over.

use super::{store::StatusStore, view};
use crate::{config::Name, sync::lock, text};

impl StatusStore {
    /// Puts a reload's outcome in the status, the metrics, the log and the events.
    pub fn record_reload(&self, report: &view::Reload) {
        lock(&self.reloads)[report.outcome as usize] += 1;
        self.note_generation(report);
        lock(&self.config).last_reload = Some(report.clone());

        if report.outcome != view::ReloadOutcome::Rejected
            && lock(&self.config).last_good.take().is_some()
        {
            tracing::info!("the file runs again, in place of the last good configuration");
        }

        for warning in &report.warnings {
            tracing::warn!("{warning}");
        }
        let outcome = report.outcome.as_str();
        let summary = summarize(format!("reload {outcome}"), report);
        if report.outcome.is_success() {
            tracing::info!(outcome, generation = report.generation, "{summary}");
        } else {
            tracing::error!(outcome, generation = report.generation, "{summary}");
        }
        self.events.record(view::EventKind::Reload, None, summary);
    }

    /// Reports that the stored configuration runs in place of the file.
    pub fn record_fallback(&self, last_good: view::LastGood) {
        let mut config = lock(&self.config);
        config.last_good = Some(last_good);
        config.file_changed = true;
        drop(config);
        if let Some(warning) = self.fallback_warning() {
            tracing::error!("{warning}");
            self.events.record(view::EventKind::Reload, None, warning);
        }
    }

    pub(super) fn fallback_warning(&self) -> Option<String> {
        let config = lock(&self.config);
        let view::LastGood { stored_at, error } = config.last_good.as_ref()?;
        Some(format!(
            "running the last good configuration, from {stored_at:.0}, because the file was \
             unusable at start-up: {error}. Mend it, and run `felis reload`"
        ))
    }

    /// Reports a take-over. `sessions` has a sentence for each neighbor that was not simply kept.
    pub fn record_take_over(
        &self,
        predecessor: &str,
        report: &view::Reload,
        sessions: Vec<(Name, String)>,
    ) {
        self.note_generation(report);
        for (neighbor, message) in sessions {
            tracing::info!(neighbor = &*neighbor, "{message}");
            self.events
                .record(view::EventKind::TakeOver, Some(neighbor), message);
        }

        let summary = summarize(
            format!("{} took over from {predecessor}", crate::VERSION),
            report,
        );
        if report.outcome.is_success() {
            tracing::info!(generation = report.generation, "{summary}");
        } else {
            tracing::error!(generation = report.generation, "{summary}");
            lock(&self.config).last_reload = Some(report.clone());
        }
        self.events.record(view::EventKind::TakeOver, None, summary);
    }

    fn note_generation(&self, report: &view::Reload) {
        let mut config = lock(&self.config);
        if config.generation != report.generation {
            config.generation = report.generation;
            config.loaded_at = report.at;
            drop(config);
            lock(&self.filter_baselines).reset(&self.inputs.vips, || self.traffic());
        }
    }
}

fn summarize(heading: String, report: &view::Reload) -> String {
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
    if details.is_empty() {
        heading
    } else {
        format!("{heading}: {}", details.join("; "))
    }
}
