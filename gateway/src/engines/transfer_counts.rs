//! What stock engines count of their KV transfers.

use std::ops::AddAssign;

use kvgate_protocol::prometheus::Scrape;
use kvgate_scheduler::Role;

use super::engine::Counter;

/// Sums over transfers. Each tensor-parallel rank makes a transfer of its own.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct TransferCounts {
    /// The transfers that worked.
    pub ok: u64,
    /// Those that failed.
    pub failed: u64,
    /// The size of those that worked.
    pub bytes: u64,
    /// The time of those that worked.
    pub seconds: f64,
}

impl TransferCounts {
    /// What has been added since `earlier`. After a restart, that is all that they hold.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        let added = || {
            Some(Self {
                ok: self.ok.checked_sub(earlier.ok)?,
                failed: self.failed.checked_sub(earlier.failed)?,
                bytes: self.bytes.checked_sub(earlier.bytes)?,
                seconds: (self.seconds - earlier.seconds).max(0.0),
            })
        };
        added().unwrap_or(self)
    }

    /// Whether there was no transfer at all.
    pub fn is_empty(self) -> bool {
        self.ok == 0 && self.failed == 0
    }
}

impl AddAssign for TransferCounts {
    fn add_assign(&mut self, other: Self) {
        self.ok = self.ok.saturating_add(other.ok);
        self.failed = self.failed.saturating_add(other.failed);
        self.bytes = self.bytes.saturating_add(other.bytes);
        self.seconds += other.seconds;
    }
}

/// One reading of an engine's counters.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct EngineCounts {
    /// `None` if its connector publishes none.
    pub transfers: Option<TransferCounts>,
    /// The prompt tokens whose KV has come from another engine, if it counts those.
    pub received_tokens: Option<u64>,
    /// The requests that it has served, from whichever client.
    pub requests: u64,
}

impl EngineCounts {
    /// What has been added since `earlier`.
    #[must_use]
    pub fn since(self, earlier: Self) -> Self {
        let added = |now: u64, earlier| now.checked_sub(earlier).unwrap_or(now);
        Self {
            transfers: self.transfers.map(|now| now.since(earlier.transfers.unwrap_or_default())),
            received_tokens: self
                .received_tokens
                .map(|now| added(now, earlier.received_tokens.unwrap_or(0))),
            requests: added(self.requests, earlier.requests),
        }
    }
}

/// Where a dialect's transfers are counted.
pub(crate) struct TransferCounters {
    /// The worker that starts a transfer counts it.
    pub(crate) role: Role,
    /// The counter whose page has all that `read` needs.
    pub(crate) counter: Counter,
    /// `None` if the engine's metrics are off.
    pub(crate) read: fn(&Scrape) -> Option<EngineCounts>,
}

/// A counter's sum over all ranks. A value that no counter can have reads as 0.
pub(super) fn total(page: &Scrape, name: &str) -> f64 {
    page.sum(name).filter(|sum| sum.is_finite() && *sum > 0.0).unwrap_or(0.0)
}
