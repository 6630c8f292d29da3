//! An engine's own memory, and tickets that its scheduler makes before its worker knows of them.
#![allow(unsafe_code, reason = "the test stands in for an engine")]

use std::{ptr, sync::Arc};

use super::*;
use crate::memory::Memory;

const PAGE: usize = 1000;
const LAYERS: usize = 3;
const BLOCKS: usize = 8;

for_each_transport!(
    pages_cross_between_caches_of_different_sizes,
    an_early_claim_waits_for_the_blocks,
    an_early_release_frees_them_as_they_are_lent,
);

/// An engine whose cache is laid out by layers and is not page-aligned. Each page starts out filled
/// with `seed` plus the page's number.
struct Engine {
    test_node: TestNode,
    cache: Adopted,
    memory: Arc<Memory>,
    blocks: usize,
}

impl Engine {
    fn new(kind: TransportKind, blocks: usize, seed: u8) -> Self {
        let test_node = TestNode::with(kind, |config| config.report_to_lender = true);
        let memory = Arc::new(Memory::new(64 + LAYERS * blocks * PAGE).unwrap());
        // SAFETY: nothing else has the memory yet.
        let bytes = unsafe { memory.slice_mut(64..memory.len()) };
        bytes.chunks_mut(PAGE).zip(seed..).for_each(|(page, value)| page.fill(value));
        // SAFETY: the owner keeps the mapping, which the test reads only by copying.
        let foreign =
            unsafe { Memory::foreign(ptr::from_mut(bytes), MemoryKind::Host, memory.clone()) };
        let layout =
            Layout::new((0..LAYERS).map(|at| at * blocks * PAGE).collect(), PAGE, PAGE, blocks);
        Self {
            cache: test_node.node.adopt("engine", foreign, layout).unwrap(),
            test_node,
            memory,
            blocks,
        }
    }

    /// What each of a block's pages is filled with.
    fn pages_of(&self, block: usize) -> [u8; LAYERS] {
        std::array::from_fn(|layer| {
            let start = 64 + (layer * self.blocks + block) * PAGE;
            let mut page = Vec::new();
            self.memory.copy_to(start..start + PAGE, &mut page);
            assert!(page.iter().all(|&byte| byte == page[0]));
            page[0]
        })
    }
}

async fn pages_cross_between_caches_of_different_sizes(kind: TransportKind) {
    let prefill = Engine::new(kind, BLOCKS, 0);
    let decode = Engine::new(kind, 5, 100);
    assert!(prefill.cache.blocks(&[BLOCKS as u32], ()).is_none());
    let in_use = Arc::new(());
    let lent = prefill.cache.blocks(&[1, 6, 7, 2], in_use.clone()).unwrap();
    let ticket = prefill.test_node.node.lend(lent, 1, digest(1)).await;
    assert_eq!(Arc::strong_count(&in_use), 2);

    // Decode has the first block in its own prefix cache.
    let missing = async { decode.cache.blocks(&[3, 4, 0], ()) };
    let (fetched, record) = decode.test_node.node.fetch_last(whole(&ticket, 1), missing).await;
    drop(fetched.unwrap());
    assert_eq!((record.blocks, record.bytes), (3, (3 * LAYERS * PAGE) as u64));
    let landed = [3, 4, 0, 1].map(|block| decode.pages_of(block));
    assert_eq!(landed, [[6, 14, 22], [7, 15, 23], [2, 10, 18], [101, 106, 111]]);
    assert_eq!(Arc::strong_count(&in_use), 1);

    let report =
        async || decode.test_node.node.link().record_of(&ticket).await.unwrap().ok_or("none");
    assert_eq!(eventually(report).await.to_string(), record.to_string());
}

