//! Requests to every other node, which like their replies may take many packets. There is no I/O
//! here, and what the bytes mean is the caller's business.
//!
//! The caller drives a transfer. It asks for a window of chunks at a time, and asks again each round
//! from the first that it lacks. A server makes each reply once, and keeps it for as long as a
//! request for it could pass for fresh, so a replay does nothing new.

use std::{collections::BTreeMap, net::IpAddr};

use tokio::sync::{mpsc, oneshot};

use super::{
    message::Message,
    remote_node::{MAX_MISSED_ROUNDS, RemoteNode},
};

/// How many chunks one request asks for. Those of 63 nodes fit the receive buffer.
const WINDOW: u16 = 16;
const MAX_CHUNKS: u16 = 1024;

/// A request is sent whole each time, so it must be short.
pub const MAX_REQUEST_BYTES: usize = 64 << 10;
const MAX_PARTS: usize = MAX_REQUEST_BYTES.div_ceil(Message::MAX_BODY);

/// For how many rounds a node is waited for while it answers greetings.
const MAX_ROUNDS: u32 = 20;

const MAX_REPLIES_PER_NODE: usize = 32;

type Nodes = BTreeMap<IpAddr, RemoteNode>;

/// Messages to send, each with its receiver.
pub type Outbox = Vec<(IpAddr, Message)>;

/// What each other node has replied.
pub type Replies = BTreeMap<IpAddr, Result<Vec<u8>, NoReply>>;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum NoReply {
    /// The node does not answer greetings.
    Silent,
    /// The node runs 0.2.0.
    Outdated,
    TimedOut,
}

#[derive(Clone)]
pub struct RpcClient(mpsc::Sender<Call>);

impl RpcClient {
    pub(super) fn channel() -> (Self, mpsc::Receiver<Call>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self(sender), receiver)
    }

    /// Sends every other node a request of up to `MAX_REQUEST_BYTES`. `None` if felis is
    /// stopping.
    pub async fn call(&self, request: Vec<u8>) -> Option<Replies> {
        let (done, replies) = oneshot::channel();
        self.0.send(Call { request, done }).await.ok()?;
        replies.await.ok()
    }
}

pub(super) struct Call {
    request: Vec<u8>,
    done: oneshot::Sender<Replies>,
}

/// The calls under way, by their nonces.
#[derive(Default)]
pub(super) struct OpenCalls(BTreeMap<u64, OpenCall>);

struct OpenCall {
    call: Call,
    rounds: u32,
    transfers: BTreeMap<IpAddr, Transfer>,
    replies: Replies,
}

#[derive(Default)]
struct Transfer {
    bytes: Vec<u8>,
    /// The number of the first chunk that is missing, and of the first that has not been asked for.
    next: u16,
    window_end: u16,
}

impl Transfer {
    fn ask(&mut self, nonce: u64, request: &[u8], node: &RemoteNode, outbox: &mut Outbox) {
        if let Some(greeting) = node.greeting {
            self.window_end = self.next + WINDOW;
            let bodies = request.chunks(Message::MAX_BODY);
            let parts = u8::try_from(bodies.len()).unwrap_or(u8::MAX);
            for (part, body) in (0..parts).zip(bodies) {
                let request = Message::Request {
                    nonce,
                    greeting,
                    first: self.next,
                    part,
                    parts,
                    body: body.into(),
                };
                outbox.push((node.address, request));
            }
        }
    }
}

impl OpenCalls {
    pub fn begin(&mut self, call: Call, nonce: u64, nodes: &Nodes, outbox: &mut Outbox) {
        let transfers = nodes.keys().map(|node| (*node, Transfer::default()));
        let mut call = OpenCall {
            call,
            rounds: 0,
            transfers: transfers.collect(),
            replies: Replies::new(),
        };
        call.ask_all(nonce, nodes, outbox);
        self.0.insert(nonce, call);
        self.finish();
    }

    pub fn begin_round(&mut self, nodes: &Nodes, outbox: &mut Outbox) {
        for (nonce, call) in &mut self.0 {
            call.rounds += 1;
            call.ask_all(*nonce, nodes, outbox);
        }
        self.finish();
    }

    /// Takes a `Message::Reply`.
    pub fn receive(&mut self, node: &RemoteNode, reply: Message, outbox: &mut Outbox) {
        let Message::Reply {
            nonce,
            number,
            count,
            chunk,
        } = reply
        else {
            return;
        };
        let Some(call) = self.0.get_mut(&nonce) else {
            return;
        };
        let Some(transfer) = call.transfers.get_mut(&node.address) else {
            return;
        };
        if number != transfer.next || count > MAX_CHUNKS {
            return;
        }

        transfer.bytes.extend(chunk);
        transfer.next += 1;
        if transfer.next >= count {
            call.replies
                .insert(node.address, Ok(std::mem::take(&mut transfer.bytes)));
            call.transfers.remove(&node.address);
            self.finish();
        } else if transfer.next == transfer.window_end {
            transfer.ask(nonce, &call.call.request, node, outbox);
        }
    }

    fn finish(&mut self) {
        for (_, open) in self.0.extract_if(.., |_, open| open.transfers.is_empty()) {
            open.call.done.send(open.replies).ok();
        }
    }
}

