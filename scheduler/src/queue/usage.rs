//! The tokens that each tenant of one class has been served while requests waited.
//!
//! This is the Virtual Token Counter of "Fairness in Serving Large Language Models" (OSDI 2024).

use std::collections::{BTreeMap, BTreeSet};

use crate::tenant::TenantKey;

/// Past this many tenants, those that have been served the least are forgotten.
const TENANTS_MAX: usize = 1 << 14;

#[derive(Default)]
pub(super) struct Usage {
    served: BTreeMap<TenantKey, u64>,
    ranking: BTreeSet<(u64, TenantKey)>,
    /// Every tenant counts as served at least this much, so that an idle tenant earns no credit.
    floor: u64,
}

impl Usage {
    pub(super) fn of(&self, tenant: TenantKey) -> u64 {
        self.served.get(&tenant).map_or(self.floor, |&served| served.max(self.floor))
    }

    pub(super) fn raise_floor(&mut self, by: u64, at_least_to: u64) {
        self.floor = self.floor.saturating_add(by).max(at_least_to);
    }

    pub(super) fn set(&mut self, tenant: TenantKey, served: u64) {
        if let Some(before) = self.served.insert(tenant, served) {
            self.ranking.remove(&(before, tenant));
        }
        self.ranking.insert((served, tenant));
        if self.served.len() > TENANTS_MAX
            && let Some((_, least_served)) = self.ranking.pop_first()
        {
            self.served.remove(&least_served);
        }
    }
}
