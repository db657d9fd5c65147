//! What a node remembers of its searches for the holders of connections.

use crate::{
    claim::{Claim, REMOTE_LIFETIME, UNCLAIMED_LIFETIME, is_same_connection},
    flow_table::{Entry, FlowKeys, FlowTable, State},
    site::{NO_NODE, NodeSet},
};

/// One connection's search. The filter hands this to the daemon when it cannot search by itself.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Search {
    pub keys: FlowKeys,
    /// The `ClientPacket`'s identity.
    pub identity: u64,
    /// One for QUIC, and zero for TCP.
    pub is_quic: u64,
}

/// What is known from searches so far.
#[derive(Clone, Copy)]
pub struct Findings {
    /// The node with the best claim, or `NO_NODE`.
    pub node: u64,
    /// That node's claim. It is `SURE` once a search has ended there.
    pub claim: Claim,
    pub is_unclaimed: bool,
    /// Whether the claim was noted within this second, so that noting it again would change nothing.
    pub is_fresh: bool,
}

impl Search {
    /// The claim of a node that is not among `live` does not count.
    #[inline(always)]
    pub fn findings(&self, table: &impl FlowTable, live: NodeSet) -> Findings {
        let entry = table.get(self.keys.search);
        let [node, doubt, ..] = entry.value.to_le_bytes();
        let (node, claim) = match entry.state {
            _ if !live.contains(node.into()) => (NO_NODE, Claim::NONE),
            State::Remote => (node.into(), Claim::SURE),
            State::Candidate => {
                let age = (table.now() + REMOTE_LIFETIME).saturating_sub(entry.expires);
                (node.into(), Claim::with_doubt(doubt).after(age))
            }
            _ => (NO_NODE, Claim::NONE),
        };
        Findings {
            node,
            claim,
            is_unclaimed: entry.state == State::Unclaimed
                && entry.expires > table.now()
                && is_same_connection(entry.value, self.identity),
            is_fresh: entry.expires >= table.now() + REMOTE_LIFETIME,
        }
    }

    #[inline(always)]
    pub fn note_claim(&self, table: &impl FlowTable, node: u64, claim: Claim) {
        let state = if claim == Claim::SURE {
            State::Remote
        } else {
            State::Candidate
        };
        let entry = Entry {
            state,
            expires: table.now() + REMOTE_LIFETIME,
            value: node | u64::from(claim.doubt()) << 8,
        };
        table.set(self.keys.search, entry);
    }

    #[inline(always)]
    pub fn note_unclaimed(&self, table: &impl FlowTable) {
        let entry = Entry {
            state: State::Unclaimed,
            expires: table.now() + UNCLAIMED_LIFETIME,
            value: self.identity,
        };
        table.set(self.keys.search, entry);
    }

    #[inline(always)]
    pub fn forget(&self, table: &impl FlowTable) {
        table.remove(self.keys.search);
    }
}
