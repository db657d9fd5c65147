//! `cargo xtask soak`: churn for a long time, and see that nothing grows.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use felis_lab::{Felis, Flow, Site, wait_eq};

use crate::{install, shell};

const VIPS: u32 = 1000;

#[derive(clap::Args)]
pub struct Options {
    #[arg(long, default_value_t = 15, value_parser = clap::value_parser!(u64).range(1..))]
    minutes: u64,
}

/// Each round, ten VIPs leave, ten come, and some others get another check.
fn config(round: u32) -> String {
    let vips = (round * 10..round * 10 + VIPS).map(|n| {
        let check = format!(
            "interval = '1s', timeout = '900ms', fall = 1, rise = {}",
            1 + (n + round) / 100 % 2
        );
        let vip = Site::vip_with(
            &format!("v{n}"),
            &Site::address(n % 60_000).to_string(),
            &check,
            "fail_action = 'withdraw'",
        );
        vip.replace(
            &format!("url = '/v{n}'"),
            &format!("url = '/{}', keep_alive = {}", n % 50, n % 4 == 0),
        )
    });
    format!("{}{}", Site::HEAD, vips.collect::<String>())
}

pub fn run(options: &Options) -> Result<()> {
    let files = shell::prepare_then_be_root(|| {
        install::packages(install::LAB).and_then(|()| Ok(vec![shell::build(true)?]))
    })?;
    let site = Site::new();
    let bird = site.bird();
    let felis = Felis::start(&site.edge, &files[0], &config(0));
    let _flow = Flow::start(
        &site.router,
        &Site::address(500).to_string(),
        Duration::from_millis(5),
    );

    let end = Instant::now() + Duration::from_mins(options.minutes);
    let mut samples = Vec::new();
    for round in (1..).take_while(|_| Instant::now() < end) {
        let path = format!("/{}", round % 50);
        site.service.fail(&path);
        ensure!(
            felis.reload(&config(round))["outcome"] == "applied",
            "a reload was not applied"
        );
        wait_eq(|| bird.count("edge"), u64::from(VIPS - VIPS / 50));
        match round % 10 {
            0 => {
                bird.ask("restart edge");
            }
            5 => {
                felis.cli("drain").expect(0, "drained");
                felis.cli("undrain").expect(0, "undrained");
            }
            _ => {
                felis.status();
            }
        }
        site.service.mend(&path);
        wait_eq(|| bird.count("edge"), u64::from(VIPS));
        wait_eq(|| felis.metric("felis_config_pending_vips"), Some(0.0));

        let tasks = felis.metric("felis_probe_tasks").unwrap_or_default();
        let usage = felis.process.usage();
        samples.push([
            usage.heap_bytes as f64 / 1024.0,
            usage.descriptors as f64,
            usage.threads as f64,
            tasks,
        ]);
        if round % 10 == 0 {
            eprintln!(
                "round {round}: KiB of heap, descriptors, threads, tasks: {:.0?}",
                samples[samples.len() - 1]
            );
        }
    }

    // The first quarter is the warm-up.
    let quarter = samples.len() / 4;
    ensure!(quarter > 0, "too few rounds to judge");
    for (at, (name, slack)) in [
        ("KiB of heap", 1024.0),
        ("descriptors", 10.0),
        ("threads", 2.0),
        ("tasks", 10.0),
    ]
    .into_iter()
    .enumerate()
    {
        let median = |samples: &[[f64; 4]]| {
            crate::bench::Figure::of(samples.iter().map(|sample| sample[at]).collect()).median
        };
        let early = median(&samples[quarter..2 * quarter]);
        let late = median(&samples[samples.len() - quarter..]);
        println!("{name}: {early:.0} in the second quarter, {late:.0} in the last");
        ensure!(late <= early + slack, "{name} grew");
    }
    println!("Nothing grew in {} rounds.", samples.len());
    Ok(())
}
