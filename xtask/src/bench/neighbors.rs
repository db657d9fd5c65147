//! felis with 256 neighbors, and under floods at its routing ports.

use std::{
    path::Path,
    time::{Duration, Instant},
};

use felis_lab::{Crowd, Felis, Flow, Site, wait_eq, wait_until};

use super::{
    Report,
    bfd_tap::{BFD, BfdTap},
    daemon::milliseconds,
    servers::{self, HTTP, vips},
};

const GAP: &str = "Longest gap between BFD packets at 100 ms";
const CROWD: u8 = 255;

pub fn run(binary: &Path, report: &mut Report) {
    for (count, name) in [(10_000, "256 × 10,000"), (65_536, "256 × 65,536")] {
        eprintln!("{name}");
        crowded(binary, count, name, report);
    }
    eprintln!("Floods");
    flooded(binary, report);
}

/// BIRD and 255 other routers, and a VIP for each prefix.
fn crowded(binary: &Path, count: u32, name: &str, report: &mut Report) {
    let site = Site::new();
    let _servers = servers::start(&site);
    let tap = BfdTap::start(&site);
    let crowd = Crowd::start(&site, CROWD, [198, 51, 100, 10].into());
    crowd.host.write(
        "shut.nft",
        "table ip t { chain c { type filter hook input priority 0; reject with tcp reset; }; }",
    );
    crowd.host.run("nft -f shut.nft");

    let watched = Site::vip_with(
        "web",
        "198.51.100.10",
        "interval = '1h', timeout = '5s', fall = 1",
        "fail_action = 'withdraw', node_drain = false",
    );
    let others = vips(0..count - 1, &format!("interval = '10m', {HTTP}"), "");
    let felis = Felis::start(
        &site.edge,
        binary,
        &format!("{}{BFD}{}{watched}{others}", Site::HEAD, crowd.neighbors()),
    );
    for goal in [count / 2, count] {
        wait_until("BIRD's routes", || tap.bird.count("edge") >= goal.into());
    }

    // Each waits until every router has been sent that many routes more.
    let announcing = |each: u32, work: &mut dyn FnMut()| {
        let goal = crowd.tally().announced + u64::from(CROWD) * u64::from(each);
        work();
        wait_until("the routes", || crowd.tally().announced >= goal);
    };
    let gap =
        tap.longest_gap(|| announcing(count, &mut || drop(crowd.host.run("nft flush ruleset"))));
    report.add(GAP, "ms", &format!("{name}: sessions come up"), gap);
    report.add(
        "Memory (PSS) with 256 neighbors",
        "MB",
        name,
        felis.process.usage().pss_bytes as f64 / 1e6,
    );

    for _ in 0..5 {
        let gap = tap.longest_gap(|| announcing(count, &mut || crowd.refresh()));
        report.add(GAP, "ms", &format!("{name}: refresh"), gap);

        let gap = tap.longest_gap(|| {
            announcing(count - 1, &mut || {
                let reaction = fail_during_drain(&site, &felis, &crowd);
                report.add(
                    "Failing reply to withdrawal at the last router, during a drain",
                    "ms",
                    name,
                    reaction,
                );
            });
        });
        report.add(GAP, "ms", &format!("{name}: drain"), gap);
        wait_eq(|| tap.bird.count("edge"), u64::from(count) - 1);

        let goal = crowd.tally().withdrawn + u64::from(CROWD) * u64::from(count - 1);
        let started = Instant::now();
        felis.cli("drain --withdraw").expect(0, "drained");
        while crowd.tally().withdrawn < goal || tap.bird.count("edge") > 0 {
            assert!(started.elapsed() < felis_lab::TIMEOUT, "the routes stay");
            std::thread::sleep(Duration::from_millis(2));
        }
        report.add(
            "drain --withdraw until the last route is gone",
            "ms",
            name,
            milliseconds(started.elapsed()),
        );

        site.service.mend("/web");
        announcing(count, &mut || {
            felis.cli("undrain").expect(0, "undrained");
            felis.http("POST /api/v1/vips/web/check");
        });
    }
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
}

/// Breaks the watched service as the drain's first UPDATEs arrive.
fn fail_during_drain(site: &Site, felis: &Felis, crowd: &Crowd) -> f64 {
    crowd.tally().watched_withdrawals.clear();
    let before = crowd.tally().announced;
    std::thread::scope(|scope| {
        scope.spawn(|| felis.cli("drain").expect(0, "drained"));
        while crowd.tally().announced == before {
            std::thread::sleep(Duration::from_micros(200));
        }
        site.service.fail("/web");
        felis.http("POST /api/v1/vips/web/check");
    });

    wait_eq(
        || crowd.tally().watched_withdrawals.len(),
        usize::from(CROWD),
    );
    let last = crowd
        .tally()
        .watched_withdrawals
        .iter()
        .copied()
        .max()
        .expect("a router");
    milliseconds(last - site.service.failed_at("/web").expect("a failing reply"))
}

fn flooded(binary: &Path, report: &mut Report) {
    const VIP: &str = "198.51.100.10";
    let site = Site::new();
    let tap = BfdTap::start(&site);
    let multihop = "[[bgp.neighbors]]\nname = 'far'\naddress = '192.0.2.9'\npeer_asn = 1\n\
                    enable_multihop = true\nbfd.enabled = true\n";
    let vip = Site::constant_vip("web", VIP) + "manage_address = true";
    let felis = Felis::start(
        &site.edge,
        binary,
        &format!("{}{BFD}{multihop}{vip}", Site::HEAD),
    );
    wait_eq(|| tap.bird.count("edge"), 1);

    for (protocol, port) in [
        ("UDP", 9999),
        ("UDP", 3784),
        ("UDP", 4784),
        ("TCP", 9999),
        ("TCP", 179),
    ]
    .repeat(3)
    {
        let subject = format!("a flood to a VIP's {protocol} port {port}");
        let gap = tap.longest_gap(|| {
            let flood = match protocol {
                "UDP" => Flow::to_port(&site.router, VIP, port, Duration::ZERO),
                _ => Flow::of_syns(&site.router, VIP, port),
            };
            std::thread::sleep(Duration::from_secs(2));
            report.add(
                "The floods' rates",
                "a second",
                &subject,
                flood.stop() as f64 / 2.0,
            );
        });
        report.add(GAP, "ms", &subject, gap);
    }
    assert_eq!(felis.metric("felis_bgp_session_flaps_total"), Some(0.0));
}
