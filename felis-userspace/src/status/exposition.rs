//! Writing metrics straight from a snapshot. A registry would first copy every label of what may be
//! a million series.

use std::{fmt::Write, time::Instant};

use crate::engine::Latency;

/// Names and values.
pub type Labels<'a> = &'a [(&'a str, &'a str)];

#[derive(Clone, Copy)]
pub enum MetricKind {
    Gauge,
    Counter,
    Histogram,
}

/// Takes the metrics, in Prometheus's text format or in another.
pub trait MetricSink {
    /// Starts a metric. At least one series follows.
    fn begin(&mut self, kind: MetricKind, name: &str, help: &str);
    /// Adds a series. `since` is when it began to count, if that was after the daemon's start.
    fn value(&mut self, name: &str, labels: Labels, value: f64, since: Option<Instant>);
    fn histogram(&mut self, name: &str, labels: Labels, latency: &Latency, since: Option<Instant>);
}

/// Gives every name the prefix `felis_`, and leaves out a metric with no series.
pub struct Exposition<'a>(pub &'a mut dyn MetricSink);

/// One metric, while its series are being written.
pub struct MetricFamily<'a> {
    sink: &'a mut dyn MetricSink,
    name: String,
    /// The kind and the help, until the first series.
    heading: Option<(MetricKind, &'a str)>,
    since: Option<Instant>,
}

impl Exposition<'_> {
    pub fn gauge<'a>(&'a mut self, name: &str, help: &'a str) -> MetricFamily<'a> {
        self.family(MetricKind::Gauge, name, help)
    }

    pub fn counter<'a>(&'a mut self, name: &str, help: &'a str) -> MetricFamily<'a> {
        self.family(MetricKind::Counter, name, help)
    }

    pub fn histogram<'a>(&'a mut self, name: &str, help: &'a str) -> MetricFamily<'a> {
        self.family(MetricKind::Histogram, name, help)
    }

    fn family<'a>(&'a mut self, kind: MetricKind, name: &str, help: &'a str) -> MetricFamily<'a> {
        MetricFamily {
            sink: self.0,
            name: format!("felis_{name}"),
            heading: Some((kind, help)),
            since: None,
        }
    }
}

impl MetricFamily<'_> {
    /// Says that the series which follow have counted from zero since `start`.
    pub fn since(&mut self, start: Instant) -> &mut Self {
        self.since = Some(start);
        self
    }

    pub fn add(&mut self, labels: Labels, value: impl Into<f64>) {
        self.begin();
        self.sink
            .value(&self.name, labels, value.into(), self.since);
    }

    pub fn add_latency(&mut self, labels: Labels, latency: &Latency) {
        self.begin();
        self.sink.histogram(&self.name, labels, latency, self.since);
    }

    fn begin(&mut self) {
        if let Some((kind, help)) = self.heading.take() {
            self.sink.begin(kind, &self.name, help);
        }
    }
}

/// Prometheus's text format.
#[derive(Default)]
pub struct TextFormat(pub String);

impl MetricSink for TextFormat {
    fn begin(&mut self, kind: MetricKind, name: &str, help: &str) {
        let kind = match kind {
            MetricKind::Gauge => "gauge",
            MetricKind::Counter => "counter",
            MetricKind::Histogram => "histogram",
        };
        writeln!(self.0, "# HELP {name} {help}\n# TYPE {name} {kind}").ok();
    }

    fn value(&mut self, name: &str, labels: Labels, value: f64, _: Option<Instant>) {
        let text = &mut self.0;
        text.push_str(name);
        for (position, (label, value)) in labels.iter().enumerate() {
            let separator = if position == 0 { "{" } else { "," };
            text.extend([separator, label, "=\""]);
            for character in value.chars() {
                match character {
                    '\\' | '"' => text.extend(['\\', character]),
                    '\n' => text.push_str("\\n"),
                    _ => text.push(character),
                }
            }
            text.push('"');
        }
        if !labels.is_empty() {
            text.push('}');
        }
        writeln!(text, " {value}").ok();
    }

    fn histogram(&mut self, name: &str, labels: Labels, latency: &Latency, _: Option<Instant>) {
        let bucket = format!("{name}_bucket");
        let mut add_bucket = |bound: &str, count: u64| {
            self.value(
                &bucket,
                &[labels, &[("le", bound)]].concat(),
                count as f64,
                None,
            );
        };
        for (bound, count) in Latency::BOUNDS.iter().zip(latency.buckets) {
            add_bucket(&bound.to_string(), count);
        }
        add_bucket("+Inf", latency.count);
        self.value(&format!("{name}_sum"), labels, latency.seconds, None);
        self.value(&format!("{name}_count"), labels, latency.count as f64, None);
    }
}

#[test]
fn it_writes_what_the_prometheus_crate_would() {
    use prometheus::{GaugeVec, HistogramOpts, HistogramVec, Opts, TextEncoder, core::Collector};

    let name = "a \"b\"\\\né";
    let gauges = GaugeVec::new(Opts::new("felis_g", "Help."), &["check", "vip"]).unwrap();
    gauges.with_label_values(&["c", name]).set(0.25);
    let options = HistogramOpts::new("felis_h", "Help.").buckets(Latency::BOUNDS.into());
    let histograms = HistogramVec::new(options, &["check"]).unwrap();
    histograms.with_label_values(&[name]).observe(0.75);
    let expected = TextEncoder
        .encode_to_string(&[gauges.collect(), histograms.collect()].concat())
        .unwrap();

    let latency = Latency {
        buckets: Latency::BOUNDS.map(|bound| (bound > 0.75).into()),
        count: 1,
        seconds: 0.75,
    };
    let mut text = TextFormat::default();
    let mut page = Exposition(&mut text);
    page.gauge("g", "Help.")
        .add(&[("check", "c"), ("vip", name)], 0.25);
    page.counter("empty", "Help.");
    page.histogram("h", "Help.")
        .add_latency(&[("check", name)], &latency);
    assert_eq!(text.0, expected);
}
