//! Export to an OpenTelemetry collector, in OTLP over gRPC or HTTP.
//!
//! The [`Exporter`] has a thread while there is an `otel` section. The daemon's other threads only
//! put notes into bounded queues. `spans`, `logs` and `metrics` make messages of those, and each
//! signal's `Outbox` sends them through its own `Connection`, and waits out a `RetryTimer` after a
//! failure.

mod connection;
mod exporter;
mod logs;
mod message;
mod metrics;
mod outbox;
mod reply;
mod retry;
mod spans;

pub use self::exporter::Exporter;
