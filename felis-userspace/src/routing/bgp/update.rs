//! Building UPDATEs.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netgauze_bgp_pkt::{
    BgpMessage, community,
    nlri::{Ipv4UnicastAddress, Ipv6UnicastAddress},
    path_attribute::{
        self as wire, As2PathSegment, As4Path, As4PathSegment, AsPath, AsPathSegmentType, MpReach,
        MpUnreach, Origin, PathAttribute, PathAttributeValue as Value,
    },
    update::BgpUpdateMessage,
};
use netgauze_parse_utils::WritablePdu;

use super::{Family, packet};
use crate::config::{Asn, Attributes, Community};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum NextHop {
    Ipv4(Ipv4Addr),
    /// RFC 2545, section 3. It serves IPv4 routes too, where RFC 8950 is agreed.
    Ipv6 {
        global: Ipv6Addr,
        link_local: Option<Ipv6Addr>,
    },
}

/// What shapes the UPDATEs of one session.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub asn: Asn,
    pub is_internal: bool,
    pub four_byte_asn: bool,
}

impl Dialect {
    /// Announces `prefixes`, all of `family`, in as few messages as will hold them.
    pub fn announce(
        self,
        family: Family,
        next_hop: NextHop,
        with: &Attributes,
        prefixes: &[IpNet],
        out: &mut Vec<u8>,
    ) {
        let shared = self.attributes(with);
        pack(prefixes, out, |prefixes| {
            // In order of type (RFC 4271, section 5), but with MP_REACH_NLRI first (RFC 7606,
            // section 5.1).
            let mut attributes = shared.clone();
            match next_hop {
                NextHop::Ipv4(address) => {
                    attributes.insert(2, attribute(Value::NextHop(wire::NextHop::new(address))));
                    BgpUpdateMessage::new([], attributes, ipv4(prefixes))
                }
                NextHop::Ipv6 { global, link_local } => {
                    let reach = multiprotocol_reach(family, global, link_local, prefixes);
                    attributes.insert(0, attribute(Value::MpReach(reach)));
                    BgpUpdateMessage::new([], attributes, [])
                }
            }
        });
    }

    fn attributes(self, attributes: &Attributes) -> Vec<PathAttribute> {
        // An internal route's path is empty (RFC 4271, section 5.1.2).
        let hops = if self.is_internal {
            0
        } else {
            1 + usize::from(attributes.prepend)
        };
        let sequence = AsPathSegmentType::AsSequence;
        let long = || {
            Box::from_iter(
                (hops > 0).then(|| As4PathSegment::new(sequence, vec![self.asn.0; hops])),
            )
        };
        let short = || {
            Box::from_iter(
                (hops > 0)
                    .then(|| As2PathSegment::new(sequence, vec![self.asn.as_two_bytes(); hops])),
            )
        };
        let path = if self.four_byte_asn {
            AsPath::As4PathSegments(long())
        } else {
            AsPath::As2PathSegments(short())
        };
        // RFC 6793, section 4.2.2.
        let needs_as4_path =
            hops > 0 && !self.four_byte_asn && self.asn.as_two_bytes() == Asn::TRANS;

        let mut standard = Vec::new();
        let mut large = Vec::new();
        for community in &attributes.communities {
            match *community {
                Community::Standard(value) => standard.push(community::Community::new(value)),
                Community::Large([global, a, b]) => {
                    large.push(community::LargeCommunity::new(global, a, b));
                }
            }
        }
        let mut values = vec![Value::Origin(Origin::IGP), Value::AsPath(path)];
        if let Some(med) = attributes.med {
            values.push(Value::MultiExitDiscriminator(
                wire::MultiExitDiscriminator::new(med),
            ));
        }
        if self.is_internal {
            values.push(Value::LocalPreference(wire::LocalPreference::new(
                attributes.local_pref,
            )));
        }
        if !standard.is_empty() {
            values.push(Value::Communities(wire::Communities::new(standard)));
        }
        if needs_as4_path {
            values.push(Value::As4Path(As4Path::new(long())));
        }
        if !large.is_empty() {
            values.push(Value::LargeCommunities(wire::LargeCommunities::new(large)));
        }
        values.into_iter().map(attribute).collect()
    }
}

