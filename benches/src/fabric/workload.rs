//! What each flow of a run moves.

use kvgate_audit::render::size;
use kvtransfer::{MemoryKind, TransportKind};
use serde::{Deserialize, Serialize};

pub(super) const WORD: usize = size_of::<u64>();
/// The limit on concurrent transfers, and on short-lived peers.
const CONCURRENCY_MAX: usize = 1024;
/// Keeps the list of a round's blocks within the size of an order.
const ROUND_BLOCKS_MAX: usize = 1 << 22;

/// Why a workload cannot be run.
#[derive(Debug, thiserror::Error)]
pub enum ShapeError {
    /// It moves nothing, or its blocks cannot be checked.
    #[error("a round needs a block of whole 8-byte words, and these have {0} bytes")]
    Block(usize),
    /// It has too many transfers or blocks.
    #[error(
        "a round has at most {CONCURRENCY_MAX} transfers, {CONCURRENCY_MAX} new peers and {ROUND_BLOCKS_MAX} blocks"
    )]
    Count,
    /// The pool is too small.
    #[error("a round's {} must fit the pool of {}: raise --pool at both ends", size(*round), size(*pool))]
    Pool {
        /// The bytes of one round.
        round: u64,
        /// The bytes of the pool.
        pool: u64,
    },
}

/// The blocks of one round.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Shape {
    /// The size of a block, in whole 8-byte words.
    pub block_size: usize,
    /// The blocks in one transfer.
    pub blocks: usize,
    /// The transfers in one round, which run at once.
    pub concurrency: usize,
}

/// What to measure.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Workload {
    /// The transport. `None` leaves the choice to each agent.
    pub transport: Option<TransportKind>,
    /// Where the blocks lie.
    pub memory: MemoryKind,
    /// The blocks of one round.
    pub shape: Shape,
    /// The new peers that connect, fetch one block and leave, during each round.
    pub churn: usize,
    /// The size of the pool that the blocks are drawn from.
    pub pool_bytes: usize,
    /// Whether checksums are taken, besides the lease's confirmation.
    pub checksums: bool,
}

impl Shape {
    pub(super) fn round_blocks(&self) -> usize {
        self.blocks.saturating_mul(self.concurrency)
    }

    pub(super) fn transfer_bytes(&self) -> usize {
        self.blocks.saturating_mul(self.block_size)
    }

    pub(super) fn round_bytes(&self) -> usize {
        self.round_blocks().saturating_mul(self.block_size)
    }
}

impl Workload {
    /// Validates the workload. The other methods may panic on a workload that fails this check.
    pub fn check(&self) -> Result<(), ShapeError> {
        let Shape { block_size, concurrency, .. } = self.shape;
        let blocks = self.shape.round_blocks().saturating_add(self.churn);
        if self.shape.round_bytes() == 0 || !block_size.is_multiple_of(WORD) {
            Err(ShapeError::Block(block_size))
        } else if concurrency.max(self.churn) > CONCURRENCY_MAX || blocks > ROUND_BLOCKS_MAX {
            Err(ShapeError::Count)
        } else if blocks > self.pool_blocks() {
            let round = blocks.saturating_mul(block_size) as u64;
            Err(ShapeError::Pool { round, pool: self.pool_bytes as u64 })
        } else {
            Ok(())
        }
    }

    pub(super) fn pool_blocks(&self) -> usize {
        self.pool_bytes / self.shape.block_size
    }

    /// `lease`, `checksum`, or `none` for NIXL, which checks nothing.
    pub(super) fn verify(&self) -> &'static str {
        match self.transport {
            Some(TransportKind::Nixl) => "none",
            _ if self.checksums => "checksum",
            _ => "lease",
        }
    }

    /// Distinct random blocks for each transfer of a round. Those of short-lived peers come last.
    pub(super) fn draw(&self) -> Vec<Vec<u32>> {
        let count = self.shape.round_blocks();
        let drawn =
            rand::seq::index::sample(&mut rand::rng(), self.pool_blocks(), count + self.churn);
        let drawn: Vec<_> = drawn.into_iter().map(|block| block as u32).collect();
        let (timed, churned) = drawn.split_at(count);
        timed.chunks(self.shape.blocks).chain(churned.chunks(1)).map(Vec::from).collect()
    }
}
