//! What the XDP program and the daemon share: header parsing, the table's layout and its lookup.
//!
//! Nothing here touches the kernel, so the host runs the very code that the program does.
#![no_std]
#![allow(
    clippy::inline_always,
    reason = "a BPF call spills registers and hides packet bounds from the verifier"
)]

pub mod maps;
pub mod packet;
pub mod table;

#[cfg(feature = "user")]
mod pod;
