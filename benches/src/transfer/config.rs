//! A run's settings, and the node that each process makes from them.

use std::{io, net::SocketAddr, time::Duration};

use kvtransfer::{Digest, Ledger, LinkConfig, Node, NodeConfig, Pool, TransportKind, Verify};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize};

pub(super) const WORD: usize = size_of::<u64>();
/// The limit on concurrent transfers, and on short-lived peers.
const CONCURRENCY_MAX: usize = 1024;

/// What to measure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// The transport.
    pub transport: TransportKind,
    /// The size of a block, in whole 8-byte words.
    pub block_size: usize,
    /// The blocks in one transfer.
    pub blocks: usize,
    /// The transfers in one round, which run at once.
    pub concurrency: usize,
    /// The new peers that connect, fetch one block and leave, during each round.
    pub churn: usize,
    /// The size of the pool that the blocks are drawn from.
    pub pool_bytes: usize,
    /// Whether checksums are taken, besides the lease's confirmation.
    pub checksums: bool,
    /// The timed rounds. One more goes before them, as a warm-up.
    pub rounds: usize,
}

/// The settings that each of the two processes takes from its own flags.
#[derive(Clone, Debug)]
pub struct ProcessConfig {
    /// The link's settings. The run overrides its transport.
    pub link: LinkConfig,
    /// Where its transport listens.
    pub listen: SocketAddr,
    /// The most that it registers.
    pub budget_bytes: u64,
}

/// Why there are no figures.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    /// The settings do not fit together.
    #[error(
        "blocks must be whole 8-byte words, and a round's transfers, at most 1024, must fit the pool"
    )]
    Shape,
    /// The transport would not start.
    #[error(transparent)]
    Transport(#[from] kvtransfer::TransportError),
    /// The memory was refused.
    #[error(transparent)]
    Register(#[from] kvtransfer::RegisterError),
    /// A transfer failed.
    #[error("a transfer failed")]
    Transfer(#[from] kvtransfer::TransferError),
    /// The other process ended, or answered out of turn.
    #[error("lost the other process")]
    Peer(#[from] io::Error),
}

impl Config {
    /// Fails if it cannot be run.
    pub fn check(&self) -> Result<(), BenchError> {
        let blocks = self.blocks.saturating_mul(self.concurrency).saturating_add(self.churn);
        let fits = (1..=self.pool_bytes).contains(&self.block_size.saturating_mul(blocks))
            && self.concurrency.max(self.churn) <= CONCURRENCY_MAX
            && self.block_size.is_multiple_of(WORD);
        if fits { Ok(()) } else { Err(BenchError::Shape) }
    }

    /// The number of blocks in each transfer of a round. The transfers of short-lived peers come
    /// last.
    pub(super) fn transfers(&self) -> impl Iterator<Item = usize> + use<> {
        std::iter::repeat_n(self.blocks, self.concurrency).chain(std::iter::repeat_n(1, self.churn))
    }

    /// Starts a node with a pool of `blocks` blocks. Huge pages are off, as they are when NIXL and
    /// Mooncake are measured.
    pub(super) fn start(
        &self,
        process: &ProcessConfig,
        blocks: usize,
    ) -> Result<BenchNode, BenchError> {
        self.check()?;
        rustix::thread::disable_transparent_huge_pages(true).map_err(io::Error::from)?;
        let mut config = NodeConfig::default();
        let ledger = Ledger::new(process.budget_bytes);
        config.link = process.link.clone();
        config.listen = process.listen;
        config.link.transport = Some(self.transport);
        config.verify = if self.checksums { Verify::Checksum } else { Verify::Lease };
        let node = Node::start(config, &ledger)?;
        Ok(BenchNode { pool: node.pool("bench", self.block_size, blocks)?, node, ledger })
    }

    /// What a block of the pool holds: word `i` of the pool is `i`.
    pub(super) fn words_of(&self, block: usize) -> impl Iterator<Item = [u8; WORD]> + use<> {
        let first = block.wrapping_mul(self.block_size / WORD) as u64;
        (0..).map(move |word| first.wrapping_add(word).to_le_bytes())
    }
}

pub(super) struct BenchNode {
    pub(super) node: Node,
    pub(super) pool: Pool,
    pub(super) ledger: Ledger,
}

pub(super) fn digest() -> Digest {
    Digest::of([])
}

pub(super) fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}
