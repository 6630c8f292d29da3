//! What a pool holds: a cycle of distinct words, which each lender starts at a place of its own.
//!
//! The cycle's length is prime, so that blocks of any size differ. It is short enough to stay in
//! the CPU's cache, so filling and checking run at the speed of a copy. `endpoint.py` generates the
//! same cycle.

use std::sync::LazyLock;

use crate::fabric::workload::WORD;

pub(super) const CYCLE_WORDS: u64 = 131_071;
/// Odd, so that the words are distinct, and large, so that all their bits vary.
pub(super) const MULTIPLIER: u64 = 0x9e37_79b9_7f4a_7c15;

static CYCLE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    (1..=CYCLE_WORDS).flat_map(|word| word.wrapping_mul(MULTIPLIER).to_le_bytes()).collect()
});

/// The `len` bytes at `offset` of a pool, in pieces, each with its place among those bytes.
fn pieces(salt: u32, offset: usize, len: usize) -> impl Iterator<Item = (usize, &'static [u8])> {
    let mut done = 0;
    std::iter::from_fn(move || {
        let rest = &CYCLE[(salt as usize * WORD + offset + done) % CYCLE.len()..];
        let piece = &rest[..rest.len().min(len - done)];
        done += piece.len();
        (!piece.is_empty()).then_some((done - piece.len(), piece))
    })
}

pub(super) fn fill(pool: &mut [u8], salt: u32) {
    for (place, piece) in pieces(salt, 0, pool.len()) {
        pool[place..][..piece.len()].copy_from_slice(piece);
    }
}

/// How many bytes of `received` differ from the pool's block with this number.
pub(super) fn wrong_bytes(received: &[u8], salt: u32, block: u32) -> u64 {
    pieces(salt, block as usize * received.len(), received.len())
        .map(|(place, right)| (&received[place..][..right.len()], right))
        .filter(|(found, right)| found != right)
        .map(|(found, right)| found.iter().zip(right).filter(|(a, b)| a != b).count() as u64)
        .sum()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flipped_bit_another_block_and_another_lender_are_all_wrong() {
        const SIZE: usize = 1 << 20;
        let mut pool = vec![0; 3 * SIZE];
        fill(&mut pool, 7);
        let block = &mut pool[2 * SIZE..];
        assert_eq!(wrong_bytes(block, 7, 2), 0);
        assert!(wrong_bytes(block, 7, 1).min(wrong_bytes(block, 8, 2)) > SIZE as u64 / 2);
        block[SIZE - 1] ^= 1;
        assert_eq!(wrong_bytes(block, 7, 2), 1);
    }
}
