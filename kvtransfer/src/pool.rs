//! Equal blocks of one registered region.
#![allow(unsafe_code, reason = "this module decides who owns each block's memory")]

use std::{
    fmt,
    ops::Range,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use parking_lot::Mutex;
use tokio::sync::{Semaphore, SemaphorePermit};

use crate::{Layout, extents::Extents, ledger::Region};

/// More blocks were asked for than the pool has in all, so waiting would not help.
#[derive(Debug, thiserror::Error)]
#[error("{asked} blocks are needed, and the whole pool has {capacity}")]
pub struct PoolTooSmall {
    asked: usize,
    capacity: usize,
}

/// Why some blocks of an engine's own memory cannot be taken.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum BlockIdError {
    /// The memory has no such block.
    #[error("block {0} is past the end of the pool")]
    PastTheEnd(u32),
    /// The list names the block more than once.
    #[error("block {0} is named twice")]
    Repeated(u32),
    /// A read that has not completed is writing to the block.
    #[error("block {0} is still being read into")]
    BeingWritten(u32),
}

/// Replaces a block's count of holders while a read, its only holder, writes to it.
const BEING_WRITTEN: u32 = u32::MAX;

/// A registered region, handed out in blocks. Clones share it.
#[derive(Clone)]
pub struct Pool(Arc<Shared>);

struct Shared {
    region: Region,
    layout: Layout,
    /// If set, the engine allocates the blocks, and `available` and `free` are unused.
    is_adopted: bool,
    /// One permit for each id in `free`. It queues waiters fairly.
    available: Semaphore,
    free: Mutex<Vec<u32>>,
    /// For each adopted block, how many [`Blocks`] have it. Leases may share a block, as requests
    /// share a cached prefix, but a read needs it alone.
    holders: Mutex<Vec<u32>>,
}

impl Pool {
    pub(crate) fn new(region: Region, layout: Layout, is_adopted: bool) -> Self {
        region.counts().blocks.store(layout.blocks() as u64, Relaxed);
        let allocatable = if is_adopted { 0 } else { layout.blocks() };
        let available = Semaphore::new(allocatable);
        let free = Mutex::new((0..allocatable as u32).rev().collect());
        let holders = Mutex::new(vec![0; layout.blocks() - allocatable]);
        Self(Arc::new(Shared { region, layout, is_adopted, available, free, holders }))
    }

    /// The size of a block, in bytes.
    pub fn block_size(&self) -> usize {
        self.0.layout.block_size()
    }

    /// The number of blocks, free or not.
    pub fn capacity(&self) -> usize {
        self.0.layout.blocks()
    }

    /// Waits for `count` blocks, first come, first served. The blocks are not cleared.
    pub async fn allocate(&self, count: usize) -> Result<Blocks, PoolTooSmall> {
        let too_small = || PoolTooSmall { asked: count, capacity: self.capacity() };
        if count > self.capacity() {
            return Err(too_small());
        }
        let permit = self.0.available.acquire_many(count as u32).await;
        Ok(self.take(permit.map_err(|_never_closed| too_small())?))
    }

    /// Takes `count` blocks if they are free and nobody is waiting.
    pub fn try_allocate(&self, count: usize) -> Option<Blocks> {
        Some(self.take(self.0.available.try_acquire_many(count.try_into().ok()?).ok()?))
    }

    pub(crate) fn region(&self) -> &Region {
        &self.0.region
    }

    fn take(&self, permit: SemaphorePermit<'_>) -> Blocks {
        let count = permit.num_permits();
        permit.forget();
        let mut free = self.0.free.lock();
        let rest = free.len() - count;
        let ids = free.drain(rest..).rev().collect();
        self.hand_out(ids, Vec::new())
    }

    fn hand_out(&self, ids: Vec<u32>, guards: Vec<Arc<dyn Send + Sync>>) -> Blocks {
        self.0.region.counts().blocks_in_use.fetch_add(ids.len() as u64, Relaxed);
        Blocks { pool: self.clone(), ids, guards, is_being_written: false, view: None }
    }
}

/// An engine's own memory, registered. The engine decides who has which block. Clones share it.
#[derive(Clone)]
pub struct Adopted(pub(crate) Pool);

impl Adopted {
    /// The blocks with these ids, to lend or to fetch into.
    ///
    /// `guard` is dropped, on any thread, when the engine may use the blocks again: once their
    /// lease has ended, or once no read can write to them. Until then the engine must not touch them.
    ///
    /// A block may be in several leases at once. A fetch into a block that is also held elsewhere
    /// fails with [`BlocksShared`](crate::TransferError::BlocksShared).
    pub fn try_blocks(
        &self,
        ids: &[u32],
        guard: impl Send + Sync + 'static,
    ) -> Result<Blocks, BlockIdError> {
        let mut sorted = ids.to_vec();
        sorted.sort_unstable();
        if let Some(pair) = sorted.windows(2).find(|pair| pair[0] == pair[1]) {
            return Err(BlockIdError::Repeated(pair[0]));
        }
        let mut holders = self.0.0.holders.lock();
        for &id in ids {
            match holders.get(id as usize) {
                None => return Err(BlockIdError::PastTheEnd(id)),
                Some(&BEING_WRITTEN) => return Err(BlockIdError::BeingWritten(id)),
                Some(_) => {}
            }
        }
        ids.iter().for_each(|&id| holders[id as usize] += 1);
        Ok(self.0.hand_out(ids.to_vec(), vec![Arc::new(guard)]))
    }

