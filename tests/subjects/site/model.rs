//! The relay's decisions against a model of a site, with loss, delay, floods, clients that reuse and
//! change their ports, and nodes that come and go.
//!
//! The filters and the daemons' lookups are the real ones. The router, the network, the clients and
//! the greetings are the model, which knows who has accepted each connection. No stack but that
//! node's may get a packet of it while the node lives, and in the end every packet must get there.

use std::{
    collections::BTreeMap,
    net::IpAddr,
    time::{Duration, Instant},
};

use fastrand::Rng;
use felis::dataplane::{
    site::{Lookups, Message},
    xdp::{Counter, LiveNodes, SearchRing},
};
use felis_lab::{
    Fleet, Lab,
    frame::{
        ACK, FIN, SYN, TCP, UDP, frame, rewrite, tcp_header_at, udp_datagram, with_tcp_checksum,
    },
};

use super::node::{Node, PASS, TX, vips};

const NODES: [&str; 4] = ["203.0.113.1", "203.0.113.2", "203.0.113.3", "203.0.113.4"];
const CLIENTS: usize = 40;

// In the model's time, which is in milliseconds.
const ROUND: u64 = 150;
const SKIPPED_AFTER: u64 = 600;
const DOUBT_TIME: u64 = 5000;

struct ModelNode {
    node: Node,
    searches: SearchRing,
    lookups: Lookups,
    is_routed: bool,
    /// When the node was last heard, and until when it is cut off.
    heard: u64,
    cut_until: u64,
}

#[derive(Clone, Copy, Debug)]
struct Connection {
    is_quic: bool,
    vip: IpAddr,
    port: u16,
    /// TCP's two numbers, or QUIC's connection ID and a zero.
    numbers: [u32; 2],
    /// `None` once its node has died.
    holder: Option<usize>,
    opened: u64,
    /// Whether a stack has got a packet since the last change of port or ID.
    is_answered: bool,
}

enum Event {
    Frame {
        to: usize,
        frame: Vec<u8>,
        client: Option<(usize, Connection)>,
    },
    Message {
        from: usize,
        to: usize,
        message: Message,
    },
}

struct Model {
    random: Rng,
    start: Instant,
    now: u64,
    nodes: Vec<ModelNode>,
    connections: Vec<Option<Connection>>,
    /// When each QUIC port was last in use.
    quic_ports: BTreeMap<u16, u64>,
    in_flight: BTreeMap<(u64, u64), Event>,
    loss: f64,
    /// What the router's hash depends on beside the port, and when it last changed.
    hash_seed: u64,
    rerouted: u64,
}

fn address(position: usize) -> IpAddr {
    NODES[position].parse().unwrap()
}

impl Connection {
    fn frame(&self, flags: u8) -> Vec<u8> {
        if !self.is_quic {
            let header = tcp_header_at(self.port, 80, flags, self.numbers);
            return with_tcp_checksum(frame(&[], self.vip, TCP, &header, 0), 0);
        }
        let header: &[u8] = if flags == SYN {
            &[0xc0, 0, 0, 0, 1, 8]
        } else {
            &[0x40]
        };
        let packet = [header, &self.numbers[0].to_be_bytes(), &[0; 20]].concat();
        frame(
            &[],
            self.vip,
            UDP,
            &udp_datagram(self.port, 443, &packet),
            0,
        )
    }
}

impl Model {
    fn new(nodes: Vec<Node>, seed: u64) -> Self {
        // The filter's seconds begin with the model's, so that a seed always gives the same history.
        let (now, relay) = (Instant::now(), nodes[0].relay());
        relay.set_clock(now);
        let start = now + Duration::from_nanos((3 << 30) - relay.site().clock.get() % (1 << 30));

        let nodes = nodes.into_iter().map(|node| ModelNode {
            searches: node.relay().maps.take_rings().unwrap().searches,
            node,
            lookups: Lookups::starting_at(0),
            is_routed: true,
            heard: 0,
            cut_until: 0,
        });
        let mut model = Self {
            random: Rng::with_seed(seed),
            start,
            now: 0,
            nodes: nodes.collect(),
            connections: vec![None; CLIENTS],
            quic_ports: BTreeMap::new(),
            in_flight: BTreeMap::new(),
            loss: 0.02,
            hash_seed: 0,
            rerouted: 0,
        };
        for position in 0..NODES.len() {
            model.empty_table(position);
        }
        model.begin_round(false);
        model
    }

    /// With another salt, no entry is found again.
    fn empty_table(&mut self, position: usize) {
        let site = self.nodes[position].node.relay().site();
        site.salt.set(self.random.u64(..) | 1);
    }

    fn route(&self, port: u16) -> usize {
        let routed: Vec<_> = (0..NODES.len())
            .filter(|position| self.nodes[*position].is_routed)
            .collect();
        routed[Rng::with_seed(self.hash_seed ^ u64::from(port)).usize(..routed.len())]
    }

    fn is_cut(&self, position: usize) -> bool {
        self.now < self.nodes[position].cut_until
    }

