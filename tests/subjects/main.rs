//! Black-box tests, one file a subject: the real binary, the real kernel, real routers and servers.

mod access;
mod addresses;
mod architecture;
mod bfd;
mod checks;
mod config;
mod default_route;
mod discard;
mod drain;
mod events;
mod failover;
mod faults;
mod files;
mod filter;
mod finding;
mod firewall;
mod http3;
mod import;
mod interfaces;
mod kubernetes;
mod links;
mod load;
mod observing;
mod otel;
mod page;
mod per_neighbor;
mod placement;
mod policy;
mod priority;
mod privileges;
mod program;
mod rack;
mod released;
mod reload;
mod reload_faults;
mod roll_out;
mod routers;
mod scripted_peer;
mod serving;
mod site;
mod take_over;
mod tls;
mod tutorial;
mod vip_filter;
mod waiting;

use std::path::{Path, PathBuf};

use felis_lab::{Felis, Finished, Host, Site, documented, samples};

const HEAD: &str = Site::HEAD;

/// For a test that allows no failed probe at all, however busy the machine.
fn patient_vip(name: &str, prefixes: &str) -> String {
    Site::vip_with(
        name,
        prefixes,
        "interval = '1s', timeout = '990ms', fall = 2",
        "fail_action = 'withdraw'",
    )
}

fn binary() -> &'static Path {
    env!("CARGO_BIN_EXE_felis").as_ref()
}

fn repository() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..")
}

#[track_caller]
fn start(site: &Site, config: &str) -> Felis {
    Felis::start(&site.edge, binary(), config)
}

/// `felis run` on a config that should not start.
fn refusal(host: &Host, config: &str) -> Finished {
    Felis::configure(host, config);
    Finished::of(host.command("timeout").arg("20").arg(binary()).args([
        "run",
        "--config",
        "felis.toml",
    ]))
}

/// A command that needs no daemon.
fn cli(host: &Host, words: &str) -> Finished {
    Finished::of(host.command(binary()).args(words.split_whitespace()))
}

#[track_caller]
#[allow(clippy::needless_pass_by_value, reason = "it takes references too")]
fn assert_has(text: impl ToString, words: &str) {
    let text = text.to_string();
    assert!(text.contains(words), "no `{words}` in:\n{text}");
}
