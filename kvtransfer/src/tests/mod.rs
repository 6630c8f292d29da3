//! One conformance suite for every transport, and the tests that need a transport that misbehaves.

mod conformance;
mod misbehaving;

use std::time::Duration;

use crate::*;

const BLOCK: usize = 4096;
const POOL_BLOCKS: usize = 2048;

/// A node with its own ledger and one pool.
struct Side {
    node: Node,
    pool: Pool,
    ledger: Ledger,
}

impl Side {
    fn new(transport: TransportKind) -> Self {
        Self::with(transport, |_| ())
    }

    fn with(transport: TransportKind, change: impl FnOnce(&mut NodeConfig)) -> Self {
        let mut config = NodeConfig::default();
        config.link.transport = Some(transport);
        change(&mut config);
        let ledger = Ledger::new(1 << 30);
        let node = Node::start(config, &ledger).unwrap();
        Self { pool: node.pool("test", BLOCK, POOL_BLOCKS).unwrap(), node, ledger }
    }

    /// Blocks that are not neighbours, filled with a pattern that follows from `seed`.
    fn filled(&self, count: usize, seed: u8) -> Blocks {
        let mut rest = self.pool.try_allocate(count).unwrap();
        let mut blocks = rest.split_off(count);
        while !rest.is_empty() {
            blocks.append(rest.split_off(rest.len().saturating_sub(1 + blocks.len() % 3)));
        }
        for index in 0..count {
            blocks.block_mut(index).copy_from_slice(&pattern(seed, index));
        }
        blocks
    }

    async fn lend(&self, count: usize, seed: u8) -> Ticket {
        self.node.lend(self.filled(count, seed), 1, digest(seed)).await
    }

    async fn fetch(&self, ticket: &Ticket, seed: u8) -> Result<Blocks, TransferError> {
        let count = ticket.blocks as usize;
        self.node.fetch(whole(ticket, seed), async { Some(self.filled(count, 0xff)) }).await.0
    }

    async fn until(&self, what: &str, condition: impl Fn(Snapshot) -> bool) {
        let wait = async {
            while !condition(self.ledger.snapshot()) {
                tokio::time::sleep(Duration::from_millis(2)).await;
            }
        };
        let waited = tokio::time::timeout(Duration::from_secs(20), wait).await;
        assert!(waited.is_ok(), "never saw {what}: {:?}", self.ledger.snapshot());
    }

    async fn until_idle(&self) {
        self.until("an idle ledger", |ledger| {
            let operations: u64 = ledger.regions.iter().map(|it| it.holders.operation).sum();
            (ledger.leases_open, ledger.blocks_in_use, operations) == (0, 0, 0)
        })
        .await;
    }
}

fn digest(seed: u8) -> Digest {
    Digest::of([[seed].as_slice()])
}

fn whole(ticket: &Ticket, seed: u8) -> Fetch<'_> {
    Fetch { request_id: "test", ticket, digest: digest(seed), blocks: 0..ticket.blocks }
}

/// Differs for each seed, block and 16-byte place in the block.
fn pattern(seed: u8, block: usize) -> Vec<u8> {
    let word = |place: u128| (place << 64 | (block as u128) << 8 | u128::from(seed)).to_le_bytes();
    (0..BLOCK as u128 / 16).map(word).collect::<Vec<_>>().into_flattened()
}

fn assert_holds(blocks: &Blocks, seed: u8, first: usize) {
    for index in 0..blocks.len() {
        assert!(blocks.block(index) == pattern(seed, first + index), "block {index} is wrong");
    }
}
