//! What a silent cut costs on the rack.

use std::{path::Path, time::Duration};

use felis_lab::{Queries, Rack, wait_eq};

use super::{Report, daemon::milliseconds};

pub fn run(binary: &Path, report: &mut Report) {
    eprintln!("The rack");
    let rack = Rack::new();
    let [felis, _other] = rack.start(binary);
    let queries = Queries::start(&rack.client, Rack::DNS);
    for _ in 0..7 {
        Rack::wait_until_whole(&felis);
        wait_eq(
            || {
                rack.tors[0]
                    .run(&format!("ip route show {}", Rack::DNS))
                    .matches("via")
                    .count()
            },
            2,
        );
        queries.wait_until_all_are_answered();
        // BFD speeds up within a second of coming up.
        queries.wait_until_all_are_answered();

        rack.set_cut(true);
        wait_eq(|| felis.metric("felis_default_route_next_hops"), Some(2.0));
        let lost = queries.wait_until_all_are_answered();
        let window = lost
            .first()
            .zip(lost.last())
            .map_or(Duration::ZERO, |(first, last)| *last - *first);
        let measure = "An uplink silently cut, BFD at 100 ms × 3";
        report.add(
            measure,
            "ms",
            "first lost reply to last",
            milliseconds(window),
        );

        // By felis's own log, which tells of the route once the kernel lists it so.
        let log = felis.process.log();
        let time_of = |words: &str| {
            let line = log
                .lines()
                .rfind(|line| line.contains(words))
                .expect("a line");
            let minutes: f64 = line[14..16].parse().expect("a time");
            minutes * 60.0 + line[17..26].parse::<f64>().expect("a time")
        };
        let seconds = (time_of("ipv4 default route") - time_of("BFD down")).rem_euclid(3600.0);
        report.add(
            measure,
            "ms",
            "BFD's verdict to the new route",
            1000.0 * seconds,
        );
        rack.set_cut(false);
    }
}
