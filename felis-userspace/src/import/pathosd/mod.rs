//! pathosd's keys are felis's own. What differs is some of their defaults and meanings, and those
//! are spelled out.

mod as_path;
mod http;

use std::net::IpAddr;

use serde_json::Value as Json;
use toml_edit::Table;

use self::as_path::AsPath;
pub use self::as_path::PathosdVersion;
use super::draft::{Draft, TableExt, keep_packets};
use crate::config::{self, parse_duration};

const AS_PATHOSD: &str = "pathosd's default";

pub fn import(mut root: Table, version: PathosdVersion) -> Draft {
    let mut notes = Vec::new();
    drop_unknown_keys(&mut root, &config::schema(), "", &mut notes);
    drop_unused_sections(&mut root, &mut notes);
    for otel in root.tables_mut("otel") {
        if otel.text("service_name").is_none() {
            otel.spell_out("service_name", "pathosd", AS_PATHOSD);
        }
    }

    let api = root.child("api");
    if api.text("listen").is_none() {
        api.spell_out("listen", ":59179", AS_PATHOSD);
    }
    let router = root.child("router").clone();
    bgp(root.child("bgp"), &router);
    let as_path = AsPath::of(version, &router, root.child("bgp"), &mut notes);

    for vip in root.tables_mut("vips") {
        let name = vip.text("name").unwrap_or_default();
        let prefix = vip.text("prefix").unwrap_or_default();
        let mut remarks = Vec::new();
        policy(vip.child("policy"), as_path, &mut remarks);
        for key in ["check", "checks"] {
            for table in vip.tables_mut(key) {
                check(table, &prefix, &mut remarks);
            }
        }
        notes.extend(remarks.iter().map(|remark| format!("VIP {name}: {remark}")));
    }
    if !root.contains_key("vips") {
        root.insert("vips", toml_edit::value(toml_edit::Array::new()));
    }
    Draft { root, notes }
}

fn drop_unknown_keys(table: &mut Table, schema: &Json, path: &str, notes: &mut Vec<String>) {
    // Any other table takes any key, as `headers` does.
    let Some(known) = schema["properties"].as_object() else {
        return;
    };
    let keys: Vec<String> = table.iter().map(|(key, _)| key.into()).collect();
    for key in keys {
        let Some(schema) = known.get(&key) else {
            table.remove(&key);
            // In YAML, `password:secret` without its space is all key.
            let name = key.split([':', '=']).next().unwrap_or_default();
            let note = format!("{path}{name} is left out: felis has no such key");
            if !notes.contains(&note) {
                notes.push(note);
            }
            continue;
        };
        let schema = schema.get("items").unwrap_or(schema);
        for inner in table.tables_mut(&key) {
            drop_unknown_keys(inner, schema, &format!("{path}{key}."), notes);
        }
    }
}

fn drop_unused_sections(root: &mut Table, notes: &mut Vec<String>) {
    if root.child("bgp").remove("gobgp_api").is_some() {
        notes.push("bgp.gobgp_api is left out: use `felis status` and `felis routes`".into());
    }
}

fn is_unset(table: &Table, key: &str) -> bool {
    table.text(key).is_none_or(|text| text == "0")
}

fn bgp(bgp: &mut Table, router: &Table) {
    if bgp
        .text("hold_time")
        .is_some_and(|time| parse_duration(&time).is_ok_and(|time| time.is_zero()))
    {
        bgp.spell_out("hold_time", "90s", "what 0 is in pathosd");
    }

    let local_address = router.text("local_address");
    let next_hop = match local_address
        .as_ref()
        .map(|address| address.parse::<IpAddr>())
    {
        Some(Ok(address)) if address.is_ipv6() => router.text("router_id"),
        Some(_) => local_address,
        None => router.text("router_id"),
    };
    // A session from loopback has that as its next hop anyway, and GoBGP replaces 0.0.0.0.
    let is_usable = |address: &String| {
        !address
            .parse()
            .is_ok_and(|address: IpAddr| address.is_loopback() || address.is_unspecified())
    };
    let defaults = bgp.child("neighbor_defaults");
    for (key, address) in [
        ("next_hop", next_hop),
        ("next_hop_ipv6", router.text("local_address_ipv6")),
    ] {
        if let Some(address) = address.filter(is_usable)
            && !defaults.contains_key(key)
        {
            defaults.spell_out(key, address, "pathosd's, whatever a session's own address");
        }
    }

    for neighbor in bgp.tables_mut("neighbors") {
        for bfd in neighbor.tables_mut("bfd") {
            for key in ["desired_minimum_tx_interval", "required_minimum_receive"] {
                if is_unset(bfd, key) {
                    bfd.spell_out(key, "1s", AS_PATHOSD);
                }
            }
            if is_unset(bfd, "port") {
                bfd.spell_out("port", 3784, "pathosd's default, even for multihop");
            }
        }
    }
}

fn policy(policy: &mut Table, as_path: AsPath, notes: &mut Vec<String>) {
    keep_packets(policy);
    as_path.keep(policy, notes);
    let lower = policy.child("lower_priority");
    if !lower.contains_key("local_pref") {
        lower.spell_out(
            "local_pref",
            100,
            "over iBGP, pathosd's route keeps its preference",
        );
    }
}

fn check(check: &mut Table, prefix: &str, notes: &mut Vec<String>) {
    let kind = check.text("type").unwrap_or_default().to_ascii_lowercase();
    // pathosd overlooks the tables of other types.
    check.retain(|key, item| !item.is_table() || key == kind || kind.contains("%{"));
    if kind == "kafka" && check.child("kafka").text("client_id").is_none() {
        check
            .child("kafka")
            .spell_out("client_id", "pathosd", AS_PATHOSD);
    }

    for table in check.iter_mut().filter_map(|(_, item)| item.as_table_mut()) {
        if table.text("tls_ca_cert").is_some() && !table.contains_key("tls_system_roots") {
            table.spell_out("tls_system_roots", true, "pathosd trusts them as well");
        }
    }
    if kind == "http" {
        http::keep_request(check.child("http"), prefix, notes);
    }
    let has_jq = |query: &mut Table| query.contains_key("result_jq");
    if check
        .tables_mut("sql")
        .into_iter()
        .any(|sql| sql.tables_mut("queries").into_iter().any(has_jq))
    {
        notes.push(
            "`result_jq` now gets dates and times as the server writes them, not as RFC 3339"
                .into(),
        );
    }
}
