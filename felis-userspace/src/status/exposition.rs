//! Prometheus's text format, written straight from a snapshot. A registry would first copy every
//! label of what may be a million series.

use std::fmt::Write;

use crate::engine::Latency;

/// Names and values.
type Labels<'a> = &'a [(&'a str, &'a str)];

/// Every name gets `felis_` before it. A family with no series is left out.
#[derive(Default)]
pub struct Exposition {
    text: String,
}

/// One metric, while its series are being written.
pub struct MetricFamily<'a> {
    text: &'a mut String,
    name: &'a str,
    /// Written before the first series.
    heading: Option<String>,
}

impl Exposition {
    pub fn into_text(self) -> String {
        self.text
    }

    pub fn gauge<'a>(&'a mut self, name: &'a str, help: &str) -> MetricFamily<'a> {
        self.family("gauge", name, help)
    }

    pub fn counter<'a>(&'a mut self, name: &'a str, help: &str) -> MetricFamily<'a> {
        self.family("counter", name, help)
    }

    pub fn histogram<'a>(&'a mut self, name: &'a str, help: &str) -> MetricFamily<'a> {
        self.family("histogram", name, help)
    }

    fn family<'a>(&'a mut self, kind: &str, name: &'a str, help: &str) -> MetricFamily<'a> {
        let heading = format!("# HELP felis_{name} {help}\n# TYPE felis_{name} {kind}\n");
        MetricFamily {
            text: &mut self.text,
            name,
            heading: Some(heading),
        }
    }
}

impl MetricFamily<'_> {
    pub fn add(&mut self, labels: Labels, value: impl Into<f64>) {
        self.write("", labels, value.into());
    }

    pub fn add_latency(&mut self, labels: Labels, latency: &Latency) {
        let mut add_bucket = |bound: &str, count: u64| {
            self.write(
                "_bucket",
                &[labels, &[("le", bound)]].concat(),
                count as f64,
            );
        };
        for (bound, count) in Latency::BOUNDS.iter().zip(latency.buckets) {
            add_bucket(&bound.to_string(), count);
        }
        add_bucket("+Inf", latency.count);
        self.write("_sum", labels, latency.seconds);
        self.write("_count", labels, latency.count as f64);
    }

    fn write(&mut self, suffix: &str, labels: Labels, value: f64) {
        if let Some(heading) = self.heading.take() {
            self.text.push_str(&heading);
        }
        self.text.extend(["felis_", self.name, suffix]);
        for (position, (label, text)) in labels.iter().enumerate() {
            let separator = if position == 0 { "{" } else { "," };
            self.text.extend([separator, label, "=\""]);
            for character in text.chars() {
                match character {
                    '\\' | '"' => self.text.extend(['\\', character]),
                    '\n' => self.text.push_str("\\n"),
                    _ => self.text.push(character),
                }
            }
            self.text.push('"');
        }

        if !labels.is_empty() {
            self.text.push('}');
        }
        writeln!(self.text, " {value}").ok();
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
    let mut page = Exposition::default();
    page.gauge("g", "Help.")
        .add(&[("check", "c"), ("vip", name)], 0.25);
    page.counter("empty", "Help.");
    page.histogram("h", "Help.")
        .add_latency(&[("check", name)], &latency);
    assert_eq!(page.into_text(), expected);
}