async fn an_early_claim_waits_for_the_blocks(kind: TransportKind) {
    let prefill = Engine::new(kind, BLOCKS, 0);
    let decode = Engine::new(kind, BLOCKS, 100);
    let ticket = prefill.test_node.node.issuer().issue(1, 1, digest(1));
    let lend_late = async {
        prefill.test_node.until("the reader", |ledger| !ledger.peers.is_empty()).await;
        // This call is answered after the reader's first claim, so that claim has come too early.
        decode.test_node.node.link().record_of(&ticket).await.unwrap();
        prefill
            .test_node
            .node
            .lend_with_ticket(&ticket, prefill.cache.blocks(&[5], ()).unwrap())
            .await;
    };
    let fetch =
        decode.test_node.node.fetch(whole(&ticket, 1), async { decode.cache.blocks(&[0], ()) });
    tokio::join!(fetch, lend_late).0.0.unwrap();
    assert_eq!(decode.pages_of(0), [5, 13, 21]);
}

async fn an_early_release_frees_them_as_they_are_lent(kind: TransportKind) {
    let prefill = Engine::new(kind, BLOCKS, 0);
    let gateway = TestNode::new(kind);
    let ticket = prefill.test_node.node.issuer().issue(1, 1, digest(1));
    gateway.node.link().release(&ticket).await.unwrap();
    prefill.test_node.node.lend_with_ticket(&ticket, prefill.cache.blocks(&[5], ()).unwrap()).await;
    assert_eq!(prefill.test_node.ledger.snapshot().blocks_in_use, 0);
    assert!(matches!(
        gateway.fetch(&ticket, 1).await,
        Err(TransferError::Refused(Refusal::Released))
    ));
}

#[tokio::test(flavor = "multi_thread")]
async fn leases_may_share_a_block_but_a_read_needs_it_alone() {
    let prefill = Engine::new(TransportKind::Tcp, BLOCKS, 0);
    let decode = Engine::new(TransportKind::Tcp, BLOCKS, 100);
    let lend = async || {
        prefill.test_node.node.lend(prefill.cache.blocks(&[1, 2], ()).unwrap(), 1, digest(1)).await
    };
    let fetch = async |ticket, blocks| {
        decode.test_node.node.fetch(whole(ticket, 1), async { blocks }).await.0
    };
    let tickets = [lend().await, lend().await, lend().await];
    assert_eq!(decode.cache.try_blocks(&[3, 4, 3], ()).unwrap_err(), BlockIdError::Repeated(3));

    let held_elsewhere = decode.cache.blocks(&[4], ());
    let refused = fetch(&tickets[0], decode.cache.blocks(&[3, 4], ())).await;
    assert!(matches!(refused, Err(TransferError::BlocksShared)), "{refused:?}");
    let mut twice = decode.cache.blocks(&[4], ()).unwrap();
    twice.append(held_elsewhere.unwrap());
    assert!(matches!(fetch(&tickets[1], Some(twice)).await, Err(TransferError::BlocksShared)));
    assert_eq!(decode.pages_of(4), [104, 112, 120]);

    let (connection, mut reads) =
        misbehaving::intercept_reads(&decode.test_node, &tickets[2]).await;
    let take_in_mid_read = async {
        let read = reads.recv().await.unwrap();
        assert_eq!(decode.cache.try_blocks(&[4], ()).unwrap_err(), BlockIdError::BeingWritten(4));
        connection.read(read);
    };
    let (fetched, ()) =
        tokio::join!(fetch(&tickets[2], decode.cache.blocks(&[3, 4], ())), take_in_mid_read);
    assert!(fetched.is_ok() && decode.cache.blocks(&[4], ()).is_some());
    assert_eq!(decode.pages_of(4), [2, 10, 18]);
}

#[tokio::test]
async fn device_memory_is_refused_where_it_cannot_go() {
    let refusal = |verify| {
        let span = ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 64);
        // SAFETY: it is refused before anything looks at it.
        let memory = unsafe { Memory::foreign(span, MemoryKind::Cuda, ()) };
        let test_node = TestNode::with(TransportKind::Quic, |config| config.verify = verify);
        test_node.node.adopt("gpu", memory, Layout::packed(8, 8)).err().unwrap().to_string()
    };
    assert_eq!(refusal(Verify::Lease), "the quic transport cannot take GPU memory: use ucx");
    assert!(refusal(Verify::Checksum).contains("no checksum"));
}
