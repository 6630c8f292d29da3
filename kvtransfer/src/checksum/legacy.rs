//! The checksums of release 0.1.0, for transfers with a peer that still runs it.
//!
//! A block's checksum chains through its pages, so it can be computed only once the block is whole.

use twox_hash::XxHash3_64;

use crate::Blocks;

/// The checksum of one block, which is lent or has been read completely.
pub(crate) fn of_block(blocks: &Blocks, index: usize) -> u64 {
    let page_size = blocks.block_size() / blocks.planes();
    // SAFETY: nothing writes to blocks that are lent, or whose read has completed.
    let page = |plane| unsafe { blocks.part_of_page(index, plane, 0..page_size) };
    (1..blocks.planes()).map(page).fold(XxHash3_64::oneshot(page(0)), XxHash3_64::oneshot_with_seed)
}

/// Combines the checksums of consecutive blocks into one.
pub(crate) fn combine(checksums: &[u64]) -> u64 {
    let bytes: Vec<u8> = checksums.iter().flat_map(|sum| sum.to_le_bytes()).collect();
    XxHash3_64::oneshot(&bytes)
}

/// The checksum of the first `count` blocks. It yields to other tasks after each MiB.
pub(crate) async fn of_blocks(blocks: &Blocks, count: usize) -> u64 {
    let blocks_per_yield = (1_usize << 20).div_ceil(blocks.block_size());
    let mut checksums = Vec::with_capacity(count);
    for index in 0..count {
        checksums.push(of_block(blocks, index));
        if checksums.len() % blocks_per_yield == 0 {
            tokio::task::yield_now().await;
        }
    }
    combine(&checksums)
}
