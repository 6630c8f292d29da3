//! Transfers between engines with different numbers of ranks. A block has two layers of four heads.

use std::sync::Arc;

use futures_util::future::join_all;

use super::*;

const HEADS: usize = 4;
const HEAD_BYTES: usize = BLOCK / 2 / HEADS;
const LENT_BLOCKS: usize = 3;

for_each_transport!(heads_are_split_and_joined);

struct Engine {
    sharding: Sharding,
    ranks: Vec<(TestNode, Arc<Shard>)>,
}

/// What every byte of a head is filled with.
fn label(block: usize, layer: usize, head: usize) -> u8 {
    (16 * block + 8 * layer + head) as u8
}

impl Engine {
    fn new(kind: TransportKind, ranks: usize) -> Self {
        let layers = vec!["0".into(), "1".into()];
        let set = LayerSet { group: 0, layers, heads: HEADS as u32, format: "test".into() };
        let pages = Pages { offsets: vec![0, BLOCK / 2], head_bytes: HEAD_BYTES, stride: BLOCK };
        let rank = |rank| {
            let shard = Shard::new(rank, ranks as u32, vec![(set.clone(), pages.clone())]).unwrap();
            (TestNode::with(kind, |config| config.report_to_lender = true), Arc::new(shard))
        };
        let sharding = Sharding { tensor_ranks: ranks as u32, stages: vec![vec![set.clone()]] };
        Self { sharding, ranks: (0..ranks).map(rank).collect() }
    }

    /// One block of a rank. What its heads leave of each page is 0xff.
    fn block(&self, rank: usize, block: usize) -> Vec<u8> {
        let count = HEADS / self.ranks.len();
        let head = |slot: usize| match slot % HEADS {
            head if head < count => [label(block, slot / HEADS, rank * count + head); HEAD_BYTES],
            _ => [0xff; HEAD_BYTES],
        };
        (0..2 * HEADS).flat_map(head).collect()
    }

    fn lend(&self) -> Vec<Ticket> {
        let lend = |(rank, (test_node, shard)): (usize, &(TestNode, _))| {
            let mut blocks = test_node.filled(LENT_BLOCKS, 0);
            (0..LENT_BLOCKS)
                .for_each(|at| blocks.block_mut(at).copy_from_slice(&self.block(rank, at)));
            let ticket = test_node.node.issuer().issue(LENT_BLOCKS as u32, 1, digest(0));
            let lent = GroupedBlocks { blocks, counts: vec![LENT_BLOCKS] };
            test_node.node.lend_shard(&ticket, shard, lent, digest(1));
            ticket
        };
        self.ranks.iter().enumerate().map(lend).collect()
    }

    /// Reads the last `count` blocks, at each rank.
    async fn fetch(
        &self,
        prefill: &Self,
        tickets: &[Ticket],
        digest: Digest,
        count: usize,
    ) -> Vec<Result<Blocks, TransferError>> {
        let fetch = async |(test_node, shard): &(TestNode, Arc<Shard>)| {
            let prefill = &prefill.sharding;
            let fetch = ShardFetch {
                request_id: "test",
                tickets,
                digest,
                prefill,
                decode: &self.sharding,
                shard,
            };
            let mut blocks = test_node.filled(count, 0);
            (0..count).for_each(|at| blocks.block_mut(at).fill(0xff));
            let destination = async { Some(GroupedBlocks { blocks, counts: vec![count] }) };
            test_node.node.fetch_shard(fetch, destination).await.0
        };
        join_all(self.ranks.iter().map(fetch)).await
    }

    async fn until_idle(&self) {
        join_all(self.ranks.iter().map(|(test_node, _)| test_node.until_idle())).await;
    }
}

async fn heads_are_split_and_joined(kind: TransportKind) {
    let engines = [Engine::new(kind, 1), Engine::new(kind, 2)];
    for (prefill, decode) in [(&engines[0], &engines[1]), (&engines[1], &engines[0])] {
        let tickets = prefill.lend();
        for (rank, blocks) in
            decode.fetch(prefill, &tickets, digest(1), 2).await.into_iter().enumerate()
        {
            let blocks = blocks.unwrap();
            assert!((0..2).all(|at| blocks.block(at) == decode.block(rank, at + 1)));
        }
        prefill.until_idle().await;
        decode.until_idle().await;

        let bytes = (2 * BLOCK / tickets.len()) as u64;
        let record = async || {
            let record = decode.ranks[0].0.node.link().record_of(&tickets[0]).await.unwrap();
            record.filter(|record| record.is_ok() && record.bytes == bytes).ok_or(())
        };
        eventually(record).await;
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn another_prompt_or_more_blocks_than_were_lent_are_refused_and_released() {
    let prefill = Engine::new(TransportKind::Tcp, 2);
    let decode = Engine::new(TransportKind::Tcp, 4);
    for (digest, count) in [(digest(2), LENT_BLOCKS), (digest(1), LENT_BLOCKS + 1)] {
        let outcomes = decode.fetch(&prefill, &prefill.lend(), digest, count).await;
        assert!(outcomes.into_iter().all(|outcome| outcome.is_err()));
        prefill.until_idle().await;
        decode.until_idle().await;
    }
}
