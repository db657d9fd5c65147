//! Connections that no socket on the VIP tells of: QUIC, DNAT, and servers bound to a device.

use std::{
    io::{BufRead, BufReader, Read, Write},
    net::{SocketAddr, TcpListener, TcpStream},
    thread,
};

use felis_lab::{Connection, Connections, Felis, Fleet, FleetPlan, Host, Process, Signal, wait_eq};
use socket2::{Domain, Socket, Type};

use super::{NONE, TAKEN, drain, undrain, unrelayed};
use crate::{
    binary,
    http3::{self, Http3Connections},
};

fn with_quic(file: &str) -> String {
    format!("{file}quic_ports = [443, 8443]\n")
}

fn start_http3_with<T>(fleet: &Fleet, serve: impl Fn(&Host) -> T) -> Vec<T> {
    let start = |(number, felis): (usize, &Felis)| {
        assert_eq!(
            felis.reload(&with_quic(&fleet.plan.file(number)))["outcome"],
            "applied"
        );
        serve(&felis.host)
    };
    (1..).zip(&fleet.nodes).map(start).collect()
}

fn start_http3(fleet: &Fleet) -> Vec<Process> {
    start_http3_with(fleet, |host| {
        Fleet::serve_http3(host, &Fleet::ADDRESSES, &fleet.client)
    })
}

fn open_to(fleet: &Fleet, port: u16, count: usize) -> Vec<Connection<TcpStream>> {
    (0..count)
        .map(|nth| Connection::plain(&fleet.client, &Fleet::endpoint(nth, port)))
        .collect()
}

fn held_by(open: &[Connection<TcpStream>], name: &str) -> usize {
    open.iter()
        .filter(|connection| connection.holder == name)
        .count()
}

#[test]
fn quic_and_containers_survive_rolling_drain() {
    let fleet = Fleet::start(binary(), FleetPlan::of(5));
    let _servers = (start_http3(&fleet), fleet.start_containers());
    let all = [
        Http3Connections::open(&fleet.client, 1000).keep_busy(),
        Connections::keep_busy(open_to(&fleet, 8080, 1000)),
    ];
    for (position, felis) in fleet.nodes.iter().enumerate() {
        felis
            .cli(["drain", "drain --withdraw"][position % 2])
            .expect(0, "drained");
        fleet.wait_for_routes_without(&[position]);
        assert_eq!(all.each_ref().map(Connections::broken), [NONE; 2]);
        undrain(&fleet, position);
    }
    assert_eq!(all.each_ref().map(Connections::broken), [NONE; 2]);
}

#[test]
fn idle_connections_survive_a_take_over() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(3));
    let _servers = (start_http3(&fleet), fleet.start_containers());
    let mut quic = Http3Connections::open(&fleet.client, 30);
    let tcp = open_to(&fleet, 8080, 30);

    fleet.restart_all(|file| with_quic(&file));
    drain(&fleet, 0);
    quic.upload = 6000;
    assert_eq!(quic.exchange(), NONE);
    assert!(fleet.metric(&unrelayed("too_big")) > 0);
    assert_eq!(Connections::keep_busy(tcp).broken(), NONE);
}

#[test]
fn wait_counts_every_kind() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let _servers = (start_http3(&fleet), fleet.start_containers());
    drain(&fleet, 1);
    let quic = Http3Connections::open(&fleet.client, 6);
    let tcp = [open_to(&fleet, 8080, 4), open_to(&fleet, 80, 3)];
    undrain(&fleet, 1);
    let expected = "7 TCP connections and 6 QUIC connections still open";

    // The successor gives the VIP other slots.
    let another = felis_lab::Site::constant_vip("another", "198.51.100.9");
    fleet.restart_all(|file| with_quic(&file) + &another);
    let first = &fleet.nodes[0];
    first
        .cli("drain web --wait --timeout 1s")
        .expect(1, expected);
    let _busy = (quic.keep_busy(), tcp.map(Connections::keep_busy));
    first
        .cli("drain web --max-wait 3s --timeout 20s")
        .expect(0, &format!("only old connections remain\n{expected}"));

    fleet.nodes[1]
        .cli("drain web --withdraw --force")
        .expect(0, "drained");
    fleet.wait_for_routes_without(&[1]);
    first
        .cli("drain web --force --max-wait 1s")
        .expect(1, "packets/s still arrive");
}

