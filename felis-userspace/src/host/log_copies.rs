//! Copies of the log's lines, with their fields apart, for export.

use std::{
    fmt,
    sync::atomic::{AtomicU8, Ordering},
    time::SystemTime,
};

use tracing::{
    Event, Level, Metadata, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{Layer, layer::Context};

use crate::{config::LogLevel, sync::BoundedQueue};

/// The lines that wait for export. The bound is in bytes.
pub static LINES: BoundedQueue<Line> = BoundedQueue::new(2 << 20);
/// The least severe `LogLevel` that is copied, or a number above every level.
static MIN_LEVEL: AtomicU8 = AtomicU8::new(u8::MAX);

pub struct Line {
    pub at: SystemTime,
    pub level: LogLevel,
    pub message: String,
    pub fields: Vec<(&'static str, String)>,
}

pub(super) fn keep_from(level: Option<LogLevel>) {
    MIN_LEVEL.store(
        level.map_or(u8::MAX, |level| level as u8),
        Ordering::Relaxed,
    );
}

pub(super) fn level_of(line: &Metadata) -> LogLevel {
    match *line.level() {
        Level::ERROR => LogLevel::Error,
        Level::WARN => LogLevel::Warn,
        Level::INFO => LogLevel::Info,
        _ => LogLevel::Debug,
    }
}

pub(super) struct LogCopier;

impl<S: Subscriber> Layer<S> for LogCopier {
    fn on_event(&self, event: &Event, _: Context<S>) {
        let level = level_of(event.metadata());
        if (level as u8) < MIN_LEVEL.load(Ordering::Relaxed) {
            return;
        }
        let mut line = Line {
            at: SystemTime::now(),
            level,
            message: String::new(),
            fields: Vec::new(),
        };
        event.record(&mut line);
        let fields = line
            .fields
            .iter()
            .map(|field| size_of_val(field) + field.1.len());
        let bytes = size_of::<Line>() + line.message.len() + fields.sum::<usize>();
        LINES.push(line, bytes);
    }
}

impl Visit for Line {
    fn record_str(&mut self, field: &Field, value: &str) {
        match field.name() {
            "message" => self.message = value.into(),
            name => self.fields.push((name, value.into())),
        }
    }

    fn record_debug(&mut self, field: &Field, value: &dyn fmt::Debug) {
        self.record_str(field, &format!("{value:?}"));
    }
}
