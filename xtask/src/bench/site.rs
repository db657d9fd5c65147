//! The view of a site of 64 nodes with 1,000 VIPs.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use felis_lab::{Fleet, FleetPlan, Site, wait_eq};

use super::{Report, daemon::milliseconds};

const NODES: usize = 64;
const VIPS: u32 = 1000;
const VIEW: &str = "A view of 64 nodes and 1,000 VIPs";

pub fn run(binary: &Path, report: &mut Report) {
    eprintln!("{VIEW}");
    let plan = FleetPlan {
        keys: "xdp.max_prefixes = 2048",
        ..FleetPlan::of(NODES)
    };
    let fleet = Fleet::start(binary, plan);
    let vip = |number| {
        let vip = Site::constant_vip(
            &format!("v{number}"),
            &Site::address(60_000 + number).to_string(),
        );
        vip.replace("'always'", "'always', interval = '1h'") + "neighbors = []\n"
    };
    let vips: String = (1..VIPS).map(vip).collect();
    for (number, felis) in (1..).zip(&fleet.nodes) {
        assert_eq!(
            felis.reload(&(plan.file(number) + &vips))["outcome"],
            "applied"
        );
    }
    let felis = &fleet.nodes[0];
    wait_eq(
        || felis.http("GET /api/v1/site?limit=1").json()["warnings"].to_string(),
        "[]",
    );

    let sent = || {
        felis.host.link("eth0")["stats64"]["tx"]["packets"]
            .as_f64()
            .expect("a count")
    };
    for _ in 0..9 {
        let (before, started) = (sent(), Instant::now());
        std::thread::sleep(Duration::from_secs(2));
        let rate = (sent() - before) / started.elapsed().as_secs_f64();
        report.add(
            "Packets that an idle node of 64 sends",
            "packets/s",
            "felis",
            rate,
        );

        let started = Instant::now();
        let reply = felis.http("GET /api/v1/site");
        report.add(VIEW, "ms", "the API", milliseconds(started.elapsed()));
        assert_eq!(reply.json()["vips"][999]["serving"], NODES);

        let started = Instant::now();
        let status = felis.cli("status --site");
        report.add(
            VIEW,
            "ms",
            "felis status --site",
            milliseconds(started.elapsed()),
        );
        status.expect(0, "64 ready");
    }
}