#[test]
fn quic_survives_a_new_port() {
    let fleet = Fleet::start(binary(), FleetPlan::of(3));
    let _servers = start_http3_with(&fleet, |host| http3::serve(host, &fleet.client));
    let mut quic = Http3Connections::open(&fleet.client, 60);
    // Linux's NAT leaves a flow alone that it has seen, so the client tracks none before this.
    fleet.client.load_rules(
        "table inet nat { chain c { type nat hook postrouting priority srcnat; \
         udp dport 8443 masquerade to :10000-20000; }; }",
    );
    assert_eq!(quic.exchange(), NONE);
    assert!(fleet.metric(TAKEN) > 0);
}

#[test]
fn connections_older_than_the_daemon_are_kept() {
    let mut fleet = Fleet::start(binary(), FleetPlan::of(2));
    let _containers = fleet.start_containers();
    let open = open_to(&fleet, 8080, 30);
    assert!(held_by(&open, "node1-container") > 0);

    let mut dead = fleet.nodes.remove(0);
    dead.process.signal(Signal::KILL);
    dead.process.wait();
    fleet
        .nodes
        .insert(0, Felis::start(&dead.host, binary(), &fleet.plan.file(1)));
    wait_eq(|| fleet.metric("felis_site_node_up"), 2);
    drain(&fleet, 0);
    assert_eq!(Connections::keep_busy(open).broken(), NONE);
}

/// Answers as nginx does, on port 81 of the bridge alone. It goes on until the result is shut down.
fn serve_on_bridge(host: &Host) -> TcpListener {
    let socket = host
        .enter(|| Socket::new(Domain::IPV6, Type::STREAM, None))
        .unwrap();
    socket.bind_device(Some(b"br0")).unwrap();
    socket
        .bind(&"[::]:81".parse::<SocketAddr>().unwrap().into())
        .unwrap();
    socket.listen(128).unwrap();
    let listener = TcpListener::from(socket);

    let (accepting, name) = (listener.try_clone().unwrap(), host.name.clone());
    thread::spawn(move || {
        for stream in accepting.incoming().map_while(Result::ok) {
            let name = name.clone();
            thread::spawn(move || while answer(&stream, &name).is_some() {});
        }
    });
    listener
}

fn answer(mut stream: &TcpStream, name: &str) -> Option<()> {
    let mut request = BufReader::new(stream);
    request
        .by_ref()
        .lines()
        .map_while(Result::ok)
        .find(String::is_empty)?;
    request.read_exact(&mut [0; felis_lab::UPLOAD]).ok()?;
    stream.write_all(format!("\n{name}\n\n").as_bytes()).ok()
}

#[test]
fn server_bound_to_a_bridge_keeps_its_connections() {
    let fleet = Fleet::start(
        binary(),
        FleetPlan {
            bridged: true,
            ..FleetPlan::of(3)
        },
    );
    let listeners: Vec<_> = fleet
        .nodes
        .iter()
        .map(|felis| serve_on_bridge(&felis.host))
        .collect();
    let open = open_to(&fleet, 81, 60);
    let on_first = held_by(&open, "node1");
    let connections = Connections::keep_busy(open);

    drain(&fleet, 0);
    assert_eq!(connections.broken(), NONE);
    fleet.nodes[0]
        .cli("drain --wait --timeout 1s")
        .expect(1, &format!("{on_first} TCP connections still open"));
    for listener in listeners {
        socket2::SockRef::from(&listener)
            .shutdown(std::net::Shutdown::Both)
            .unwrap();
    }
}
