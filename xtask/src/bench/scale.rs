//! felis with tens of thousands of VIPs.

use std::{cell::LazyCell, path::Path, sync::mpsc, time::Instant};

use felis_lab::{Bird, Felis, Finished, Process, Site, wait_eq, wait_until};
use rustix::process::Pid;

use super::{
    Report,
    daemon::{milliseconds, spin_until},
    servers::{self, HTTP, vips},
    threads,
};

fn timed(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    milliseconds(started.elapsed())
}

/// The sizes take turns, so that a slow minute of the machine is not taken for growth.
pub fn run(binary: &Path, report: &mut Report) {
    const ROUNDS: u32 = 7;
    std::thread::scope(|scope| {
        let nodes = [
            (100, "100 VIPs"),
            (10_000, "10,000 VIPs"),
            (65_536, "65,536 VIPs"),
        ]
        .map(|(count, name)| {
            let (turn, turns) = mpsc::channel();
            let (done, samples) = mpsc::channel();
            // A lab belongs to its thread.
            scope.spawn(move || {
                let node = LazyCell::new(|| Node::start(binary, count));
                turns
                    .iter()
                    .try_for_each(|round| done.send(node.measure(round)))
            });
            (name, turn, samples)
        });
        for round in 0..=ROUNDS {
            for (name, turn, samples) in &nodes {
                eprintln!("{name}: round {round} of {ROUNDS}");
                turn.send(round).ok();
                for (measure, unit, sample) in samples.recv().expect("the round has failed") {
                    report.add(measure, unit, name, sample);
                }
            }
        }
    });
}

struct Node {
    count: u32,
    felis: Felis,
    bird: Bird,
    _rest: ([Process; 2], Site),
}

impl Node {
    fn start(binary: &Path, count: u32) -> Self {
        let site = Site::new();
        let servers = servers::start(&site);
        let bird = site.bird();
        // A copy of its own, or the nodes would share its pages, and each seem smaller.
        let copy = site.edge.path("felis");
        std::fs::copy(binary, &copy).expect("room in the lab");
        let felis = Felis::start(&site.edge, &copy, &Self::config(count, 0));
        for goal in [count / 2, count] {
            wait_until("the routes", || bird.count("edge") >= goal.into());
        }
        Self {
            count,
            felis,
            bird,
            _rest: (servers, site),
        }
    }

    /// Each round gives every VIP another route, and the first also replaces one in a hundred.
    fn config(count: u32, round: u32) -> String {
        let first = round.min(1) * count / 100;
        let check = format!("interval = '1m', {HTTP}");
        let policy = format!("announce.med = {round}");
        format!(
            "{}{}",
            Site::HEAD,
            vips(first..first + count, &check, &policy)
        )
    }

    fn measure(&self, round: u32) -> Vec<(&'static str, &'static str, f64)> {
        let Self { felis, bird, .. } = self;
        let count = u64::from(self.count);
        let megabytes = || felis.process.usage().pss_bytes as f64 / 1e6;
        if round == 0 {
            return vec![("Memory (PSS)", "MB", megabytes())];
        }
        Felis::configure(&felis.host, &Self::config(self.count, round));
        // With `--config` the command would parse the file too, which a plain `felis reload` does
        // not.
        let mut command = felis.host.command(&felis.binary);
        command.args(["reload", "--socket", "felis.sock"]);
        let reload = timed(|| Finished::of(&mut command).expect(0, "applied"));
        wait_eq(|| bird.count("edge"), count);
        let validate = timed(|| felis.cli("validate").expect(0, "is valid"));
        let scrape = timed(|| {
            felis
                .host
                .run("curl -fso /dev/null 127.0.0.1:59179/metrics");
        });

        bird.ask("restart edge");
        wait_until("the old routes to go", || bird.count("edge") == 0);
        let routing = Pid::from_raw(felis.process.thread("felis-routing")).expect("a thread's ID");
        let worked = || milliseconds(threads::run_time(routing).expect("felis runs").time);
        let before = worked();
        spin_until("the session", || {
            bird.ask("show protocols edge").contains("Established")
        });
        let announce = timed(|| spin_until("the routes", || bird.count("edge") == count));
        vec![
            ("Validate", "ms", validate),
            ("Reload", "ms", reload),
            ("Full announcement to BIRD", "ms", announce),
            ("felis's CPU for that announcement", "ms", worked() - before),
            ("Scrape", "ms", scrape),
            ("Memory (PSS) after reloads and scrapes", "MB", megabytes()),
        ]
    }
}
