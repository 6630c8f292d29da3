//! Compares a ledger with the kernel's figures.

use crate::{KernelView, Snapshot};

impl KernelView {
    /// What is pinned beyond the ledger's [regions](Snapshot::expected_pinned_bytes): a library's
    /// own buffers and queues, or a leak. `None` where there is no RDMA device to pin for.
    pub fn unexplained_bytes(&self, ledger: &Snapshot) -> Option<i64> {
        self.regions.as_ref()?;
        self.pinned_bytes?.checked_signed_diff(ledger.expected_pinned_bytes())
    }
}
