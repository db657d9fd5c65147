//! Requests a second that nginx serves through the filter.
//!
//! nginx, the client and so the filter share one processor and keep it busy. A rate is thus the
//! inverse of the processor time that a request takes. The rounds are many and short, since the
//! difference is smaller than the machine's drift.

use std::{
    net::{IpAddr, Ipv4Addr},
    os::fd::AsFd,
    path::Path,
};

use anyhow::{Context, Result, ensure};
use aya::Ebpf;
use felis::dataplane::xdp::BlockScope;
use felis_lab::{Host, Site, nginx};

use super::{
    filters::{Setup, counted},
    peers::{attach, rival},
};
use crate::bench::Report;

const ROUNDS: u32 = 21;
const EVERY_RULE: &str = "allow = ['tcp/81', 'tcp/443'], per_source_pps = 10000000, \
    deny = ['203.0.113.0/24'], trust = ['198.51.100.7'], deny_source_ports = ['udp/123'], \
    fragments = 'drop'";
/// Each kind of request, with the script by which `wrk` makes it.
const REQUESTS: [(&str, &str); 2] = [
    ("Small requests", ""),
    (
        "Uploads of 64 KiB",
        "wrk.method = 'POST'; wrk.body = string.rep('x', 65536)",
    ),
];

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
    let mut full = Setup::filtered(EVERY_RULE)
        .keeping_connections()
        .load(vips())?;
    let sources = (0..100_000).map(|number| {
        (
            IpAddr::from(Ipv4Addr::from_bits(0x1000_0000 + number)).into(),
            number,
        )
    });
    let blocks = BlockScope {
        destinations: None,
        sources: sources.collect(),
    };
    full.block_writer.apply(vec![blocks], &[].into())?;

    let through = |program| {
        attach(&site.edge, "eth0", Some(program));
        requests_a_second(&site.router, &format!("http://{vip}:81/"))
    };
    for (requests, script) in REQUESTS {
        site.router.write("request.lua", script);
        for _ in 0..ROUNDS {
            // The empty program has its turn between the two that are held against it.
            let with_plain = through(plain.objects.program.as_fd())?;
            let with_empty = through(empty.as_fd())?;
            let with_full = through(full.objects.program.as_fd())?;
            report.add(
                &format!("{requests} served"),
                "a second",
                "empty program",
                with_empty,
            );
            for (name, rate) in [("a plain VIP", with_plain), ("every feature", with_full)] {
                let measure = format!("{requests} served, against an empty program");
                report.add(&measure, "%", name, rate / with_empty * 100.0);
            }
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
        "taskset --cpu-list 0 wrk --threads 1 --connections 32 --duration 1s --script request.lua {url}"
    ));
    ensure!(!output.contains("errors"), "requests failed:\n{output}");
    let rate = output
        .lines()
        .find_map(|line| line.strip_prefix("Requests/sec:"));
    Ok(rate.context("wrk gave no rate")?.trim().parse()?)
}
