//! pathosd's keys are felis's own. What differs is some of their defaults and meanings, and those
//! are spelled out.

use std::net::{Ipv4Addr, Ipv6Addr};

use http::Uri;
use serde_json::Value as Json;
use toml_edit::{Item, Table};

use super::draft::{Draft, TableExt, keep_packets};
use crate::config::{self, parse_duration};

const AS_PATHOSD: &str = "pathosd's default";

pub fn import(mut root: Table) -> Draft {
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

    for vip in root.tables_mut("vips") {
        let name = vip.text("name").unwrap_or_default();
        let mut remarks = Vec::new();
        policy(vip.child("policy"), &mut remarks);
        for key in ["check", "checks"] {
            for table in vip.tables_mut(key) {
                check(table, &mut remarks);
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

    let is_next_hop = |address: &String| {
        address.parse::<Ipv6Addr>().is_err() && address.parse() != Ok(Ipv4Addr::UNSPECIFIED)
    };
    let next_hop = router
        .text("local_address")
        .filter(is_next_hop)
        .or(router.text("router_id"));
    let defaults = bgp.child("neighbor_defaults");
    for (key, address) in [
        ("next_hop", next_hop),
        ("next_hop_ipv6", router.text("local_address_ipv6")),
    ] {
        if let Some(address) = address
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

fn policy(policy: &mut Table, notes: &mut Vec<String>) {
    keep_packets(policy);
    prepends(policy, notes);
    let lower = policy.child("lower_priority");
    if !lower.contains_key("local_pref") {
        lower.spell_out(
            "local_pref",
            100,
            "over iBGP, pathosd's route keeps its preference",
        );
    }
}

/// pathosd gives its BGP library a path with our ASN as often as the prepends add up to, and at
/// least once. Over eBGP the library adds one more, as felis does.
fn prepends(policy: &mut Table, notes: &mut Vec<String>) {
    const KEY: &str = "as_path_prepend";
    let mut given = |table, default| {
        policy
            .child(table)
            .text(KEY)
            .map_or(Ok(default), |text| text.parse::<u8>())
    };
    let (Ok(announce), Ok(lower)) = (given("announce", 0), given("lower_priority", 6)) else {
        notes.push(format!(
            "an `{KEY}` is not a plain number, and is kept. Where that of `announce` is 0, \
             make it 1 and take 1 from that of `lower_priority`"
        ));
        return;
    };
    if announce > 0 {
        return;
    }

    if lower == 1 {
        notes.push(
            "pathosd's pessimized path was no longer than its healthy one; now it is, by one"
                .into(),
        );
    }
    policy
        .child("announce")
        .spell_out(KEY, 1, "pathosd's healthy path has our ASN twice");
    let why = "with that one, as long as pathosd's";
    policy
        .child("lower_priority")
        .spell_out(KEY, i64::from(lower.max(2) - 1), why);
}

fn check(check: &mut Table, notes: &mut Vec<String>) {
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
    for table in check.tables_mut("http") {
        http(table, notes);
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

fn http(http: &mut Table, notes: &mut Vec<String>) {
    if let Some(proxy) = http.text("proxy") {
        if !proxy.starts_with("http://") && !proxy.starts_with("%{") {
            notes.push("felis has only http:// proxies, and will refuse this one".into());
        }
        // pathosd overlooks this key here.
        http.remove("tls_server_name");
    }

    let Some(name) = http.text("tls_server_name") else {
        return;
    };
    let url = http.text("url").and_then(|url| url.parse::<Uri>().ok());
    let url_port = url
        .and_then(|url| url.port_u16())
        .map(|port| port.to_string());
    let port = http.text("port").filter(|port| port != "0").or(url_port);
    let host = match port.filter(|port| port != "443") {
        Some(port) => format!("{name}:{port}"),
        None => name,
    };
    let headers = http.child("headers");
    let is_host = |(key, _): (&str, &Item)| key.eq_ignore_ascii_case("host");
    if !headers.iter().any(is_host) {
        headers.spell_out("Host", host, "in pathosd, `tls_server_name` is this too");
    }
}
