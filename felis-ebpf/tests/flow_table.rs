//! The flow table at its full size, under floods.

use std::{cell::Cell, net::Ipv4Addr, ops::Range};

use felis_ebpf::{
    claim::{self, Claim},
    client_packet::{ClientPacket, Flow, Role},
    flow_table::{BUCKETS, Bucket, CAPACITY, FlowKeys, FlowTable},
};

const TCP: Range<u32> = 0..500_000;
const QUIC: Range<u32> = 500_000..1_000_000;

struct Table {
    buckets: Vec<Bucket>,
    now: Cell<u64>,
}

impl FlowTable for Table {
    fn bucket(&self, number: u32) -> Option<&Bucket> {
        self.buckets.get(number as usize)
    }

    fn salt(&self) -> u64 {
        0x2545_f491_4f6c_dd1d
    }

    fn now(&self) -> u64 {
        self.now.get()
    }
}

fn packet(client: u32, is_udp: bool, role: Role) -> (ClientPacket, FlowKeys) {
    let flow = Flow {
        is_udp,
        ..Flow::tcp(
            (Ipv4Addr::from(client), 4000).into(),
            ([198, 51, 100, 10], 443).into(),
        )
    };
    let packet = ClientPacket {
        flow,
        identity: client.into(),
        length: 1200,
        role,
    };
    (packet, FlowKeys::of(&flow, packet.identity))
}

impl Table {
    fn with_connections(tcp: Range<u32>, quic: Range<u32>) -> Self {
        let table = Self {
            buckets: (0..BUCKETS).map(|_| Bucket::default()).collect(),
            now: Cell::new(1000),
        };
        for role in [Role::Opens, Role::Continues] {
            table.receive(tcp.clone(), false, role);
            table.receive(quic.clone(), true, role);
        }
        table
    }

    fn receive(&self, clients: Range<u32>, is_udp: bool, role: Role) {
        for client in clients {
            let (packet, keys) = packet(client, is_udp, role);
            if is_udp {
                claim::record_quic(self, &packet, &keys, 0);
            } else {
                claim::record_tcp(self, &packet, &keys);
            }
        }
    }

    fn count_lost(&self, clients: Range<u32>, is_udp: bool) -> usize {
        let claims = clients.map(|client| {
            let (packet, keys) = packet(client, is_udp, Role::Continues);
            if is_udp {
                claim::quic_claim(self, &packet, &keys)
            } else {
                claim::tcp_claim(self, &packet, &keys, || false)
            }
        });
        claims.filter(|claim| *claim != Claim::SURE).count()
    }

    fn wait(&self, seconds: u64) {
        self.now.set(self.now() + seconds);
    }
}

#[test]
fn a_million_quic_connections_fit() {
    let table = Table::with_connections(0..0, 0..1_000_000);
    assert_eq!(table.count_lost(0..1_000_000, true), 0);
}

#[test]
fn floods_of_syns_and_initials_push_out_no_connection() {
    let table = Table::with_connections(TCP, QUIC);
    table.wait(60);
    table.receive(CAPACITY..3 * CAPACITY, false, Role::Opens);
    table.receive(CAPACITY..3 * CAPACITY, true, Role::Opens);
    assert_eq!(table.count_lost(TCP, false), 0);
    assert_eq!(table.count_lost(QUIC, true), 0);
}

#[test]
fn an_idle_connection_lasts_while_the_kernel_lists_it() {
    let table = Table::with_connections(TCP, 0..0);
    table.wait(86_400);
    for client in TCP {
        claim::record_listed(&table, packet(client, false, Role::Continues).1.tuple);
    }
    table.wait(60);
    for role in [Role::Opens, Role::Continues] {
        table.receive(CAPACITY..3 * CAPACITY, false, role);
    }
    assert_eq!(table.count_lost(TCP, false), 0);
}
