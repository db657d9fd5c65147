//! A VIP's `filter`, as the program reads it.

use crate::{
    rate::Rate,
    transport::{Start, Transport},
};

/// How many distinct filters each bank can hold.
pub const MAX_VIP_FILTERS: u32 = 4000;

/// 64 entries of `filter.allow`, of which `icmp` is two protocols.
const RULES: usize = 65;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct VipFilter {
    pub rate: Rate,
    /// The first and the last port that this host's own connections may have.
    pub local_ports: [u32; 2],
    /// 1 if `filter.deny` or `filter.trust` has a prefix.
    pub has_lists: u32,
    /// 1 with `filter.fragments = "drop"`.
    pub drops_fragments: u32,
    pub denied_source_ports: PortRules,
    pub allowed: PortRules,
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
    const SPARE: Self = Self {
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

/// Ranges of ports, sorted by both of their ends.
#[repr(transparent)]
#[derive(Clone, Copy)]
pub struct PortRules([Rule; RULES]);

impl FromIterator<Rule> for PortRules {
    fn from_iter<I: IntoIterator<Item = Rule>>(wanted: I) -> Self {
        let mut rules = [Rule::SPARE; RULES];
        for (place, rule) in rules.iter_mut().zip(wanted) {
            *place = rule;
        }
        rules.sort_unstable();
        // A range that lies inside an earlier one may as well end with it.
        let mut last = 0;
        for rule in &mut rules {
            last = rule.last.max(last);
            rule.last = last;
        }
        Self(rules)
    }
}

impl PortRules {
    /// Only the first rule that does not end before `wanted` can overlap it. Unless that is the very
    /// first, a binary search finds it.
    #[inline(always)]
    fn overlap(&self, wanted: Rule) -> bool {
        let ends_before = |at: usize| self.0.get(at).is_some_and(|rule| rule.last < wanted.first);
        let mut at = 0;
        if ends_before(0) {
            at = 1;
            for power in (0..RULES.ilog2()).rev() {
                if ends_before(at + (1 << power) - 1) {
                    at += 1 << power;
                }
            }
        }
        self.0
            .get(at)
            .is_some_and(|rule| rule.first <= wanted.last && wanted.first <= rule.last)
    }
}

/// A packet that hides its ports may be hiding anything, and so breaks each rule that is set.
impl VipFilter {
    #[inline(always)]
    pub fn has_lists(&self) -> bool {
        self.has_lists != 0
    }

    #[inline(always)]
    pub fn allows(&self, packet: &Transport) -> bool {
        let wanted = match packet.ports() {
            Some([_, port]) => Rule::new(packet.protocol, port, port),
            None if packet.start == Start::LaterFragment => Rule::new(packet.protocol, 0, u16::MAX),
            None => return self.allowed.0[0] == Rule::EVERYTHING,
        };
        self.allowed.overlap(wanted)
    }

    #[inline(always)]
    pub fn denies_source_port(&self, packet: &Transport) -> bool {
        let denied = &self.denied_source_ports;
        match packet.ports() {
            Some([port, _]) => denied.overlap(Rule::new(packet.protocol, port, port)),
            None => packet.start == Start::Hidden && denied.0[0] != Rule::SPARE,
        }
    }

    #[inline(always)]
    pub fn denies_fragment(&self, packet: &Transport) -> bool {
        self.drops_fragments != 0 && (packet.is_fragment || packet.start == Start::Hidden)
    }

    /// Whether it is worth asking the kernel if the packet answers this host.
    #[inline(always)]
    pub fn is_local_port(&self, port: u16) -> bool {
        let [first, last] = self.local_ports;
        (first..=last).contains(&port.into())
    }
}
