//! What the command line says.

use std::{net::SocketAddr, path::PathBuf};

use crate::{
    config::{Config, Format, LogLevel, Signal},
    host::logging::Levels,
};

#[derive(Clone)]
#[allow(clippy::struct_excessive_bools, reason = "each is a flag")]
pub struct Options {
    pub path: PathBuf,
    pub format: Option<Format>,
    pub debug: bool,
    pub take_over: bool,
    pub last_good: bool,
    /// Whether `felis restart` reads standard error until the take-over is done.
    pub is_awaited: bool,
    pub pod_dir: Option<PathBuf>,
    /// Whether the pod's first process has started this one.
    pub is_under_init: bool,
    /// Whether the pod may be Ready although it is worse than its predecessor.
    pub force: bool,
    pub metrics_address: Option<SocketAddr>,
    pub health_address: Option<SocketAddr>,
}

impl Options {
    /// The level to log at. `--debug` wins over the file.
    pub(super) fn log_level(&self, in_file: LogLevel) -> LogLevel {
        if self.debug { LogLevel::Debug } else { in_file }
    }

    pub(super) fn log_levels(&self, config: &Config) -> Levels {
        let otel = config.otel.as_ref();
        let exports_logs = otel.is_some_and(|otel| otel.collectors.contains_key(&Signal::Logs));
        Levels {
            printed: self.log_level(config.logging.level),
            exported: exports_logs.then_some(config.logging.otel_level),
        }
    }
}
