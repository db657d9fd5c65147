//! Framing, and every message but the content of UPDATEs.

use std::net::Ipv4Addr;

use netgauze_bgp_pkt::{
    BgpMessage,
    capabilities::{
        BgpCapability, ExtendedNextHopEncoding, ExtendedNextHopEncodingCapability,
        FourOctetAsCapability, GracefulRestartCapability, MultiProtocolExtensionsCapability,
    },
    iana::RouteRefreshSubcode,
    open::{BgpOpenMessage, BgpOpenMessageParameter},
    route_refresh::BgpRouteRefreshMessage,
};
use netgauze_iana::address_family::{AddressFamily, AddressType};
use netgauze_parse_utils::WritablePdu;
use serde::{Deserialize, Serialize};

use super::{Code, Family, Notification, PerFamily};
use crate::config::Asn;

pub const HEADER_LENGTH: usize = 19;
pub const MAX_LENGTH: usize = 4096;
const MARKER: [u8; 16] = [0xff; 16];

const OPEN: u8 = 1;
const UPDATE: u8 = 2;
const NOTIFICATION: u8 = 3;
const KEEPALIVE: u8 = 4;
const ROUTE_REFRESH: u8 = 5;

/// The codes of the capabilities that felis knows.
mod capability {
    pub const MULTIPROTOCOL: u8 = 1;
    pub const ROUTE_REFRESH: u8 = 2;
    pub const EXTENDED_NEXT_HOP: u8 = 5;
    pub const GRACEFUL_RESTART: u8 = 64;
    pub const FOUR_BYTE_ASN: u8 = 65;
}

/// A message from a neighbor.
#[derive(Debug, PartialEq)]
pub enum Message<'a> {
    Open(Open),
    /// An UPDATE's body.
    Update(&'a [u8]),
    Notification(Notification),
    Keepalive,
    /// A ROUTE-REFRESH. `None` is for a family or a subtype that felis does not speak, which is
    /// ignored (RFC 2918, section 4).
    RouteRefresh(Option<Family>),
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Open {
    pub asn: Asn,
    pub hold_seconds: u16,
    pub id: Ipv4Addr,
    pub capabilities: Capabilities,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[allow(
    clippy::struct_excessive_bools,
    reason = "each is a capability that is there or not"
)]
pub struct Capabilities {
    /// The families of the multiprotocol capability. `None` if no family at all is named, which
    /// means IPv4.
    pub families: Option<PerFamily<bool>>,
    pub four_byte_asn: bool,
    pub route_refresh: bool,
    /// IPv4 routes with an IPv6 next hop.
    pub extended_next_hop: bool,
    pub graceful_restart: bool,
}

impl Capabilities {
    /// What is left to offer after a NOTIFICATION that refuses some (RFC 5492, section 5). A
    /// NOTIFICATION that does not say which costs the capability that is least missed.
    pub fn without(self, mut refused: &[u8]) -> Self {
        let mut left = self;
        if refused.is_empty() {
            let in_turn = [
                &mut left.graceful_restart,
                &mut left.route_refresh,
                &mut left.extended_next_hop,
            ];
            if let Some(offered) = in_turn.into_iter().find(|offered| **offered) {
                *offered = false;
            }
        }

        while let Some([code]) = take(&mut refused) {
            match (code, counted::<1>(&mut refused).unwrap_or_default()) {
                (capability::ROUTE_REFRESH, _) => left.route_refresh = false,
                (capability::EXTENDED_NEXT_HOP, _) => left.extended_next_hop = false,
                (capability::GRACEFUL_RESTART, _) => left.graceful_restart = false,
                (capability::FOUR_BYTE_ASN, _) => left.four_byte_asn = false,
                (capability::MULTIPROTOCOL, &[high, low, _, safi]) => {
                    if let (Some(families), Some(family)) =
                        (&mut left.families, unicast([high, low], safi))
                    {
                        families[family] = false;
                    }
                }
                _ => {}
            }
        }
        left
    }

    /// The capabilities' names, each with whether it is there.
    pub fn list(self) -> [(&'static str, bool); 6] {
        let has = |family| self.families.is_some_and(|families| families[family]);
        [
            ("four-byte-asn", self.four_byte_asn),
            ("route-refresh", self.route_refresh),
            ("extended-next-hop", self.extended_next_hop),
            ("graceful-restart", self.graceful_restart),
            ("multiprotocol-ipv4", has(Family::Ipv4)),
            ("multiprotocol-ipv6", has(Family::Ipv6)),
        ]
    }
}

/// Takes the first message off `bytes`, if all of it is there. A bad header is refused as soon as
/// the header is (RFC 4271, section 6.1).
pub fn decode<'a>(bytes: &mut &'a [u8]) -> Result<Option<Message<'a>>, Notification> {
    let Some([marker @ .., high, low, kind]) = bytes.first_chunk::<HEADER_LENGTH>() else {
        return Ok(None);
    };
    if *marker != MARKER {
        return Err(Code::NOT_SYNCHRONIZED.into());
    }

    let length = usize::from(u16::from_be_bytes([*high, *low]));
    let allowed = match *kind {
        _ if !(HEADER_LENGTH..=MAX_LENGTH).contains(&length) => false,
        OPEN => length >= 29,
        UPDATE | ROUTE_REFRESH => length >= 23,
        NOTIFICATION => length >= 21,
        KEEPALIVE => length == HEADER_LENGTH,
        _ => return Err(Code::BAD_TYPE.with([*kind])),
    };
    if !allowed {
        return Err(Code::BAD_LENGTH.with([*high, *low]));
    }

    let Some(message) = bytes.split_off(..length) else {
        return Ok(None);
    };
    Ok(Some(match (*kind, &message[HEADER_LENGTH..]) {
        (OPEN, body) => Message::Open(Open::decode(body)?),
        (UPDATE, whole) => {
            let mut body = whole;
            // The withdrawn routes and the attributes must both fit (section 6.3).
            counted::<2>(&mut body)
                .and_then(|_| counted::<2>(&mut body))
                .ok_or(Code::MALFORMED_ATTRIBUTES)?;
            Message::Update(whole)
        }
        (NOTIFICATION, [code, subcode, data @ ..]) => {
            Message::Notification(Code::new(*code, *subcode).with(data))
        }
        (ROUTE_REFRESH, [high, low, 0, safi, ..]) => {
            Message::RouteRefresh(unicast([*high, *low], *safi))
        }
        (ROUTE_REFRESH, _) => Message::RouteRefresh(None),
        _ => Message::Keepalive,
    }))
}

pub fn take<const N: usize>(bytes: &mut &[u8]) -> Option<[u8; N]> {
    bytes.split_off(..N)?.try_into().ok()
}

/// A field that starts with its length in `N` bytes.
pub fn counted<'a, const N: usize>(bytes: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = take::<N>(bytes)?
        .iter()
        .fold(0, |length, byte| length << 8 | usize::from(*byte));
    bytes.split_off(..length)
}

