//! Random packets, with every way of hiding their ports.

use std::net::IpAddr;

use fastrand::Rng;
use felis_lab::frame::{frame, with_source};

pub const PORTS: [u16; 9] = [0, 1, 52, 53, 54, 8000, 8100, 11211, 65535];

#[derive(Debug)]
pub struct Packet {
    pub from: IpAddr,
    pub to: IpAddr,
    pub tags: usize,
    pub protocol: u8,
    /// The source port, or ICMP's type and code.
    pub start: [u8; 2],
    pub port: u16,
    /// Words of IPv4 options, or IPv6 extension headers.
    pub options: u8,
    pub fragment: Option<u16>,
    /// How much of the protocol's header the IP header owns to. The rest is there as padding.
    pub carried: u8,
    pub is_on_link: bool,
}

impl Packet {
    pub fn random(random: &mut Rng, from: IpAddr, to: IpAddr) -> Self {
        Self {
            from,
            to,
            tags: random.choice([0, 0, 0, 1, 2, 3, 8]).unwrap(),
            protocol: random.choice([1, 6, 6, 17, 17, 47, 58, 132]).unwrap(),
            start: if random.bool() {
                random.choice(PORTS).unwrap().to_be_bytes()
            } else {
                [
                    random
                        .choice([0, 1, 2, 3, 5, 8, 11, 128, 129, 135])
                        .unwrap(),
                    0,
                ]
            },
            port: random.choice(PORTS).unwrap(),
            options: random.choice([0, 0, 0, 1, 2, 5, 6, 7]).unwrap(),
            fragment: random
                .choice([None, None, None, Some(0), Some(1), Some(185)])
                .unwrap(),
            carried: random.choice([0, 3, 4, 8, 20, 20, 20, 20]).unwrap(),
            is_on_link: random.bool(),
        }
    }

    pub fn frame(&self) -> Vec<u8> {
        let mut protocol = self.protocol;
        let mut headers = Vec::new();
        let [high, low] = self.fragment.unwrap_or(0).to_be_bytes();
        if self.to.is_ipv4() {
            headers.resize(4 * usize::from(self.options), 1);
        } else {
            if let Some(offset) = self.fragment {
                let [high, low] = (offset << 3 | 1).to_be_bytes();
                headers.extend([
                    std::mem::replace(&mut protocol, 44),
                    0,
                    high,
                    low,
                    0,
                    0,
                    0,
                    1,
                ]);
            }
            for nth in 0..self.options {
                let next = std::mem::replace(&mut protocol, [60, 43, 0][usize::from(nth % 3)]);
                let mut header = vec![next, nth];
                header.resize(8 * usize::from(nth + 1), 0);
                headers.splice(..0, header);
            }
        }

        let mut own = [self.start, self.port.to_be_bytes()].concat();
        own.resize(20, 0);
        let (carried, padding) = own.split_at(self.carried.into());
        let mut frame = frame(
            &vec![0x8100; self.tags],
            self.to,
            protocol,
            &[&headers, carried].concat(),
            0,
        );
        frame.extend(padding);

        let ip = &mut frame[14 + 4 * self.tags..];
        ip[if self.to.is_ipv4() { 8 } else { 7 }] = if self.is_on_link { 255 } else { 64 };
        if self.to.is_ipv4() {
            ip[0] += self.options;
            ip[6] = high | if self.fragment.is_some() { 0x20 } else { 0 };
            ip[7] = low;
        }
        with_source(frame, self.tags, self.from)
    }
}
