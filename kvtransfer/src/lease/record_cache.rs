//! A lender's cache of its readers' transfer records, which any holder of the ticket can fetch.
//!
//! The gateway gets a transfer's record from here if the engine's reply cannot carry it.

use std::collections::{HashMap, VecDeque};

use super::ticket::SecretId;

const KEPT_MAX: usize = 16_384;
const BYTES_MAX: usize = 256;

#[derive(Default)]
pub(super) struct RecordCache {
    by_lease: HashMap<SecretId, String>,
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

    pub(super) fn get(&self, lease: SecretId) -> Option<String> {
        self.by_lease.get(&lease).cloned()
    }
}
