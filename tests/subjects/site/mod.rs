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
