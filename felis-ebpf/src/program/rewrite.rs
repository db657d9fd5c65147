//! Changing a frame in place: encapsulating, decapsulating, and sending it back out.

use aya_ebpf::{
    helpers::generated::{bpf_xdp_adjust_head, bpf_xdp_adjust_tail},
    programs::XdpContext,
};
use felis_ebpf::{
    client_packet::{EXCERPT, Flow},
    encap::{self, Kind, TagInput, UDP_LENGTH},
    frame::Frame,
    ip::{self, Checksum, ICMP, ICMPV6, IpHeader, UDP},
    packet::{ETHER_IPV4, ETHER_IPV6, ETHERNET_LENGTH, VLAN_LENGTH, link_length},
    site::{Node, Path, Site},
};

use crate::{buffer::Buffer, maps::EncapRequest};

/// The relay moves an Ethernet header with up to two tags.
pub const MAX_LINK_LENGTH: usize = link_length(2);

const FIRST_TAG: usize = 12;
const SECOND_TAG: usize = FIRST_TAG + VLAN_LENGTH;

pub struct Rewriter<'a> {
    pub context: &'a XdpContext,
    pub site: &'a Site,
    /// The length of the Ethernet header, with its tags.
    pub offset: usize,
}

#[allow(
    clippy::cast_possible_truncation,
    clippy::cast_possible_wrap,
    reason = "these are the lengths of headers"
)]
impl Rewriter<'_> {
    #[inline(always)]
    pub fn overhead(&self) -> u16 {
        encap::overhead(self.site.is_ipv6.is_set()) as u16
    }

    /// The longest packet that can be encapsulated.
    #[inline(always)]
    pub fn inner_mtu(&self) -> u16 {
        (self.site.mtu.get() as u16).saturating_sub(self.overhead())
    }

    #[inline(always)]
    pub fn add_headroom(&self) -> bool {
        self.move_link_header(-i32::from(self.overhead()), self.site.is_ipv6.is_set())
            .is_some()
    }

    #[inline(always)]
    pub fn decapsulate(&self, flow: &Flow, wrapping: u16) -> bool {
        self.move_link_header(wrapping.into(), flow.is_ipv6)
            .is_some()
    }

    /// Leaves only the excerpt of a packet of this length.
    #[inline(always)]
    pub fn trim(&self, length: u16) -> bool {
        // SAFETY: the kernel checks the new length, and no `Buffer` is kept.
        unsafe {
            bpf_xdp_adjust_tail(self.context.ctx, i32::from(EXCERPT) - i32::from(length)) == 0
        }
    }

    /// Moves the start of the frame, and puts the Ethernet header there again.
    #[inline(always)]
    fn move_link_header(&self, by: i32, is_ipv6: bool) -> Option<()> {
        let [a, b, c, first_tag, second_tag]: [u32; 5] = Buffer::of(self.context).read(0)?;
        // SAFETY: the kernel checks the new start, and no `Buffer` is kept.
        if unsafe { bpf_xdp_adjust_head(self.context.ctx, by) } != 0 {
            return None;
        }

        let mut frame = Buffer::of(self.context);
        frame.write(0, [a, b, c])?;
        let ether_type = if is_ipv6 { ETHER_IPV6 } else { ETHER_IPV4 };
        if self.offset == ETHERNET_LENGTH {
            return frame.write(FIRST_TAG, ether_type);
        }
        frame.write(FIRST_TAG, first_tag)?;
        if self.offset == ETHERNET_LENGTH + VLAN_LENGTH {
            return frame.write(SECOND_TAG, ether_type);
        }
        frame.write(SECOND_TAG, second_tag)?;
        frame.write(SECOND_TAG + VLAN_LENGTH, ether_type)
    }

    /// The link and the neighbor that the frame came by.
    #[inline(always)]
    pub fn path(&self) -> Option<Path> {
        let frame = Buffer::of(self.context);
        let vlan = |at: usize| {
            let id = u16::from_be(frame.read(at + 2)?) & 0xfff;
            Some(if self.offset > at + 2 { id } else { 0 })
        };
        Some(Path::new(
            frame.read(0)?,
            [vlan(FIRST_TAG)?, vlan(SECOND_TAG)?],
            frame.read(6)?,
        ))
    }

    /// The neighbor to send a question to. It leaves by the link that the frame came in on:
    /// straight to the node if echoes have shown it to be there, and otherwise to a router.
    #[inline(always)]
    fn path_to(&self, node: &Node, came_from_third_node: bool) -> Option<Path> {
        let back = self.path()?;
        let known = Path(node.path.get());
        let router = Path(self.site.router_beside(back).get());
        Some(if known.link() == back.link() {
            known
        } else if came_from_third_node && router.link() == back.link() {
            router
        } else {
            back
        })
    }

    #[inline(always)]
    fn set_mac_addresses(&self, to: Path) -> Option<()> {
        let mut frame = Buffer::of(self.context);
        let ours: [u16; 3] = frame.read(0)?;
        frame.write(0, to.0)?;
        frame.write(6, ours)
    }

    #[inline(always)]
    fn write_ip_header(&self, header: &IpHeader) -> Option<()> {
        let mut frame = Buffer::of(self.context);
        if header.is_ipv6 {
            frame.write(self.offset, header.to_ipv6())?;
            frame.write(self.offset + 8, header.source)?;
            frame.write(self.offset + 24, header.destination)
        } else {
            frame.write(self.offset, header.to_ipv4())
        }
    }

    #[inline(always)]
    pub fn encapsulate(&self, request: &EncapRequest) -> Option<()> {
        let node = self.site.node(request.node)?;
        let tag_input = TagInput {
            sender: self.site.own.address(),
            receiver: node.address.address(),
            words: request.words,
        };
        let encap_header = request
            .unsigned
            .signed_with(self.site.keys[0].get(), &tag_input);

        let to = match encap_header.kind() {
            Some(Kind::Offer | Kind::Deliver) => {
                self.path_to(node, request.came_from_third_node)?
            }
            // An answer goes back as it came.
            _ => self.path()?,
        };
        self.set_mac_addresses(to)?;

        let is_ipv6 = self.site.is_ipv6.is_set();
        let header_length = ip::fixed_length(is_ipv6);
        self.write_ip_header(&IpHeader {
            is_ipv6,
            source: tag_input.sender,
            destination: tag_input.receiver,
            protocol: UDP,
            header_length,
            packet_length: request.length,
        })?;

        // The source port spreads connections over the fabric's paths. A tunnel may leave out the
        // checksum (RFC 6935): the tag covers the addresses, and the packet has its own.
        let source_port = 0xc000 | encap_header.tag as u16;
        let udp = [
            source_port,
            self.site.port.get() as u16,
            request.length - header_length as u16,
            0,
        ];
        let at = self.offset + header_length;
        let mut frame = Buffer::of(self.context);
        frame.write(at, udp.map(u16::to_be))?;
        frame.write(at + UDP_LENGTH, encap_header.head)?;
        frame.write(at + UDP_LENGTH + 4, encap_header.tag)
    }

    /// Turns a packet that has been trimmed into the error that a router would send its client.
    #[inline(always)]
    pub fn make_too_big(&self, flow: &Flow) -> bool {
        let is_ipv6 = flow.is_ipv6;
        let added = ip::fixed_length(is_ipv6) + 8;
        self.move_link_header(-(added as i32), is_ipv6).is_some()
            && self.write_too_big(flow, is_ipv6).is_some()
    }

    #[inline(always)]
    fn write_too_big(&self, flow: &Flow, is_ipv6: bool) -> Option<()> {
        const FRAGMENTATION_NEEDED: u32 = 0x0304_0000_u32.to_be();
        const PACKET_TOO_BIG: u32 = 0x0200_0000_u32.to_be();
        const LENGTH: u16 = 8 + EXCERPT;

        self.set_mac_addresses(self.path()?)?;
        let header_length = ip::fixed_length(is_ipv6);
        self.write_ip_header(&IpHeader {
            is_ipv6,
            source: flow.vip,
            destination: flow.client,
            protocol: if is_ipv6 { ICMPV6 } else { ICMP },
            header_length,
            packet_length: header_length as u16 + LENGTH,
        })?;

        let kind = if is_ipv6 {
            PACKET_TOO_BIG
        } else {
            FRAGMENTATION_NEEDED
        };
        let mtu = u32::from(self.inner_mtu()).to_be();
        let mut sum = Checksum::default().with(&[kind, mtu]);
        if is_ipv6 {
            let rest = [u32::from(LENGTH).to_be(), u32::from(ICMPV6).to_be()];
            sum = sum
                .with(&flow.vip.words())
                .with(&flow.client.words())
                .with(&rest);
        }

        let at = self.offset + header_length;
        let mut frame = Buffer::of(self.context);
        for word in frame.bytes::<{ EXCERPT as usize }>(at + 8)?.as_chunks().0 {
            sum = sum.with(&[u32::from_le_bytes(*word)]);
        }
        frame.write(at, [kind | sum.in_second_half(), mtu])
    }
}
