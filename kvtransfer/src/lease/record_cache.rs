//! A lender's cache of its readers' transfer records, which any holder of the ticket can fetch.
//!
//! The gateway gets a transfer's record from here if the engine's reply cannot carry it.

use std::collections::{BTreeMap, VecDeque};

use super::{Record, ids::SecretId};

const KEPT_MAX: usize = 16_384;

#[derive(Default)]
pub(super) struct RecordCache {
    by_lease: BTreeMap<SecretId, Record>,
    oldest_first: VecDeque<SecretId>,
}

impl RecordCache {
    /// Stores the record, unless the lease already has one.
    pub(super) fn add(&mut self, lease: SecretId, record: Record) {
        if self.by_lease.contains_key(&lease) {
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

    /// A lease with several readers has the total of their records.
    pub(super) fn get(&self, lease: SecretId) -> Option<Record> {
        Record::total(self.by_lease.range(lease.with_shares()).map(|(_, record)| record))
    }
}