fn multiprotocol_reach(
    family: Family,
    global: Ipv6Addr,
    link_local: Option<Ipv6Addr>,
    prefixes: &[IpNet],
) -> MpReach {
    match family {
        Family::Ipv4 => MpReach::Ipv4Unicast {
            next_hop: IpAddr::V6(global),
            next_hop_local: link_local,
            nlri: ipv4(prefixes),
        },
        Family::Ipv6 => MpReach::Ipv6Unicast {
            next_hop_global: global,
            next_hop_local: link_local,
            nlri: ipv6(prefixes),
        },
    }
}

/// Withdraws `prefixes`, all of `family`, the way that they were announced.
pub fn withdraw(family: Family, multiprotocol: bool, prefixes: &[IpNet], out: &mut Vec<u8>) {
    pack(prefixes, out, |prefixes| {
        withdrawal(family, multiprotocol, prefixes)
    });
}

/// A withdrawal of nothing marks the end of the first batch of routes (RFC 4724, section 2).
pub fn end_of_rib(family: Family, out: &mut Vec<u8>) {
    packet::encode(&BgpMessage::Update(withdrawal(family, false, &[])), out);
}

fn withdrawal(family: Family, multiprotocol: bool, prefixes: &[IpNet]) -> BgpUpdateMessage {
    let unreach = match family {
        Family::Ipv4 if !multiprotocol => return BgpUpdateMessage::new(ipv4(prefixes), [], []),
        Family::Ipv4 => MpUnreach::Ipv4Unicast {
            nlri: ipv4(prefixes),
        },
        Family::Ipv6 => MpUnreach::Ipv6Unicast {
            nlri: ipv6(prefixes),
        },
    };
    BgpUpdateMessage::new([], [attribute(Value::MpUnreach(unreach))], [])
}

fn pack(mut prefixes: &[IpNet], out: &mut Vec<u8>, build: impl Fn(&[IpNet]) -> BgpUpdateMessage) {
    let room = packet::MAX_LENGTH.saturating_sub(packet::HEADER_LENGTH + build(&[]).len());
    while !prefixes.is_empty() {
        let sizes = prefixes.iter().scan(0, |used, prefix| {
            *used += 1 + usize::from(prefix.prefix_len().div_ceil(8));
            Some(*used)
        });
        // The configuration has made sure that there is room for one.
        let (fitting, rest) =
            prefixes.split_at(sizes.take_while(|used| *used <= room).count().max(1));
        packet::encode(&BgpMessage::Update(build(fitting)), out);
        prefixes = rest;
    }
}

fn attribute(value: Value) -> PathAttribute {
    let is_only_for_the_neighbor = matches!(
        value,
        Value::MpReach(_) | Value::MpUnreach(_) | Value::MultiExitDiscriminator(_)
    );
    let optional = is_only_for_the_neighbor
        || matches!(
            value,
            Value::Communities(_) | Value::LargeCommunities(_) | Value::As4Path(_)
        );
    let transitive = !is_only_for_the_neighbor;
    let is_long = match &value {
        Value::MpReach(_) | Value::MpUnreach(_) => true,
        Value::Communities(list) => list.communities().len() * 4 > 255,
        Value::LargeCommunities(list) => list.communities().len() * 12 > 255,
        _ => false,
    };
    PathAttribute::from(optional, transitive, false, is_long, value)
        .expect("these are each attribute's own flags")
}

fn ipv4(prefixes: &[IpNet]) -> Box<[Ipv4UnicastAddress]> {
    let nets = prefixes.iter().filter_map(|prefix| match prefix {
        IpNet::V4(net) => (*net).try_into().ok(),
        IpNet::V6(_) => None,
    });
    nets.map(Ipv4UnicastAddress::new_no_path_id).collect()
}

fn ipv6(prefixes: &[IpNet]) -> Box<[Ipv6UnicastAddress]> {
    let nets = prefixes.iter().filter_map(|prefix| match prefix {
        IpNet::V6(net) => (*net).try_into().ok(),
        IpNet::V4(_) => None,
    });
    nets.map(|net| Ipv6UnicastAddress::new(None, net)).collect()
}
