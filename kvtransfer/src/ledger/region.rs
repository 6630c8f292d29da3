//! Reference-counted handles to registered memory.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{AtomicU64, Ledger};
use crate::{MemoryKind, memory::Memory, registrar::Registration};

/// Why a region is held.
#[derive(Clone, Copy)]
pub(crate) enum Holder {
    Pool,
    Lease,
    Operation,
}

/// The figures of a region that change without the ledger's lock.
#[derive(Default)]
pub(crate) struct Counts {
    pub(super) holders: [AtomicU64; 3],
    pub(super) transfers: AtomicU64,
    pub(crate) blocks: AtomicU64,
    pub(crate) blocks_in_use: AtomicU64,
    pub(crate) blocks_quarantined: AtomicU64,
}

/// What a peer needs to read a region. It has no `Debug`, so that it stays out of logs.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct RegionKey {
    /// Names the region in reads that its owner serves.
    pub(crate) secret: u128,
    pub(crate) address: u64,
    pub(crate) len: usize,
    pub(crate) kind: MemoryKind,
    /// The transport's own key, for reads that bypass the owner.
    pub(crate) packed: Bytes,
    /// The transport's key on each rail after the first. A grant sends these in a field of its own.
    #[serde(skip)]
    pub(crate) rail_keys: Vec<Bytes>,
}

impl RegionKey {
    /// The transport's own key on `rail`.
    pub(crate) fn for_rail(&self, rail: usize) -> Option<&[u8]> {
        [&self.packed].into_iter().chain(&self.rail_keys).nth(rail).map(|key| &key[..])
    }

    /// Where an offset of the region lies in its owner's address space.
    pub(crate) fn at(&self, offset: usize) -> u64 {
        self.address.wrapping_add(offset as u64)
    }
}

pub(super) struct Registered {
    ledger: Ledger,
    id: u64,
    pub(super) memory: Arc<Memory>,
    registration: Box<dyn Registration>,
    pub(super) key: RegionKey,
    pub(super) counts: Arc<Counts>,
}

impl Registered {
    pub(super) fn new(
        ledger: Ledger,
        id: u64,
        memory: Arc<Memory>,
        registration: Box<dyn Registration>,
    ) -> Self {
        let mut keys = registration.keys().into_iter();
        let key = RegionKey {
            secret: rand::random(),
            address: memory.address() as u64,
            len: memory.len(),
            kind: memory.kind(),
            packed: keys.next().unwrap_or_default(),
            rail_keys: keys.collect(),
        };
        Self { ledger, id, memory, registration, key, counts: Arc::default() }
    }
}

impl Drop for Registered {
    /// Deregisters. The memory is freed after that, or never if a device may still reach it.
    fn drop(&mut self) {
        let outcome = self.registration.deregister();
        if let Err(error) = &outcome {
            tracing::error!(region = self.id, %error, "quarantined a region");
            std::mem::forget(Arc::clone(&self.memory));
        }
        self.ledger.on_region_dropped(self.id, self.key.secret, outcome.is_ok());
    }
}

/// A handle that keeps memory registered. Dropping the last handle deregisters it.
pub(crate) struct Region {
    registered: Arc<Registered>,
    holder: Holder,
}

impl Region {
    pub(super) fn new(registered: Arc<Registered>, holder: Holder) -> Self {
        registered.counts.holders[holder as usize].fetch_add(1, Relaxed);
        Self { registered, holder }
    }

    /// Another handle to the same memory.
    pub(crate) fn hold(&self, holder: Holder) -> Self {
        Self::new(Arc::clone(&self.registered), holder)
    }

    /// Leaves the memory registered for good, with no holder. Only fault injection uses this.
    pub(crate) fn leak(self) {
        std::mem::forget(Arc::clone(&self.registered));
    }

    pub(crate) fn memory(&self) -> &Memory {
        &self.registered.memory
    }

    pub(crate) fn key(&self) -> &RegionKey {
        &self.registered.key
    }

    pub(crate) fn registration(&self) -> &dyn Registration {
        &*self.registered.registration
    }

    pub(crate) fn counts(&self) -> &Counts {
        &self.registered.counts
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        self.counts().holders[self.holder as usize].fetch_sub(1, Relaxed);
    }
}
