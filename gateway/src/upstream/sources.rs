//! Where a decode worker got the KV of its recent prompts from.
//!
//! Those blocks are cached under their source's salt. A later turn that skips prefill because decode
//! has them finds them only with that salt.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
};

use kvgate_protocol::dialect::KvSource;

use super::{counter::Epoch, worker::Worker};

/// Between this many prompts and twice as many are remembered, which is more than a GPU holds.
const PROMPTS_MIN: usize = 8192;

#[derive(Clone)]
pub(crate) struct CachedFrom {
    pub(crate) prefill: Weak<Worker>,
    pub(crate) epoch: Arc<Epoch>,
    pub(crate) source: KvSource,
}

/// By the hash of a prompt's longest prefix.
#[derive(Default)]
pub(crate) struct Sources {
    recent: HashMap<u64, CachedFrom>,
    older: HashMap<u64, CachedFrom>,
}

impl Sources {
    pub(crate) fn insert(&mut self, prefix: u64, from: CachedFrom) {
        if self.recent.len() >= PROMPTS_MIN {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(prefix, from);
    }

    pub(crate) fn get(&self, prefix: u64) -> Option<&CachedFrom> {
        self.recent.get(&prefix).or_else(|| self.older.get(&prefix))
    }
}
