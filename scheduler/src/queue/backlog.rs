//! Chooses the request to shed. Within the lowest class, it takes the client key with the most
//! requests, then that key's tenant with the most, and then that tenant's newest request.

use std::collections::BTreeSet;

use crate::{
    ids::RequestId,
    tally::Tally,
    tenant::{Class, Sender, TenantKey},
};

/// Requests that may be shed.
#[derive(Default)]
pub(super) struct Backlog {
    requests: BTreeSet<(Class, TenantKey, RequestId)>,
    keys: Tally<Class>,
    tenants: Tally<(Class, u64)>,
    pub(super) by_class: [usize; 3],
}

impl Backlog {
    pub(super) fn set(&mut self, id: RequestId, Sender { tenant, class }: Sender, is_in: bool) {
        let change = match is_in {
            true => isize::from(self.requests.insert((class, tenant, id))),
            false => -isize::from(self.requests.remove(&(class, tenant, id))),
        };
        self.keys.add(class, tenant.key, change);
        self.tenants.add((class, tenant.key), tenant.name, change);
        self.by_class[class as usize] = self.by_class[class as usize].saturating_add_signed(change);
    }

    /// On a tie, `newcomer` loses, so that equally large tenants do not keep shedding each other's
    /// requests.
    pub(super) fn victim(&self, newcomer: TenantKey) -> Option<RequestId> {
        let &(class, ..) = self.requests.last()?;
        let key = self.keys.largest(class, newcomer.key)?;
        let name = self.tenants.largest((class, key), newcomer.name)?;
        let newest = (class, TenantKey { key, name }, RequestId::MAX);
        self.requests.range(..=newest).next_back().map(|&(.., id)| id)
    }
}
