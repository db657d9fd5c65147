//! Every mix of family, protocol, size, fragment and VLAN tags, beside xdp-filter on the same frame.

use std::{fmt, net::IpAddr};

use anyhow::{Context, Result};
use felis_lab::{
    Lab,
    frame::{SYN, TCP, UDP, frame, tcp_header},
};

use super::{
    addresses::{ipv4, ipv6},
    filters::Setup,
    peers::xdp_filter,
    timer::{Expected, Peer, Timer},
};
use crate::bench::report::Figure;

/// How many of a family's dearest frames are timed again.
const TIMED_THRICE: usize = 6;

const ICMP: u8 = 1;
const GRE: u8 = 47;
const ICMPV6: u8 = 58;
const FRAGMENT_HEADER: u8 = 44;

#[derive(Clone, Copy)]
enum Content {
    Udp,
    Syn,
    Ping,
    Gre,
    FirstFragment,
    LaterFragment,
}

#[derive(Clone, Copy)]
struct Mix {
    is_ipv6: bool,
    content: Content,
    length: usize,
    tags: &'static [u16],
}

impl Mix {
    fn all(is_ipv6: bool) -> Vec<Self> {
        use Content::{FirstFragment, Gre, LaterFragment, Ping, Syn, Udp};
        let mut all = Vec::new();
        for content in [Udp, Syn, Ping, Gre, FirstFragment, LaterFragment] {
            for length in [64, 1514] {
                for tags in [&[][..], &[0x8100], &[0x88a8, 0x8100]] {
                    all.push(Self {
                        is_ipv6,
                        content,
                        length,
                        tags,
                    });
                }
            }
        }
        all
    }

    fn frame(self, to: IpAddr) -> Vec<u8> {
        let with = |protocol, payload: &[u8]| frame(self.tags, to, protocol, payload, self.length);
        let udp = [0, 123, 0, 53, 0, 8, 0, 0];
        // Each family has the offset and "more fragments" in other bits.
        let fragment = |of_ipv4: u16, of_ipv6: u16| {
            if self.is_ipv6 {
                let [high, low] = of_ipv6.to_be_bytes();
                return with(
                    FRAGMENT_HEADER,
                    &[[UDP, 0, high, low, 0, 0, 0, 1], udp].concat(),
                );
            }
            let mut frame = with(UDP, &udp);
            frame[20 + 4 * self.tags.len()..][..2].copy_from_slice(&of_ipv4.to_be_bytes());
            frame
        };
        match self.content {
            Content::Udp => with(UDP, &udp),
            Content::Syn => with(TCP, &tcp_header(4000, 80, SYN)),
            Content::Ping if self.is_ipv6 => with(ICMPV6, &[128, 0, 0, 0, 0, 0, 0, 0]),
            Content::Ping => with(ICMP, &[8, 0, 0, 0, 0, 0, 0, 0]),
            Content::Gre => with(GRE, &[0, 0, 8, 0]),
            Content::FirstFragment => fragment(0x2000, 1),
            Content::LaterFragment => fragment(185, 185 << 3),
        }
    }
}

impl fmt::Display for Mix {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let family = if self.is_ipv6 { "IPv6" } else { "IPv4" };
        let content = match self.content {
            Content::Udp => "UDP",
            Content::Syn => "SYN",
            Content::Ping => "ping",
            Content::Gre => "GRE",
            Content::FirstFragment => "first fragment",
            Content::LaterFragment => "later fragment",
        };
        let tags = felis::text::count(self.tags.len(), "tag");
        write!(f, "{family} {content}, {} B, {tags}", self.length)
    }
}

/// Finds each family's worst frame, and then times that afresh. The highest of many figures is
/// partly noise, so the dearest frames are timed three times before one is chosen.
pub fn run(lab: &Lab, timer: &mut Timer) -> Result<()> {
    for (family, address) in [("IPv4", ipv4 as fn(u32) -> IpAddr), ("IPv6", ipv6)] {
        let ours = Setup::withdrawn().load((0..1000).map(address))?;
        let theirs = xdp_filter(lab, address, 1000)?;
        let peers = [Peer::new("xdp-filter", &theirs)];
        for (what, first, expected) in [
            ("drop", 0, Expected::Dropped),
            ("to no VIP", 70_000, Expected::NoVips),
        ] {
            let frames = |mix: Mix| move |number| mix.frame(address(first + number % 1000));
            let mut ratio_of = |mix| timer.ratio(frames(mix), expected, &ours, &peers[0]);
            let mut ratios = Vec::new();
            for mix in Mix::all(address(0).is_ipv6()) {
                ratios.push((vec![ratio_of(mix)?], mix));
            }
            let median = |samples: &[f64]| Figure::of(samples.to_vec()).median;
            ratios.sort_by(|a, b| median(&b.0).total_cmp(&median(&a.0)));
            for (samples, mix) in &mut ratios[..TIMED_THRICE] {
                samples.extend([ratio_of(*mix)?, ratio_of(*mix)?]);
            }

            let measure = format!("Own cost against xdp-filter's: {what}");
            for (samples, mix) in &ratios {
                for ratio in samples {
                    timer
                        .report
                        .add(&measure, "ratio", &mix.to_string(), *ratio);
                }
            }
            let worst = ratios[..TIMED_THRICE]
                .iter()
                .max_by(|a, b| median(&a.0).total_cmp(&median(&b.0)));
            let &(_, worst) = worst.context("no frames")?;
            let measure = format!("{family} {what}, the worst frame");
            timer.compare(&measure, frames(worst), expected, &ours, &peers)?;
        }
    }
    Ok(())
}
