//! `cargo xtask soak`: churn for a long time, and see that nothing grows.
//!
//! One node of a fleet of two is reloaded, drained, weighted, given blocks, watched and cut off from
//! its router, with most features in use. It is never restarted, which would hide a leak.

use std::{
    fmt::Write,
    time::{Duration, Instant},
};

use anyhow::{Result, ensure};
use felis_lab::{Felis, Fleet, FleetPlan, Flow, Service, Site, wait_eq};

use crate::{install, shell};

const VIPS: u32 = 1000;
const REPLACED_EACH_ROUND: u32 = 10;
/// What waits for the dead collector takes about 100 rounds to reach its limit. The memory in use is
/// level from then on, but the allocator's partly used pages keep growing for much longer.
const WARM_UP_ROUNDS: u32 = 600;
/// How many paths the checks use. Each round fails one, and so the VIPs that check it.
const PATHS: u32 = 50;
const SERVICE_PORT: u16 = 81;

/// Nothing listens at the collector's port, so the export keeps failing.
const PLAN: FleetPlan = FleetPlan {
    keys: "otel.endpoint = 'http://127.0.0.1:4318'\n\
           checks = [{ name = 'shared', type = 'tcp', timeout = '900ms', \
           tcp = { host = '127.0.0.1', port = 80 } }]",
    ..FleetPlan::of(2)
};

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 50, value_parser = clap::value_parser!(u64).range(1..))]
    minutes: u64,
}

/// What must not grow.
#[derive(Debug)]
struct Sample {
    heap_kib: f64,
    descriptors: f64,
    threads: f64,
    probe_tasks: f64,
}

pub fn run(options: &Options) -> Result<()> {
    let files = shell::prepare_then_be_root(|| {
        install::packages(install::LAB).and_then(|()| Ok(vec![shell::build(true)?]))
    })?;
    let mut fleet = Fleet::start(&files[0], PLAN);
    let service = Service::http(&fleet.nodes[0].host, SERVICE_PORT);
    // The filter was sized for the fleet's one VIP.
    Felis::configure(&fleet.nodes[0].host, &config(0));
    fleet.nodes[0].take_over();
    let _flow = Flow::start(&fleet.client, Fleet::ADDRESSES[0], Duration::from_millis(5));

    let end = Instant::now() + Duration::from_mins(options.minutes);
    let mut samples = Vec::new();
    for round in (1..).take_while(|_| Instant::now() < end) {
        churn(&fleet, &service, round)?;
        let sample = Sample::of(&fleet.nodes[0]);
        if round % 10 == 0 {
            eprintln!("round {round}: {sample:.0?}");
        }
        if round > WARM_UP_ROUNDS {
            samples.push(sample);
        }
    }

    ensure_level(&samples, "KiB of heap", 1024.0, |sample| sample.heap_kib)?;
    ensure_level(&samples, "descriptors", 10.0, |sample| sample.descriptors)?;
    ensure_level(&samples, "threads", 2.0, |sample| sample.threads)?;
    ensure_level(&samples, "probe tasks", 10.0, |sample| sample.probe_tasks)?;
    println!(
        "Nothing grew in the {} rounds after the warm-up.",
        samples.len()
    );
    Ok(())
}

