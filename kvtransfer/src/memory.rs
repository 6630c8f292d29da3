//! Raw memory that a transport may reach at any time.
#![allow(unsafe_code, reason = "this module owns raw memory")]

use std::{io, ops::Range, ptr, slice};

use memmap2::{MmapOptions, MmapRaw};

/// An anonymous mapping, apart from the allocator's heap.
pub(crate) struct Memory(MmapRaw);

impl Memory {
    /// Maps and touches `len` bytes, so that later use never looks like growth.
    pub(crate) fn new(len: usize) -> io::Result<Self> {
        Ok(Self(MmapOptions::new().len(len).populate().map_anon()?.into()))
    }

    pub(crate) fn address(&self) -> usize {
        self.0.as_ptr() as usize
    }

    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    fn start_of(&self, range: &Range<usize>) -> *mut u8 {
        assert!(range.start <= range.end && range.end <= self.len(), "range outside the memory");
        self.0.as_mut_ptr().wrapping_add(range.start)
    }

    /// # Safety
    ///
    /// Nothing may write to the range while the slice lives.
    pub(crate) unsafe fn slice(&self, range: Range<usize>) -> &[u8] {
        // SAFETY: the range is inside the mapping, and the caller excludes writers.
        unsafe { slice::from_raw_parts(self.start_of(&range), range.len()) }
    }

    /// # Safety
    ///
    /// The caller must be the range's only owner while the slice lives.
    #[allow(clippy::mut_from_ref, reason = "the pool hands out disjoint ranges")]
    pub(crate) unsafe fn slice_mut(&self, range: Range<usize>) -> &mut [u8] {
        // SAFETY: the range is inside the mapping, and the caller owns it.
        unsafe { slice::from_raw_parts_mut(self.start_of(&range), range.len()) }
    }

    /// Appends a copy of the range, as a network card would read it: whoever owns it now.
    ///
    /// If a lease has ended, the next owner may be writing and the copy may be torn. As with a
    /// sequence lock, the reader then throws it away, because its commit is refused.
    pub(crate) fn copy_to(&self, range: Range<usize>, out: &mut Vec<u8>) {
        let (source, len) = (self.start_of(&range), range.len());
        out.reserve(len);
        // SAFETY: both ranges are in bounds and apart, and no reference to the source is made.
        unsafe {
            ptr::copy_nonoverlapping(source, out.as_mut_ptr().add(out.len()), len);
            out.set_len(out.len() + len);
        }
    }
}

// SAFETY: the mapping never moves, and a read in flight owns the blocks that it writes to.
unsafe impl kvgate_ucx::Buffer for Memory {
    fn span(&self) -> *mut [u8] {
        ptr::slice_from_raw_parts_mut(self.0.as_mut_ptr(), self.len())
    }
}

// SAFETY: as above, and nothing else is given the memory of a queue pair's messages.
unsafe impl kvgate_rdma::Buffer for Memory {
    fn span(&self) -> *mut [u8] {
        kvgate_ucx::Buffer::span(self)
    }
}
