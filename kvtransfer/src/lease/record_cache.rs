//! A lender's cache of its readers' transfer records, which any holder of the ticket can fetch.
//!
//! The gateway gets a transfer's record from here if the engine's reply cannot carry it.

use std::collections::{BTreeMap, VecDeque};

use super::ticket::SecretId;

const KEPT_MAX: usize = 16_384;
const BYTES_MAX: usize = 256;

#[derive(Default)]
pub(super) struct RecordCache {
    by_lease: BTreeMap<SecretId, String>,
    oldest_first: VecDeque<SecretId>,
}

impl RecordCache {
    /// Stores the record, unless it is too long or the lease already has one.
    pub(super) fn add(&mut self, lease: SecretId, record: String) {
        if record.len() > BYTES_MAX || self.by_lease.contains_key(&lease) {
            return;
        }
        if self.oldest_first.len() == KEPT_MAX
            && let Some(oldest) = self.oldest_first.pop_front()
        {
            self.by_lease.remove(&oldest);
        }
        self.by_lease.insert(lease, record);
        self.oldest_first.push_back(lease);
    }

    /// Of a lease with several readers, the record with the worst outcome, and the bytes of all.
    pub(super) fn get(&self, lease: SecretId) -> Option<String> {
        let records = self.by_lease.range(lease.with_shares()).map(|(_, record)| record);
        let worst = records.clone().max_by_key(|record| match value(record, "outcome=") {
            Some("ok") => 0,
            Some("cancelled") => 1,
            _ => 2,
        })?;
        let sizes = records.filter_map(|record| value(record, "bytes=")?.parse().ok());
        let total = sizes.fold(0, u64::saturating_add);
        let own = value(worst, "bytes=").unwrap_or_default();
        Some(worst.replacen(&format!(" bytes={own}"), &format!(" bytes={total}"), 1))
    }
}

fn value<'a>(record: &'a str, key: &str) -> Option<&'a str> {
    record.split(' ').find_map(|word| word.strip_prefix(key))
}
