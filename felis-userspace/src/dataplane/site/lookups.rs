//! The searches that the filter leaves to the daemon. There is no I/O here.
//!
//! The filter needs a packet for each connection and node, which a flood of strays would multiply.
//! The daemon asks about many connections in one packet, and writes what it learns into the flow
//! table, where the client's next packet finds it.

use std::{collections::BTreeMap, net::IpAddr};

use felis_ebpf::{
    claim::{self, Claim},
    flow_table::FlowKey,
    search::Search,
    site::NodeSet,
};

use super::message::Message;
use crate::dataplane::xdp::Relay;

/// For how many rounds a batch waits for its answers. The clients' next packets ask again.
const MAX_ROUNDS: u32 = 4;

pub struct Lookups {
    batches: BTreeMap<u64, Batch>,
    nonce: u64,
}

struct Batch {
    /// The searches that no node has answered for, each with its keys' bits in an answer.
    searches: Vec<(Search, u128)>,

    awaited: NodeSet,
    /// The nodes that cannot be asked this way, and may hold TCP connections.
    unasked: NodeSet,
    rounds: u32,
}

impl Lookups {
    pub fn starting_at(nonce: u64) -> Self {
        Self {
            batches: BTreeMap::new(),
            nonce,
        }
    }

    /// Begins a batch with some of `searches`. Returns the message, and the nodes to send it to.
    pub fn ask(
        &mut self,
        searches: &mut impl Iterator<Item = Search>,
        relay: &Relay,
    ) -> Option<(Message, Vec<IpAddr>)> {
        let site = relay.site();
        let awaited = site.nodes_to_ask(true);
        let mut batch = Batch {
            searches: Vec::new(),

            awaited,
            unasked: NodeSet(site.live.get() & !awaited.0),
            rounds: 0,
        };
        let mut keys = Vec::new();
        while keys.len() + 2 <= Message::MAX_KEYS
            && let Some(search) = searches.next()
        {
            let mut bits = 1 << keys.len();
            keys.push(search.keys.tuple);
            if search.is_quic != 0 {
                bits |= bits << 1;
                keys.push(search.keys.connection_id);
            }
            batch.searches.push((search, bits));
        }
        if keys.is_empty() {
            return None;
        }

        self.nonce = self.nonce.wrapping_add(1);
        self.batches.insert(self.nonce, batch);
        self.conclude_if_answered(self.nonce, relay);
        let nodes = relay.nodes_in(awaited).map(|(_, address)| address);
        Some((
            Message::Lookup {
                nonce: self.nonce,
                keys,
            },
            nodes.collect(),
        ))
    }

    /// This node's answer to another's lookup. `None` while it does not know.
    pub fn answer(nonce: u64, keys: &[FlowKey], relay: Option<&Relay>) -> Option<Message> {
        let mut known = 0;
        if let Some(flows) = relay.and_then(|relay| relay.maps.flows()) {
            if !flows.is_complete() {
                return None;
            }
            known = claim::known(&*flows, keys);
        }
        Some(Message::LookupAnswer { nonce, known })
    }

    pub fn receive(&mut self, sender: IpAddr, nonce: u64, known: u128, relay: &Relay) {
        let (Some(batch), Some(node), Some(flows)) = (
            self.batches.get_mut(&nonce),
            relay.number_of(sender),
            relay.maps.flows(),
        ) else {
            return;
        };
        // If the node is not sure, it returns the first delivery, and the filter then searches.
        for (search, _) in batch
            .searches
            .extract_if(.., |(_, bits)| known & *bits != 0)
        {
            if search
                .findings(&*flows, relay.site().nodes_to_ask(false))
                .claim
                == Claim::NONE
            {
                search.note_claim(&*flows, node as u64, Claim::SURE);
            }
        }
        batch.awaited.0 &= !(1 << node);
        self.conclude_if_answered(nonce, relay);
    }

    fn conclude_if_answered(&mut self, nonce: u64, relay: &Relay) {
        let Some((_, batch)) = self
            .batches
            .extract_if(nonce..=nonce, |_, batch| batch.awaited.0 == 0)
            .next()
        else {
            return;
        };
        let Some(flows) = relay.maps.flows() else {
            return;
        };
        if relay.site().is_in_doubt() {
            return;
        }
        for (search, _) in batch.searches {
            if search.is_quic != 0 || batch.unasked.0 == 0 {
                search.note_unclaimed(&*flows);
            }
        }
    }

    pub fn begin_round(&mut self) {
        self.batches.retain(|_, batch| {
            batch.rounds += 1;
            batch.rounds <= MAX_ROUNDS
        });
    }
}
