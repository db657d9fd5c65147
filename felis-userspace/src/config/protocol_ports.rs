//! A protocol and its ports, as in `udp/53` or `tcp/8000-8100`.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::value::Scalar;

/// An IP protocol, or some of its ports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ProtocolPorts {
    pub protocol: u8,
    pub first_port: u16,
    pub last_port: u16,
}

impl ProtocolPorts {
    /// The protocol number that stands for ICMP of either family.
    pub const ICMP: u8 = 1;
    const ICMPV6: u8 = 58;
    pub(super) const TCP: u8 = 6;
    pub(super) const UDP: u8 = 17;
    const NAMES: [(&str, u8); 8] = [
        ("icmp", Self::ICMP),
        ("icmpv6", Self::ICMPV6),
        ("tcp", Self::TCP),
        ("udp", Self::UDP),
        ("gre", 47),
        ("esp", 50),
        ("ah", 51),
        ("sctp", 132),
    ];

    pub fn has_ports(protocol: u8) -> bool {
        matches!(protocol, Self::TCP | Self::UDP | 132)
    }

    pub fn whole(protocol: u8) -> Self {
        Self {
            protocol: if protocol == Self::ICMPV6 {
                Self::ICMP
            } else {
                protocol
            },
            first_port: 0,
            last_port: u16::MAX,
        }
    }

    pub const fn port(protocol: u8, port: u16) -> Self {
        Self {
            protocol,
            first_port: port,
            last_port: port,
        }
    }

    pub(super) fn contains(self, other: Self) -> bool {
        self.protocol == other.protocol
            && self.first_port <= other.first_port
            && other.last_port <= self.last_port
    }

    /// The whole of a protocol, by its name.
    pub fn named(word: &str) -> Option<Self> {
        let found = Self::NAMES
            .iter()
            .find(|(name, _)| name.eq_ignore_ascii_case(word));
        found.map(|(_, protocol)| Self::whole(*protocol))
    }

    fn with_ports(self, text: &str) -> Result<Self, String> {
        if !Self::has_ports(self.protocol) {
            return Err("only tcp, udp and sctp have ports".into());
        }
        let (first, last) = text.split_once(['-', ':']).unwrap_or((text, text));
        match (first.trim().parse(), last.trim().parse()) {
            (Ok(first_port), Ok(last_port)) if first_port <= last_port => Ok(Self {
                first_port,
                last_port,
                ..self
            }),
            _ => Err("expected a port up to 65535, or a rising range such as 8000-8100".into()),
        }
    }
}

impl Scalar for ProtocolPorts {
    fn parse(text: &str) -> Result<Self, String> {
        const EXPECTED: &str = "expected a protocol and its ports, such as `udp/53`, \
            `tcp/8000-8100`, `tcp` or `icmp`; or `ip/` and a protocol's number";

        let Some((left, right)) = text.split_once('/') else {
            return Self::named(text).ok_or(EXPECTED.into());
        };
        let [left, right] = [left, right].map(str::trim);
        if left.eq_ignore_ascii_case("ip") {
            return right.parse().map(Self::whole).map_err(|_| EXPECTED.into());
        }
        match (Self::named(left), Self::named(right)) {
            (Some(whole), _) => whole.with_ports(right),
            (_, Some(whole)) => whole.with_ports(left),
            _ => Err(EXPECTED.into()),
        }
    }
}

impl fmt::Display for ProtocolPorts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Some((name, _)) = Self::NAMES
            .iter()
            .find(|(_, number)| *number == self.protocol)
        else {
            return write!(f, "ip/{}", self.protocol);
        };
        match (self.first_port, self.last_port) {
            (0, u16::MAX) => f.write_str(name),
            (first, last) if first == last => write!(f, "{name}/{first}"),
            (first, last) => write!(f, "{name}/{first}-{last}"),
        }
    }
}

/// Joins the sorted ranges of a protocol that are at most `distance` apart.
pub(super) fn join_ranges(ranges: &mut Vec<ProtocolPorts>, distance: u16) {
    ranges.dedup_by(|next, range| {
        let joins = next.protocol == range.protocol
            && next.first_port <= range.last_port.saturating_add(distance);
        if joins {
            range.last_port = range.last_port.max(next.last_port);
        }
        joins
    });
}
