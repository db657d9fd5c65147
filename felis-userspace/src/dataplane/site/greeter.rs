//! Keeps in touch with the other nodes, and tells the filter which of them to ask.

use std::{
    collections::BTreeMap,
    future::pending,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use felis_ebpf::encap::VERSION;
use ipnet::IpNet;
use tokio::{
    sync::{mpsc, watch},
    time::MissedTickBehavior,
};

use super::{
    coverage::{CoverageClient, CoverageQuery},
    keys::{Ends, Keys},
    message::{Message, ServedPrefixes},
    remote_node::{MAX_MISSED_ROUNDS, RemoteNode, RemoteNodeStatus},
    sockets::Sockets,
};
use crate::{
    clock::Moment,
    config::Site,
    dataplane::xdp::{LiveNodes, Relay},
    host::SharedNetwork,
};

/// How often each node is greeted. With `MAX_MISSED_ROUNDS`, a dead node is skipped within 750 ms.
const ROUND: Duration = Duration::from_millis(150);

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteStatus {
    /// This node's address among the nodes.
    pub own: Option<IpAddr>,
    pub port: u16,
    /// Why this node cannot take part.
    pub problem: Option<String>,
    pub nodes: Vec<RemoteNodeStatus>,
}

pub struct Greeter {
    site: Site,
    keys: Keys,
    relay: Option<Arc<Relay>>,
    network: SharedNetwork,
    sockets: Result<Sockets, String>,
    nodes: BTreeMap<IpAddr, RemoteNode>,
    /// The nonce of this round's greeting. Each round adds one.
    nonce: u64,
    /// For how many rounds the filter has had somebody to ask.
    rounds_with_live_node: u32,
    query: Option<CoverageQuery>,
    queries: mpsc::UnboundedReceiver<CoverageQuery>,
    status: watch::Sender<SiteStatus>,
}

impl Greeter {
    pub fn new(
        site: &Site,
        relay: Option<Arc<Relay>>,
        network: SharedNetwork,
    ) -> (Self, CoverageClient) {
        let (coverage_client, queries) = mpsc::unbounded_channel();
        let greeter = Self {
            site: site.clone(),
            keys: Keys::of(site),
            relay,
            network,
            sockets: Err(String::new()),
            nodes: BTreeMap::new(),
            nonce: fastrand::u64(..),
            rounds_with_live_node: 0,
            query: None,
            queries,
            status: watch::Sender::new(SiteStatus {
                port: site.port,
                ..SiteStatus::default()
            }),
        };
        (greeter, CoverageClient(coverage_client))
    }

    pub fn statuses(&self) -> watch::Receiver<SiteStatus> {
        self.status.subscribe()
    }

    /// Runs for ever. `served` answers the other nodes' questions.
    pub async fn run(mut self, mut served: impl FnMut(&[IpNet]) -> ServedPrefixes) {
        self.follow_own_address();
        self.inherit();

        let mut rounds = tokio::time::interval(ROUND);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut buffer = [0; 1280];
        loop {
            tokio::select! {
                biased;
                _ = rounds.tick() => self.begin_round(),
                Some(query) = self.queries.recv(), if self.query.is_none() => {
                    self.query = Some(query);
                }
                (length, sender) = receive(&self.sockets, &mut buffer) => {
                    self.hear(&buffer[..length], sender, &mut served);
                }
            }
            self.advance_query();
        }
    }

    /// Starts from a predecessor's view: the nodes that it held to be live stay so until there is
    /// evidence.
    fn inherit(&mut self) {
        let live_nodes = self
            .relay
            .as_ref()
            .map(|relay| relay.live_nodes())
            .unwrap_or_default();
        for node in self.nodes.values_mut() {
            if live_nodes.live.contains(&node.address) {
                node.inherit(live_nodes.mtu);
                self.rounds_with_live_node = MAX_MISSED_ROUNDS;
            }
        }
    }

    fn find_own_address(&self) -> Result<IpAddr, String> {
        let is_local = |node: &IpAddr| self.network.read(|network| network.is_local(*node));
        let local: Vec<_> = self.site.nodes.iter().copied().filter(is_local).collect();
        match local[..] {
            [] => {
                Err("this host has none of the addresses in site.nodes; felis waits for one".into())
            }
            [own] => Ok(own),
            [one, other, ..] => Err(format!(
                "this host has both {one} and {other}; give each node once in site.nodes"
            )),
        }
    }

    fn follow_own_address(&mut self) {
        let own = self.find_own_address();
        if own.as_ref().is_ok_and(|own| Some(*own) == self.own()) {
            return;
        }

        self.nodes.clear();
        self.sockets = own.and_then(|own| {
            let others = self.site.nodes.iter().copied().filter(|node| *node != own);
            let address = SocketAddr::new(own, self.site.port);
            let sockets = Sockets::open(address, others.clone()).map_err(|error| {
                format!(
                    "cannot listen for the other nodes on {address}: {error}; felis keeps trying"
                )
            })?;
            self.nodes
                .extend(others.map(|node| (node, RemoteNode::new(node))));
            Ok(sockets)
        });
    }

    fn own(&self) -> Option<IpAddr> {
        Some(self.sockets.as_ref().ok()?.own.ip())
    }

    fn begin_round(&mut self) {
        self.follow_own_address();
        for node in self.nodes.values_mut() {
            let evidence = self
                .relay
                .as_ref()
                .and_then(|relay| relay.take_evidence(node.address));
            node.begin_round(evidence);
        }
        self.publish();
        self.greet();

        if let Some(query) = &mut self.query {
            query.begin_round();
        }
        self.ask();
    }

    fn publish(&mut self) {
        let port = self.site.port;
        let nodes: Vec<_> = self.nodes.values().map(|node| node.status(port)).collect();
        let live = nodes.iter().filter(|node| node.mtu.is_some());
        let live: Vec<_> = live.map(|node| node.address).collect();
        self.rounds_with_live_node = if live.is_empty() {
            0
        } else {
            self.rounds_with_live_node.saturating_add(1)
        };

        if let Some(relay) = &self.relay {
            relay.set_live_nodes(&LiveNodes {
                own: self.own(),
                mtu: nodes.iter().filter_map(|node| node.mtu).min().unwrap_or(0),
                is_settled: self.rounds_with_live_node > MAX_MISSED_ROUNDS
                    || live.len() + 1 == self.site.nodes.len(),
                live,
            });
        }

        let status = SiteStatus {
            own: self.own(),
            port,
            problem: self.sockets.as_ref().err().cloned(),
            nodes,
        };
        self.status
            .send_if_modified(|known| std::mem::replace(known, status) != *known);
    }

    fn greet(&mut self) {
        let Ok(sockets) = &self.sockets else { return };
        self.nonce = self.nonce.wrapping_add(1);
        let greeting = Message::Question {
            nonce: self.nonce,
            prefixes: Vec::new(),
        };
        let now = Moment::from(Instant::now()).nanoseconds();

        for (&address, node) in &mut self.nodes {
            let ends = Ends {
                sender: sockets.own.ip(),
                receiver: address,
            };
            let sent = sockets.send(&self.keys.seal(&greeting, ends), address);
            node.send_error = sent.err().map(|error| error.to_string());
            if self.relay.is_some() {
                for length in node.echo_lengths() {
                    // An echo that is too long for the link fails here.
                    sockets
                        .send(&self.keys.echo(ends, now, length), address)
                        .ok();
                }
            }
        }
    }

    fn send(&self, message: &Message, node: IpAddr) {
        if let Ok(sockets) = &self.sockets {
            let ends = Ends {
                sender: sockets.own.ip(),
                receiver: node,
            };
            sockets.send(&self.keys.seal(message, ends), node).ok();
        }
    }

    fn hear(
        &mut self,
        packet: &[u8],
        sender: IpAddr,
        served: &mut impl FnMut(&[IpNet]) -> ServedPrefixes,
    ) {
        let Some((receiver, node)) = self.own().zip(self.nodes.get_mut(&sender)) else {
            return;
        };
        if packet.first() != Some(&VERSION) {
            return node.other_version.renew();
        }
        if !Message::is_in(packet) {
            return node.unfiltered_echo.renew();
        }
        let Some(body) = self.keys.open(packet, Ends { sender, receiver }) else {
            return node.wrong_key.renew();
        };

        match Message::decode(body) {
            Some(Message::Question { nonce, prefixes }) => {
                node.note_question();
                self.send(
                    &Message::Answer {
                        nonce,
                        served: served(&prefixes),
                    },
                    sender,
                );
            }
            Some(Message::Answer { nonce, served }) => {
                if self.nonce.wrapping_sub(nonce) <= MAX_MISSED_ROUNDS.into() {
                    node.answer.renew();
                } else if let Some(query) = &mut self.query {
                    query.hear(sender, nonce, served);
                }
            }
            None => {}
        }
    }

    fn advance_query(&mut self) {
        while let Some(query) = self.query.take_if(|query| query.is_batch_over()) {
            self.query = query.advance(self.nodes.keys().copied());
            self.ask();
        }
    }

    fn ask(&self) {
        if let Some(query) = &self.query {
            for node in &query.awaited {
                self.send(&query.question(), *node);
            }
        }
    }
}

async fn receive(sockets: &Result<Sockets, String>, buffer: &mut [u8]) -> (usize, IpAddr) {
    if let Ok(sockets) = sockets
        && let Ok((length, sender)) = sockets.receiver.recv_from(buffer).await
    {
        return (length, sender.ip());
    }
    pending().await
}
