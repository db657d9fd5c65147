//! Building UPDATEs. Prefixes come already encoded, since all neighbors share that work.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use ipnet::IpNet;
use netgauze_bgp_pkt::{
    community::{
        self, ExtendedCommunity, NonTransitiveTwoOctetExtendedCommunity,
        TransitiveTwoOctetExtendedCommunity,
    },
    path_attribute::{
        self as wire, As2PathSegment, As4Path, As4PathSegment, AsPath, AsPathSegmentType,
        PathAttribute, PathAttributeValue as Value,
    },
};
use netgauze_parse_utils::WritablePdu;
use serde::{Deserialize, Serialize};

use super::{Family, packet};
use crate::config::{Additions, Asn, Attributes, Community, Origin, Weight};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum NextHop {
    Ipv4(Ipv4Addr),
    /// A global and a link-local address (RFC 2545, section 3). It serves IPv4 routes too, where
    /// RFC 8950 is agreed.
    Ipv6 {
        global: Ipv6Addr,
        link_local: Option<Ipv6Addr>,
    },
}

/// What shapes the UPDATEs of one session.
#[derive(Clone)]
pub struct Encoding {
    pub additions: Additions,
    pub asn: Asn,
    pub is_internal: bool,
    pub four_byte_asn: bool,
}

impl Encoding {
    /// Announces prefixes of one family, in as few messages as will hold them.
    pub fn announce(
        &self,
        family: Family,
        next_hop: NextHop,
        with: &Attributes,
        nlri: &[u8],
        out: &mut Vec<u8>,
    ) {
        // In order of type (RFC 4271, section 5), but with MP_REACH_NLRI first (RFC 7606, section
        // 5.1).
        let mut attributes = self.attributes(&self.additions.applied_to(with));
        match next_hop {
            NextHop::Ipv4(address) => {
                attributes.insert(2, attribute(Value::NextHop(wire::NextHop::new(address))));
                let attributes = encode(&attributes);
                for nlri in pack(nlri, attributes.len()) {
                    packet::encode_update(&[], &[&attributes], nlri, out);
                }
            }
            NextHop::Ipv6 { global, link_local } => {
                let attributes = encode(&attributes);
                let hops: Vec<u8> = [global]
                    .into_iter()
                    .chain(link_local)
                    .flat_map(|hop| hop.octets())
                    .collect();
                let before_nlri = [&[hops.len().to_le_bytes()[0]], &hops[..], &[0]].concat();
                for nlri in pack(
                    nlri,
                    MULTIPROTOCOL_HEAD + before_nlri.len() + attributes.len(),
                ) {
                    let head =
                        multiprotocol_head(MP_REACH_NLRI, family, before_nlri.len() + nlri.len());
                    packet::encode_update(&[], &[&head, &before_nlri, nlri, &attributes], &[], out);
                }
            }
        }
    }

    /// How often our ASN is in the path. An internal route's path is empty (RFC 4271, section
    /// 5.1.2).
    pub fn path_length(&self, attributes: &Attributes) -> usize {
        if self.is_internal {
            0
        } else {
            1 + usize::from(attributes.prepend)
        }
    }

