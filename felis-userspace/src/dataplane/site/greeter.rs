//! Keeps in touch with the other nodes, and tells the filter which of them to ask.

use std::{
    collections::BTreeMap,
    future::pending,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Instant,
};

use felis_ebpf::encap::VERSION;
use futures_util::{StreamExt, future::LocalBoxFuture, stream::FuturesUnordered};
use ipnet::IpNet;
use tokio::{
    sync::{mpsc, watch},
    time::MissedTickBehavior,
};

use super::{
    coverage::{CoverageClient, CoverageQuery},
    deferred::{DeferredRings, DeferredWork},
    keys::{Keys, NodePair},
    lookups::Lookups,
    message::{Message, ServedPrefixes},
    remote_node::{DOUBT_ROUNDS, MAX_MISSED_ROUNDS, ROUND, RemoteNode, RemoteNodeStatus},
    rpc::{Call, OpenCalls, Outbox, ReplyCache, RequestId, RpcClient},
    sockets::Sockets,
    transport::Transport,
    uplinks::{self, Uplinks},
};
use crate::{
    config::Site,
    dataplane::xdp::{LiveNodes, Relay},
    host::{Netlink, SharedNetwork, SiteMembers},
};

#[derive(Clone, Debug, Default, PartialEq)]
pub struct SiteStatus {
    /// This node's address among the nodes.
    pub own: Option<IpAddr>,
    pub port: u16,
    /// Why this node cannot take part.
    pub problem: Option<String>,
    /// Which Nodes are left out of the site, and why.
    pub left_out: Vec<String>,
    pub nodes: Vec<RemoteNodeStatus>,
}

/// What answers the other nodes.
pub trait Responder {
    fn served(&self, prefixes: &[IpNet]) -> ServedPrefixes;

    /// The reply to a request from an `RpcClient`. It is never empty.
    fn reply(&self, request: Vec<u8>) -> impl Future<Output = Vec<u8>>;
}

/// The replies that are being made.
type Replying<'a> = FuturesUnordered<LocalBoxFuture<'a, (RequestId, Vec<u8>)>>;

pub struct Greeter {
    port: u16,
    members: SiteMembers,
    keys: Keys,
    relay: Option<Arc<Relay>>,
    netlink: Netlink,
    network: SharedNetwork,
    uplinks: watch::Sender<Uplinks>,
    sockets: Result<Sockets, String>,
    nodes: BTreeMap<IpAddr, RemoteNode>,
    /// The nonce of this round's greeting. Each round adds one.
    nonce: u64,
    /// For how many rounds the filter has had somebody to ask.
    rounds_with_live_node: u32,
    deferred: Option<DeferredRings>,
    lookups: Lookups,
    /// The IP identification of the last packet that was cut into fragments.
    fragment_id: u32,
    query: Option<CoverageQuery>,
    queries: mpsc::UnboundedReceiver<CoverageQuery>,
    calls: OpenCalls,
    new_calls: mpsc::Receiver<Call>,
    replies: ReplyCache,
    outbox: Outbox,
    status: watch::Sender<SiteStatus>,
}

impl Greeter {
    pub fn new(
        site: &Site,
        relay: Option<Arc<Relay>>,
        netlink: Netlink,
        network: SharedNetwork,
    ) -> (Self, CoverageClient, RpcClient) {
        let (rpc_client, new_calls) = RpcClient::channel();
        let (coverage_client, queries) = mpsc::unbounded_channel();
        let greeter = Self {
            port: site.port,
            members: SiteMembers::default(),
            keys: Keys::of(site),
            relay,
            netlink,
            network,
            uplinks: watch::Sender::default(),
            sockets: Err(String::new()),
            nodes: BTreeMap::new(),
            nonce: fastrand::u64(..),
            rounds_with_live_node: 0,
            deferred: None,
            lookups: Lookups::starting_at(fastrand::u64(..)),
            fragment_id: fastrand::u32(..),
            query: None,
            queries,
            calls: OpenCalls::default(),
            new_calls,
            replies: ReplyCache::default(),
            outbox: Outbox::new(),
            status: watch::Sender::new(SiteStatus {
                port: site.port,
                ..SiteStatus::default()
            }),
        };
        (greeter, CoverageClient(coverage_client), rpc_client)
    }

    pub fn statuses(&self) -> watch::Receiver<SiteStatus> {
        self.status.subscribe()
    }

    /// Runs for ever.
    pub async fn run(self, responder: &impl Responder) {
        let (status, found) = (self.statuses(), self.uplinks.clone());
        let (netlink, network) = (self.netlink.clone(), self.network.clone());
        let own = || status.borrow().own;
        tokio::join!(
            self.serve(responder),
            uplinks::follow(own, &netlink, &network, &found)
        );
    }

