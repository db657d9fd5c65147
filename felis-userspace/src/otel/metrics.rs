//! The metrics, as OTLP. They come from the same code as `/metrics`, so the two cannot differ.

use std::time::{Instant, SystemTime};

use opentelemetry_proto::tonic::{
    collector::metrics::v1::ExportMetricsServiceRequest,
    common::v1::KeyValue,
    metrics::v1::{
        AggregationTemporality, Gauge, Histogram, HistogramDataPoint, Metric, NumberDataPoint,
        ResourceMetrics, ScopeMetrics, Sum, metric::Data, number_data_point::Value,
    },
    resource::v1::Resource,
};

use super::message::{self, BATCH, Request};
use crate::{
    clock,
    engine::Latency,
    status::{self, Labels, MetricKind, MetricSink, StatusStore},
};

pub fn requests(store: &StatusStore, resource: Resource) -> Vec<Request> {
    let mut encoder = Encoder {
        resource,
        daemon_started: start_time(store.started),
        now: message::nanoseconds(SystemTime::now()),
        ..Encoder::default()
    };
    status::metrics::write(store, &mut encoder);
    encoder.finish_request();
    encoder.requests
}

/// When a series began, in nanoseconds since the Unix epoch. A change in this reads as a reset, and
/// two daemons convert one instant a little differently, so it is cut to whole seconds.
fn start_time(instant: Instant) -> u64 {
    clock::wall(instant)
        .as_second()
        .cast_unsigned()
        .saturating_mul(1_000_000_000)
}

#[derive(Default)]
struct Encoder {
    resource: Resource,
    daemon_started: u64,
    now: u64,
    /// The metric that is being written, with no points.
    heading: Metric,
    /// The next request's metrics, and how many points they have.
    metrics: Vec<Metric>,
    points: usize,
    requests: Vec<Request>,
}

impl Encoder {
    /// Where the next point goes.
    fn data(&mut self) -> Option<&mut Data> {
        if self.points == BATCH {
            self.finish_request();
        }
        if self
            .metrics
            .last()
            .is_none_or(|last| last.name != self.heading.name)
        {
            self.metrics.push(self.heading.clone());
        }
        self.points += 1;
        self.metrics.last_mut()?.data.as_mut()
    }

    fn finish_request(&mut self) {
        let request = ExportMetricsServiceRequest {
            resource_metrics: vec![ResourceMetrics {
                resource: Some(self.resource.clone()),
                scope_metrics: vec![ScopeMetrics {
                    scope: Some(message::scope()),
                    metrics: std::mem::take(&mut self.metrics),
                    ..ScopeMetrics::default()
                }],
                ..ResourceMetrics::default()
            }],
        };
        self.requests
            .push(Request::new(&request, std::mem::take(&mut self.points)));
    }
}

impl MetricSink for Encoder {
    fn begin(&mut self, kind: MetricKind, name: &str, help: &str) {
        let aggregation_temporality = AggregationTemporality::Cumulative.into();
        let data = match kind {
            MetricKind::Gauge => Data::Gauge(Gauge::default()),
            MetricKind::Counter => Data::Sum(Sum {
                data_points: Vec::new(),
                aggregation_temporality,
                is_monotonic: true,
            }),
            MetricKind::Histogram => Data::Histogram(Histogram {
                data_points: Vec::new(),
                aggregation_temporality,
            }),
        };
        self.heading = Metric {
            name: name.into(),
            description: help.into(),
            data: Some(data),
            ..Metric::default()
        };
    }

    fn value(&mut self, _: &str, labels: Labels, value: f64, since: Option<Instant>) {
        let point = NumberDataPoint {
            attributes: attributes(labels),
            start_time_unix_nano: since.map_or(self.daemon_started, start_time),
            time_unix_nano: self.now,
            value: Some(Value::AsDouble(value)),
            ..NumberDataPoint::default()
        };
        if let Some(Data::Gauge(Gauge { data_points }) | Data::Sum(Sum { data_points, .. })) =
            self.data()
        {
            data_points.push(point);
        }
    }

    fn histogram(&mut self, _: &str, labels: Labels, latency: &Latency, since: Option<Instant>) {
        // Prometheus's buckets add up, and OTLP's do not.
        let totals = [&[0][..], &latency.buckets, &[latency.count]].concat();
        let point = HistogramDataPoint {
            attributes: attributes(labels),
            start_time_unix_nano: since.map_or(self.daemon_started, start_time),
            time_unix_nano: self.now,
            count: latency.count,
            sum: Some(latency.seconds),
            explicit_bounds: Latency::BOUNDS.into(),
            bucket_counts: totals
                .windows(2)
                .map(|pair| pair[1].saturating_sub(pair[0]))
                .collect(),
            ..HistogramDataPoint::default()
        };
        if let Some(Data::Histogram(histogram)) = self.data() {
            histogram.data_points.push(point);
        }
    }
}

fn attributes(labels: Labels) -> Vec<KeyValue> {
    let labels = labels.iter();
    labels
        .map(|(name, value)| message::attribute(name, *value))
        .collect()
}
