//! What a worker has been given, and whether it can take more.

use crate::decision::Load;

/// The shim that stands before a decode worker.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Shim {
    /// The requests that it gives its engine at once, from all gateways together.
    pub slots: usize,
    /// New at each of its starts. Replicas may know a shim by different addresses, but by one
    /// incarnation.
    pub incarnation: String,
}

#[derive(Default)]
pub(crate) struct Room {
    pub(crate) requests: usize,
    pub(crate) requests_total: u64,
    pub(crate) leases: usize,
    /// The tokens that the open requests weigh, by data-parallel rank.
    work: Vec<u64>,
    pub(crate) shim: Option<Shim>,
    /// The shim has refused a slot, since other replicas use it too. While this is set, exactly one
    /// [`SlotRequest::WhenFree`](crate::SlotRequest) is on its way.
    pub(crate) is_shim_full: bool,
    /// The shim has granted a slot that no request has yet. It is taken or cancelled at once.
    pub(crate) has_spare_slot: bool,
}

impl Room {
    pub(crate) fn has_slot(&self, decode_slots: usize) -> bool {
        let slots = self.shim.as_ref().map_or(decode_slots, |shim| shim.slots.min(decode_slots));
        self.requests < slots && (!self.is_shim_full || self.has_spare_slot)
    }

    pub(crate) fn work(&self, rank: u32) -> u64 {
        self.work.get(rank as usize).copied().unwrap_or(0)
    }

    pub(crate) fn is_idle(&self) -> bool {
        self.requests == 0 && self.leases == 0
    }

    pub(crate) fn add(&mut self, load: &Load) {
        let rank = load.rank as usize;
        if self.work.len() <= rank {
            self.work.resize(rank + 1, 0);
        }
        self.work[rank] += load.work;
        self.requests += 1;
        self.requests_total += 1;
    }

    pub(crate) fn remove(&mut self, load: &Load) {
        self.work[load.rank as usize] -= load.work;
        self.requests -= 1;
    }
}
