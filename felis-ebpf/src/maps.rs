//! The maps that are keyed by slot: the number that a prefix keeps for as long as it is configured.

/// The slot of a hole: addresses inside a VIP's prefix that are not the VIP's. It lies beyond every map.
pub const HOLE: u32 = u32::MAX;

/// Where a slot's drop flag is in the `felis_drops` bitmap: the word, and the bit in it.
///
/// The flags live apart from the table, so a table that is being built aside never holds a stale one.
#[inline(always)]
pub const fn drop_flag(slot: u32) -> (u32, u64) {
    (slot / u64::BITS, 1 << (slot % u64::BITS))
}

/// One CPU's traffic to one prefix.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub passed_packets: u64,
    pub passed_bytes: u64,
    pub dropped_packets: u64,
    pub dropped_bytes: u64,
}

/// bpftool prints an array as text only if BTF calls its elements characters. Rust has no such type, so
/// `cargo xtask ebpf` marks this one.
pub type Char = i8;

/// A slot as bpftool shows it. No packet reads this. The text is NUL-terminated.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Vip {
    pub name: [Char; 131],
    pub prefix: [Char; 44],
    pub action: Action,
}

/// What happens to a prefix's packets.
#[repr(u8)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[allow(non_camel_case_types, reason = "bpftool prints the variants as they are spelled here")]
pub enum Action {
    pass,
    drop,
}
