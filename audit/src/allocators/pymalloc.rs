//! Counts the blocks in the arenas of CPython's allocator for small objects (`Objects/obmalloc.c`).
//!
//! An arena is cut into pools, and each pool's header counts its live blocks. So no list is walked.

use std::ops::Range;

use super::{Reading, Unknown};
use crate::{
    procfs::{
        memory::{read_array, read_arrays, read_words},
        pagemap::Pagemap,
    },
    throttle::Throttle,
};

/// The size of a pool since Python 3.10, and before it.
const POOL_BYTES: [u64; 2] = [16 << 10, 4 << 10];
const POOLS_PER_ARENA: u64 = 64;
const POOL_HEADER_BYTES: u64 = 48;
/// The size of `struct arena_object`.
const ENTRY_BYTES: u64 = 48;
const SIZE_STEP: u64 = 16;
const ARENAS_MAX: u64 = 1 << 13;
/// The table of arenas starts with this many entries, and doubles.
const ENTRIES_MIN: u64 = 16;

pub(super) struct Pymalloc {
    /// The interpreter's variables, among which is the pointer to its table of arenas.
    pub(super) data: Vec<Range<u64>>,
    /// The address of that pointer.
    table_pointer: Option<u64>,
    search: Throttle,
}

struct Arena {
    /// The pools that have ever been used.
    pools: Range<u64>,
    pool_bytes: u64,
}

impl Pymalloc {
    pub(super) fn new(data: Vec<Range<u64>>) -> Self {
        Self { data, table_pointer: None, search: Throttle::new(1.0, 0.002) }
    }

    pub(super) fn read(&mut self, pid: u32, pagemap: &mut Pagemap) -> Result<Reading, Unknown> {
        let table = self.table(pid)?;
        let mut reading = Reading::default();
        // The table's length is not known. It is taken to end where a doubling adds no arena.
        let mut end = 4 * ENTRIES_MIN;
        for index in 0..ARENAS_MAX {
            if index == end {
                return Ok(reading);
            }
            let Some(arena) = Arena::read(pid, table, index) else { continue };
            end = end.max(4 * (index + 1).next_power_of_two());
            reading.arenas += 1;
            let starts = || arena.pools.clone().step_by(arena.pool_bytes as usize);
            for (start, header) in starts().zip(read_arrays(pid, starts()).unwrap_or_default()) {
                let Some(pool) = Pool::parse(header, arena.pool_bytes, index) else { continue };
                reading.live_bytes += pool.live_bytes;
                if !pool.is_full {
                    let range = start..start + arena.pool_bytes;
                    reading.free_bytes += pagemap
                        .own_bytes(&range)
                        .saturating_sub(pool.live_bytes + POOL_HEADER_BYTES);
                    reading.free_blocks.extend((pool.live_bytes == 0).then_some(range));
                }
            }
        }
        if Arena::read(pid, table, ARENAS_MAX).is_some() {
            Err(Unknown::TooLarge)
        } else {
            Ok(reading)
        }
    }

    /// A stripped interpreter does not name its table. It is recognized by its first arena, which
    /// holds the objects of the start-up and so is never freed.
    fn table(&mut self, pid: u32) -> Result<u64, Unknown> {
        if let Some(pointer) = self.table_pointer.take() {
            let [table] = read_array(pid, pointer)?;
            if Arena::read(pid, table, 0).is_some() {
                self.table_pointer = Some(pointer);
                return Ok(table);
            }
            // That was another pointer to the first entry, or the table was being moved.
            self.search.due = 0.0;
        }
        // This read reports a lack of permission even while no search is due.
        read_array::<1>(pid, self.data.first().ok_or(Unknown::Layout)?.start)?;
        let run = self.search.begin().ok_or(Unknown::Layout)?;
        let is_table = |&(table, _): &(u64, u64)| {
            table >= 1 << 16
                && table.is_multiple_of(16)
                && !self.data.iter().any(|range| range.contains(&table))
                && Arena::read(pid, table, 0).is_some()
        };
        let found = self.data.iter().find_map(|range| {
            read_words(pid, range).ok()?.into_iter().zip(range.clone().step_by(8)).find(is_table)
        });
        self.search.end(run);
        let (table, pointer) = found.ok_or(Unknown::Layout)?;
        self.table_pointer = Some(pointer);
        Ok(table)
    }
}

impl Arena {
    /// `None` unless the entry describes an arena whose first pool names that entry.
    fn read(pid: u32, table: u64, index: u64) -> Option<Self> {
        let entry = table.checked_add(index * ENTRY_BYTES)?;
        let [address, next_pool, counts] = read_array(pid, entry).ok()?;
        // An arena that is not aligned loses one pool.
        if address == 0 || !(POOLS_PER_ARENA - 1..=POOLS_PER_ARENA).contains(&(counts >> 32)) {
            return None;
        }
        POOL_BYTES.into_iter().find_map(|pool_bytes| {
            let start = address.checked_next_multiple_of(pool_bytes)?;
            let used = next_pool.checked_sub(start)?;
            let is_valid = used.is_multiple_of(pool_bytes) && used <= POOLS_PER_ARENA * pool_bytes;
            let header = is_valid.then(|| read_array(pid, start).ok())??;
            Pool::parse(header, pool_bytes, index)
                .map(|_| Self { pools: start..next_pool, pool_bytes })
        })
    }
}

struct Pool {
    live_bytes: u64,
    is_full: bool,
}

impl Pool {
    /// `None` if this is not the header of a pool in that arena.
    fn parse([count, _, _, _, indexes, offsets]: [u64; 6], bytes: u64, arena: u64) -> Option<Self> {
        let low = |word: u64| word & u64::from(u32::MAX);
        let block_bytes = ((indexes >> 32) + 1) * SIZE_STEP;
        let last_block_offset = offsets >> 32;
        let is_valid = low(indexes) == arena && last_block_offset + block_bytes == bytes;
        let live_bytes = is_valid.then(|| low(count) * block_bytes).filter(|&live| live < bytes)?;
        Some(Self { live_bytes, is_full: POOL_HEADER_BYTES + live_bytes + block_bytes > bytes })
    }
}