pub fn unicast(afi: [u8; 2], safi: u8) -> Option<Family> {
    match (u16::from_be_bytes(afi), safi) {
        (1, 1) => Some(Family::Ipv4),
        (2, 1) => Some(Family::Ipv6),
        _ => None,
    }
}

impl Open {
    /// Parses an OPEN (RFC 4271, section 6.2). That is not left to netgauze, which refuses the long
    /// form of the parameters, and a capability that names a family it does not know.
    fn decode(mut body: &[u8]) -> Result<Self, Notification> {
        const CAPABILITIES: u8 = 2;
        let malformed = Code::MALFORMED_OPEN;
        let [version] = take(&mut body).ok_or(malformed)?;
        let asn = Asn(u16::from_be_bytes(take(&mut body).ok_or(malformed)?).into());
        let hold_seconds = u16::from_be_bytes(take(&mut body).ok_or(malformed)?);
        let id = take::<4>(&mut body).ok_or(malformed)?;
        let mut open = Self {
            asn,
            hold_seconds,
            id: id.into(),
            capabilities: Capabilities::default(),
        };
        if version != 4 {
            return Err(Code::UNSUPPORTED_VERSION.with([0, 4]));
        } else if matches!(hold_seconds, 1 | 2) {
            return Err(Code::UNACCEPTABLE_HOLD_TIME.into());
        } else if open.id.is_unspecified() {
            // RFC 6286, section 2.2.
            return Err(Code::BAD_IDENTIFIER.into());
        }

        // In the long form, a first type of 255 announces that all lengths take two bytes (RFC
        // 9072, section 2).
        let is_long = matches!(body, [1..=255, 255, ..]);
        let field = if is_long { counted::<2> } else { counted::<1> };
        body = &body[if is_long { 2 } else { 0 }..];
        let mut parameters = field(&mut body).ok_or(malformed)?;
        if !body.is_empty() {
            return Err(malformed.into());
        }
        while let Some([kind]) = take(&mut parameters) {
            let mut capabilities = field(&mut parameters).ok_or(malformed)?;
            if kind != CAPABILITIES {
                return Err(Code::UNSUPPORTED_PARAMETER.into());
            }
            while let Some([code]) = take(&mut capabilities) {
                open.learn(code, counted::<1>(&mut capabilities).ok_or(malformed)?)
                    .ok_or(malformed)?;
            }
        }
        Ok(open)
    }