/// Each round, some VIPs leave, as many come, and some others get another check.
fn config(round: u32) -> String {
    let mut file = PLAN.file(1);
    let first = round * REPLACED_EACH_ROUND;
    for number in first..first + VIPS {
        // The first half of the range has the fleet's links.
        let prefix = Site::address(65_536 + number % 60_000);
        let rise = 1 + (number + round) / 100 % 2;
        let path = number % PATHS;
        let keep_alive = number % 4 == 0;
        let feature = match number % 10 {
            0 => format!(
                "filter = {{ allow = 'udp/53', per_source_pps = {} }}",
                number + 1
            ),
            1 => "keep_connections = true".into(),
            2 => "policy.on_change = ['true']".into(),
            3 => "policy.hold_down = { initial = '100ms', max = '1s' }".into(),
            4 => "manage_address = true".into(),
            5 => format!("filter = {{ deny = '203.0.113.{}', trust = '198.51.100.0/24', fragments = 'drop' }}", number % 250),
            6 => "policy.announce.weight = 100\npolicy.ramp_up = '1s'".into(),
            7 => "filter.deny_source_ports = ['udp/123']\nkeep_connections = true\nquic_ports = [853]".into(),
            _ => String::new(),
        };
        writeln!(
            file,
            "[[vips]]\nname = 'v{number}'\nprefix = '{prefix}'\npolicy.fail_action = 'withdraw'\n\
             checks = ['shared', {{ type = 'http', timeout = '900ms', fall = 1, rise = {rise}, \
             http = {{ host = '127.0.0.1', port = {SERVICE_PORT}, url = '/{path}', \
             keep_alive = {keep_alive} }} }}]\n{feature}"
        )
        .ok();
    }
    file
}

fn churn(fleet: &Fleet, service: &Service, round: u32) -> Result<()> {
    let felis = &fleet.nodes[0];
    let routes = || fleet.bird.count("node1");
    let all_routes = u64::from(VIPS) + Fleet::ADDRESSES.len() as u64;

    let path = format!("/{}", round % PATHS);
    service.fail(&path);
    let reload = felis.reload(&config(round));
    ensure!(reload["outcome"] == "applied", "a reload gave {reload}");
    wait_eq(routes, all_routes - u64::from(VIPS / PATHS));
    // Some blocks expire, and the others are lifted.
    let source = format!("10.0.{}.0/24", round % 250);
    felis.cli(&format!("block {source} --for 2s")).expect(0, "");
    match round % 10 {
        1 => {
            felis
                .cli("block 10.1.0.0/16 --site --vip web")
                .expect(0, "");
            felis.cli("unblock 10.1.0.0/16 --site").expect(0, "");
        }
        2 => felis
            .cli(&format!("weight {}%", 50 + round % 50))
            .expect(0, ""),
        4 => felis.cli("status --site").expect(0, "2 ready"),
        0 => {
            fleet.bird.ask("restart node1");
        }
        3 => felis.cli("capture web --count 20").expect(0, "web"),
        5 => drain_under_traffic(fleet)?,
        7 => felis.cli("top --sources web").expect(0, "SOURCE"),
        _ => felis.cli("status").expect(0, "web"),
    }
    service.mend(&path);
    wait_eq(routes, all_routes);
    wait_eq(|| felis.metric("felis_config_pending_vips"), Some(0.0));
    Ok(())
}

fn drain_under_traffic(fleet: &Fleet) -> Result<()> {
    let felis = &fleet.nodes[0];
    let connections = fleet.busy_connections(20);
    felis.cli("drain --force").expect(0, "drained");
    fleet.wait_for_routes_without(&[0]);
    ensure!(connections.broken().is_empty(), "a drain broke connections");
    felis.cli("undrain").expect(0, "undrained");
    Ok(())
}

impl Sample {
    fn of(felis: &Felis) -> Self {
        let usage = felis.process.usage();
        Self {
            heap_kib: usage.heap_bytes as f64 / 1024.0,
            descriptors: usage.descriptors as f64,
            threads: usage.threads as f64,
            probe_tasks: felis.metric("felis_probe_tasks").unwrap_or_default(),
        }
    }
}

/// Compares the lowest of the last quarter of the samples with that of the first. A leak raises the
/// lowest, and work that is under way, such as `on_change` commands, does not.
fn ensure_level(samples: &[Sample], name: &str, slack: f64, of: fn(&Sample) -> f64) -> Result<()> {
    let quarter = samples.len() / 4;
    ensure!(quarter > 0, "too few rounds to judge; give it more minutes");
    let lowest = |samples: &[Sample]| samples.iter().map(of).fold(f64::INFINITY, f64::min);
    let early = lowest(&samples[..quarter]);
    let late = lowest(&samples[samples.len() - quarter..]);
    println!("{name}: {early:.0} in the first quarter, {late:.0} in the last");
    ensure!(late <= early + slack, "{name} grew");
    Ok(())
}