    /// Like [`Self::try_blocks`], without the cause of a failure.
    pub fn blocks(&self, ids: &[u32], guard: impl Send + Sync + 'static) -> Option<Blocks> {
        self.try_blocks(ids, guard).ok()
    }
}

/// Sole ownership of some blocks, in order. They return to the pool on drop.
pub struct Blocks {
    pool: Pool,
    ids: Vec<u32>,
    guards: Vec<Arc<dyn Send + Sync>>,
    is_being_written: bool,
    /// Set for a view: some bytes of blocks that another `Blocks` owns. `guards` keeps that owner.
    view: Option<Box<Layout>>,
}

impl Blocks {
    /// The number of blocks.
    pub fn len(&self) -> usize {
        self.ids.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ids.is_empty()
    }

    /// The bytes of a block. They start at a page boundary plus a multiple of the block size.
    /// Panics if `index` is past the end, or if the memory is [`Adopted`].
    pub fn block(&self, index: usize) -> &[u8] {
        // SAFETY: each id has one owner, and a write needs `&mut self` or the value itself.
        unsafe { self.region().memory().slice(self.range_of(index)) }
    }

    /// The bytes of a block, to write. Panics as [`Self::block`] does.
    pub fn block_mut(&mut self, index: usize) -> &mut [u8] {
        // SAFETY: each id has one owner, which is borrowed mutably.
        unsafe { self.region().memory().slice_mut(self.range_of(index)) }
    }

    /// Adds `other`'s blocks at the end. Panics if they are of another pool.
    pub fn append(&mut self, mut other: Self) {
        assert!(Arc::ptr_eq(&self.pool.0, &other.pool.0), "blocks of different pools");
        self.ids.append(&mut other.ids);
        self.guards.append(&mut other.guards);
    }

    /// Splits off the blocks from `index` on. Panics if `index` is past the end.
    pub fn split_off(&mut self, index: usize) -> Self {
        Self {
            pool: self.pool.clone(),
            ids: self.ids.split_off(index),
            guards: self.guards.clone(),
            is_being_written: false,
            view: None,
        }
    }

    /// The bytes that `layout` selects of some of the blocks. `None` if there are no such bytes.
    ///
    /// Views that are read into must not overlap, and `whole` must have begun its write.
    pub(crate) fn view(whole: &Arc<Self>, blocks: Range<usize>, layout: Layout) -> Option<Self> {
        let pool = &whole.pool.0;
        let is_inside = layout.required_len()? <= pool.region.memory().len()
            && (pool.is_adopted || layout.is_part_of(&pool.layout));
        let ids = whole.ids.get(blocks).filter(|ids| is_inside && !ids.is_empty())?;
        Some(Self {
            pool: whole.pool.clone(),
            ids: ids.to_vec(),
            guards: vec![Arc::<Self>::clone(whole)],
            is_being_written: false,
            view: Some(Box::new(layout)),
        })
    }

    fn layout(&self) -> &Layout {
        self.view.as_deref().unwrap_or(&self.pool.0.layout)
    }

    fn range_of(&self, index: usize) -> Range<usize> {
        assert!(!self.pool.0.is_adopted, "these blocks are in an engine's own memory");
        let start = self.ids[index] as usize * self.block_size();
        start..start + self.block_size()
    }

    pub(crate) fn block_size(&self) -> usize {
        self.layout().block_size()
    }

    pub(crate) fn pool(&self) -> &Pool {
        &self.pool
    }

    pub(crate) fn region(&self) -> &Region {
        self.pool.region()
    }

    pub(crate) fn extents(&self, blocks: Range<usize>) -> Extents {
        self.layout().extents(&self.ids[blocks])
    }

    pub(crate) fn planes(&self) -> usize {
        self.layout().planes()
    }

    /// # Safety
    ///
    /// Nothing may write to that part of the page while the slice lives.
    pub(crate) unsafe fn part_of_page(
        &self,
        index: usize,
        plane: usize,
        part: Range<usize>,
    ) -> &[u8] {
        let page = self.layout().page(self.ids[index], plane);
        // SAFETY: the caller excludes writers.
        unsafe { self.region().memory().slice(page.start + part.start..page.start + part.end) }
    }

    /// Keeps others from taking these blocks until [`Self::end_write`]. Returns false, and changes
    /// nothing, if any of them is already held elsewhere.
    pub(crate) fn begin_write(&mut self) -> bool {
        if self.pool.0.is_adopted && self.view.is_none() {
            let mut holders = self.pool.0.holders.lock();
            if self.ids.iter().any(|&id| holders[id as usize] != 1) {
                return false;
            }
            self.ids.iter().for_each(|&id| holders[id as usize] = BEING_WRITTEN);
            self.is_being_written = true;
        }
        true
    }

    pub(crate) fn end_write(&mut self) {
        if std::mem::take(&mut self.is_being_written) {
            let mut holders = self.pool.0.holders.lock();
            self.ids.iter().for_each(|&id| holders[id as usize] = 1);
        }
    }
}

impl fmt::Debug for Blocks {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Blocks").field(&self.ids).finish()
    }
}

impl Drop for Blocks {
    fn drop(&mut self) {
        if self.view.is_some() {
            return;
        }
        self.end_write();
        let pool = &self.pool.0;
        let count = self.ids.len();
        pool.region.counts().blocks_in_use.fetch_sub(count as u64, Relaxed);
        if pool.is_adopted {
            let mut holders = pool.holders.lock();
            self.ids.iter().for_each(|&id| holders[id as usize] -= 1);
        } else {
            // In reverse, so that the next owner gets them in order and neighbours still merge.
            pool.free.lock().extend(self.ids.drain(..).rev());
            pool.available.add_permits(count);
        }
    }
}