impl OpenCall {
    /// Asks each node that may yet reply, and gives up on the others.
    fn ask_all(&mut self, nonce: u64, nodes: &Nodes, outbox: &mut Outbox) {
        self.transfers.retain(|address, transfer| {
            let failure = match nodes.get(address).filter(|node| node.answer.is_recent()) {
                None => NoReply::Silent,
                Some(node) if node.is_outdated => NoReply::Outdated,
                Some(_) if self.rounds > MAX_ROUNDS => NoReply::TimedOut,
                Some(node) => {
                    transfer.ask(nonce, &self.call.request, node, outbox);
                    return true;
                }
            };
            self.replies.insert(*address, Err(failure));
            false
        });
    }
}

/// Who has sent a request, and its nonce.
pub type RequestId = (IpAddr, u64);

/// This node's replies to the others' requests.
#[derive(Default)]
pub(super) struct ReplyCache(BTreeMap<RequestId, CachedReply>);

struct CachedReply {
    state: ReplyState,
    rounds_since_request: u32,
}

enum ReplyState {
    /// The parts of the request that have come.
    Gathering(BTreeMap<u8, Vec<u8>>),
    BeingMade,
    Made(Vec<u8>),
}

impl ReplyCache {
    /// Takes a fresh `Message::Request`. Returns the whole request once, when it needs a reply to
    /// be made.
    pub fn receive(
        &mut self,
        sender: IpAddr,
        request: Message,
        outbox: &mut Outbox,
    ) -> Option<(RequestId, Vec<u8>)> {
        let Message::Request {
            nonce,
            first,
            part,
            parts,
            body,
            ..
        } = request
        else {
            return None;
        };
        let id = (sender, nonce);
        let has_room =
            self.0.range((sender, 0)..=(sender, u64::MAX)).count() < MAX_REPLIES_PER_NODE;
        // The rest of a reply that is gone cannot be made again.
        let may_begin = has_room && first == 0;
        if part >= parts
            || usize::from(parts) > MAX_PARTS
            || !may_begin && !self.0.contains_key(&id)
        {
            return None;
        }

        let reply = self.0.entry(id).or_insert(CachedReply {
            state: ReplyState::Gathering(BTreeMap::new()),
            rounds_since_request: 0,
        });
        reply.rounds_since_request = 0;
        match &mut reply.state {
            ReplyState::Gathering(gathered) => {
                gathered.insert(part, body);
                if gathered.len() == usize::from(parts) {
                    let request = gathered.values().flatten().copied().collect();
                    reply.state = ReplyState::BeingMade;
                    return Some((id, request));
                }
            }
            ReplyState::Made(bytes) if part == 0 => send_window(id, bytes, first, outbox),
            ReplyState::Made(_) | ReplyState::BeingMade => {}
        }
        None
    }

    pub fn complete(&mut self, id: RequestId, bytes: Vec<u8>, outbox: &mut Outbox) {
        if let Some(reply) = self.0.get_mut(&id) {
            send_window(id, &bytes, 0, outbox);
            reply.state = ReplyState::Made(bytes);
        }
    }

    pub fn begin_round(&mut self) {
        self.0.retain(|_, reply| {
            reply.rounds_since_request += 1;
            matches!(reply.state, ReplyState::BeingMade)
                || reply.rounds_since_request <= MAX_MISSED_ROUNDS
        });
    }
}

fn send_window((node, nonce): RequestId, reply: &[u8], first: u16, outbox: &mut Outbox) {
    let chunks = reply.chunks(Message::MAX_BODY);
    let count = u16::try_from(chunks.len()).unwrap_or(u16::MAX);
    for (number, chunk) in (0..count)
        .zip(chunks)
        .skip(first.into())
        .take(WINDOW.into())
    {
        outbox.push((
            node,
            Message::Reply {
                nonce,
                number,
                count,
                chunk: chunk.into(),
            },
        ));
    }
}

#[test]
fn long_call_survives_loss_and_replays() {
    let address = IpAddr::from([192, 0, 2, 1]);
    let mut node = RemoteNode::new(address);
    node.answer.renew();
    node.greeting = Some(1);
    let nodes = Nodes::from([(address, node)]);
    let mut random = fastrand::Rng::with_seed(1);
    let reply: Vec<_> = std::iter::repeat_with(|| random.u8(..))
        .take(60_000)
        .collect();

    let (mut calls, mut cache, mut outbox) =
        (OpenCalls::default(), ReplyCache::default(), Outbox::new());
    let (done, mut replies) = oneshot::channel();
    calls.begin(
        Call {
            request: reply[..20_000].into(),
            done,
        },
        5,
        &nodes,
        &mut outbox,
    );
    let mut made = 0;
    while !calls.0.is_empty() {
        while !outbox.is_empty() {
            let (_, message) = outbox.remove(0);
            for _ in 0..[0, 2, 1][random.usize(..20).min(2)] {
                match message.clone() {
                    part @ Message::Request { .. } => {
                        if let Some((id, request)) = cache.receive(address, part, &mut outbox) {
                            assert_eq!(request, reply[..20_000]);
                            made += 1;
                            cache.complete(id, reply.clone(), &mut outbox);
                        }
                    }
                    chunk => calls.receive(&nodes[&address], chunk, &mut outbox),
                }
            }
        }
        cache.begin_round();
        calls.begin_round(&nodes, &mut outbox);
    }
    assert_eq!(replies.try_recv().unwrap()[&address], Ok(reply));
    assert_eq!(made, 1);
}
