//! A VIP's `filter`, as the program reads it.

use crate::{
    rate::Rate,
    transport::{Start, Transport},
};

/// How many distinct filters each bank can hold.
pub const MAX_VIP_FILTERS: u32 = 4000;

/// 64 entries of `filter.allow`, of which `icmp` is two protocols.
pub const RULES: usize = 65;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct VipFilter {
    pub rate: Rate,
    /// The first and the last port that this host's own connections may have.
    pub local_ports: [u32; 2],
    /// The allowed ranges, sorted.
    pub rules: [Rule; RULES],
}

/// A range of ports. Each bound has the protocol's number in its upper 16 bits.
#[repr(C)]
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rule {
    first: u32,
    last: u32,
}

impl Rule {
    pub const EVERYTHING: Self = Self {
        first: 0,
        last: u32::MAX,
    };
    pub const SPARE: Self = Self {
        first: u32::MAX,
        last: u32::MAX,
    };

    #[inline(always)]
    pub fn new(protocol: u8, first_port: u16, last_port: u16) -> Self {
        let protocol = u32::from(protocol) << 16;
        Self {
            first: protocol | u32::from(first_port),
            last: protocol | u32::from(last_port),
        }
    }
}

impl VipFilter {
    #[inline(always)]
    pub fn allows(&self, packet: &Transport) -> bool {
        let wanted = match packet.ports() {
            Some([_, port]) => Rule::new(packet.protocol, port, port),
            None if packet.start == Start::LaterFragment => Rule::new(packet.protocol, 0, u16::MAX),
            None => return self.rules[0] == Rule::EVERYTHING,
        };
        for rule in &self.rules {
            if wanted.first <= rule.last {
                return rule.first <= wanted.last;
            }
        }
        false
    }

    /// Whether it is worth asking the kernel if the packet answers this host.
    #[inline(always)]
    pub fn is_local_port(&self, port: u16) -> bool {
        let [first, last] = self.local_ports;
        (first..=last).contains(&port.into())
    }
}
