//! The source prefixes of a VIP's `filter`: `deny` and `trust`.

use std::{
    collections::BTreeMap,
    hash::{Hash, Hasher},
    str::FromStr,
};

use felis_ebpf::sources::Listed;
use ipnet::IpNet;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::{
    reader::Reader,
    value::{At, Scalar},
};

/// A prefix that packets may come from.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct SourcePrefix(pub IpNet);

impl FromStr for SourcePrefix {
    type Err = String;

    /// A server that listens on both families logs an IPv4 client as `::ffff:192.0.2.1`, which no
    /// packet has. So that is read as IPv4.
    fn from_str(text: &str) -> Result<Self, String> {
        const MAPPED_BITS: u8 = 96;
        let prefix = <IpNet as Scalar>::parse(text.trim())?;
        let address = prefix.addr().to_canonical();
        Ok(Self(if address == prefix.addr() {
            prefix
        } else {
            IpNet::new_assert(address, prefix.prefix_len() - MAPPED_BITS)
        }))
    }
}

impl TryFrom<String> for SourcePrefix {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl Scalar for SourcePrefix {
    fn parse(text: &str) -> Result<Self, String> {
        text.parse()
    }
}

/// Both lists as one. They may be long, and are compared once for each prefix of a VIP, so equality
/// goes by a digest.
#[derive(Clone, Debug)]
pub struct SourceLists {
    prefixes: BTreeMap<IpNet, Listed>,
    digest: Vec<u8>,
}

impl SourceLists {
    pub(super) fn resolve(
        deny: &[At<SourcePrefix>],
        trust: &[At<SourcePrefix>],
        reader: &mut Reader,
    ) -> Self {
        let denied = deny.iter().map(|prefix| (prefix.value.0, Listed::Denied));
        let mut prefixes: BTreeMap<_, _> = denied.collect();
        for prefix in trust {
            if prefixes.insert(prefix.value.0, Listed::Trusted) == Some(Listed::Denied) {
                reader.error(prefix.span, "this prefix is in `deny` too");
            }
        }

        let mut digest = Context::new(&SHA256);
        for (prefix, listed) in &prefixes {
            digest.update(format!("{prefix} {listed:?}\n").as_bytes());
        }
        let digest = digest.finish().as_ref().into();
        Self { prefixes, digest }
    }

    pub fn len(&self) -> usize {
        self.prefixes.len()
    }

    pub fn is_empty(&self) -> bool {
        self.prefixes.is_empty()
    }

    /// The prefixes in order, each with its list.
    pub fn iter(&self) -> impl Iterator<Item = (IpNet, Listed)> {
        self.prefixes.iter().map(|(prefix, list)| (*prefix, *list))
    }

    pub fn in_list(&self, wanted: Listed) -> impl Iterator<Item = IpNet> {
        let listed = self.iter().filter(move |(_, list)| *list == wanted);
        listed.map(|(prefix, _)| prefix)
    }

    /// The list of the longest prefix that covers all of `source`.
    pub fn list_of(&self, source: IpNet) -> Listed {
        let mut covering = std::iter::successors(Some(source), IpNet::supernet);
        let found = covering.find_map(|prefix| self.prefixes.get(&prefix));
        found.copied().unwrap_or(Listed::No)
    }
}

impl PartialEq for SourceLists {
    fn eq(&self, other: &Self) -> bool {
        self.digest == other.digest
    }
}

impl Eq for SourceLists {}

impl Hash for SourceLists {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.digest.hash(state);
    }
}
