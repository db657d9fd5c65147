//! Keeps in touch with the other nodes, and tells the filter which of them to ask.

use std::{
    collections::BTreeMap,
    future::pending,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::{Duration, Instant},
};

use felis_ebpf::envelope::VERSION;
use ipnet::IpNet;
use tokio::{
    sync::{mpsc, watch},
    time::MissedTickBehavior,
};

use super::{
    inquiry::{Inquirer, Inquiry},
    keys::{Ends, Keys},
    message::Message,
    sibling::{PATIENCE, Sibling, SiblingStatus},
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
    pub siblings: Vec<SiblingStatus>,
}

pub struct Greeter {
    site: Site,
    keys: Keys,
    relay: Option<Arc<Relay>>,
    network: SharedNetwork,
    sockets: Result<Sockets, String>,
    siblings: BTreeMap<IpAddr, Sibling>,
    /// The nonce of this round's greeting. Each round adds one.
    nonce: u64,
    /// For how many rounds the filter has had somebody to ask.
    rounds_in_company: u32,
    inquiry: Option<Inquiry>,
    inquiries: mpsc::UnboundedReceiver<Inquiry>,
    status: watch::Sender<SiteStatus>,
}

impl Greeter {
    pub fn new(site: &Site, relay: Option<Arc<Relay>>, network: SharedNetwork) -> (Self, Inquirer) {
        let (inquirer, inquiries) = mpsc::unbounded_channel();
        let greeter = Self {
            site: site.clone(),
            keys: Keys::of(site),
            relay,
            network,
            sockets: Err(String::new()),
            siblings: BTreeMap::new(),
            nonce: fastrand::u64(..),
            rounds_in_company: 0,
            inquiry: None,
            inquiries,
            status: watch::Sender::new(SiteStatus {
                port: site.port,
                ..SiteStatus::default()
            }),
        };
        (greeter, Inquirer(inquirer))
    }

    pub fn statuses(&self) -> watch::Receiver<SiteStatus> {
        self.status.subscribe()
    }

    /// Runs for ever. `served` gives a bit for each prefix that this node serves.
    pub async fn run(mut self, mut served: impl FnMut(&[IpNet]) -> u64) {
        self.follow_own_address();
        self.inherit();

        let mut rounds = tokio::time::interval(ROUND);
        rounds.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut buffer = [0; 1280];
        loop {
            tokio::select! {
                biased;
                _ = rounds.tick() => self.begin_round(),
                Some(inquiry) = self.inquiries.recv(), if self.inquiry.is_none() => {
                    self.inquiry = Some(inquiry);
                }
                (length, sender) = receive(&self.sockets, &mut buffer) => {
                    self.hear(&buffer[..length], sender, &mut served);
                }
            }
            self.advance_inquiry();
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
        for sibling in self.siblings.values_mut() {
            if live_nodes.live.contains(&sibling.address) {
                sibling.inherit(live_nodes.mtu);
                self.rounds_in_company = PATIENCE;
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

        self.siblings.clear();
        self.sockets = own.and_then(|own| {
            let others = self.site.nodes.iter().copied().filter(|node| *node != own);
            let address = SocketAddr::new(own, self.site.port);
            let sockets = Sockets::open(address, others.clone()).map_err(|error| {
                format!(
                    "cannot listen for the other nodes on {address}: {error}; felis keeps trying"
                )
            })?;
            self.siblings
                .extend(others.map(|node| (node, Sibling::new(node))));
            Ok(sockets)
        });
    }

    fn own(&self) -> Option<IpAddr> {
        Some(self.sockets.as_ref().ok()?.own.ip())
    }

    fn begin_round(&mut self) {
        self.follow_own_address();
        for sibling in self.siblings.values_mut() {
            let evidence = self
                .relay
                .as_ref()
                .and_then(|relay| relay.take_evidence(sibling.address));
            sibling.begin_round(evidence);
        }
        self.publish();
        self.greet();

        if let Some(inquiry) = &mut self.inquiry {
            inquiry.begin_round();
        }
        self.ask();
    }

    fn publish(&mut self) {
        let port = self.site.port;
        let siblings: Vec<_> = self
            .siblings
            .values()
            .map(|sibling| sibling.status(port))
            .collect();
        let live = siblings.iter().filter(|sibling| sibling.mtu.is_some());
        let live: Vec<_> = live.map(|sibling| sibling.address).collect();
        self.rounds_in_company = if live.is_empty() {
            0
        } else {
            self.rounds_in_company.saturating_add(1)
        };

        if let Some(relay) = &self.relay {
            relay.set_live_nodes(&LiveNodes {
                own: self.own(),
                mtu: siblings
                    .iter()
                    .filter_map(|sibling| sibling.mtu)
                    .min()
                    .unwrap_or(0),
                is_settled: self.rounds_in_company > PATIENCE
                    || live.len() + 1 == self.site.nodes.len(),
                live,
            });
        }

        let status = SiteStatus {
            own: self.own(),
            port,
            problem: self.sockets.as_ref().err().cloned(),
            siblings,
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

        for (&node, sibling) in &mut self.siblings {
            let ends = Ends {
                sender: sockets.own.ip(),
                receiver: node,
            };
            let sent = sockets.send(&self.keys.seal(&greeting, ends), node);
            sibling.send_error = sent.err().map(|error| error.to_string());
            if self.relay.is_some() {
                for length in sibling.echo_lengths() {
                    // An echo that is too long for the link fails here.
                    sockets.send(&self.keys.echo(ends, now, length), node).ok();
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

    fn hear(&mut self, packet: &[u8], sender: IpAddr, served: &mut impl FnMut(&[IpNet]) -> u64) {
        let Some((receiver, sibling)) = self.own().zip(self.siblings.get_mut(&sender)) else {
            return;
        };
        if packet.first() != Some(&VERSION) {
            return sibling.other_version.renew();
        }
        if !Message::is_in(packet) {
            return sibling.unfiltered_echo.renew();
        }
        let Some(body) = self.keys.open(packet, Ends { sender, receiver }) else {
            return sibling.wrong_key.renew();
        };

        match Message::decode(body) {
            Some(Message::Question { nonce, prefixes }) => {
                sibling.note_question();
                self.send(
                    &Message::Answer {
                        nonce,
                        served: served(&prefixes),
                    },
                    sender,
                );
            }
            Some(Message::Answer { nonce, served }) => {
                if self.nonce.wrapping_sub(nonce) <= PATIENCE.into() {
                    sibling.answer.renew();
                } else if let Some(inquiry) = &mut self.inquiry {
                    inquiry.hear(sender, nonce, served);
                }
            }
            None => {}
        }
    }

    fn advance_inquiry(&mut self) {
        while let Some(inquiry) = self.inquiry.take_if(|inquiry| inquiry.is_batch_over()) {
            self.inquiry = inquiry.advance(self.siblings.keys().copied());
            self.ask();
        }
    }

    fn ask(&self) {
        if let Some(inquiry) = &self.inquiry {
            for node in &inquiry.awaited {
                self.send(&inquiry.question(), *node);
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