    fn transmit(&mut self, event: Event) {
        if self.random.f64() >= self.loss {
            let due = self.now + self.random.u64(1..30);
            self.in_flight.insert((due, self.random.u64(..)), event);
        }
    }

    fn run_filter(&self, position: usize, frame: &[u8]) -> (u32, Vec<u8>) {
        rewrite(&*self.nodes[position].node.filter.objects.program, frame)
    }

    fn receive(&mut self, event: Event) {
        match event {
            Event::Frame { to, .. } | Event::Message { to, .. } if self.is_cut(to) => {}
            Event::Frame { to, frame, client } => match self.run_filter(to, &frame) {
                (TX, frame) => self.transmit(Event::Frame {
                    to: usize::from(frame[33]) - 1,
                    frame,
                    client,
                }),
                (PASS, _) => self.reach_stack(to, client),
                _ => {}
            },
            Event::Message { from, to, message } => {
                let ModelNode { node, lookups, .. } = &mut self.nodes[to];
                match message {
                    Message::Lookup { nonce, keys } => {
                        let message = Lookups::answer(nonce, &keys, Some(node.relay())).unwrap();
                        self.transmit(Event::Message {
                            from: to,
                            to: from,
                            message,
                        });
                    }
                    Message::LookupAnswer { nonce, known } => {
                        lookups.receive(address(from), nonce, known, node.relay());
                    }
                    _ => unreachable!(),
                }
            }
        }
    }

    fn reach_stack(&mut self, position: usize, client: Option<(usize, Connection)>) {
        let Some((client, sent)) = client else {
            return;
        };
        let Some(connection) = self.connections[client]
            .as_mut()
            .filter(|connection| connection.opened == sent.opened)
        else {
            return;
        };
        match connection.holder {
            Some(holder) => {
                assert_eq!(position, holder, "at {} ms: {connection:?}", self.now);
                connection.is_answered |=
                    (sent.port, sent.numbers) == (connection.port, connection.numbers);
            }
            None => self.connections[client] = None,
        }
    }

    fn send(&mut self, client: usize, flags: u8) {
        if let Some(connection) = self.connections[client] {
            self.transmit(Event::Frame {
                to: self.route(connection.port),
                frame: connection.frame(flags),
                client: Some((client, connection)),
            });
        }
    }

    /// A port that no connection has. There are few, so they are soon used again.
    fn free_port(&mut self, is_quic: bool) -> Option<u16> {
        let port = self.random.u16(1..100);
        let mut open = self.connections.iter().flatten();
        let is_taken = open.any(|other| (other.port, other.is_quic) == (port, is_quic));
        // Nothing in UDP tells a NAT that a port is free, so it waits.
        let is_resting = is_quic
            && self
                .quic_ports
                .get(&port)
                .is_some_and(|used| self.now < used + 6000);
        (!is_taken && !is_resting).then_some(port)
    }

    fn open(&mut self, client: usize) {
        let is_quic = self.random.bool();
        let Some(port) = self.free_port(is_quic) else {
            return;
        };
        let holder = self.route(port);
        if self.is_cut(holder) {
            return;
        }
        let mut connection = Connection {
            is_quic,
            vip: vips()[usize::from(port % 2)],
            port,
            numbers: [self.random.u32(..), self.random.u32(..)],
            holder: Some(holder),
            opened: self.now,
            is_answered: false,
        };
        assert_eq!(self.run_filter(holder, &connection.frame(SYN)).0, PASS);
        if is_quic {
            connection.numbers[0] = self.random.u32(..);
        }
        self.connections[client] = Some(connection);
        self.send(client, ACK);
    }

    fn act_as_client(&mut self, client: usize) {
        let Some(mut connection) = self.connections[client] else {
            return self.open(client);
        };
        let choice = self.random.u8(..100);
        match choice {
            _ if !connection.is_answered => {}
            0..3 => {
                // A client may also go without a word.
                if choice < 2 {
                    self.send(client, FIN | ACK);
                }
                self.connections[client] = None;
                return;
            }
            8..14 if connection.is_quic => {
                let port = self
                    .free_port(true)
                    .filter(|port| port % 2 == connection.port % 2);
                connection.port = port.unwrap_or(connection.port);
                connection.is_answered = false;
            }
            14..20 if connection.is_quic => {
                connection.numbers[0] = self.random.u32(..);
                connection.is_answered = false;
            }
            _ if connection.is_quic => {}
            // Both numbers leap after a loss, once the windows have grown.
            8..14 if self.now > connection.opened + 2500 => {
                connection.numbers = connection
                    .numbers
                    .map(|number| number.wrapping_add(1 << 22));
                connection.is_answered = false;
            }
            _ => {
                let number = &mut connection.numbers[usize::from(choice % 2)];
                *number = number.wrapping_add(1460);
            }
        }
        self.connections[client] = Some(connection);
        for _ in 0..self.random.u8(1..4) {
            self.send(client, ACK);
        }
    }

