//! `cargo xtask bench`: felis beside its peers, interleaved in one run.
//!
//! Each `Part` adds samples to the one `Report`, which makes the tables, the JSON and the chart.

mod bfd_tap;
mod blocks;
mod busy;
mod daemon;
mod handshakes;
mod kubernetes;
mod load;
mod neighbors;
mod observer;
#[cfg(feature = "packets")]
mod packets;
mod peers;
mod rack;

mod report;
mod restart;
mod scale;
mod servers;
mod site;
mod threads;

use std::{
    os::unix::process::CommandExt,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, bail};

use self::report::Report;
use crate::{
    ebpf,
    install::{self, Package},
    kube, shell,
};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    /// The time a packet takes, beside xdp-filter and an LPM trie
    Xdp,
    /// Packets a second dropped, limited and relayed on veth, beside xdp-filter and nftables
    Veth,
    /// Requests a second that nginx serves through the filter
    Serving,
    /// Reaction, CPU and memory with 100 VIPs, beside `ExaBGP` and anycast-healthchecker; and BFD
    Daemon,
    /// Validating, reloading, announcing and scraping up to 65,536 VIPs
    Scale,
    /// 10,000 checks a second, and the reaction among them
    Load,
    /// HTTPS checks a second, as processors are added
    Handshakes,
    /// 256 neighbors, and floods at the routing ports
    Neighbors,
    /// Checks on a host that is short of CPU
    Busy,
    /// A silent cut on a rack with FRR and BIRD
    Rack,
    /// Take-overs with 10,000 VIPs
    Restart,
    /// How soon `felis block` takes effect
    Blocks,
    /// The view of a site of 64 nodes
    Site,
    /// A node and the operator with 5,000 Services
    Kubernetes,
}

impl Part {
    const OF_PACKETS: [Self; 3] = [Self::Xdp, Self::Veth, Self::Serving];
}

#[derive(clap::Args)]
pub struct Options {
    /// Default: all
    parts: Vec<Part>,
    /// Measure this daemon, such as an earlier release, instead of building one
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
    /// Print JSON instead of tables
    #[arg(long)]
    json: bool,
    /// Also write the JSON, and a chart drawn from it, into this directory; figures of other parts
    /// that are there stay
    #[arg(long, value_name = "DIRECTORY")]
    save: Option<PathBuf>,
}

impl Options {
    fn wants(&self, part: Part) -> bool {
        self.parts.is_empty() || self.parts.contains(&part)
    }

    fn wants_packets(&self) -> bool {
        Part::OF_PACKETS.into_iter().any(|part| self.wants(part))
    }
}

/// Installs and builds what the parts need. Returns the daemon, anycast-healthchecker, the rival
/// filters and the folder of Kubernetes' binaries.
fn prepare(options: &Options) -> Result<Vec<PathBuf>> {
    let tools = [
        Package::new("xdp-tools", "xdp-filter"),
        Package::new("nftables", "nft"),
        Package::new("wrk", "wrk"),
        Package::new("exabgp", "exabgp"),
        Package::new("frr", "/usr/lib/frr/bgpd"),
        Package::new("dnsmasq-base", "dnsmasq"),
    ];
    install::packages(&[install::LAB, &tools].concat())?;

    let needed = |is_needed: bool, make: fn() -> Result<PathBuf>| {
        if is_needed { make() } else { Ok("-".into()) }
    };
    let is_of_packets = |part: &Part| Part::OF_PACKETS.contains(part);
    let needs_daemon = options.parts.is_empty() || !options.parts.iter().all(is_of_packets);
    Ok(vec![
        match &options.binary {
            Some(binary) => std::path::absolute(binary)?,
            None => needed(needs_daemon, || shell::build(true))?,
        },
        needed(options.wants(Part::Daemon), peers::install_healthchecker)?,
        needed(options.wants_packets(), ebpf::build_rivals)?,
        needed(options.wants(Part::Kubernetes), kube::install_kubernetes)?,
    ])
}

pub fn run(options: &Options) -> Result<()> {
    let wants = |part| options.wants(part);
    if !cfg!(feature = "packets") && options.wants_packets() {
        let mut again = shell::cargo();
        again
            .args([
                "run",
                "--quiet",
                "--package",
                "xtask",
                "--features",
                "packets",
                "--",
            ])
            .args(std::env::args_os().skip(1));
        return Err(again.exec()).context("cannot start cargo");
    }
    let files = shell::prepare_then_be_root(|| prepare(options))?;
    #[cfg_attr(
        not(feature = "packets"),
        allow(unused_variables, reason = "for `packets`")
    )]
    let [binary, healthchecker, rivals, kubernetes] = &files[..] else {
        bail!("the prepared files are not this program's");
    };

    felis_lab::also_look_in(kubernetes);
    let mut report = Report::default();
    #[cfg(feature = "packets")]
    for (part, measure) in [
        (Part::Xdp, packets::cost::run as fn(&Path, &mut _) -> _),
        (Part::Veth, packets::veth::run),
        (Part::Serving, packets::serving::run),
    ] {
        if wants(part) {
            measure(rivals, &mut report)?;
        }
    }
    if wants(Part::Daemon) {
        daemon::beside_peers(binary, healthchecker, &mut report);
        daemon::bfd(binary, &mut report);
    }
    for (part, measure) in [
        (Part::Scale, scale::run as fn(&Path, &mut Report)),
        (Part::Load, load::run),
        (Part::Handshakes, handshakes::run),
        (Part::Neighbors, neighbors::run),
        (Part::Busy, busy::run),
        (Part::Rack, rack::run),
        (Part::Restart, restart::run),
        (Part::Blocks, blocks::run),
        (Part::Site, site::run),
        (Part::Kubernetes, kubernetes::run),
    ] {
        if wants(part) {
            measure(binary, &mut report);
        }
    }

    let json = report.json();
    println!(
        "{}",
        if options.json {
            format!("{json:#}")
        } else {
            report.tables()
        }
    );
    if let Some(directory) = &options.save {
        let file = directory.join("performance.json");
        let json = report::merged(
            std::fs::read(&file)
                .ok()
                .and_then(|saved| serde_json::from_slice(&saved).ok()),
            json,
        );
        std::fs::write(file, format!("{json:#}\n"))?;
        std::fs::write(directory.join("performance.svg"), report::chart(&json))?;
    }
    Ok(())
}
