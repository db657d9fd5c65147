//! felis with tens of thousands of VIPs.

use std::{
    path::Path,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::{Duration, Instant},
};

use felis_lab::{Felis, Process, Site, nginx, wait_eq, wait_until};

use super::{
    Report,
    daemon::{milliseconds, reactions},
    observer::Observer,
};

const HTTP: &str = "type = 'http', http = { host = '127.0.0.1', port = 81, url = '/healthz' }";
const KEPT_ALIVE: &str = "type = 'http', http = { host = '127.0.0.1', port = 81, keep_alive = true }";
const DNS: &str = "type = 'dns', dns = { resolver = '127.0.0.1', names = ['a.example'] }";

fn vips(numbers: std::ops::Range<u32>, check: &str, policy: &str) -> String {
    let vip = |n| {
        format!(
            "[[vips]]\nname = 'v{n}'\nprefix = '{}'\ncheck = {{ timeout = '900ms', {check} }}\npolicy = {{ {policy} }}\n",
            Site::address(n)
        )
    };
    numbers.map(vip).collect()
}

/// nginx and dnsmasq, on the second processor.
fn servers(site: &Site) -> [Process; 2] {
    let http = "keepalive_requests 1000000; server { listen 81 backlog=4096; return 200 ok; }";
    let dnsmasq = "dnsmasq -d --no-resolv --no-hosts --conf-file=/dev/null --host-record=a.example,192.0.2.7";
    let servers = [nginx(&site.edge, http, "127.0.0.1:81"), site.edge.start("dnsmasq", dnsmasq)];
    site.edge.wait_for_port("127.0.0.1:53");
    for server in &servers {
        site.edge.run(&format!("taskset --cpu-list --pid 1 {}", server.id()));
    }
    servers
}

fn timed(work: impl FnOnce()) -> f64 {
    let started = Instant::now();
    work();
    milliseconds(started.elapsed())
}

pub fn run(binary: &Path, report: &mut Report) {
    for (count, name) in [(100, "100 VIPs"), (10_000, "10,000 VIPs"), (65_536, "65,536 VIPs")] {
        eprintln!("{name}");
        operations(binary, count, name, report);
    }
    for (check, name) in [(KEPT_ALIVE, "kept-alive HTTP"), (DNS, "DNS")] {
        eprintln!("10,000 checks a second: {name}");
        throughput(binary, check, name, report);
    }
    eprintln!("Reaction with 10,000 VIPs");
    reaction(binary, report);
}

fn operations(binary: &Path, count: u32, name: &str, report: &mut Report) {
    let site = Site::new();
    let (_servers, bird) = (servers(&site), site.bird());
    // Each reload gives every VIP another route, and the first also replaces one in a hundred.
    let config = |round: u32| {
        let first = round.min(1) * count / 100;
        format!(
            "{}{}",
            Site::HEAD,
            vips(first..first + count, &format!("interval = '1m', {HTTP}"), &format!("announce.med = {round}"))
        )
    };
    let felis = Felis::start(&site.edge, binary, &config(0));
    for goal in [count / 2, count] {
        wait_until("the routes", || bird.count("edge") >= goal.into());
    }
    report.add("Memory (PSS)", "MB", name, felis.process.usage().pss_bytes as f64 / 1e6);
    for round in 1..=3 {
        Felis::configure(&site.edge, &config(round));
        report.add("Reload", "ms", name, timed(|| felis.cli("reload").expect(0, "applied")));
        report.add("Validate", "ms", name, timed(|| felis.cli("validate").expect(0, "is valid")));
        report.add("Scrape", "ms", name, timed(|| drop(site.edge.run("curl -fso /dev/null 127.0.0.1:59179/metrics"))));

        wait_eq(|| bird.count("edge"), u64::from(count));
        bird.ask("restart edge");
        wait_until("the old routes to go", || bird.count("edge") == 0);
        while !bird.ask("show protocols edge").contains("Established") {}
        report.add("Full announcement to BIRD", "ms", name, timed(|| wait_eq(|| bird.count("edge"), u64::from(count))));
    }
    report.add(
        "Memory (PSS) after three reloads and scrapes",
        "MB",
        name,
        felis.process.usage().pss_bytes as f64 / 1e6,
    );
}

fn throughput(binary: &Path, check: &str, name: &str, report: &mut Report) {
    let site = Site::new();
    let _servers = servers(&site);
    Felis::configure(&site.edge, &format!("{}required = false\n{}", Site::HEAD, vips(0..10_000, check, "")));
    let felis = Felis::launch(
        &site.edge,
        binary,
        site.edge.line(&format!("taskset -c 0 {} run --config felis.toml", binary.display())),
    );
    wait_eq(|| felis.http("GET /status?limit=0").json()["totals"]["announced"].clone(), 10_000);
    // Each scrape reads the counts at its start, so the time from one start to the next is the window.
    let read = || {
        let (at, page) = (Instant::now(), felis.http("GET /metrics").body);
        let passes = page.lines().filter(|line| line.starts_with("felis_check_total") && line.contains("\"pass\""));
        (at, passes.filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok()).sum::<f64>())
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
            (after.1 - before.1) / (after.0 - before.0).as_secs_f64(),
        );
        before = after;
    }
}

/// 200 VIPs fail over and over, among 9,800 that are checked every second.
fn reaction(binary: &Path, report: &mut Report) {
    const MEASURE: &str = "Failing reply to withdrawal, 10,000 VIPs";
    let site = Site::new();
    let (_servers, observer) = (servers(&site), Observer::start(&site.router));
    let watched = (0..200).map(|n| {
        Site::vip_with(
            &format!("v{n}"),
            &Site::address(n).to_string(),
            "interval = '1s', timeout = '900ms', fall = 1",
            "fail_action = 'withdraw'",
        )
    });
    let watched: String = watched.collect();
    let config = |round: u32| {
        format!("{}{watched}{}", Site::HEAD, vips(200..10_000, KEPT_ALIVE, &format!("announce.med = {round}")))
    };
    let felis = Felis::start(&site.edge, binary, &config(0));
    wait_eq(|| observer.table().routes.len(), 10_000);
    let mut sample = |subject| {
        (0..4)
            .flat_map(|_| reactions(&site, &observer, 0..200))
            .for_each(|time| report.add(MEASURE, "ms", subject, time));
    };
    sample("steady");
    let (done, files) = (AtomicBool::new(false), [1, 2].map(config));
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
