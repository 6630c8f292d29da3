//! The order among new requests that wait for the same workers.
//!
//! A higher class goes first. Within a class, the tenant that has been served the fewest tokens goes
//! next, and a tenant that was idle gets no credit for that time. This is the Virtual Token Counter
//! of "Fairness in Serving Large Language Models" (OSDI 2024).

use std::{
    collections::{BTreeSet, HashMap},
    time::Duration,
};

use crate::{
    ids::{RequestId, Time},
    tenant::{Class, Sender, TenantKey},
};

/// A class that has been passed over this often in a row gets the next turn, so it never starves.
const PASSED_OVER_MAX: u32 = 15;
/// Each turn counts for at least this many tokens, so that tiny requests are not free.
const TURN_TOKENS: u64 = 64;
/// The wait is estimated only after this many turns.
const TURNS_TO_ESTIMATE: u32 = 8;
/// The mean time between turns follows about this many of the last ones.
const TURNS_AVERAGED: u32 = 64;
/// Past this many tenants, those that have nothing queued are forgotten with what they owe.
const TENANTS_MAX: usize = 1 << 15;

#[derive(Default)]
pub(super) struct FairLine {
    classes: [ClassLine; 3],
    turns: u32,
    last_turn: Option<Time>,
    mean_interval: Duration,
}

#[derive(Default)]
struct ClassLine {
    tenants: HashMap<TenantKey, TenantLine>,
    /// The tenants that have requests queued, by their served tokens and their oldest request.
    order: BTreeSet<(u64, RequestId, TenantKey)>,
    /// What the last tenant had been served when its turn came. Newcomers start here.
    floor: u64,
    len: usize,
    passed_over: u32,
    purge_above: usize,
}

#[derive(Default)]
struct TenantLine {
    served: u64,
    waiting: BTreeSet<RequestId>,
}

impl FairLine {
    pub(super) fn is_empty(&self) -> bool {
        self.classes.iter().all(|class| class.len == 0)
    }

    pub(super) fn insert(&mut self, id: RequestId, sender: Sender) {
        let class = &mut self.classes[sender.class as usize];
        class.purge();
        let floor = class.floor;
        class.len += 1;
        class.update(sender.tenant, |tenant| {
            tenant.served = tenant.served.max(floor);
            tenant.waiting.insert(id);
        });
    }

    pub(super) fn remove(&mut self, id: RequestId, sender: Sender) {
        let class = &mut self.classes[sender.class as usize];
        class.len -= 1;
        class.update(sender.tenant, |tenant| _ = tenant.waiting.remove(&id));
        if class.len == 0 {
            class.passed_over = 0;
        }
    }

    /// The request whose turn it is, and the class that it counts as against other lines.
    pub(super) fn next(&self) -> Option<(Class, RequestId)> {
        let first = |class: &ClassLine| class.order.first().map(|&(_, id, _)| id);
        let mut starving = self.classes.iter().filter(|class| class.passed_over >= PASSED_OVER_MAX);
        let promoted = starving.find_map(first).map(|id| (Class::Interactive, id));
        promoted.or_else(|| {
            Class::ALL
                .into_iter()
                .find_map(|class| Some((class, first(&self.classes[class as usize])?)))
        })
    }

    /// A request of this sender, which is still in the line, has got its workers.
    pub(super) fn on_turn(&mut self, sender: Sender, prompt_tokens: u64, now: Time) {
        let (up_to_own, lower) = self.classes.split_at_mut(sender.class as usize + 1);
        lower.iter_mut().filter(|class| class.len > 0).for_each(|class| class.passed_over += 1);
        if let Some(class) = up_to_own.last_mut() {
            class.passed_over = 0;
            let served = class.tenants.get(&sender.tenant).map_or(0, |tenant| tenant.served);
            class.floor = class.floor.max(served);
        }
        self.charge(sender, TURN_TOKENS + prompt_tokens);
        if let Some(last) = self.last_turn.replace(now) {
            self.turns = (self.turns + 1).min(TURNS_AVERAGED);
            self.mean_interval =
                (self.mean_interval * (self.turns - 1) + now.saturating_sub(last)) / self.turns;
        }
    }

    pub(super) fn charge(&mut self, sender: Sender, tokens: u64) {
        let class = &mut self.classes[sender.class as usize];
        if class.tenants.contains_key(&sender.tenant) {
            class.update(sender.tenant, |tenant| {
                tenant.served = tenant.served.saturating_add(tokens)
            });
        }
    }

    /// How long a new request of this sender would wait, if the line keeps its pace.
    pub(super) fn expected_wait(&self, sender: Sender) -> Option<Duration> {
        let (higher, rest) = self.classes.split_at(sender.class as usize);
        let class = rest.first()?;
        let own = class.tenants.get(&sender.tenant).map_or(0, |tenant| tenant.waiting.len());
        let ahead = higher.iter().map(|class| class.len).sum::<usize>()
            + class.len.min(own * class.order.len());
        (self.turns >= TURNS_TO_ESTIMATE)
            .then(|| self.mean_interval.saturating_mul(ahead as u32 + 1))
    }
}

impl ClassLine {
    fn update(&mut self, key: TenantKey, change: impl FnOnce(&mut TenantLine)) {
        let tenant = self.tenants.entry(key).or_default();
        let place =
            |tenant: &TenantLine| tenant.waiting.first().map(|&id| (tenant.served, id, key));
        if let Some(before) = place(tenant) {
            self.order.remove(&before);
        }
        change(tenant);
        self.order.extend(place(tenant));
    }

    /// Forgets the idle tenants that would start at the floor anyway.
    fn purge(&mut self) {
        if self.tenants.len() > self.purge_above {
            let keeps_debts = self.tenants.len() < TENANTS_MAX;
            let floor = self.floor;
            self.tenants.retain(|_, tenant| {
                !tenant.waiting.is_empty() || (keeps_debts && tenant.served > floor)
            });
            self.purge_above = 2 * self.tenants.len() + 64;
        }
    }
}
