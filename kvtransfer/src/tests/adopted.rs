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

/// A cache by layers, which starts off a page boundary. Each byte is first `seed` + its page.
struct Engine {
    side: Side,
    cache: Adopted,
    memory: Arc<Memory>,
    blocks: usize,
}

impl Engine {
    fn new(kind: TransportKind, blocks: usize, seed: u8) -> Self {
        let side = Side::with(kind, |config| config.report_to_lender = true);
        let memory = Arc::new(Memory::new(64 + LAYERS * blocks * PAGE).unwrap());
        // SAFETY: nothing else has the memory yet.
        let bytes = unsafe { memory.slice_mut(64..memory.len()) };
        bytes.chunks_mut(PAGE).zip(seed..).for_each(|(page, value)| page.fill(value));
        // SAFETY: the owner keeps the mapping, which the test reads only by copying.
        let foreign =
            unsafe { Memory::foreign(ptr::from_mut(bytes), MemoryKind::Host, memory.clone()) };
        let layout =
            Layout::new((0..LAYERS).map(|at| at * blocks * PAGE).collect(), PAGE, PAGE, blocks);
        Self { cache: side.node.adopt("engine", foreign, layout).unwrap(), side, memory, blocks }
    }

    /// What each of a block's pages is filled with.
    fn pages_of(&self, block: usize) -> [u8; LAYERS] {
        std::array::from_fn(|layer| {
            let (start, mut page) = (64 + (layer * self.blocks + block) * PAGE, Vec::new());
            self.memory.copy_to(start..start + PAGE, &mut page);
            assert!(page.iter().all(|&byte| byte == page[0]));
            page[0]
        })
    }
}

async fn pages_cross_between_caches_of_different_sizes(kind: TransportKind) {
    let (prefill, decode) = (Engine::new(kind, BLOCKS, 0), Engine::new(kind, 5, 100));
    assert!(prefill.cache.blocks(&[BLOCKS as u32], ()).is_none());
    let in_use = Arc::new(());
    let lent = prefill.cache.blocks(&[1, 6, 7, 2], in_use.clone()).unwrap();
    let ticket = prefill.side.node.lend(lent, 1, digest(1)).await;
    assert_eq!(Arc::strong_count(&in_use), 2);

    // Decode has the first block in its own prefix cache.
    let missing = async { decode.cache.blocks(&[3, 4, 0], ()) };
    let (fetched, record) = decode.side.node.fetch_last(whole(&ticket, 1), missing).await;
    drop(fetched.unwrap());
    assert_eq!((record.blocks, record.bytes), (3, (3 * LAYERS * PAGE) as u64));
    let landed = [3, 4, 0, 1].map(|block| decode.pages_of(block));
    assert_eq!(landed, [[6, 14, 22], [7, 15, 23], [2, 10, 18], [101, 106, 111]]);
    assert_eq!(Arc::strong_count(&in_use), 1);

    let report = async || decode.side.node.link().record_of(&ticket).await.unwrap().ok_or("none");
    assert_eq!(eventually(report).await, record.to_string());
}

async fn an_early_claim_waits_for_the_blocks(kind: TransportKind) {
    let (prefill, decode) = (Engine::new(kind, BLOCKS, 0), Engine::new(kind, BLOCKS, 100));
    let ticket = prefill.side.node.issuer().promise(1, 1, digest(1));
    let lend_late = async {
        prefill.side.until("the reader", |it| !it.peers.is_empty()).await;
        // One call of our own comes back after the reader's first claim has.
        decode.side.node.link().record_of(&ticket).await.unwrap();
        prefill.side.node.honour(&ticket, prefill.cache.blocks(&[5], ()).unwrap()).await;
    };
    let fetch = decode.side.node.fetch(whole(&ticket, 1), async { decode.cache.blocks(&[0], ()) });
    tokio::join!(fetch, lend_late).0.0.unwrap();
    assert_eq!(decode.pages_of(0), [5, 13, 21]);
}

async fn an_early_release_frees_them_as_they_are_lent(kind: TransportKind) {
    let (prefill, gateway) = (Engine::new(kind, BLOCKS, 0), Side::new(kind));
    let ticket = prefill.side.node.issuer().promise(1, 1, digest(1));
    gateway.node.link().release(&ticket).await.unwrap();
    prefill.side.node.honour(&ticket, prefill.cache.blocks(&[5], ()).unwrap()).await;
    assert_eq!(prefill.side.ledger.snapshot().blocks_in_use, 0);
    assert!(matches!(
        gateway.fetch(&ticket, 1).await,
        Err(TransferError::Refused(Refusal::Released))
    ));
}

#[tokio::test]
async fn device_memory_is_refused_where_it_cannot_go() {
    let refusal = |verify| {
        let span = ptr::slice_from_raw_parts_mut(ptr::dangling_mut(), 64);
        // SAFETY: it is refused before anything looks at it.
        let memory = unsafe { Memory::foreign(span, MemoryKind::Cuda, ()) };
        let side = Side::with(TransportKind::Quic, |config| config.verify = verify);
        side.node.adopt("gpu", memory, Layout::packed(8, 8)).err().unwrap().to_string()
    };
    assert_eq!(refusal(Verify::Lease), "the quic transport cannot take GPU memory: use ucx");
    assert!(refusal(Verify::Checksum).contains("no checksum"));
}
