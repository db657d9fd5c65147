//! `site` and `keep_connections`.

mod devices;
mod doubt;
mod greeting;
mod guard;
mod holders;
mod model;
mod moving;
mod node;
mod packets;
mod view;
mod weights;

const NONE: [&str; 0] = [];

const TAKEN: &str = "felis_vip_relayed_packets_total{vip=\"web\",direction=\"in\"}";

fn unrelayed(reason: &str) -> String {
    format!("felis_vip_unrelayed_packets_total{{vip=\"web\",reason=\"{reason}\"}}")
}

/// Drains a node, and waits until the router avoids it.
fn drain(fleet: &felis_lab::Fleet, position: usize) {
    fleet.nodes[position].cli("drain").expect(0, "drained");
    fleet.wait_for_routes_without(&[position]);
}

fn undrain(fleet: &felis_lab::Fleet, position: usize) {
    fleet.nodes[position].cli("undrain").expect(0, "undrained");
    fleet.wait_for_routes_without(&[]);
}

fn view(felis: &felis_lab::Felis) -> serde_json::Value {
    felis.http("GET /api/v1/site").json()
}

/// Waits until the first VIP has this warning.
#[track_caller]
fn wait_for_warning(felis: &felis_lab::Felis, words: &str) {
    let warnings = || view(felis)["vips"][0]["warnings"].to_string();
    felis_lab::wait_eq(
        || Some(warnings()).filter(|all| !all.contains(words)),
        None::<String>,
    );
}
