//! felis making 10,000 checks a second.

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use felis_lab::{Felis, Site, wait_eq};

use super::{
    Report,
    daemon::reactions,
    observer::Observer,
    servers::{self, DNS, KEPT_ALIVE, vips},
    threads::Ticks,
};

pub fn run(binary: &Path, report: &mut Report) {
    for (check, name) in [(KEPT_ALIVE, "kept-alive HTTP"), (DNS, "DNS")] {
        eprintln!("10,000 checks a second: {name}");
        throughput(binary, check, name, report);
    }
    eprintln!("Reaction with 10,000 VIPs");
    reaction(binary, report);
}

struct PassCount {
    at: Instant,
    passes: f64,
}

/// How many probes have passed, of all checks.
pub fn passes(felis: &Felis) -> f64 {
    let page = felis.http("GET /metrics").body;
    page.lines()
        .filter(|line| line.starts_with("felis_check_total") && line.contains("\"pass\""))
        .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok())
        .sum()
}

fn throughput(binary: &Path, check: &str, name: &str, report: &mut Report) {
    let site = Site::new();
    let _servers = servers::start(&site);
    Felis::configure(
        &site.edge,
        &format!(
            "{}required = false\n{}",
            Site::HEAD,
            vips(0..10_000, check, "")
        ),
    );

    let felis = Felis::launch(
        &site.edge,
        binary,
        site.edge.line(&format!(
            "taskset -c 0 {} run --config felis.toml",
            binary.display()
        )),
    );
    wait_eq(
        || felis.http("GET /status?limit=0").json()["totals"]["announced"].clone(),
        10_000,
    );

    // Each scrape reads the counts at its start, so the time from one start to the next is the
    // window.
    let read = || PassCount {
        at: Instant::now(),
        passes: passes(&felis),
    };

    let mut before = read();
    for _ in 0..3 {
        let cpu = felis.process.usage().cpu;
        std::thread::sleep(Duration::from_secs(3));
        report.add(
            "Share of the core at 10,000 checks a second",
            "%",
            name,
            felis.process.usage().cpu.saturating_sub(cpu).as_secs_f64() / 3.0 * 100.0,
        );
        let after = read();
        report.add(
            "Checks passed on one core, of 10,000 due",
            "a second",
            name,
            (after.passes - before.passes) / (after.at - before.at).as_secs_f64(),
        );
        before = after;
    }
}

/// 200 VIPs fail over and over, among 9,800 that are checked every second.
fn reaction(binary: &Path, report: &mut Report) {
    const MEASURE: &str = "Failing reply to withdrawal, 10,000 VIPs";
    // The tail of the reaction follows this, so neither can be read alone.
    const STOLEN: &str = "Processor time stolen by the hypervisor during those reactions";
    let site = Site::new();
    let _servers = servers::start(&site);
    let observer = Observer::start(&site.router);
    let watched = Site::numbered_vips(200, "interval = '1s', timeout = '900ms', fall = 1");
    let config = |round: u32| {
        format!(
            "{}{watched}{}",
            Site::HEAD,
            vips(200..10_000, KEPT_ALIVE, &format!("announce.med = {round}"))
        )
    };
    let felis = Felis::start(&site.edge, binary, &config(0));
    wait_eq(|| observer.table().routes.len(), 10_000);

    let ticks = || Ticks::now().expect("the kernel counts them");
    let mut sample = |subject| {
        for _ in 0..10 {
            let before = ticks();
            for time in reactions(&site, &observer, 0..200) {
                report.add(MEASURE, "ms", subject, time);
            }
            report.add(STOLEN, "%", subject, ticks().percent_stolen_since(before));
        }
    };
    sample("steady");

    let done = AtomicBool::new(false);
    let files = [1, 2].map(config);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for file in files.iter().cycle().take_while(|_| !done.load(Relaxed)) {
                felis.reload(file);
            }
        });
        sample("under back-to-back reloads");
        done.store(true, Relaxed);
    });
}
