//! Memory that is registered for transfers: by the ledger, or else by the kernel.

use std::{cmp::Reverse, ops::Range};

use kvtransfer::{KernelRegion, KernelView, RegionEntry, Snapshot};
use serde::Serialize;

use crate::text::printable;

const REGIONS_MAX: usize = 64;
/// A region is without a holder for an instant at most, while it is registered or released.
const STRANDED_AFTER_SECONDS: f64 = 2.0;

/// What a process tree has registered.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Registered {
    /// By each process's ledger, or else by the kernel's regions, or else by what it has pinned.
    pub bytes: u64,
    /// The part in regions that are old, and that nothing holds.
    pub stranded_bytes: u64,
    /// `VmPin`: whole pages, once for each device, and nothing over TCP.
    pub pinned_bytes: u64,
    /// What processes with a ledger have pinned beyond it. It does not apply without an RDMA device.
    pub pinned_beyond_ledgers_bytes: Option<i64>,
    /// How many processes have a ledger.
    pub ledgers: usize,
    /// How many regions there are.
    pub region_count: usize,
    /// The regions, like ones together: the stranded first, and then the largest.
    pub regions: Vec<Region>,
}

/// Regions of one process that have the same owner and size.
#[derive(Clone, Debug, Serialize)]
pub struct Region {
    /// The process.
    pub pid: u32,
    /// `ledger` or `kernel`.
    pub source: &'static str,
    /// The ledger's label, or the device for which the kernel has it.
    pub owner: String,
    /// The size of each.
    pub length: u64,
    /// How many there are.
    pub count: usize,
    /// The age of the oldest. The kernel does not tell.
    pub age_seconds: Option<f64>,
    /// Whether they are old, and no pool, lease or read holds them.
    pub stranded: bool,
}

/// Where a ledger's regions lie.
pub(crate) fn ranges(ledger: &Snapshot) -> Vec<Range<u64>> {
    ledger.regions.iter().map(|it| it.address..it.address.saturating_add(it.length)).collect()
}

impl Registered {
    /// Adds one process, before [`Self::finish`].
    pub(crate) fn add(&mut self, pid: u32, kernel: &KernelView, ledger: Option<&Snapshot>) {
        let single = |source, owner: &str, length| Region {
            pid,
            source,
            owner: printable(owner),
            length,
            count: 1,
            age_seconds: None,
            stranded: false,
        };
        let of_ledger = |it: &RegionEntry| {
            let holders = [it.holders.pool, it.holders.lease, it.holders.operation];
            let stranded = holders == [0; 3] && it.age_seconds > STRANDED_AFTER_SECONDS;
            Region {
                age_seconds: Some(it.age_seconds),
                stranded,
                ..single("ledger", &it.owner, it.length)
            }
        };
        let of_kernel = |it: &KernelRegion| single("kernel", &it.device, it.length);
        let regions: Vec<_> = match ledger {
            Some(ledger) => ledger.regions.iter().map(of_ledger).collect(),
            None => kernel.regions.iter().flatten().map(of_kernel).collect(),
        };
        let pinned = kernel.pinned_bytes.unwrap_or(0);
        let listed = regions.iter().map(|it| it.length).reduce(u64::saturating_add);
        self.bytes = self.bytes.saturating_add(listed.unwrap_or(pinned));
        self.pinned_bytes += pinned;
        self.ledgers += usize::from(ledger.is_some());
        if let Some(bytes) = ledger.and_then(|ledger| kernel.unexplained_bytes(ledger)) {
            self.pinned_beyond_ledgers_bytes =
                Some(self.pinned_beyond_ledgers_bytes.unwrap_or(0).saturating_add(bytes));
        }
        self.regions.extend(regions);
    }

    /// Rises with a leak whether a ledger knows of it or not.
    pub(crate) fn level(&self) -> u64 {
        self.bytes.max(self.pinned_bytes)
    }

    pub(crate) fn finish(&mut self) {
        self.region_count = self.regions.len();
        let stranded = self.regions.iter().filter(|it| it.stranded);
        self.stranded_bytes = stranded.fold(0, |sum, it| sum.saturating_add(it.length));
        // The sort is stable, and a ledger lists its oldest first.
        self.regions.sort_by(|a, b| a.likeness().cmp(&b.likeness()));
        self.regions.dedup_by(|next, first| {
            let is_alike = next.likeness() == first.likeness();
            first.count += usize::from(is_alike);
            is_alike
        });
        self.regions.sort_by_key(|it| Reverse((it.stranded, it.bytes())));
        self.regions.truncate(REGIONS_MAX);
        self.regions.shrink_to_fit();
    }
}

impl Region {
    fn likeness(&self) -> (u32, &str, u64, bool) {
        (self.pid, &self.owner, self.length, self.stranded)
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.length.saturating_mul(self.count as u64)
    }
}
