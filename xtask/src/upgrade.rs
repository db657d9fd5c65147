//! `cargo xtask upgrade`: builds the last release from the history, and takes a running site from
//! it to this build and back, node by node.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Result, ensure};
use felis_lab::{Connections, Fleet, FleetPlan, wait_eq};

use crate::{
    install,
    shell::{self, Run},
};

const LAST_RELEASE: &str = "f3f8f01";
/// A drained route has another ORIGIN in that release, so an upgrade sends both of them again.
const RESENT_ROUTES: u64 = 2;
const NODES: usize = 3;

pub fn run() -> Result<()> {
    let files = shell::prepare_then_be_root(|| {
        install::packages(&[install::LAB, install::TESTS].concat())?;
        Ok(vec![build_last_release()?, shell::build(false)?])
    })?;
    let (released, current) = (&files[0], &files[1]);

    let mut fleet = Fleet::start(released, FleetPlan::of(NODES));
    let connections = fleet.busy_connections(30);
    for binary in [current, released] {
        for node in 0..NODES {
            replace_daemon(&mut fleet, node, binary, binary == released, &connections)?;
            println!("node {} now runs {}", node + 1, binary.display());
            if binary == current && node + 1 < NODES {
                fleet.nodes[node]
                    .cli("status --site")
                    .expect(0, "it runs 0.2.0");
            }
        }
    }
    println!("No session was reset, no route withdrawn, and no connection broken.");
    Ok(())
}

/// Upgrades one node. It is drained meanwhile, so its connections are relayed by nodes of both
/// versions.
fn replace_daemon(
    fleet: &mut Fleet,
    node: usize,
    binary: &Path,
    is_downgrade: bool,
    connections: &Connections,
) -> Result<()> {
    const RELAYED: &str = "felis_vip_relayed_packets_total";
    fleet.nodes[node].cli("drain").expect(0, "drained");
    fleet.wait_for_routes_without(&[node]);
    let session = fleet.nodes[node].host.name.clone();
    let (updates, withdrawals) = fleet.bird.changes(&session);

    let felis = &mut fleet.nodes[node];
    let before = felis.metric(RELAYED);
    felis.binary = binary.into();
    felis.take_over();
    let relayed = felis.metric(RELAYED);
    // The last release cannot read the counters of a relay that has gained one since.
    ensure!(relayed >= before || is_downgrade, "the counters were lost");
    let broken = connections.broken();
    ensure!(broken.is_empty(), "connections broke on {broken:?}");
    ensure!(felis.metric(RELAYED) > relayed, "nothing was relayed");
    ensure!(
        felis.metric("felis_bgp_session_flaps_total") == Some(0.0),
        "the session of {session} was reset"
    );
    let resent = if is_downgrade { 0 } else { RESENT_ROUTES };
    wait_eq(
        || fleet.bird.changes(&session),
        (updates + resent, withdrawals),
    );

    felis.cli("undrain").expect(0, "undrained");
    fleet.wait_for_routes_without(&[]);
    wait_eq(
        || fleet.metric("felis_site_node_up"),
        (NODES * (NODES - 1)) as u64,
    );
    Ok(())
}

fn build_last_release() -> Result<PathBuf> {
    let folder = shell::tools().join(format!("felis-{LAST_RELEASE}"));
    let binary = folder.join("target/debug/felis");
    if !binary.exists() {
        fs::create_dir_all(&folder)?;
        Command::new("git")
            .args(["archive", LAST_RELEASE, "--output"])
            .arg(folder.join("source.tar"))
            .current_dir(shell::root())
            .run()?;
        Command::new("tar")
            .args(["-xf", "source.tar"])
            .current_dir(&folder)
            .run()?;
        shell::cargo()
            .args(["build", "--locked", "--target-dir", "target"])
            .env("CARGO_PROFILE_DEV_DEBUG", "false")
            .env("FELIS_COMMIT", LAST_RELEASE)
            .current_dir(&folder)
            .run()?;
    }
    Ok(binary)
}
