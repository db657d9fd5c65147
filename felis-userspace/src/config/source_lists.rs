//! The source prefixes of a VIP's `filter`: `deny` and `trust`.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{Hash, Hasher},
    str::FromStr,
};

use felis_ebpf::sources::ListMatch;
use ipnet::IpNet;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use super::{
    address::covering_prefixes,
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

/// Both lists, which have no prefix in common. They may be long, and are compared once for each
/// prefix of a VIP, so equality goes by a digest.
#[derive(Clone, Debug, Default)]
pub struct SourceLists {
    deny: BTreeSet<IpNet>,
    trust: BTreeSet<IpNet>,
    digest: Vec<u8>,
}

impl SourceLists {
    pub(super) fn resolve(
        deny: &[At<SourcePrefix>],
        trust: &[At<SourcePrefix>],
        reader: &mut Reader,
    ) -> Self {
        let mut lists = Self::default();
        lists.deny.extend(deny.iter().map(|prefix| prefix.value.0));
        for prefix in trust {
            lists.trust.insert(prefix.value.0);
            if lists.deny.remove(&prefix.value.0) {
                reader.error(prefix.span, "this prefix is in `deny` too");
            }
        }

        let mut digest = Context::new(&SHA256);
        for (prefix, listed) in lists.merged() {
            digest.update(format!("{prefix} {listed:?}\n").as_bytes());
        }
        lists.digest = digest.finish().as_ref().into();
        lists
    }

    pub fn deny(&self) -> &BTreeSet<IpNet> {
        &self.deny
    }

    pub fn trust(&self) -> &BTreeSet<IpNet> {
        &self.trust
    }

    pub fn len(&self) -> usize {
        self.deny.len() + self.trust.len()
    }

    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// The prefixes in order, each with its list.
    pub fn merged(&self) -> BTreeMap<IpNet, ListMatch> {
        let denied = self.deny.iter().map(|prefix| (*prefix, ListMatch::Denied));
        let trusted = self
            .trust
            .iter()
            .map(|prefix| (*prefix, ListMatch::Trusted));
        denied.chain(trusted).collect()
    }

    /// Whether the longest prefix that covers all of `source` is in `trust`.
    pub fn trusts(&self, source: IpNet) -> bool {
        covering_prefixes(source)
            .take_while(|prefix| !self.deny.contains(prefix))
            .any(|prefix| self.trust.contains(&prefix))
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