    async fn serve(mut self, responder: &impl Responder) {
        self.follow_members();
        self.inherit();

        let mut rounds = tokio::time::interval(ROUND);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut buffer = [0; 1280];
        let mut replying = Replying::new();
        loop {
            tokio::select! {
                biased;
                _ = rounds.tick() => self.begin_round(),
                Some(query) = self.queries.recv(), if self.query.is_none() => {
                    self.query = Some(query);
                }
                Some(call) = self.new_calls.recv() => {
                    self.calls.begin(call, fastrand::u64(..), &self.nodes, &mut self.outbox);
                }
                Some((id, reply)) = replying.next() => {
                    self.replies.complete(id, reply, &mut self.outbox);
                }
                (length, sender) = receive(&self.sockets, &mut buffer) => {
                    self.receive(&buffer[..length], sender, responder, &replying);
                }
                work = next_work(&mut self.deferred) => self.work(work),
            }
            self.advance_query();
            for (node, message) in std::mem::take(&mut self.outbox) {
                self.send(&message, node);
            }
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
                if live_nodes.is_settled {
                    self.rounds_with_live_node = DOUBT_ROUNDS;
                }
            } else if live_nodes.has_silent_node {
                node.inherit_silence();
            }
        }
    }

    fn find_own_address(&self) -> Result<IpAddr, String> {
        if let Some(problem) = &self.members.problem {
            return Err(problem.clone());
        }
        let is_local = |node: &IpAddr| self.network.read(|network| network.is_local(*node));
        let local: Vec<_> = self
            .members
            .nodes
            .iter()
            .copied()
            .filter(is_local)
            .collect();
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

    /// Follows who is in the site, and which of them this host is.
    fn follow_members(&mut self) {
        self.members = self.network.read(|network| network.site.clone());
        let own = self
            .give_the_filter_the_nodes()
            .and_then(|()| self.find_own_address());
        if !own.as_ref().is_ok_and(|own| Some(*own) == self.own()) {
            self.nodes.clear();
            self.sockets = own.and_then(|own| {
                let address = SocketAddr::new(own, self.port);
                Sockets::open(address).map_err(|error| {
                    format!(
                        "cannot listen for the other nodes on {address}: {error}; felis keeps trying"
                    )
                })
            });
        }

        let Ok(sockets) = &mut self.sockets else {
            return;
        };
        let members = &self.members.nodes;
        for (gone, _) in self.nodes.extract_if(.., |node, _| !members.contains(node)) {
            sockets.close_to(gone);
        }
        for &node in members.iter().filter(|node| **node != sockets.own.ip()) {
            self.nodes
                .entry(node)
                .or_insert_with(|| RemoteNode::new(node));
        }
    }

    fn give_the_filter_the_nodes(&self) -> Result<(), String> {
        let Some(relay) = &self.relay else {
            return Ok(());
        };
        relay.set_nodes(&self.members.nodes).map_err(|error| {
            format!("cannot give the filter the site's nodes: {error:#}; felis keeps trying")
        })
    }

    fn own(&self) -> Option<IpAddr> {
        Some(self.sockets.as_ref().ok()?.own.ip())
    }

    fn begin_round(&mut self) {
        self.follow_members();
        if let Some(relay) = &self.relay {
            relay.set_clock(Instant::now());
            if let Some(rings) = relay.maps.take_rings() {
                let deferred = DeferredRings::new(rings);
                self.deferred = deferred
                    .inspect_err(|error| tracing::error!(%error, "cannot read the filter's rings"))
                    .ok();
            }
        }
        self.lookups.begin_round();
        for node in self.nodes.values_mut() {
            let uplinks = self.uplinks.borrow();
            if node.set_uplinks(uplinks.get(&node.address).map_or(&[], Vec::as_slice))
                && let Ok(sockets) = &mut self.sockets
            {
                sockets.close_to(node.address);
            }
            let record = self
                .relay
                .as_ref()
                .and_then(|relay| relay.take_echo_record(node.address));
            node.begin_round(record);
        }
        self.publish();
        self.greet();

        self.replies.begin_round();
        self.calls.begin_round(&self.nodes, &mut self.outbox);
        if let Some(query) = &mut self.query {
            query.begin_round();
        }
        self.ask();
    }

    fn publish(&mut self) {
        let port = self.port;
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
                is_settled: self.rounds_with_live_node > DOUBT_ROUNDS
                    || live.len() + 1 == self.members.nodes.len(),
                has_silent_node: self.nodes.values().any(RemoteNode::is_silent),
                current: live
                    .iter()
                    .copied()
                    .filter(|node| self.nodes[node].is_current())
                    .collect(),
                live,
            });
        }

        let status = SiteStatus {
            own: self.own(),
            port,
            problem: self.sockets.as_ref().err().cloned(),
            left_out: self.members.warnings.clone(),
            nodes,
        };
        self.status
            .send_if_modified(|known| std::mem::replace(known, status) != *known);
    }

    fn greet(&mut self) {
        let Ok(sockets) = &mut self.sockets else {
            return;
        };
        let mut transport = Transport {
            sockets,
            keys: &self.keys,
        };
        self.nonce = self.nonce.wrapping_add(1);
        let greeting = Message::Question {
            nonce: self.nonce,
            prefixes: Vec::new(),
        };
        for node in self.nodes.values_mut() {
            node.send_error = transport
                .send(&greeting, node)
                .err()
                .map(|error| error.to_string());
            if self.relay.is_some() {
                transport.send_echoes(node);
            }
        }
    }

    fn send(&mut self, message: &Message, node: IpAddr) {
        if let (Ok(sockets), Some(node)) = (&mut self.sockets, self.nodes.get(&node)) {
            Transport {
                sockets,
                keys: &self.keys,
            }
            .send(message, node)
            .ok();
        }
    }

    fn work(&mut self, work: DeferredWork) {
        let (Some(relay), Ok(sockets)) = (&self.relay, &mut self.sockets) else {
            return;
        };
        let mut transport = Transport {
            sockets,
            keys: &self.keys,
        };
        match work {
            DeferredWork::Searches(searches) => {
                let searches = &mut searches.into_iter();
                while let Some((lookup, nodes)) = self.lookups.ask(searches, relay) {
                    for node in nodes.iter().filter_map(|node| self.nodes.get(node)) {
                        transport.send(&lookup, node).ok();
                    }
                }
            }
            DeferredWork::Oversize(packets) => {
                let mtu = usize::try_from(relay.site().mtu.get()).unwrap_or(0);
                for (holder, packet) in packets {
                    self.fragment_id = self.fragment_id.wrapping_add(1);
                    if let Some(holder) = relay
                        .address_of(holder)
                        .and_then(|holder| self.nodes.get(&holder))
                    {
                        transport.send_fragments(&packet, self.fragment_id, holder, mtu);
                    }
                }
            }
        }
    }

    fn receive<'a>(
        &mut self,
        packet: &[u8],
        sender: IpAddr,
        responder: &'a impl Responder,
        replying: &Replying<'a>,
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
        let Some(body) = self.keys.open(packet, NodePair { sender, receiver }) else {
            return node.wrong_key.renew();
        };

        let is_recent_greeting = |nonce| self.nonce.wrapping_sub(nonce) <= MAX_MISSED_ROUNDS.into();
        match Message::decode(body) {
            Some(Message::Question { nonce, prefixes }) => {
                node.note_question();
                if prefixes.is_empty() {
                    node.greeting = Some(nonce);
                }
                let served = responder.served(&prefixes);
                self.send(&Message::Answer { nonce, served }, sender);
            }
            Some(Message::Answer { nonce, served }) => {
                if is_recent_greeting(nonce) {
                    node.answer.renew();
                    node.is_outdated = served.routed.is_none();
                } else if let Some(query) = &mut self.query {
                    query.receive(sender, nonce, served);
                }
            }
            Some(Message::Lookup { nonce, keys }) => {
                if let Some(answer) = Lookups::answer(nonce, &keys, self.relay.as_deref()) {
                    self.send(&answer, sender);
                }
            }
            Some(Message::LookupAnswer { nonce, known }) => {
                if let Some(relay) = &self.relay {
                    self.lookups.receive(sender, nonce, known, relay);
                }
            }
            Some(request @ Message::Request { greeting, .. }) => {
                if is_recent_greeting(greeting)
                    && let Some((id, body)) =
                        self.replies.receive(sender, request, &mut self.outbox)
                {
                    replying.push(Box::pin(async move { (id, responder.reply(body).await) }));
                }
            }
            Some(reply @ Message::Reply { .. }) => {
                self.calls.receive(node, reply, &mut self.outbox);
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

    fn ask(&mut self) {
        if let Some(query) = &self.query {
            let question = query.question();
            for node in query.awaited.clone() {
                self.send(&question, node);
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

async fn next_work(deferred: &mut Option<DeferredRings>) -> DeferredWork {
    match deferred {
        Some(deferred) => deferred.next().await,
        None => pending().await,
    }
}
