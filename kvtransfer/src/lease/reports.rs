//! Readers' records, which a lender keeps for whoever holds the ticket.
//!
//! A gateway learns of a transfer this way where the engine's reply has no place for it.

use std::collections::{HashMap, VecDeque};

use super::ticket::Token;

const KEPT_MAX: usize = 16_384;
const BYTES_MAX: usize = 256;

#[derive(Default)]
pub(super) struct Reports {
    by_lease: HashMap<Token, String>,
    oldest_first: VecDeque<Token>,
}

impl Reports {
    /// The first report of a lease stands.
    pub(super) fn add(&mut self, lease: Token, record: String) {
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

    pub(super) fn get(&self, lease: Token) -> Option<String> {
        self.by_lease.get(&lease).cloned()
    }
}
