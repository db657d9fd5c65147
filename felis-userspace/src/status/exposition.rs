//! Prometheus's text format, written straight from a snapshot. A registry would first copy every label of what may be
//! a million series.

use std::fmt::Write;

use crate::engine::Latency;

type Labels<'a> = &'a [(&'a str, &'a str)];

/// Takes a family's series, one at a time.
pub type Sampler<'a> = &'a mut dyn FnMut(Labels, f64);

/// Every name gets `felis_` before it. A family with no series is left out.
#[derive(Default)]
pub struct Exposition(String);

impl Exposition {
    pub fn into_text(self) -> String {
        self.0
    }

    pub fn gauge(&mut self, name: &str, help: &str, series: impl FnOnce(Sampler)) {
        self.family(name, help, "gauge", |page| {
            series(&mut |labels, value| page.sample(name, labels, value))
        });
    }

    pub fn counter(&mut self, name: &str, help: &str, series: impl FnOnce(Sampler)) {
        self.family(name, help, "counter", |page| {
            series(&mut |labels, value| page.sample(name, labels, value))
        });
    }

    pub fn histogram<'a, const N: usize>(
        &mut self,
        name: &str,
        help: &str,
        series: impl Iterator<Item = ([(&'a str, &'a str); N], &'a Latency)>,
    ) {
        let [bucket, sum, count] = ["bucket", "sum", "count"].map(|part| format!("{name}_{part}"));
        let bounds: Vec<_> = Latency::BOUNDS
            .iter()
            .map(f64::to_string)
            .chain(["+Inf".into()])
            .collect();
        self.family(name, help, "histogram", |page| {
            for (labels, latency) in series {
                for (bound, within) in bounds
                    .iter()
                    .zip(latency.buckets.into_iter().chain([latency.count]))
                {
                    page.sample(
                        &bucket,
                        &[&labels[..], &[("le", bound)]].concat(),
                        within as f64,
                    );
                }
                page.sample(&sum, &labels, latency.seconds);
                page.sample(&count, &labels, latency.count as f64);
            }
        });
    }

    fn family(&mut self, name: &str, help: &str, kind: &str, samples: impl FnOnce(&mut Self)) {
        let start = self.0.len();
        writeln!(
            self.0,
            "# HELP felis_{name} {help}\n# TYPE felis_{name} {kind}"
        )
        .ok();
        let heading_end = self.0.len();
        samples(self);
        if self.0.len() == heading_end {
            self.0.truncate(start);
        }
    }

    fn sample(&mut self, name: &str, labels: Labels, value: f64) {
        self.0.extend(["felis_", name]);
        for (at, (label, text)) in labels.iter().enumerate() {
            self.0
                .extend([if at == 0 { "{" } else { "," }, label, "=\""]);
            for character in text.chars() {
                match character {
                    '\\' | '"' => self.0.extend(['\\', character]),
                    '\n' => self.0.push_str("\\n"),
                    _ => self.0.push(character),
                }
            }
            self.0.push('"');
        }
        writeln!(
            self.0,
            "{} {value}",
            if labels.is_empty() { "" } else { "}" }
        )
        .ok();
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
    page.gauge("g", "Help.", |add| {
        add(&[("check", "c"), ("vip", name)], 0.25)
    });
    page.counter("empty", "Help.", |_| {});
    page.histogram("h", "Help.", [([("check", name)], &latency)].into_iter());
    assert_eq!(page.into_text(), expected);
}
