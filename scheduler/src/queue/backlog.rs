//! Which request a full queue gives up for another.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    ids::RequestId,
    tenant::{Class, Sender, TenantKey},
};

/// The new requests that wait for workers, by class and tenant.
#[derive(Default)]
pub(super) struct Backlog {
    waiting: BTreeMap<(Class, TenantKey), BTreeSet<RequestId>>,
    /// The last entry is the lowest class's tenant with the most requests.
    by_size: BTreeSet<(Class, usize, TenantKey)>,
    by_class: [usize; 3],
}

impl Backlog {
    pub(super) fn by_class(&self) -> [usize; 3] {
        self.by_class
    }

    pub(super) fn set(
        &mut self,
        id: RequestId,
        Sender { tenant, class }: Sender,
        is_waiting: bool,
    ) {
        let requests = self.waiting.entry((class, tenant)).or_default();
        let before = requests.len();
        self.by_size.remove(&(class, before, tenant));
        if is_waiting {
            requests.insert(id)
        } else {
            requests.remove(&id)
        };
        self.by_class[class as usize] = self.by_class[class as usize] + requests.len() - before;
        match requests.len() {
            0 => drop(self.waiting.remove(&(class, tenant))),
            count => drop(self.by_size.insert((class, count, tenant))),
        }
    }

    /// The newest request of the lowest class's largest tenant, if `newcomer` has a better claim.
    pub(super) fn victim_for(&self, newcomer: Sender) -> Option<RequestId> {
        let &(class, count, tenant) = self.by_size.last()?;
        let own = self.waiting.get(&(newcomer.class, newcomer.tenant)).map_or(0, BTreeSet::len);
        let must_yield = class > newcomer.class || (class == newcomer.class && count > own + 1);
        self.waiting.get(&(class, tenant))?.last().copied().filter(|_| must_yield)
    }
}
