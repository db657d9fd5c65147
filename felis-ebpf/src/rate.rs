//! Holding each source to a rate, in fixed memory and with no lock.
//!
//! A source has one word in a `Bucket`: the time until which it is in debt, above a fingerprint. A
//! newcomer passes, and takes the place of the one that owes least. Spoofed sources thus push out
//! only each other, and nobody is charged for another's packets.

use crate::{hash::mix, transport::Transport, word::Word};

pub const BUCKETS: u32 = 32_768;
pub const MAX_BURST_SECONDS: u32 = 60;

const WAYS: usize = 8;
const FINGERPRINT: u64 = (1 << 20) - 1;

/// Converts a time to the form that a bucket holds: in the top 44 bits, in steps of 16 ns. It comes
/// round every 78 hours.
const fn time(nanoseconds: u64) -> i64 {
    (nanoseconds << 16 & !FINGERPRINT).cast_signed()
}

const SECOND: i64 = time(1_000_000_000);

/// The sources that share one cache line.
#[repr(C)]
#[derive(Default)]
pub struct Bucket([Word; WAYS]);

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Rate {
    /// What a packet costs. Zero is no limit.
    interval: i64,
    /// The most that a source may owe and still pass.
    tolerance: i64,
    salt: u64,
    /// Zero if several prefixes share each source's allowance.
    slot_mask: u64,
}

impl Rate {
    /// A rate with its burst. `salt` is secret, and tells this rate's sources from those of any
    /// other.
    pub fn new(per_second: u32, burst: u32, salt: u64, is_per_slot: bool) -> Self {
        let interval = time(1_000_000_000 / u64::from(per_second.max(1)) + 8);
        Self {
            interval,
            tolerance: interval * i64::from(burst.saturating_sub(1)),
            salt,
            slot_mask: if is_per_slot { u64::MAX } else { 0 },
        }
    }

    #[inline(always)]
    pub fn is_limited(&self) -> bool {
        self.interval != 0
    }

    /// The key of a packet's source, which is an IPv4 address or an IPv6 /64.
    #[inline(always)]
    pub fn key(&self, packet: &Transport, slot: u32) -> BucketKey {
        let scope = u64::from(slot) & self.slot_mask | u64::from(packet.is_ipv6) << 32;
        BucketKey(mix(mix(packet.source.front ^ self.salt) ^ scope))
    }

    #[inline(always)]
    pub fn admits(&self, key: BucketKey, bucket: &Bucket, nanoseconds: u64) -> bool {
        /// The largest real debt. A larger value is a time that has wrapped round.
        const MAX_DEBT: i64 = 2 * MAX_BURST_SECONDS as i64 * SECOND;

        let now = time(nanoseconds);
        let fingerprint = key.0 & FINGERPRINT;
        let afresh = now.wrapping_add(self.interval).cast_unsigned() | fingerprint;
        let mut least = i64::MAX;
        for (way, word) in (0..).zip(&bucket.0) {
            let entry = word.get();
            let debt = (entry & !FINGERPRINT).cast_signed().wrapping_sub(now);
            if entry & FINGERPRINT == fingerprint {
                return self.charge(word, debt, afresh);
            }
            // The way rides in the bits that the time leaves free.
            least = least.min(if debt > MAX_DEBT { i64::MIN } else { debt } | way);
        }
        bucket.0[usize::from(least.to_le_bytes()[0]) % WAYS].set(afresh);
        true
    }

    /// Charges a source for one packet. CPUs that take the last of the allowance together all pass,
    /// and are all charged.
    #[inline(always)]
    fn charge(&self, word: &Word, debt: i64, afresh: u64) -> bool {
        let most = self.tolerance + 16 * self.interval + SECOND;
        if debt < -self.interval || debt > most {
            word.set(afresh);
        } else if debt <= self.tolerance {
            word.add(self.interval.cast_unsigned());
        } else {
            return false;
        }
        true
    }
}

/// One source of one VIP.
#[derive(Clone, Copy)]
pub struct BucketKey(u64);

impl BucketKey {
    #[inline(always)]
    pub fn bucket(self) -> u32 {
        (self.0 >> 32) as u32 % BUCKETS
    }
}
