//! The VIPs of the benchmarks, by number.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

pub fn ipv4(number: u32) -> IpAddr {
    felis_lab::Site::address(number).into()
}

pub fn ipv6(number: u32) -> IpAddr {
    Ipv6Addr::from_bits((0x2001_0db8_000f << 80) + 1 + u128::from(number)).into()
}

/// A shuffle of the benchmarking range. A run of addresses is the best case for felis's hash, and
/// this is not.
pub fn scattered(number: u32) -> IpAddr {
    let stir = |bits: u32| (bits ^ bits >> 8).wrapping_mul(0x1_3c6d) & 0x1_ffff;
    Ipv4Addr::from_bits(0xc612_0000 + stir(stir(number))).into()
}