    fn change_site(&mut self) {
        let position = self.random.usize(..NODES.len());
        let others_are_routed =
            (0..NODES.len()).any(|other| other != position && self.nodes[other].is_routed);
        let is_heard = self.now < self.nodes[position].heard + 2 * ROUND && !self.is_cut(position);
        match self.random.u8(..10) {
            0..2 if is_heard => self.nodes[position].cut_until = self.now + self.random.u64(..4000),
            2 => {
                self.nodes[position].cut_until = self.now + self.random.u64(..12_000);
                self.empty_table(position);
                for connection in self.connections.iter_mut().flatten() {
                    connection.holder.take_if(|holder| *holder == position);
                }
            }
            3..6 if others_are_routed => self.nodes[position].is_routed ^= true,
            _ => self.hash_seed = self.random.u64(..),
        }
    }

    fn begin_round(&mut self, is_flooded: bool) {
        let now = self.now;
        for node in self.nodes.iter_mut().filter(|node| now >= node.cut_until) {
            node.heard = now;
        }
        for own in 0..NODES.len() {
            let others = (0..NODES.len()).filter(|other| *other != own);
            let silence = |other: &usize| now - self.nodes[*other].heard;
            let live: Vec<_> = others
                .clone()
                .filter(|other| silence(other) <= SKIPPED_AFTER)
                .map(address)
                .collect();
            let has_silent_node = others
                .clone()
                .any(|other| (SKIPPED_AFTER + 1..DOUBT_TIME).contains(&silence(&other)));

            let relay = self.nodes[own].node.relay();
            relay.set_clock(self.start + Duration::from_millis(now));
            relay.set_live_nodes(&LiveNodes {
                current: live.clone(),
                live,
                has_silent_node,
                ..relay.live_nodes()
            });
            while is_flooded && relay.site().live.is_set() && relay.site().pay_for_search() {}
            self.nodes[own].lookups.begin_round();
        }
    }

    fn act_as_daemon(&mut self, from: usize) {
        let ModelNode {
            node,
            searches,
            lookups,
            ..
        } = &mut self.nodes[from];
        if let Some((message, nodes)) = lookups.ask(searches, node.relay()) {
            for to in (0..NODES.len()).filter(|to| nodes.contains(&address(*to))) {
                self.transmit(Event::Message {
                    from,
                    to,
                    message: message.clone(),
                });
            }
        }
    }

    fn advance(&mut self, is_flooded: bool) {
        self.now += 1;
        if self.now.is_multiple_of(ROUND) {
            self.begin_round(is_flooded);
        }
        if self.now.is_multiple_of(10) {
            (0..NODES.len()).for_each(|position| self.act_as_daemon(position));
            for connection in self
                .connections
                .iter()
                .flatten()
                .filter(|connection| connection.is_quic)
            {
                self.quic_ports.insert(connection.port, self.now);
            }
        }
        while let Some(first) = self
            .in_flight
            .first_entry()
            .filter(|first| first.key().0 <= self.now)
        {
            let event = first.remove();
            self.receive(event);
        }
    }

    fn run(&mut self) {
        while self.now < 200_000 {
            self.advance(self.now / 20_000 % 2 == 1);
            if self.now.is_multiple_of(5) {
                let client = self.random.usize(..CLIENTS);
                self.act_as_client(client);
            }
            if self.now > self.rerouted + 500 && self.random.u16(..1500) == 0 {
                self.rerouted = self.now;
                self.change_site();
            }
        }

        // Once the nodes are back, each connection is served or reset within seconds, flood or not.
        self.loss = 0.0;
        for connection in self.connections.iter_mut().flatten() {
            connection.is_answered = false;
        }
        let back = self
            .nodes
            .iter()
            .map(|node| node.cut_until)
            .fold(self.now, u64::max);
        while self.now < back + 2000 {
            self.advance(true);
            if self.now.is_multiple_of(200) {
                (0..CLIENTS).for_each(|client| self.send(client, ACK));
            }
        }
        for connection in self.connections.iter().flatten() {
            assert!(connection.is_answered, "{connection:?}");
        }
    }

    fn total(&self, counter: Counter) -> u64 {
        let counts = self
            .nodes
            .iter()
            .map(|node| node.node.relay_counts(vips()[0])[counter]);
        counts.sum()
    }
}

#[test]
fn only_the_holder_gets_a_connections_packets() {
    let host = Lab::new().host("site");
    let number = |name, default| std::env::var(name).map_or(default, |text| text.parse().unwrap());
    let first: u64 = number("FELIS_SEED", 0);
    let mut unseen = vec![
        Counter::RelayedIn,
        Counter::Unclaimed,
        Counter::OverBudget,
        Counter::InDoubt,
    ];
    for seed in first..first + number("FELIS_HISTORIES", 3) {
        println!("seed {seed}");
        let nodes = (0..NODES.len()).map(|own| Node::new(host.clone(), &NODES, own, Fleet::KEY));
        let mut model = Model::new(nodes.collect(), seed);
        model.run();
        unseen.retain(|counter| model.total(*counter) == 0);
    }
    assert!(unseen.is_empty(), "no history has come to {unseen:?}");
}
