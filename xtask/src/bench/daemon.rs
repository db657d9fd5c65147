//! The daemon beside its peers, with 100 VIPs.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use felis_lab::{Felis, Process, Signal, Site, Usage, wait_eq, wait_for, wait_until};

use super::{Report, observer::Observer, peers};

pub fn milliseconds(duration: Duration) -> f64 {
    duration.as_secs_f64() * 1e3
}

/// Waits with no pauses, which would be measured too.
pub fn spin_until(what: &str, look: impl Fn() -> bool) {
    let started = Instant::now();
    while !look() {
        assert!(
            started.elapsed() < felis_lab::TIMEOUT,
            "waited in vain for {what}"
        );
    }
}

/// Breaks these VIPs' services, and returns for each the time from its failing reply to its
/// withdrawal's arrival.
pub fn reactions(site: &Site, observer: &Observer, vips: std::ops::Range<u32>) -> Vec<f64> {
    wait_until("the routes", || {
        vips.clone()
            .all(|n| observer.table().routes.contains(&Site::address(n)))
    });
    observer.table().withdrawn_at.clear();
    for n in vips.clone() {
        site.service.fail(&format!("/v{n}"));
    }

    let times = vips.filter_map(|n| {
        let withdrawn_at = wait_for("a withdrawal", || {
            observer
                .table()
                .withdrawn_at
                .get(&Site::address(n))
                .copied()
        });
        let failed_at = site.service.failed_at(&format!("/v{n}"));
        site.service.mend(&format!("/v{n}"));
        // A peer that is short of CPU also withdraws what is healthy, and that is no sample.
        withdrawn_at
            .checked_duration_since(failed_at?)
            .map(milliseconds)
    });
    times.collect()
}

pub fn beside_peers(felis: &Path, healthchecker: &Path, report: &mut Report) {
    type Start<'a> = &'a dyn Fn(&Site) -> Vec<Process>;
    let subjects: [(&str, Start); 3] = [
        ("felis", &|site| peers::felis(site, felis)),
        ("ExaBGP", &peers::exabgp),
        ("anycast-healthchecker with BIRD", &|site| {
            peers::healthchecker(site, healthchecker)
        }),
    ];
    for (round, (name, start)) in (0..3).flat_map(|round| subjects.map(|subject| (round, subject)))
    {
        eprintln!("100 VIPs: {name}, round {}", round + 1);
        let site = Site::new();
        let observer = Observer::start(&site.router);
        let processes = start(&site);
        // A hundred Python interpreters can take longer to start than the lab's timeout.
        for goal in [1, peers::VIPS as usize * 9 / 10] {
            wait_until("the routes", || observer.table().ever_announced() >= goal);
        }

        let usage = || {
            processes
                .iter()
                .flat_map(Process::family)
                .map(Usage::of)
                .collect::<Vec<_>>()
        };
        let cpu = || usage().iter().map(|usage| usage.cpu).sum::<Duration>();
        let checks = || site.service.requests("/v").len();
        let cpu_before = cpu();
        let checks_before = checks();
        for n in round * 5..round * 5 + 5 {
            report.add(
                "Failing reply to withdrawal, 100 VIPs",
                "ms",
                name,
                wait_for("a sample", || {
                    reactions(&site, &observer, n * 7..n * 7 + 1).pop()
                }),
            );
            // The least of several looks leaves out the checks that happen to be running.
            let memory = (0..3)
                .map(|_| usage().iter().map(|usage| usage.pss_bytes).sum::<u64>())
                .min()
                .unwrap_or_default();
            report.add("Memory (PSS), 100 VIPs", "MB", name, memory as f64 / 1e6);
        }
        wait_until("500 checks", || checks() >= checks_before + 500);
        let cpu_used = cpu().saturating_sub(cpu_before);
        report.add(
            "CPU an HTTP check, 100 VIPs",
            "ms",
            name,
            milliseconds(cpu_used) / (checks() - checks_before) as f64,
        );
    }
}

/// How long BIRD keeps the routes of a node that goes silent, at 50 ms × 3.
pub fn bfd(binary: &Path, report: &mut Report) {
    eprintln!("BFD");
    let site = Site::new();
    let protocol = "protocol bfd { interface \"*\" { interval 50 ms; multiplier 3; }; }";
    let bird = site.bird_with(
        "local as 65000; neighbor 192.0.2.2 as 65001; bfd;",
        "",
        protocol,
    );
    let keys = "bfd = \
                { enabled = true, desired_minimum_tx_interval = '50ms', required_minimum_receive \
                = '50ms' }\n";
    let felis = Felis::start(
        &site.edge,
        binary,
        &format!(
            "{}{keys}{}",
            Site::HEAD,
            Site::constant_vip("web", "198.51.100.10")
        ),
    );

    site.edge.write(
        "cut.nft",
        "table inet cut { chain out { type filter hook output priority 0; oifname eth0 drop; }; }",
    );
    for is_frozen in [true, false].repeat(4) {
        wait_until("BFD to speed up", || {
            bird.ask("show bfd sessions").contains("0.150")
        });
        wait_eq(|| bird.count("edge"), 1);
        let started = Instant::now();
        if is_frozen {
            felis.process.signal(Signal::STOP);
        } else {
            site.edge.run("nft -f cut.nft");
        }
        spin_until("BFD to take the routes", || bird.count("edge") == 0);
        let subject = if is_frozen {
            "felis frozen"
        } else {
            "link cut"
        };
        report.add(
            "Routes gone at BIRD, BFD at 50 ms × 3",
            "ms",
            subject,
            milliseconds(started.elapsed()),
        );
        felis.process.signal(Signal::CONT);
        site.edge.run("nft flush ruleset");
    }
}
