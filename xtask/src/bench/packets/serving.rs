//! Requests a second that nginx serves through the filter.
//!
//! nginx, the client and so the filter share one processor, and the filter's time is all taken from
//! theirs. The rounds are many and short, since the difference is smaller than the machine's drift.

use std::{net::IpAddr, os::fd::AsFd, path::Path};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use felis_lab::{Host, Site, nginx};

use super::{
    filters::{Setup, counted},
    peers::{attach, rival},
};
use crate::bench::Report;

const ROUNDS: u32 = 31;
const VIP_FILTER: &str = "allow = ['tcp/81', 'tcp/443'], per_source_pps = 10000000";

pub fn run(rivals: &Path, report: &mut Report) -> Result<()> {
    eprintln!("Requests through the filter");
    let site = Site::new();
    let vips = || (0..1000).map(|number| IpAddr::from(Site::address(number)));
    let vip = Site::address(0);
    site.edge.run(&format!("ip address add {vip} dev lo"));
    let http = "keepalive_requests 1000000; server { listen 81; return 200 ok; }";
    let server = nginx(&site.edge, http, "127.0.0.1:81");
    site.edge
        .run(&format!("taskset --cpu-list --pid 0 {}", server.id()));

    let empty = rival(&mut Ebpf::load_file(rivals)?, "pass")?;
    let plain = Setup::default().load(vips())?;
    let full = Setup::filtered(VIP_FILTER)
        .keeping_connections()
        .load(vips())?;
    let through = |program| {
        attach(&site.edge, "eth0", Some(program));
        requests_a_second(&site.router, &format!("http://{vip}:81/"))
    };
    for _ in 0..ROUNDS {
        // The empty program has its turn between the two that are held against it.
        let with_plain = through(plain.objects.program.as_fd())?;
        let with_empty = through(empty.as_fd())?;
        let with_full = through(full.objects.program.as_fd())?;
        report.add("Requests served", "a second", "empty program", with_empty);
        for (name, rate) in [
            ("a plain VIP", with_plain),
            ("with keep_connections and filter", with_full),
        ] {
            let measure = "Requests served, against an empty program";
            report.add(measure, "%", name, rate / with_empty * 100.0);
        }
    }
    ensure!(
        counted(&plain)? > 0 && counted(&full)? > 0,
        "the requests went round the filter"
    );
    Ok(())
}

fn requests_a_second(client: &Host, url: &str) -> Result<f64> {
    let output = client.run(&format!(
        "taskset --cpu-list 0 wrk --threads 1 --connections 32 --duration 1s {url}"
    ));
    ensure!(!output.contains("errors"), "requests failed:\n{output}");
    let rate = output
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:"));
    Ok(rate.context("wrk gave no rate")?.trim().parse()?)
}