    /// Notes one capability. `None` if it is one that we know, and is malformed. Others are ignored
    /// (RFC 5492, section 3).
    fn learn(&mut self, code: u8, value: &[u8]) -> Option<()> {
        let capabilities = &mut self.capabilities;
        match code {
            capability::MULTIPROTOCOL => {
                let [high, low, _, safi] = value.try_into().ok()?;
                let families = capabilities.families.get_or_insert_default();
                if let Some(family) = unicast([high, low], safi) {
                    families[family] = true;
                }
            }
            capability::ROUTE_REFRESH => capabilities.route_refresh = true,
            capability::EXTENDED_NEXT_HOP => {
                const IPV4_UNICAST_OVER_IPV6: [u8; 6] = [0, 1, 0, 1, 0, 2];
                capabilities.extended_next_hop |=
                    value.as_chunks().0.contains(&IPV4_UNICAST_OVER_IPV6);
            }
            capability::GRACEFUL_RESTART => capabilities.graceful_restart = true,
            capability::FOUR_BYTE_ASN => {
                capabilities.four_byte_asn = true;
                self.asn = Asn(u32::from_be_bytes(value.try_into().ok()?));
            }
            _ => {}
        }
        Some(())
    }

    fn capabilities_on_the_wire(&self) -> Vec<BgpCapability> {
        let offered = &self.capabilities;
        let mut list = Vec::new();
        for (family, kind) in [
            (Family::Ipv4, AddressType::Ipv4Unicast),
            (Family::Ipv6, AddressType::Ipv6Unicast),
        ] {
            if offered.families.is_some_and(|families| families[family]) {
                let capability = MultiProtocolExtensionsCapability::new(kind);
                list.push(BgpCapability::MultiProtocolExtensions(capability));
            }
        }

        if offered.route_refresh {
            list.push(BgpCapability::RouteRefresh);
        }
        if offered.extended_next_hop {
            let encoding =
                ExtendedNextHopEncoding::new(AddressType::Ipv4Unicast, AddressFamily::IPv6);
            let capability = ExtendedNextHopEncodingCapability::new([encoding]);
            list.push(BgpCapability::ExtendedNextHopEncoding(capability));
        }

        if offered.graceful_restart {
            // With no family in it, it asks the router to keep nothing when the session drops (RFC
            // 4724, section 3).
            let capability = GracefulRestartCapability::new(false, false, 0, []);
            list.push(BgpCapability::GracefulRestartCapability(capability));
        }

        if offered.four_byte_asn {
            let capability = FourOctetAsCapability::new(self.asn.0);
            list.push(BgpCapability::FourOctetAs(capability));
        }
        list
    }

    pub fn encode(&self, out: &mut Vec<u8>) {
        let capabilities = self.capabilities_on_the_wire();
        let mut parameters = Vec::new();
        if !capabilities.is_empty() {
            parameters.push(BgpOpenMessageParameter::new_capabilities(capabilities));
        }
        let open = BgpOpenMessage::new(
            self.asn.as_two_bytes(),
            self.hold_seconds,
            self.id,
            parameters,
        );
        encode(&BgpMessage::Open(open), out);
    }
}

fn encode(message: &BgpMessage, out: &mut Vec<u8>) {
    message
        .write(out)
        .expect("felis builds only messages that fit, and memory takes any write");
}

pub fn encode_keepalive(out: &mut Vec<u8>) {
    encode(&BgpMessage::KeepAlive, out);
}

/// Appends a ROUTE-REFRESH (RFC 2918, section 3).
pub fn encode_route_refresh(family: Family, out: &mut Vec<u8>) {
    let kind = match family {
        Family::Ipv4 => AddressType::Ipv4Unicast,
        Family::Ipv6 => AddressType::Ipv6Unicast,
    };
    let request = BgpRouteRefreshMessage::new(kind, RouteRefreshSubcode::NormalRequest);
    encode(&BgpMessage::RouteRefresh(request), out);
}

/// Appends a NOTIFICATION. It is encoded here because netgauze has no name for the newer codes.
pub fn encode_notification(notification: &Notification, out: &mut Vec<u8>) {
    let Notification { code, data } = notification;
    encode_header(NOTIFICATION, 2 + data.len(), out);
    out.extend([code.error, code.subcode]);
    out.extend(data);
}

/// Appends an UPDATE. `attributes` come in pieces, which are joined.
pub fn encode_update(withdrawn: &[u8], attributes: &[&[u8]], announced: &[u8], out: &mut Vec<u8>) {
    let attributes_length: usize = attributes.iter().map(|piece| piece.len()).sum();
    encode_header(
        UPDATE,
        4 + withdrawn.len() + attributes_length + announced.len(),
        out,
    );
    out.extend(two_bytes(withdrawn.len()));
    out.extend(withdrawn);
    out.extend(two_bytes(attributes_length));
    for piece in attributes {
        out.extend(*piece);
    }
    out.extend(announced);
}

fn encode_header(kind: u8, body_length: usize, out: &mut Vec<u8>) {
    out.extend(MARKER);
    out.extend(two_bytes(HEADER_LENGTH + body_length));
    out.push(kind);
}

fn two_bytes(length: usize) -> [u8; 2] {
    let [.., high, low] = length.to_be_bytes();
    [high, low]
}
