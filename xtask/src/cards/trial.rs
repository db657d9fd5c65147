//! What a node must do on every card.

use std::path::Path;

use anyhow::Result;
use felis_lab::{Connections, Fleet, FleetPlan, Flow, wait_eq, wait_until};
use serde_json::Value;

use super::{card::Card, machine::Machine};
use crate::guest::Guest;

const PLAN: FleetPlan = FleetPlan {
    share_a_link: true,
    external: 1,
    ..FleetPlan::of(3)
};
/// The guest's position among the nodes.
const GUEST: usize = 2;

/// A VIP that only the guest has, and that the router sends there whatever BGP says.
const COUNTED: &str = "198.51.100.20";
const NONE: [&str; 0] = [];
const BURST: u64 = 50;
/// Ethernet, IPv4 and UDP.
const HEADERS: u64 = 14 + 20 + 8;

/// The guest's configuration.
pub fn files() -> [(&'static str, String); 2] {
    let counted = felis_lab::Site::constant_vip("counted", COUNTED);
    let felis = format!(
        "schema = 'v1'\n{}{counted}manage_address = true\n",
        PLAN.file(GUEST + 1)
    );
    let nginx = format!(
        "user root; pid /run/nginx.pid; error_log stderr; events {{}} \
         http {{ access_log off; server {{ listen [::]:80 ipv6only=off; {} }} }}",
        Fleet::replies("node3")
    );
    [("felis.toml", felis), ("nginx.conf", nginx)]
}

/// Returns a line about what has passed.
pub fn run(felis: &Path, qemu: &Path, machine: &Machine, card: Card, mtu: u32) -> Result<String> {
    let fleet = Fleet::start(felis, PLAN);
    let router = &fleet.bird.host;
    router.run("ip tuntap add tap0 mode tap");
    router.run("ip link set tap0 master lan up");
    router.run(&format!(
        "ip route add {COUNTED} via {}",
        PLAN.address(GUEST + 1)
    ));

    let mut guest = machine.boot(router, qemu, &card.devices())?;
    let kernel = guest.run("uname -rm")?.trim().to_owned();
    guest.run(card.set_up())?;
    let mut trial = Trial {
        fleet,
        guest,
        card,
        mtu,
        kernel,
    };
    trial.set_mtu()?;
    trial.add_addresses()?;

    trial.start()?;
    trial.count_and_drop()?;
    let connections = trial.fleet.busy_connections(24);
    trial.drain_guest(&connections)?;
    trial.drain_others(&connections);
    trial.take_over(&connections)?;
    drop(connections);
    trial.stop()?;
    Ok(format!(
        "{:32} {:8} MTU {mtu}  {}",
        trial.kernel,
        card.name(),
        trial.mode()
    ))
}

struct Trial {
    fleet: Fleet,
    guest: Guest,
    card: Card,
    mtu: u32,
    /// As `uname -rm` has it.
    kernel: String,
}

impl Trial {
    /// The mode that `auto` should find.
    fn mode(&self) -> &'static str {
        let has_native_mode = match self.card {
            Card::Igb | Card::Bond => true,
            Card::Vmxnet3 => !self.kernel.starts_with("6.1."),
            Card::E1000e => false,
        };
        // None of these drivers has multi-buffer XDP.
        if has_native_mode && self.mtu <= 1500 {
            "native"
        } else {
            "generic"
        }
    }

    fn succeed(&mut self, command: &str) -> Result<()> {
        self.guest
            .expect(&format!("{command}; echo status $?"), "status 0")
    }

    fn add_addresses(&mut self) -> Result<()> {
        let uplink = self.card.stack().last().unwrap_or(&"");
        self.guest.run(&format!("ip link set {uplink} up"))?;
        for (subnet, length) in PLAN.subnet(GUEST + 1).iter().zip([24, 64]) {
            let host = GUEST + 2;
            self.guest.run(&format!(
                "ip address add {subnet}{host}/{length} dev {uplink}; \
                 ip route add default via {subnet}1"
            ))?;
        }
        Ok(())
    }

    fn set_mtu(&mut self) -> Result<()> {
        let mtu = self.mtu;
        let (router, client) = (&self.fleet.bird.host, &self.fleet.client);
        for port in ["client", "node1", "node2", "tap0"] {
            router.run(&format!("ip link set {port} mtu {mtu}"));
        }
        for host in self
            .fleet
            .nodes
            .iter()
            .map(|felis| &felis.host)
            .chain([client])
        {
            host.run(&format!("ip link set eth0 mtu {mtu}"));
        }

        for device in self.card.stack() {
            self.guest.run(&format!("ip link set {device} mtu {mtu}"))?;
        }
        Ok(())
    }

    fn status(&mut self) -> Value {
        let text = self
            .guest
            .read("felis status --format json")
            .expect("the guest answers");
        serde_json::from_str(&text).unwrap_or_default()
    }

    /// One of a VIP's figures, by its JSON pointer.
    fn figure(&mut self, vip: &str, pointer: &str) -> Value {
        let status = self.status();
        let vip = status["vips"]
            .as_array()
            .into_iter()
            .flatten()
            .find(|each| each["name"] == vip);
        vip.and_then(|vip| vip.pointer(pointer))
            .cloned()
            .unwrap_or_default()
    }

    fn start(&mut self) -> Result<()> {
        self.guest
            .run("felis run --config /felis.toml > /felis.log 2>&1 &")?;
        self.succeed(
            "timeout 300 sh -c 'until felis status | grep -c \"up *ready\" | grep -q 2; \
             do sleep 1; done' 2> /dev/null",
        )?;
        self.fleet.wait_for_routes_without(&[]);
        wait_eq(|| self.fleet.metric("felis_site_node_up"), 4);
        self.guest.run("felis status")?;

        let interfaces = self.status()["interfaces"].take();
        let found = [&interfaces[0]["name"], &interfaces[0]["mode"]];
        assert_eq!(found, [self.card.stack()[0], self.mode()]);
        Ok(())
    }

    /// Sends the largest datagrams that fit, first to an announced VIP and then to a withdrawn one.
    fn count_and_drop(&mut self) -> Result<()> {
        let frame = u64::from(self.mtu) + 14;
        // In generic mode the kernel has already taken the VLAN tag off.
        let tag = if self.card == Card::Bond && self.mode() == "native" {
            4
        } else {
            0
        };
        let received = "awk '/^Udp: [0-9]/ { print \"received\", $3 }' /proc/net/snmp";
        let burst = |trial: &mut Self, verdict: &str| {
            let size = usize::try_from(frame - HEADERS).expect("an MTU");
            Flow::burst(
                &trial.fleet.client,
                COUNTED,
                usize::try_from(BURST).expect("a count"),
                size,
            );
            wait_eq(
                || trial.figure("counted", &format!("/traffic/{verdict}_packets")),
                BURST,
            );
            let bytes = trial.figure("counted", &format!("/traffic/{verdict}_bytes"));
            assert_eq!(bytes, BURST * (frame + tag));
        };

        burst(self, "passed");
        let before = self.guest.run(received)?;
        self.succeed("felis drain --withdraw --force counted")?;
        wait_eq(|| self.figure("counted", "/dropping"), true);
        burst(self, "dropped");
        self.guest.expect(received, &before)?;
        self.succeed("felis undrain counted")
    }

    fn relayed(&mut self, direction: &str) -> u64 {
        self.figure("web", &format!("/relayed/{direction}_packets"))
            .as_u64()
            .expect("a count")
    }

    fn drain_guest(&mut self, connections: &Connections) -> Result<()> {
        self.succeed("felis drain --withdraw web")?;
        self.fleet.wait_for_routes_without(&[GUEST]);
        self.keep_busy_until_relayed("in", connections);
        self.succeed("felis undrain web")?;
        self.fleet.wait_for_routes_without(&[]);
        Ok(())
    }

    fn drain_others(&mut self, connections: &Connections) {
        for felis in &self.fleet.nodes {
            felis.cli("drain --withdraw").expect(0, "drained");
        }
        self.fleet.wait_for_routes_without(&[0, 1]);
        self.keep_busy_until_relayed("out", connections);
        for felis in &self.fleet.nodes {
            felis.cli("undrain").expect(0, "undrained");
        }
        self.fleet.wait_for_routes_without(&[]);
    }

    fn keep_busy_until_relayed(&mut self, direction: &str, connections: &Connections) {
        let goal = self.relayed(direction) + 200;
        wait_until("relayed packets", || self.relayed(direction) > goal);
        assert_eq!(connections.broken(), NONE);
        assert_eq!(self.relayed("corrupt"), 0);
    }

    fn stop(&mut self) -> Result<()> {
        self.succeed("kill $!; wait $!")?;
        self.succeed("! ip link | grep xdp")
    }

    fn take_over(&mut self, connections: &Connections) -> Result<()> {
        // A driver logs a reset even if it is too quick to change the carrier.
        let resets =
            "echo resets $(cat /sys/class/net/eth*/carrier_changes; dmesg | grep -ci 'link is')";
        let before = (self.guest.run(resets)?, self.fleet.bird.changes("node3"));
        self.succeed(
            "old=$!; felis run --take-over --config /felis.toml >> /felis.log 2>&1 & \
             timeout 300 sh -c \"while [ -e /proc/$old/exe ]; do sleep 1; done\" ",
        )?;
        assert_eq!(connections.broken(), NONE);
        assert_eq!(
            (self.guest.run(resets)?, self.fleet.bird.changes("node3")),
            before
        );
        assert_eq!(self.figure("counted", "/traffic/dropped_packets"), BURST);
        Ok(())
    }
}
