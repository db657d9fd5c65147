//! The files that each release has left in `paths.state_dir`.

use std::{fs, path::Path};

use felis_lab::{Felis, Site, wait_until};
use serde_json::Value;

use super::{is_being_recorded, releases_with};
use crate::{HEAD, binary, start};

/// Puts a release's file in the state directory, and returns its content.
fn restore(site: &Site, release: &Path, name: &str) -> Value {
    let stored = fs::read_to_string(release.join(name)).unwrap();
    site.edge.run("mkdir state");
    site.edge.write(&format!("state/{name}"), &stored);
    serde_json::from_str(&stored).unwrap()
}

fn start_web_and_dns(site: &Site) -> Felis {
    let web = Site::constant_vip("web", "198.51.100.1");
    let dns = Site::constant_vip("dns", "198.51.100.2") + "policy.announce.weight = 200\n";
    start(site, &format!("{HEAD}{web}{dns}"))
}

#[test]
fn every_released_drain_lock_holds_whole() {
    for release in releases_with("drain.json") {
        let site = Site::new();
        let stored = restore(&site, &release, "drain.json");
        let felis = start_web_and_dns(&site);

        felis.wait_for_state("dns", "pessimized");
        felis.wait_for_probes("web", 1);
        assert_eq!(felis.vip("web")["reason"], "drained with --withdraw");
        let drains = &felis.status()["drains"];
        for part in ["node", "vips", "weights"] {
            assert_eq!(drains[part], stored[part]);
        }
        let percent = stored["weights"]["vips"]["dns"].as_f64().unwrap_or(100.0);
        assert_eq!(felis.vip("dns")["weight"], 2.0 * percent);
    }
}

#[test]
fn every_released_block_holds_whole() {
    for release in releases_with("blocks.json") {
        let site = Site::new();
        let stored = restore(&site, &release, "blocks.json");
        let felis = start_web_and_dns(&site);

        let listed = felis.http("GET /api/v1/blocks").json();
        let listed = listed["blocks"].as_array().unwrap();
        for block in stored["blocks"].as_array().unwrap() {
            for prefix in block["prefixes"].as_array().unwrap() {
                let found = listed.iter().find(|one| one["prefix"] == *prefix).unwrap();
                for field in ["vip", "since", "until", "reason", "by"] {
                    assert_eq!(found[field], block[field], "{field} of {prefix}");
                }
            }
        }
    }
}

fn run_last_good(site: &Site, token: &str) -> Felis {
    let mut command = Felis::run_command(&site.edge, binary());
    command.arg("--last-good").env("TOKEN", token);
    Felis::launch(&site.edge, binary(), command)
}

fn record_last_good(release: &Path) {
    let site = Site::new();
    site.edge.run("mkdir conf.d");
    let included = Site::constant_vip("included", "198.51.100.1");
    site.edge.write("conf.d/more.toml", included);
    let main = format!("include = 'conf.d/*.toml'\napi.token = '%{{TOKEN}}'\n{HEAD}");
    Felis::configure(&site.edge, &main);
    let _felis = run_last_good(&site, "then");
    let stored = site.edge.path("state/last-good.json");
    wait_until("the copy", || stored.exists());
    fs::copy(stored, release.join("last-good.json")).unwrap();
}

#[test]
fn every_released_last_good_file_runs() {
    for release in releases_with("last-good.json") {
        if is_being_recorded(&release) {
            record_last_good(&release);
        }
        let site = Site::new();
        let stored = restore(&site, &release, "last-good.json");
        Felis::configure(&site.edge, "typo = 1");
        let felis = run_last_good(&site, "now");

        felis.wait_for_state("included", "announced");
        let last_good = &felis.status()["config"]["last_good"];
        assert_eq!(last_good["stored_at"], stored["stored_at"]);
    }
}
