//! One node's filter, which gets its frames from the kernel's test runs.

use std::{
    net::{IpAddr, TcpStream},
    time::{Duration, Instant},
};

use felis::{
    config,
    dataplane::{
        site::Keys,
        xdp::{Counts, Filter, FilterPrefix, Group, HostAddresses, LiveNodes, Options, Relay},
    },
};
use felis_lab::{
    Fleet, Host,
    frame::{hold_connection, rewrite},
};

use crate::HEAD;

pub const DROP: u32 = 1;
pub const PASS: u32 = 2;
pub const TX: u32 = 3;

/// A filter that runs in a host's namespace, and so sees its sockets.
pub struct Node {
    pub host: Host,
    pub filter: Filter,
    pub key: [u64; 2],
}

impl Node {
    pub fn new(host: Host, nodes: &[&str], own: usize, key: &str) -> Self {
        let file = format!(
            "schema = 'v1'\nvips = []\nsite = {{ nodes = {nodes:?}, key = '{key}' }}\n{HEAD}"
        );
        let site = config::parse("felis.toml", file)
            .unwrap()
            .config
            .site
            .unwrap();
        let filter = Filter::load(Options {
            max_prefixes: 2,
            exempt: [].into(),
            debug: false,
            multi_buffer: own == 0,
            is_successor: false,
            relay: Some(Keys::relay_options(&site, site.nodes.clone())),
        });
        let mut node = Self {
            host,
            filter: filter.unwrap(),
            key: Keys::relay_options(&site, Vec::new()).keys[0],
        };
        let mut others = site.nodes.clone();
        others.remove(own);
        node.relay().set_live_nodes(&LiveNodes {
            own: Some(site.nodes[own]),
            live: others.clone(),
            mtu: 1500,
            is_settled: true,
            current: others,
            has_silent_node: false,
        });
        node.relay()
            .set_clock(Instant::now() + Duration::from_secs(2));
        node.keep_connections(true);
        node.relay().maps.flows().unwrap().set_complete(true);
        node
    }

    pub fn relay(&self) -> &Relay {
        self.filter.relay.as_ref().unwrap()
    }

    pub fn keep_connections(&mut self, keeps_connections: bool) {
        let prefixes = vips().map(|vip| FilterPrefix {
            starts_closed: false,
            keeps_connections,
            quic_ports: [443, 0, 0, 0, 0, 0, 0, 0],
            ..FilterPrefix::plain(vip)
        });
        self.filter
            .install(&prefixes, &HostAddresses::default())
            .unwrap();
    }

    pub fn run(&self, frame: &[u8]) -> (u32, Vec<u8>) {
        self.host
            .enter(|| rewrite(&*self.filter.objects.program, frame))
    }

    #[track_caller]
    pub fn send_on(&self, frame: &[u8]) -> Vec<u8> {
        let (verdict, sent) = self.run(frame);
        assert_eq!(verdict, TX);
        sent
    }

    pub fn relay_counts(&self, vip: IpAddr) -> Counts {
        let reading = self.filter.meter.read().unwrap();
        reading.counts(Group::Relayed, &[vip.into()]).unwrap()
    }

    pub fn hold(&self, vip: IpAddr) -> [TcpStream; 2] {
        hold_connection(&self.host, 4000, (vip, 80).into())
    }
}

pub fn vips() -> [IpAddr; 2] {
    Fleet::ADDRESSES.map(|address| address.parse().unwrap())
}
