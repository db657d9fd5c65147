//! Samples in; tables, JSON and a chart out.

use std::fmt::Write;

use serde_json::{Value, json};

pub struct Figure {
    pub median: f64,
    /// The 10th and the 90th percentile.
    pub spread: [f64; 2],
    pub p99: f64,
}

impl Figure {
    pub fn of(mut samples: Vec<f64>) -> Self {
        samples.sort_by(f64::total_cmp);
        let at = |percent: usize| samples[((samples.len() - 1) * percent + 50) / 100];
        Self {
            median: at(50),
            spread: [at(10), at(90)],
            p99: at(99),
        }
    }
}

struct Row {
    measure: String,
    unit: &'static str,
    subject: String,
    samples: Vec<f64>,
}

#[derive(Default)]
pub struct Report(Vec<Row>);

impl Report {
    pub fn add(&mut self, measure: &str, unit: &'static str, subject: &str, sample: f64) {
        if let Some(row) = self
            .0
            .iter_mut()
            .find(|row| row.measure == measure && row.subject == subject)
        {
            row.samples.push(sample);
        } else {
            let after = self
                .0
                .iter()
                .rposition(|row| row.measure == measure)
                .map_or(self.0.len(), |at| at + 1);
            self.0.insert(
                after,
                Row {
                    measure: measure.into(),
                    unit,
                    subject: subject.into(),
                    samples: vec![sample],
                },
            );
        }
    }

    pub fn tables(&self) -> String {
        let mut text = String::new();
        for rows in self.0.chunk_by(|a, b| a.measure == b.measure) {
            let heading = format!("{} ({})", rows[0].measure, rows[0].unit);
            writeln!(
                text,
                "\n{heading}\n  {:38}{:>10}{:>26}{:>9}",
                "", "median", "10% to 90%", "samples"
            )
            .ok();
            for row in rows {
                let Figure {
                    median,
                    spread: [low, high],
                    p99,
                } = Figure::of(row.samples.clone());
                let tail = if row.samples.len() >= 100 {
                    format!("   99%: {p99:.2}")
                } else {
                    String::new()
                };
                writeln!(
                    text,
                    "  {:38}{median:10.2}{:>26}{:9}{tail}",
                    row.subject,
                    format!("{low:.2} to {high:.2}"),
                    row.samples.len()
                )
                .ok();
            }
        }
        text
    }

    pub fn json(&self) -> Value {
        let rows = self.0.iter().map(
            |Row {
                 measure,
                 unit,
                 subject,
                 samples,
             }| {
                let Figure {
                    median,
                    spread: [p10, p90],
                    p99,
                } = Figure::of(samples.clone());
                let round = |value: f64| (value * 1000.0).round() / 1000.0;
                json!({
                    "measure": measure,
                    "unit": unit,
                    "subject": subject,
                    "median": round(median),
                    "p10": round(p10),
                    "p90": round(p90),
                    "p99": round(p99),
                    "samples": samples.len(),
                })
            },
        );
        let processors = std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default();
        let mut models = processors
            .lines()
            .filter_map(|line| line.strip_prefix("model name")?.split(": ").nth(1));
        let kernel = rustix::system::uname()
            .release()
            .to_string_lossy()
            .split('-')
            .next()
            .map(str::to_owned);
        json!({
            "processors": models.clone().count(),
            "processor": models.next(),
            "kernel": kernel,
            "results": rows.collect::<Vec<_>>(),
        })
    }
}

/// `new`, with the results in `saved` of the measures that it lacks.
pub fn merged(saved: Option<Value>, mut new: Value) -> Value {
    let mut rows = saved
        .and_then(|saved| saved["results"].as_array().cloned())
        .unwrap_or_default();
    let fresh = new["results"].as_array().cloned().unwrap_or_default();
    rows.retain(|row| fresh.iter().all(|other| other["measure"] != row["measure"]));
    new["results"] = [rows, fresh].concat().into();
    new
}

/// The own cost of a packet, as bars.
pub fn chart(json: &Value) -> String {
    let rows: Vec<_> = json["results"]
        .as_array()
        .into_iter()
        .flatten()
        .filter(|row| row["unit"] == "ns")
        .collect();
    let median = |row: &Value| row["median"].as_f64().unwrap_or_default();
    let longest = rows.iter().map(|row| median(row)).fold(1.0, f64::max);
    let mut bars = String::new();
    let mut y = 34;
    for group in rows
        .chunk_by(|a, b| a["measure"] == b["measure"])
        .filter(|group| group.len() > 1)
    {
        let measure = group[0]["measure"]
            .as_str()
            .unwrap_or_default()
            .trim_start_matches("Own cost: ");
        write!(bars, r#"<text x="12" y="{}">{measure}</text>"#, y + 20).ok();
        for row in group {
            let subject = row["subject"].as_str().unwrap_or_default();
            let width = median(row).max(0.0) / longest * 330.0;
            let colour = if subject == "felis" {
                "#14783f"
            } else {
                "#97a2b2"
            };
            write!(
                bars,
                r#"<rect x="270" y="{}" width="{width:.0}" height="12" fill="{colour}"/>"#,
                y + 2
            )
            .ok();
            writeln!(
                bars,
                r#"<text x="{:.0}" y="{}">{:.1} {subject}</text>"#,
                width + 276.0,
                y + 12,
                median(row)
            )
            .ok();
            y += 15;
        }
        y += 9;
    }

    format!(
        "<svg xmlns=\"http://www.w3.org/2000/svg\" width=\"720\" height=\"{y}\" \
         font-family=\"sans-serif\" font-size=\"12\" fill=\"#1b2330\">\n\
         <rect width=\"100%\" height=\"100%\" fill=\"#fff\"/>\n\
         <text x=\"12\" y=\"20\" font-weight=\"bold\">Nanoseconds a packet beyond an empty XDP \
         program; less is better</text>\n{bars}</svg>\n"
    )
}
