//! What a route carries, and to whom.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use super::{
    value::{Name, Scalar, same_word},
    weight::{Percent, Weight},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Community {
    /// A standard community (RFC 1997).
    Standard(u32),
    /// A large community (RFC 8092).
    Large([u32; 3]),
}

impl Community {
    /// The community of RFC 8326.
    pub const GRACEFUL_SHUTDOWN: Self = Self::Standard(0xffff_0000);

    pub const fn bytes(self) -> usize {
        match self {
            Self::Standard(_) => 4,
            Self::Large(_) => 12,
        }
    }

    const WELL_KNOWN: [(&str, u32); 9] = [
        ("graceful-shutdown", 0xffff_0000),
        ("accept-own", 0xffff_0001),
        ("no-llgr", 0xffff_0007),
        ("blackhole", 0xffff_029a),
        ("no-export", 0xffff_ff01),
        ("no-advertise", 0xffff_ff02),
        ("no-export-subconfed", 0xffff_ff03),
        ("local-as", 0xffff_ff03),
        ("no-peer", 0xffff_ff04),
    ];
}

impl fmt::Display for Community {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Standard(value) => write!(f, "{}:{}", value >> 16, value & 0xffff),
            Self::Large([global, first, second]) => write!(f, "{global}:{first}:{second}"),
        }
    }
}

impl Scalar for Community {
    fn parse(text: &str) -> Result<Self, String> {
        if let Some((_, value)) = Self::WELL_KNOWN
            .iter()
            .find(|(name, _)| same_word(name, text))
        {
            return Ok(Self::Standard(*value));
        }

        let parts: Option<Vec<u32>> = text
            .split(':')
            .map(|part| part.trim().parse().ok())
            .collect();
        match parts.as_deref() {
            Some(&[high @ ..=0xffff, low @ ..=0xffff]) => Ok(Self::Standard(high << 16 | low)),
            Some([_, _]) => Err(
                "each half of a community is at most 65535; a large community has three parts"
                    .into(),
            ),
            Some(&[global, first, second]) => Ok(Self::Large([global, first, second])),
            _ => Err("expected a community such as 65001:100, 65001:1:2 or no-export".into()),
        }
    }
}

/// How a prefix is announced, and to whom.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Route {
    pub attributes: Arc<Attributes>,
    /// Who is sent the route. `None` is every neighbor.
    pub neighbors: Option<BTreeSet<Name>>,
    pub by_neighbor: BTreeMap<Name, Additions>,
}

impl Route {
    /// A route that every neighbor is sent as it is.
    pub fn for_all(attributes: Attributes) -> Self {
        Self {
            attributes: Arc::new(attributes),
            neighbors: None,
            by_neighbor: BTreeMap::new(),
        }
    }

    #[must_use]
    pub fn with(&self, attributes: Attributes) -> Self {
        Self {
            attributes: Arc::new(attributes),
            ..self.clone()
        }
    }

    /// The route with this part of its weight, if it has one.
    pub fn scaled(self: &Arc<Self>, percent: Percent) -> Arc<Self> {
        match self.attributes.weight {
            Some(weight) if percent < Percent::FULL => Arc::new(self.with(Attributes {
                weight: Some(weight.scaled(percent)),
                ..(*self.attributes).clone()
            })),
            _ => self.clone(),
        }
    }

    /// What this neighbor is sent. `None` if the route is not for it.
    pub fn attributes_for(&self, neighbor: &str) -> Option<Arc<Attributes>> {
        self.is_for(neighbor)
            .then(|| match self.by_neighbor.get(neighbor) {
                Some(additions) => Arc::new(additions.applied_to(&self.attributes)),
                None => self.attributes.clone(),
            })
    }

    pub fn is_for(&self, neighbor: &str) -> bool {
        self.neighbors
            .as_ref()
            .is_none_or(|names| names.contains(neighbor))
    }
}

/// The ORIGIN attribute, the most preferred first (RFC 4271, section 9.1.2.2).
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    #[default]
    Igp,
    Egp,
    Incomplete,
}

impl Origin {
    pub const fn as_str(self) -> &'static str {
        match self {
            Self::Igp => "igp",
            Self::Egp => "egp",
            Self::Incomplete => "incomplete",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Attributes {
    pub origin: Origin,
    /// Copies of our ASN beyond the one that eBGP always carries.
    pub prepend: u8,
    pub communities: BTreeSet<Community>,
    pub med: Option<u32>,
    pub local_pref: u32,
    pub weight: Option<Weight>,
}

impl Attributes {
    /// What 4,096 bytes leave for communities beside the rest of the largest UPDATE: the header
    /// (23), ORIGIN (4), `AS_PATH` and `AS4_PATH` of 33 hops (210), MED (7), one IPv6 prefix with
    /// both next hops (58), and the headers of the two kinds of community (8).
    pub const COMMUNITY_BYTES: usize = 4096 - 310;

    /// What a weight takes of that: an attribute with two extended communities.
    pub(super) const WEIGHT_BYTES: usize = 3 + 2 * 8;

    /// The most prepends of a VIP's own, which `COMMUNITY_BYTES` allows for.
    pub(super) const MAX_PREPEND: u8 = 32;
}

/// What a route carries for one neighbor, beyond its own attributes.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
pub struct Additions {
    pub communities: BTreeSet<Community>,
    pub prepend: u8,
}

impl Additions {
    pub fn applied_to(&self, attributes: &Attributes) -> Attributes {
        Attributes {
            prepend: attributes.prepend + self.prepend,
            communities: &attributes.communities | &self.communities,
            ..*attributes
        }
    }

    /// The most bytes that this adds to an UPDATE. At worst, a hop is in both `AS_PATH` and
    /// `AS4_PATH`, and a long path needs a second byte for its length.
    pub(super) fn bytes(&self) -> usize {
        6 * usize::from(self.prepend)
            + usize::from(self.prepend > 14)
            + self
                .communities
                .iter()
                .map(|community| community.bytes())
                .sum::<usize>()
    }
}
