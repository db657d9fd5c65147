//! Asking the other nodes which prefixes they serve.

use std::{collections::BTreeSet, net::IpAddr};

use anyhow::{Context, Result};
use ipnet::IpNet;
use tokio::sync::{mpsc, oneshot};

use super::{
    message::{Message, ServedPrefixes},
    remote_node::MAX_MISSED_ROUNDS,
};

/// What the other nodes must have for a prefix.
#[derive(Clone, Copy, PartialEq)]
pub enum RequiredRoute {
    /// A healthy route, on this many of them.
    HealthyRoute(usize),
    AnyRoute,
}

#[derive(Default)]
pub struct Coverage {
    /// The prefixes that too few of the other nodes have said they serve.
    pub unserved: Vec<IpNet>,
    pub silent_nodes: BTreeSet<IpAddr>,
}

pub struct CoverageClient(pub(super) mpsc::UnboundedSender<CoverageQuery>);

impl CoverageClient {
    /// Asks the other nodes. It blocks for one round trip for each batch, and for under a second
    /// more if a node is silent.
    pub fn ask(&self, need: RequiredRoute, prefixes: Vec<IpNet>) -> Result<Coverage> {
        let (reply, coverage) = oneshot::channel();
        self.0.send(CoverageQuery::new(need, prefixes, reply)).ok();
        coverage.blocking_recv().context("felis is stopping")
    }
}

/// One question under way. It goes through the prefixes a batch at a time, and does no I/O.
pub(super) struct CoverageQuery {
    need: RequiredRoute,
    waiting: Vec<IpNet>,
    batch: Vec<IpNet>,
    nonce: u64,
    /// How many nodes serve each prefix of the batch.
    serving: Vec<usize>,
    /// The nodes that have yet to answer for this batch.
    pub awaited: BTreeSet<IpAddr>,
    rounds: u32,
    coverage: Coverage,
    reply: oneshot::Sender<Coverage>,
}

impl CoverageQuery {
    fn new(need: RequiredRoute, prefixes: Vec<IpNet>, reply: oneshot::Sender<Coverage>) -> Self {
        Self {
            need,
            waiting: prefixes,
            batch: Vec::new(),
            nonce: 0,
            serving: Vec::new(),
            awaited: BTreeSet::new(),
            rounds: 0,
            coverage: Coverage::default(),
            reply,
        }
    }

    pub fn question(&self) -> Message {
        Message::Question {
            nonce: self.nonce,
            prefixes: self.batch.clone(),
        }
    }

    pub fn receive(&mut self, node: IpAddr, nonce: u64, served: ServedPrefixes) {
        if nonce == self.nonce && self.awaited.remove(&node) {
            let bits = match self.need {
                RequiredRoute::HealthyRoute(_) => served.healthy,
                RequiredRoute::AnyRoute => served.routed.unwrap_or(served.healthy),
            };
            for (bit, count) in self.serving.iter_mut().enumerate() {
                *count += usize::from(bits >> bit & 1 != 0);
            }
        }
    }

    pub fn begin_round(&mut self) {
        self.rounds += 1;
        if self.rounds > MAX_MISSED_ROUNDS {
            self.coverage.silent_nodes.append(&mut self.awaited);
        }
    }

    fn unserved(&self) -> impl Iterator<Item = IpNet> {
        let needed = match self.need {
            RequiredRoute::HealthyRoute(nodes) => nodes,
            RequiredRoute::AnyRoute => 1,
        };
        let counted = self.batch.iter().zip(&self.serving);
        counted
            .filter(move |(_, count)| **count < needed)
            .map(|(prefix, _)| *prefix)
    }

    pub fn is_batch_over(&self) -> bool {
        self.awaited.is_empty() || self.unserved().next().is_none()
    }

    /// Goes on to the next batch or, with none left, replies.
    pub fn advance(mut self, nodes: impl Iterator<Item = IpAddr>) -> Option<Self> {
        let unserved: Vec<_> = self.unserved().collect();
        self.coverage.unserved.extend(unserved);
        if self.waiting.is_empty() {
            self.reply.send(self.coverage).ok();
            return None;
        }

        let rest = self.waiting.len().saturating_sub(Message::MAX_PREFIXES);
        self.batch = self.waiting.split_off(rest);
        self.nonce = fastrand::u64(..);
        self.serving = vec![0; self.batch.len()];
        self.awaited = nodes
            .filter(|node| !self.coverage.silent_nodes.contains(node))
            .collect();
        self.rounds = 0;
        Some(self)
    }
}
