//! Where a decode worker got the KV of its recent prompts from.
//!
//! Those blocks are cached under their source's salt. A later turn that skips prefill because decode
//! has them finds them only with that salt.

use std::collections::HashMap;

/// Between this many prompts and twice as many are remembered, which is more than a GPU holds.
const PROMPTS_MIN: usize = 8192;

/// By the hash of a prompt's longest prefix.
pub(crate) struct Sources<T> {
    recent: HashMap<u64, T>,
    older: HashMap<u64, T>,
}

impl<T> Sources<T> {
    pub(super) fn new() -> Self {
        Self { recent: HashMap::new(), older: HashMap::new() }
    }

    pub(crate) fn insert(&mut self, prefix: u64, from: T) {
        if self.recent.len() >= PROMPTS_MIN {
            self.older = std::mem::take(&mut self.recent);
        }
        self.recent.insert(prefix, from);
    }

    pub(crate) fn get(&self, prefix: u64) -> Option<&T> {
        self.recent.get(&prefix).or_else(|| self.older.get(&prefix))
    }
}
