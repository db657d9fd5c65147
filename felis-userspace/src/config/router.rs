//! The `router` section.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use serde::{Deserialize, Serialize};
use serde_json::json;
use siphasher::sip::SipHasher13;

use super::{
    declare::table,
    document::Span,
    reader::Reader,
    value::{Scalar, same_word},
};

/// An autonomous system number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Asn(pub u32);

impl Asn {
    /// Stands in for a four-byte ASN where only two bytes fit (RFC 6793, section 9).
    pub const TRANS: u16 = 23456;

    pub fn as_two_bytes(self) -> u16 {
        u16::try_from(self.0).unwrap_or(Self::TRANS)
    }
}

impl Scalar for Asn {
    fn parse(text: &str) -> Result<Self, String> {
        let digits = text
            .trim_start_matches(['A', 'a', 'S', 's'])
            .replace('_', "");
        let half = |half: &str| half.parse::<u16>().ok().map(u32::from);
        let number = match digits.split_once('.') {
            Some((high, low)) => half(high)
                .zip(half(low))
                .map(|(high, low)| high << 16 | low),
            None => digits.parse().ok(),
        };
        match number {
            None | Some(0) => Err("expected an ASN from 1 to 4294967295, plain or dotted".into()),
            Some(number) if number == u32::from(Self::TRANS) => {
                Err("ASN 23456 is reserved as AS_TRANS".into())
            }
            Some(number) => Ok(Self(number)),
        }
    }

    fn schema() -> serde_json::Value {
        json!({ "type": ["number", "string"], "minimum": 0, "maximum": u32::MAX })
    }
}

#[derive(Clone, Copy)]
pub(super) enum GivenRouterId {
    Fixed(Ipv4Addr),
    Auto,
}

impl Scalar for GivenRouterId {
    fn parse(text: &str) -> Result<Self, String> {
        if same_word(text, "auto") {
            return Ok(Self::Auto);
        }
        match IpAddr::parse(text).map_err(|error| format!("{error}, or \"auto\""))? {
            address if address.is_unspecified() => Err("a router ID cannot be 0.0.0.0".into()),
            IpAddr::V4(address) => Ok(Self::Fixed(address)),
            IpAddr::V6(address) => Ok(Self::Fixed(derive_id(&address.octets()))),
        }
    }
}

/// Any number but zero will do (RFC 6286), yet some routers want a unicast address. So this gives
/// one from 128.0.0.0/2.
fn derive_id(source: &[u8]) -> Ipv4Addr {
    let [first, b, c, d, ..] = SipHasher13::new().hash(source).to_be_bytes();
    Ipv4Addr::new(0x80 | first >> 2, b, c, d)
}

/// Clones may share a machine ID, and containers have none, so the name counts too.
fn id_of_this_host(span: Span, reader: &mut Reader) -> Ipv4Addr {
    let machine_id = reader.named_file("/etc/machine-id".into(), span);
    let host = rustix::system::uname();
    derive_id(&[host.nodename().to_bytes(), &machine_id.unwrap_or_default()].concat())
}

table!(RouterTable {
    /// This node's ASN, plain or dotted.
    asn: Asn = required,
    /// The BGP identifier, as an IPv4 address. `auto` derives one from the host's name and machine
    /// ID, and an IPv6 address from itself.
    router_id: GivenRouterId = required,
    /// The source and next hop for IPv4. Default: the connection's own address, or its interface's.
    local_address: Ipv4Addr,
    /// The source and next hop for IPv6. Default: the connection's own address, or its interface's.
    local_address_ipv6: Ipv6Addr,
});

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Router {
    pub asn: Asn,
    pub id: Ipv4Addr,
    pub is_id_auto: bool,
    pub local_ipv4: Option<Ipv4Addr>,
    pub local_ipv6: Option<Ipv6Addr>,
}

impl RouterTable {
    /// An automatic ID stays that of `running`, even if the host has been renamed.
    pub fn resolve(self, running: Option<&Router>, reader: &mut Reader) -> Option<Router> {
        let given = self.router_id.value?;
        let id = match (given, running) {
            (GivenRouterId::Fixed(id), _) => id,
            (GivenRouterId::Auto, Some(running)) if running.is_id_auto => running.id,
            (GivenRouterId::Auto, _) => id_of_this_host(self.router_id.span, reader),
        };
        Some(Router {
            asn: self.asn.value?,
            id,
            is_id_auto: matches!(given, GivenRouterId::Auto),
            local_ipv4: self
                .local_address
                .value
                .filter(|address| !address.is_unspecified()),
            local_ipv6: self
                .local_address_ipv6
                .value
                .filter(|address| !address.is_unspecified()),
        })
    }
}
