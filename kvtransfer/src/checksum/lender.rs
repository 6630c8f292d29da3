//! The lender hashes its blocks in the background, while the reader may already be copying them.

use std::{ops::Range, sync::Arc};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared, join_all},
};
use tokio::runtime::Handle;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Cells;
use crate::{Blocks, threads};

/// Up to this size, hashing at once is quicker than waking another thread.
const INLINE_BYTES_MAX: usize = 512 << 10;
/// A large lease is hashed by one thread for each part of this size.
const BYTES_PER_THREAD: usize = 8 << 20;
const THREADS_MAX: usize = 4;

/// Yields the checksum of each block, or `None` if the lease ends first.
pub(crate) type PendingChecksums = Shared<BoxFuture<'static, Option<Arc<[u64]>>>>;

/// The checksums of one lease. Dropping this stops the hashing, which then lets go of the blocks.
pub(crate) struct LenderChecksums {
    pub(crate) of_blocks: PendingChecksums,
    pub(crate) runtime: Handle,
    _cancel_on_drop: DropGuard,
}

impl LenderChecksums {
    pub(crate) fn start(blocks: &Arc<Blocks>, runtime: &Handle) -> Self {
        let cancelled = CancellationToken::new();
        let cells = Cells::new(blocks, 0..blocks.len());
        let hasher = Hasher { blocks: Arc::clone(blocks), cells, cancelled: cancelled.clone() };
        let of_blocks = if blocks.len() * blocks.block_size() <= INLINE_BYTES_MAX {
            std::future::ready(hasher.hash_cells(0..cells.len()).map(Arc::from)).boxed()
        } else {
            runtime.spawn(hasher.hash_on_threads()).map(|joined| joined.ok()?).boxed()
        };
        Self {
            of_blocks: of_blocks.shared(),
            runtime: runtime.clone(),
            _cancel_on_drop: cancelled.drop_guard(),
        }
    }
}

#[derive(Clone)]
struct Hasher {
    blocks: Arc<Blocks>,
    cells: Cells,
    cancelled: CancellationToken,
}

impl Hasher {
    /// For each block, the sum of its cells among `numbers`.
    fn hash_cells(&self, numbers: Range<usize>) -> Option<Vec<u64>> {
        let mut sums = vec![0_u64; self.blocks.len()];
        for number in numbers {
            if number % 64 == 0 && self.cancelled.is_cancelled() {
                return None;
            }
            let cell = self.cells.get(number);
            // SAFETY: nothing writes to blocks that are lent, and `self` keeps them so.
            let checksum = unsafe { self.cells.checksum(&self.blocks, &cell) };
            sums[cell.block] = sums[cell.block].wrapping_add(checksum);
        }
        Some(sums)
    }

    async fn hash_on_threads(self) -> Option<Arc<[u64]>> {
        // Half the cores at most, since the engine and the transport need the rest.
        let wanted = (self.blocks.len() * self.blocks.block_size()).div_ceil(BYTES_PER_THREAD);
        let parts = wanted.min(threads::cores() / 2).clamp(1, THREADS_MAX);
        let hash_part = |part| {
            let numbers = self.cells.len() * part / parts..self.cells.len() * (part + 1) / parts;
            let hasher = self.clone();
            threads::run_hashing(move || hasher.hash_cells(numbers))
        };
        let hashing = join_all((0..parts).map(hash_part));
        let mut sums = vec![0_u64; self.blocks.len()];
        for part in self.cancelled.run_until_cancelled(hashing).await? {
            for (sum, more) in sums.iter_mut().zip(part??) {
                *sum = sum.wrapping_add(more);
            }
        }
        Some(sums.into())
    }
}
