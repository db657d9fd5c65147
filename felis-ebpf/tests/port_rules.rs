//! The search in a VIP's port rules, against a plain scan.

use felis_ebpf::{
    ip::{RawAddress, TCP, UDP},
    rate::Rate,
    transport::{Start, Transport},
    vip_filter::{PortRules, Rule, VipFilter},
};

#[test]
fn every_length_of_list_matches_a_scan() {
    let mut random = fastrand::Rng::with_seed(1);
    for count in 0..=65 {
        // Some of them overlap, and some lie inside others.
        let ranges: Vec<_> = (0..count)
            .map(|_| {
                let first = random.u16(..400);
                let length = if random.u8(..8) == 0 { 30 } else { 0 };
                (if random.bool() { TCP } else { UDP }, first, first + length)
            })
            .collect();
        let filter = VipFilter {
            rate: Rate::default(),
            local_ports: [0; 2],
            has_lists: 0,
            drops_fragments: 0,
            denied_source_ports: PortRules::from_iter([]),
            allowed: ranges
                .iter()
                .map(|&(protocol, first, last)| Rule::new(protocol, first, last))
                .collect(),
        };
        for (protocol, port) in (0..440_u16).flat_map(|port| [(TCP, port), (UDP, port)]) {
            let [high, low] = port.to_be_bytes();
            let packet = Transport {
                is_ipv6: false,
                source: RawAddress::default(),
                destination: RawAddress::default(),
                hop_limit: 64,
                protocol,
                is_fragment: false,
                start: Start::Visible,
                bytes: [0, 1, high, low],
            };
            let is_listed = ranges
                .iter()
                .any(|range| range.0 == protocol && (range.1..=range.2).contains(&port));
            assert_eq!(
                filter.allows(&packet),
                is_listed,
                "{protocol}/{port} among {count}"
            );
        }
    }
}
