//! One network interface.

use rtnetlink::packet_route::link::{
    InfoKind, LinkAttribute, LinkFlags, LinkInfo, LinkLayerType, LinkMessage,
};

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Link {
    pub index: u32,
    pub name: String,
    pub kind: LinkKind,
    /// The bridge or the bond that it is a port of.
    pub controller: Option<u32>,
    /// Whether it is up and has a carrier.
    pub is_up: bool,
    /// How often the carrier has changed, which shows a flap that was over before anybody looked.
    pub carrier_changes: u32,
    pub hardware_address: Option<[u8; 6]>,
    pub is_loopback: bool,
    pub has_ethernet_header: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LinkKind {
    Bridge,
    /// A VLAN on a device in this namespace.
    Vlan {
        parent: u32,
    },
    Other,
}

impl Link {
    pub(super) fn of(message: &LinkMessage) -> Option<Self> {
        let header = &message.header;
        let mut name = None;
        let mut details: &[LinkInfo] = &[];
        let mut parent = None;
        let mut is_parent_elsewhere = false;
        let mut controller = None;
        let mut hardware_address = None;
        let mut carrier_changes = 0;
        for attribute in &message.attributes {
            match attribute {
                LinkAttribute::IfName(text) => name = Some(text.clone()),
                LinkAttribute::LinkInfo(list) => details = list,
                LinkAttribute::Link(index) => parent = Some(*index),
                LinkAttribute::LinkNetNsId(_) => is_parent_elsewhere = true,
                LinkAttribute::Address(bytes) => hardware_address = bytes[..].try_into().ok(),
                LinkAttribute::Controller(index) => controller = Some(*index),
                LinkAttribute::CarrierChanges(count) => carrier_changes = *count,
                _ => {}
            }
        }

        let is = |kind| details.contains(&LinkInfo::Kind(kind));
        let kind = match parent {
            _ if is(InfoKind::Bridge) => LinkKind::Bridge,
            Some(parent) if is(InfoKind::Vlan) && !is_parent_elsewhere => LinkKind::Vlan { parent },
            _ => LinkKind::Other,
        };
        Some(Self {
            index: header.index,
            name: name?,
            kind,
            controller,
            is_up: header.flags.contains(LinkFlags::Up | LinkFlags::LowerUp),
            carrier_changes,
            hardware_address,
            is_loopback: header.flags.contains(LinkFlags::Loopback),
            has_ethernet_header: matches!(
                header.link_layer_type,
                LinkLayerType::Ether | LinkLayerType::Loopback
            ),
        })
    }

    /// Whether `lower` hands its packets straight to this link.
    pub fn sits_on(&self, lower: &Self) -> bool {
        lower.controller == Some(self.index)
            || self.kind
                == LinkKind::Vlan {
                    parent: lower.index,
                }
    }
}
