//! Hashing a word.

/// Makes each bit of the result depend on every bit of `word`. No two words have the same result.
#[inline(always)]
pub fn mix(word: u64) -> u64 {
    const ODD: u64 = 0xd6e8_feb8_6659_fd93;
    let word = (word ^ word >> 32).wrapping_mul(ODD);
    let word = (word ^ word >> 32).wrapping_mul(ODD);
    word ^ word >> 32
}
