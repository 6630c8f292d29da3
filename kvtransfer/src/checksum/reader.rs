//! The reader hashes each cell as soon as its last byte has arrived, while it is still in cache.

use std::{
    ops::Range,
    sync::atomic::{
        AtomicI64, AtomicU64,
        Ordering::{AcqRel, Relaxed},
    },
};

use super::Cells;
use crate::Blocks;

/// The checksum of one read so far. Several threads may add to it at once.
pub(crate) struct ReaderChecksum {
    cells: Cells,
    /// For each cell, the bytes that have not arrived. Below zero if some arrived twice.
    missing: Vec<AtomicI64>,
    sum: AtomicU64,
}

impl ReaderChecksum {
    /// For a read of the range `in_lease` into the first of `blocks`.
    pub(crate) fn new(blocks: &Blocks, in_lease: Range<usize>) -> Self {
        let cells = Cells::new(blocks, in_lease);
        let size_of_cell = |number| AtomicI64::new(cells.get(number).in_page.len() as i64);
        Self { cells, missing: (0..cells.len()).map(size_of_cell).collect(), sum: 0.into() }
    }

    /// Records that `part` of the stream has arrived, and hashes the cells that it completes.
    ///
    /// # Safety
    ///
    /// Nothing may write to a cell while the call that completes it is running.
    pub(crate) unsafe fn add(&self, blocks: &Blocks, mut part: Range<usize>) {
        let mut sum = 0_u64;
        while !part.is_empty() {
            let (number, rest_of_cell) = self.cells.at(part.start);
            let arrived = rest_of_cell.min(part.len());
            // Acquire and release, so that the thread that completes a cell sees all its bytes.
            if self.missing[number].fetch_sub(arrived as i64, AcqRel) == arrived as i64 {
                // SAFETY: the caller excludes writers.
                sum = sum
                    .wrapping_add(unsafe { self.cells.checksum(blocks, &self.cells.get(number)) });
            }
            part.start += arrived;
        }
        self.sum.fetch_add(sum, Relaxed);
    }

    /// The checksum, or `None` if any cell is incomplete or received more than its size.
    pub(crate) fn finish(self) -> Option<u64> {
        let is_exact = self.missing.into_iter().all(|missing| missing.into_inner() == 0);
        is_exact.then(|| self.sum.into_inner())
    }
}
