//! What the XDP program and the daemon share: parsing and writing headers, the table and its
//! lookup, each VIP's `filter`, the tables of sources, sampling,
//! the flow table, and the format of the packets between nodes.
//!
//! Nothing here touches the kernel, so the host runs the very code that the program does.
#![no_std]
#![cfg_attr(target_arch = "bpf", feature(asm_experimental_arch))]
#![allow(
    clippy::inline_always,
    reason = "a BPF call spills registers and hides packet bounds from the verifier"
)]

pub mod claim;
pub mod client_packet;
pub mod counters;
pub mod encap;
pub mod flow_table;
pub mod frame;
mod hash;
pub mod ip;
pub mod maps;
pub mod packet;
pub mod rate;
pub mod search;
pub mod site;
pub mod sources;
pub mod table;
pub mod tap;
pub mod transport;
pub mod vip_filter;
pub mod word;

#[cfg(feature = "user")]
mod pod;
