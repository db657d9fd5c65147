//! The uplinks that QEMU can emulate. Each is cabled to `tap0`.

const TAP: &str = "-netdev tap,id=lab,ifname=tap0,script=no,downscript=no,vnet_hdr=off";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Card {
    Igb,
    Vmxnet3,
    E1000e,
    /// A VLAN on a balance-xor bond of two igb
    Bond,
}

/// The other end of the bond is a namespace of the guest's, since not every host's kernel has bonds
/// and VLANs. It has `eth2` and `eth3`, and bridges the VLAN to `eth4`, which leads to the tap.
const BOND: &str = "ip netns add switch; \
    for port in eth2 eth3 eth4; do ip link set $port mtu 9000 netns switch; done; \
    ip -n switch link add bond1 mtu 9000 type bond mode balance-xor xmit_hash_policy layer3+4; \
    for port in eth2 eth3; do ip -n switch link set $port master bond1; done; \
    ip -n switch link set bond1 up; ip -n switch link add lan up type bridge mcast_snooping 0; \
    ip -n switch link add link bond1 name vlan7 master lan up type vlan id 7; \
    ip -n switch link set eth4 master lan up; \
    ip link set bond0 type bond mode balance-xor xmit_hash_policy layer3+4 miimon 100; \
    for port in eth0 eth1; do ip link set $port master bond0; ethtool -K $port rxvlan off; done; \
    ip link set bond0 up; ip link add link bond0 name vlan7 type vlan id 7";

impl Card {
    pub fn name(self) -> &'static str {
        match self {
            Self::Igb => "igb",
            Self::Vmxnet3 => "vmxnet3",
            Self::E1000e => "e1000e",
            Self::Bond => "bond",
        }
    }

    /// QEMU's arguments.
    pub fn devices(self) -> String {
        if self != Self::Bond {
            return format!("{TAP} -device {},netdev=lab,romfile=", self.name());
        }
        let cables = [0, 1].map(|hub| {
            format!(
                "-netdev hubport,id=node{hub},hubid={hub} -device igb,netdev=node{hub},romfile= \
                 -netdev hubport,id=switch{hub},hubid={hub} \
                 -device virtio-net-pci,netdev=switch{hub},romfile="
            )
        });
        format!(
            "{} {TAP} -device virtio-net-pci,netdev=lab,romfile=",
            cables.join(" ")
        )
    }

    /// The guest's commands that make the uplink.
    pub fn set_up(self) -> &'static str {
        if self == Self::Bond { BOND } else { "true" }
    }

    /// The devices from the one that has the filter up to the one that has the addresses.
    pub fn stack(self) -> &'static [&'static str] {
        if self == Self::Bond {
            &["bond0", "vlan7"]
        } else {
            &["eth0"]
        }
    }
}
