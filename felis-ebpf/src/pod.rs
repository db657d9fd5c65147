//! Lets aya copy the map types to and from the kernel.
#![allow(unsafe_code, reason = "`Pod` is an unsafe trait")]

use crate::{
    ip::RawAddress,
    maps::Vip,
    search::Search,
    table::{Entry, Ipv4, Ipv6},
    tap::Sample,
    vip_filter::VipFilter,
};

macro_rules! pod {
    ($($name:ty),*) => {$(
        // SAFETY: the type is `repr(C)` and has no padding. The daemon reads back only
        // numbers, for which every bit pattern is valid.
        unsafe impl aya::Pod for $name {}
    )*};
}

pod!(
    Search,
    Sample,
    VipFilter,
    RawAddress,
    Vip,
    Entry<Ipv4>,
    Entry<Ipv6>
);
