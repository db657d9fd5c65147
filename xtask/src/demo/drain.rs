//! One of three nodes is drained under long connections, with and without `keep_connections`.

use std::{path::Path, time::Duration};

use felis_lab::{Fleet, FleetPlan, Flow};

use super::narration::{quote, step};

const CONNECTIONS: usize = 300;

pub fn play(binary: &Path) {
    step("Another lab: three nodes with nginx, and long connections that upload and download");
    let fleet = Fleet::start(binary, FleetPlan::of(3));

    step("Draining node1 with keep_connections, and bringing it back");
    assert_eq!(drain_and_undrain(&fleet), 0, "a connection broke");
    quote(&format!(
        "\nnode1$ felis status\n{}",
        fleet.nodes[0].cli("status").text
    ));

    step("The whole site from node2, while node1 is drained");
    show_site(&fleet);

    step("Draining node1 without keep_connections");
    for (number, felis) in (1..).zip(&fleet.nodes) {
        let file = fleet
            .plan
            .file(number)
            .replace("keep_connections = true", "");
        assert_eq!(felis.reload(&file)["outcome"], "applied");
    }
    assert!(
        drain_and_undrain(&fleet) > 0,
        "the router moved no connection"
    );
}

fn show_site(fleet: &Fleet) {
    let _traffic = Flow::start(&fleet.client, Fleet::ADDRESSES[0], Duration::from_millis(1));
    fleet.nodes[0]
        .cli("drain --reason disks")
        .expect(0, "drained");
    fleet.wait_for_routes_without(&[0]);
    let view = fleet.nodes[1].cli("status --site");
    view.expect(0, "2 of 3");
    quote(&format!("node2$ felis status --site\n{}", view.text));
    fleet.nodes[0].cli("undrain").expect(0, "undrained");
    fleet.wait_for_routes_without(&[]);
}

/// Returns how many connections broke.
fn drain_and_undrain(fleet: &Fleet) -> usize {
    let connections = fleet.busy_connections(CONNECTIONS);
    let mut broken = 0;
    for (command, absent) in [("drain", &[0][..]), ("undrain", &[])] {
        fleet.nodes[0].cli(command).expect(0, "drained");
        fleet.wait_for_routes_without(absent);
        broken = connections.broken().len();
        quote(&format!(
            "after felis {command}, {broken} of {CONNECTIONS} have broken"
        ));
    }
    broken
}
