//! A node's blocks, as a value.

use std::{
    collections::{BTreeMap, HashMap},
    sync::Arc,
};

use felis_ebpf::sources::MAX_PREFIXES;
use ipnet::IpNet;
use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::config::{Name, SourcePrefix};

/// What the prefixes of one `felis block` have in common.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct BlockTerms {
    pub since: Timestamp,
    /// When the block ends. `None` is never.
    pub until: Option<Timestamp>,
    pub reason: Option<String>,
    pub by: Option<String>,
}

#[derive(Clone)]
pub struct Block {
    /// The number of its counter.
    pub number: u32,
    pub terms: Arc<BlockTerms>,
}

/// The blocks that share their VIP and their terms. This is their stored form.
#[derive(Clone, Serialize, Deserialize)]
pub struct BlockGroup {
    /// The VIP that they are for. `None` is all.
    pub vip: Option<Name>,
    #[serde(flatten)]
    pub terms: BlockTerms,
    pub prefixes: Vec<SourcePrefix>,
}

#[derive(Debug, thiserror::Error)]
#[error("past the limit of 100,000 blocks on a node")]
pub struct TooManyBlocks;

/// The blocks by VIP and by source.
#[derive(Clone, Default)]
pub struct Blocks(BTreeMap<Option<Name>, BTreeMap<IpNet, Block>>);

impl Blocks {
    pub fn len(&self) -> usize {
        self.0.values().map(BTreeMap::len).sum()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn by_vip(&self) -> impl Iterator<Item = (Option<&Name>, &BTreeMap<IpNet, Block>)> {
        self.0.iter().map(|(vip, blocks)| (vip.as_ref(), blocks))
    }

    pub fn iter(&self) -> impl Iterator<Item = (Option<&Name>, IpNet, &Block)> {
        self.by_vip().flat_map(|(vip, blocks)| {
            blocks
                .iter()
                .map(move |(prefix, block)| (vip, *prefix, block))
        })
    }

    pub fn next_end(&self) -> Option<Timestamp> {
        self.iter()
            .filter_map(|(.., block)| block.terms.until)
            .min()
    }

    /// These blocks and more. One that is there already takes the new terms, and keeps its counter.
    pub fn with(mut self, groups: Vec<BlockGroup>) -> Result<Self, TooManyBlocks> {
        let mut is_taken = vec![false; MAX_PREFIXES];
        for (.., block) in self.iter() {
            is_taken[block.number as usize] = true;
        }
        let mut free = (0..).zip(is_taken).filter(|(_, is_taken)| !is_taken);
        for group in groups
            .into_iter()
            .filter(|group| !group.prefixes.is_empty())
        {
            let terms = Arc::new(group.terms);
            let blocks = self.0.entry(group.vip).or_default();
            for SourcePrefix(prefix) in group.prefixes {
                let number = match blocks.get(&prefix) {
                    Some(block) => block.number,
                    None => free.next().ok_or(TooManyBlocks)?.0,
                };
                let terms = terms.clone();
                blocks.insert(prefix, Block { number, terms });
            }
        }
        Ok(self)
    }

    /// Takes out the blocks that `is_wanted` picks, and returns them.
    pub fn extract(&mut self, is_wanted: impl Fn(Option<&Name>, &IpNet, &Block) -> bool) -> Self {
        let mut taken = Self::default();
        for (vip, blocks) in &mut self.0 {
            let picked =
                blocks.extract_if(.., |prefix, block| is_wanted(vip.as_ref(), prefix, block));
            taken.0.insert(vip.clone(), picked.collect());
        }
        for all in [&mut *self, &mut taken] {
            all.0.retain(|_, blocks| !blocks.is_empty());
        }
        taken
    }

    /// Moves a VIP's blocks to its new name. Returns whether it had any.
    pub fn rename(&mut self, from: &Name, to: &Name) -> bool {
        let Some(blocks) = self.0.remove(&Some(from.clone())) else {
            return false;
        };
        self.0.entry(Some(to.clone())).or_default().extend(blocks);
        true
    }

    pub fn groups(&self) -> Vec<BlockGroup> {
        let mut groups = Vec::new();
        let mut positions = HashMap::new();
        for (vip, prefix, Block { terms, .. }) in self.iter() {
            let position = positions
                .entry((vip, Arc::as_ptr(terms)))
                .or_insert_with(|| {
                    groups.push(BlockGroup {
                        vip: vip.cloned(),
                        terms: BlockTerms::clone(terms),
                        prefixes: Vec::new(),
                    });
                    groups.len() - 1
                });
            groups[*position].prefixes.push(SourcePrefix(prefix));
        }
        groups
    }
}
