//! The JSON of `/api/v1/blocks`, which the nodes also send each other.

use std::{cmp::Reverse, net::IpAddr, str::FromStr, time::Duration};

use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use super::store::StatusStore;
use crate::{
    config::{Name, SourcePrefix, parse_duration},
    dataplane::{BlockTerms, TooManyBlocks},
    text::{self, one_line},
};

/// How long a block lasts. `None` is for ever.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct BlockDuration(pub Option<Duration>);

impl BlockDuration {
    /// Such as `for 1h0m`.
    pub fn in_words(self) -> String {
        match self.0 {
            Some(duration) if duration.as_secs() == 0 => format!("for {duration:?}"),
            Some(duration) => format!("for {}", text::age(duration)),
            None => "for ever".into(),
        }
    }
}

impl Default for BlockDuration {
    fn default() -> Self {
        Self(Some(Duration::from_hours(1)))
    }
}

impl FromStr for BlockDuration {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.trim().eq_ignore_ascii_case("forever") {
            return Ok(Self(None));
        }
        match parse_duration(text.trim()) {
            Ok(Duration::ZERO) => {
                Err("that would block nothing; expected a duration, or `forever`".into())
            }
            Ok(duration) => Ok(Self(Some(duration))),
            Err(error) => Err(format!("{error}; or write `forever`")),
        }
    }
}

impl TryFrom<String> for BlockDuration {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl From<BlockDuration> for String {
    fn from(BlockDuration(duration): BlockDuration) -> Self {
        duration.map_or("forever".into(), |duration| format!("{duration:?}"))
    }
}

/// The body of `PUT`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct BlockRequest {
    pub prefixes: Vec<SourcePrefix>,
    /// The VIP that it is for. `None` is all.
    pub vip: Option<Name>,
    #[serde(default, rename = "for")]
    pub duration: BlockDuration,
    pub reason: Option<String>,
    #[serde(default)]
    pub force: bool,
}

impl BlockRequest {
    /// The first prefix that holds so much of the Internet that it needs `force`.
    pub fn too_wide(&self) -> Option<IpNet> {
        let is_wide =
            |prefix: &IpNet| prefix.prefix_len() <= if prefix.addr().is_ipv4() { 8 } else { 16 };
        let mut prefixes = self.prefixes.iter().map(|prefix| prefix.0);
        prefixes.find(|prefix| !self.force && is_wide(prefix))
    }
}

/// The body of `DELETE`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct UnblockRequest {
    pub prefixes: Vec<SourcePrefix>,
    /// The VIP whose blocks are lifted. `None` lifts those for any VIP, and for all.
    pub vip: Option<Name>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BlockChange {
    Block(BlockRequest),
    Unblock(UnblockRequest),
}

impl BlockChange {
    pub fn prefixes(&self) -> &[SourcePrefix] {
        match self {
            Self::Block(request) => &request.prefixes,
            Self::Unblock(request) => &request.prefixes,
        }
    }
}

/// Why a node will not make a block.
#[derive(Debug, thiserror::Error)]
pub enum BlockRefusal {
    #[error("there is no VIP named `{}`", one_line(.0))]
    NoSuchVip(Name),
    #[error("VIP {0} is in xdp.exempt, so nothing to it is ever dropped")]
    Exempt(Name),
    #[error("VIP {0} is this node's own address, and a block could lock you out; use --force")]
    OwnAddress(Name),
    #[error(
        "VIP {0} has a BGP session, so its `filter.trust` has no effect; \
         block only what lies outside that"
    )]
    TrustIgnored(Name),
    #[error("felis runs without XDP, and cannot drop packets")]
    NoFilter,
    #[error(transparent)]
    TooMany(#[from] TooManyBlocks),
}

/// What a change has come to on one node.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct BlockOutcome {
    /// How many blocks were made, renewed or lifted.
    pub changed: usize,
    pub notes: Vec<String>,
    /// Why the change falls short of what was asked.
    pub problems: Vec<String>,
}

/// The reply to a change with `?site=true`.
#[derive(Debug, Serialize, Deserialize)]
pub struct SiteOutcome {
    pub nodes: Vec<NodeOutcome>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeOutcome {
    pub address: IpAddr,
    #[serde(flatten)]
    pub reply: NodeReply,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct NodeReply {
    /// `None` if the node has not answered, so that its outcome is not known.
    pub hostname: Option<String>,
    /// Why it has refused, or not answered.
    pub error: Option<String>,
    #[serde(flatten)]
    pub outcome: BlockOutcome,
}

impl NodeReply {
    pub fn of(result: anyhow::Result<BlockOutcome>) -> Self {
        Self {
            hostname: Some(super::snapshot::hostname()),
            error: result.as_ref().err().map(|error| format!("{error:#}")),
            outcome: result.unwrap_or_default(),
        }
    }

    pub fn unknown(error: String) -> Self {
        Self {
            hostname: None,
            error: Some(error),
            outcome: BlockOutcome::default(),
        }
    }
}

/// The reply to `GET`.
#[derive(Debug, Serialize, Deserialize)]
pub struct BlockList {
    pub now: Timestamp,
    /// How many there are, before any limit.
    pub total: usize,
    /// The blocks, with those that have dropped the most first.
    pub blocks: Vec<Block>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Block {
    pub prefix: IpNet,
    pub vip: Option<Name>,
    #[serde(flatten)]
    pub terms: BlockTerms,
    /// `None` if there are no counters to read.
    pub dropped_packets: Option<u64>,
}

pub fn list(store: &StatusStore, limit: Option<usize>) -> BlockList {
    let blocks = store.inputs.blocks.borrow().clone();
    let counts = store
        .inputs
        .filter
        .as_ref()
        .and_then(|filter| filter.blocked());
    let dropped = |number: u32| counts.as_ref()?.get(number as usize).copied();
    let mut all: Vec<_> = blocks.iter().collect();
    all.sort_by_key(|(.., block)| Reverse((dropped(block.number), block.terms.since)));
    all.truncate(limit.unwrap_or(usize::MAX));
    let shown = all.into_iter().map(|(vip, prefix, block)| Block {
        prefix,
        vip: vip.cloned(),
        terms: BlockTerms::clone(&block.terms),
        dropped_packets: dropped(block.number),
    });
    BlockList {
        now: Timestamp::now(),
        total: blocks.len(),
        blocks: shown.collect(),
    }
}