    fn attributes(&self, attributes: &Attributes) -> Vec<PathAttribute> {
        let hops = self.path_length(attributes);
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
        let origin = match attributes.origin {
            Origin::Igp => wire::Origin::IGP,
            Origin::Egp => wire::Origin::EGP,
            Origin::Incomplete => wire::Origin::Incomplete,
        };
        let mut values = vec![Value::Origin(origin), Value::AsPath(path)];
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
        if let Some(weight) = attributes.weight {
            let communities = link_bandwidth(self.asn, weight);
            values.push(Value::ExtendedCommunities(wire::ExtendedCommunities::new(
                communities,
            )));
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

/// A weight as the transitive and the non-transitive community of RFC 10005. Routers from before
/// it know only one of the two.
fn link_bandwidth(asn: Asn, weight: Weight) -> Vec<ExtendedCommunity> {
    const LINK_BANDWIDTH: u8 = 4;
    let (global_admin, local_admin) = (asn.as_two_bytes(), weight.bytes_per_second().to_bits());
    vec![
        ExtendedCommunity::TransitiveTwoOctet(TransitiveTwoOctetExtendedCommunity::Unassigned {
            sub_type: LINK_BANDWIDTH,
            global_admin,
            local_admin,
        }),
        ExtendedCommunity::NonTransitiveTwoOctet(
            NonTransitiveTwoOctetExtendedCommunity::LinkBandwidth {
                global_admin,
                local_admin,
            },
        ),
    ]
}

pub const MP_REACH_NLRI: u8 = 14;
pub const MP_UNREACH_NLRI: u8 = 15;
const MULTIPROTOCOL_HEAD: usize = 7;

/// The start of either attribute, as far as the family (RFC 4760, sections 3 and 4).
fn multiprotocol_head(kind: u8, family: Family, rest: usize) -> [u8; MULTIPROTOCOL_HEAD] {
    const OPTIONAL_AND_LONG: u8 = 0x90;
    const UNICAST: u8 = 1;
    let [.., high, low] = (3 + rest).to_be_bytes();
    let afi = if family == Family::Ipv4 { 1 } else { 2 };
    [OPTIONAL_AND_LONG, kind, high, low, 0, afi, UNICAST]
}

/// Appends a prefix as NLRI (RFC 4271, section 4.3).
pub fn encode_prefix(prefix: &IpNet, out: &mut Vec<u8>) {
    let bytes = usize::from(prefix.prefix_len().div_ceil(8));
    out.push(prefix.prefix_len());
    match prefix.addr() {
        IpAddr::V4(address) => out.extend(&address.octets()[..bytes]),
        IpAddr::V6(address) => out.extend(&address.octets()[..bytes]),
    }
}

/// Withdraws prefixes of one family, the way that they were announced.
pub fn withdraw(family: Family, multiprotocol: bool, nlri: &[u8], out: &mut Vec<u8>) {
    for nlri in pack(nlri, MULTIPROTOCOL_HEAD) {
        withdrawal(family, multiprotocol, nlri, out);
    }
}

/// Appends End-of-RIB, which is a withdrawal of nothing (RFC 4724, section 2).
pub fn end_of_rib(family: Family, out: &mut Vec<u8>) {
    withdrawal(family, false, &[], out);
}

fn withdrawal(family: Family, multiprotocol: bool, nlri: &[u8], out: &mut Vec<u8>) {
    if family == Family::Ipv4 && !multiprotocol {
        packet::encode_update(nlri, &[], &[], out);
    } else {
        let head = multiprotocol_head(MP_UNREACH_NLRI, family, nlri.len());
        packet::encode_update(&[], &[&head, nlri], &[], out);
    }
}

/// Cuts prefixes into runs that each fit a message beside that many bytes of attributes. The
/// configuration has made sure that there is room for one.
fn pack(mut nlri: &[u8], attributes: usize) -> impl Iterator<Item = &[u8]> {
    let room = packet::MAX_LENGTH.saturating_sub(packet::HEADER_LENGTH + 4 + attributes);
    let size = |length: u8| 1 + usize::from(length.div_ceil(8));
    std::iter::from_fn(move || {
        let mut end = size(*nlri.first()?);
        while let Some(length) = nlri.get(end)
            && end + size(*length) <= room
        {
            end += size(*length);
        }
        nlri.split_off(..end)
    })
}

fn attribute(value: Value) -> PathAttribute {
    let is_med = matches!(value, Value::MultiExitDiscriminator(_));
    let optional = is_med
        || matches!(
            value,
            Value::Communities(_)
                | Value::ExtendedCommunities(_)
                | Value::LargeCommunities(_)
                | Value::As4Path(_)
        );
    let is_long_path = |path: &[As4PathSegment]| {
        path.iter()
            .any(|segment| 2 + segment.as_numbers().len() * 4 > 255)
    };
    let is_long = match &value {
        Value::Communities(list) => list.communities().len() * 4 > 255,
        Value::LargeCommunities(list) => list.communities().len() * 12 > 255,
        Value::AsPath(AsPath::As4PathSegments(path)) => is_long_path(path),
        Value::As4Path(path) => is_long_path(path.segments()),
        _ => false,
    };
    PathAttribute::from(optional, !is_med, false, is_long, value)
        .expect("these are each attribute's own flags")
}

fn encode(attributes: &[PathAttribute]) -> Vec<u8> {
    let mut bytes = Vec::new();
    for attribute in attributes {
        attribute.write(&mut bytes).expect("memory takes any write");
    }
    bytes
}
