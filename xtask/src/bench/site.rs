//! What an idle site sends, and the view of a site of 64 nodes with 1,000 VIPs.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use felis_lab::{Felis, Fleet, FleetPlan, Site, wait_eq};

use super::{Report, daemon::milliseconds};

const ROUNDS: usize = 9;

pub fn run(binary: &Path, report: &mut Report) {
    idle(binary, report);
    view(binary, report);
}

fn idle(binary: &Path, report: &mut Report) {
    const MEASURE: &str = "What an idle node sends to each other node";
    const OTHERS: u8 = 7;
    eprintln!("{MEASURE}");
    let fleet = Fleet::start(binary, FleetPlan::of(usize::from(OTHERS) + 1));
    // The router's end counts what the filter sends, too.
    let sent = || {
        fleet.bird.host.link("node1")["stats64"]["rx"]["packets"]
            .as_f64()
            .expect("a count")
    };
    for _ in 0..ROUNDS {
        let (before, started) = (sent(), Instant::now());
        std::thread::sleep(Duration::from_millis(1800));
        let rate = (sent() - before) / started.elapsed().as_secs_f64();
        report.add(MEASURE, "packets/s", "felis", rate / f64::from(OTHERS));
    }
}

fn view(binary: &Path, report: &mut Report) {
    const MEASURE: &str = "A view of 64 nodes and 1,000 VIPs";
    const NODES: usize = 64;
    eprintln!("{MEASURE}");
    // The echoes of 64 filters are too much for one small machine.
    let plan = FleetPlan {
        has_filter: false,
        ..FleetPlan::of(NODES)
    };
    let mut fleet = Fleet::start(binary, plan);
    let vip = |number: u32| {
        let address = Site::address(60_000 + number).to_string();
        let vip = Site::constant_vip(&format!("v{number}"), &address);
        vip.replace("'always'", "'always', interval = '1h'") + "neighbors = []\n"
    };
    let vips: String = (1..1000).map(vip).collect();
    for (number, felis) in (1..).zip(&fleet.nodes) {
        assert_eq!(
            felis.reload(&(plan.file(number) + &vips))["outcome"],
            "applied"
        );
    }
    // With the filter, the node that is asked takes the time to measure its rates.
    let felis = &mut fleet.nodes[0];
    Felis::configure(
        &felis.host,
        &(plan.file(1).replace("xdp.enabled = false", "") + &vips),
    );
    felis.take_over();
    let (felis, other) = (&fleet.nodes[0], &fleet.nodes[1]);
    let serving = |view: serde_json::Value| view["vips"][999]["serving"].clone();
    wait_eq(|| serving(felis.http("GET /api/v1/site").json()), NODES);

    for _ in 0..ROUNDS {
        let cpu = || [felis, other].map(|node| node.process.usage().cpu);
        let (before, started) = (cpu(), Instant::now());
        let reply = felis.http("GET /api/v1/site");
        report.add(MEASURE, "ms", "the API", milliseconds(started.elapsed()));
        let after = cpu();
        for (at, subject) in ["CPU of the node that is asked", "CPU of another"]
            .into_iter()
            .enumerate()
        {
            report.add(
                MEASURE,
                "ms",
                subject,
                milliseconds(after[at].saturating_sub(before[at])),
            );
        }
        let reports = serving(reply.json()).as_f64().expect("a count");
        report.add(
            "Nodes that report in such a view",
            "nodes",
            "felis",
            reports,
        );

        let started = Instant::now();
        let status = felis.cli("status --site");
        report.add(
            MEASURE,
            "ms",
            "felis status --site",
            milliseconds(started.elapsed()),
        );
        status.expect(0, "a site of 64 nodes");
    }
}
