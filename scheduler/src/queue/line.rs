//! The requests that wait for the same thing, in the queue's order.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use crate::{
    ids::{RequestId, Time},
    tenant::{Class, Sender, TenantKey},
};

/// A class that has been passed over this many times gets the next turn, so it never starves. A
/// tenant that has been passed over this many times keeps its place in this line, whatever it is
/// served in other lines.
const PASSED_OVER_MAX: u64 = 15;
/// The wait is estimated only after this many turns.
const TURNS_TO_ESTIMATE: u32 = 8;
/// The mean time between turns is a moving average over about this many turns.
const TURNS_AVERAGED: u32 = 64;

/// The queue's one order. The lowest goes first, whichever line it is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Rank {
    /// False once its class has been passed over too often.
    yields_to_higher_classes: bool,
    class: Class,
    place: Place,
}

/// The order within a class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Place {
    /// The tokens that its tenant has been served. `None` for a retry, which has had its turn and
    /// so goes first.
    pub(super) served: Option<u64>,
    pub(super) id: RequestId,
}

impl Rank {
    pub(crate) fn id(self) -> RequestId {
        self.place.id
    }

    /// The class that the request is served as: the highest, once its own has been passed over too
    /// often.
    pub(crate) fn class(self) -> Class {
        if self.yields_to_higher_classes { self.class } else { Class::Interactive }
    }
}

#[derive(Default)]
pub(super) struct Line {
    classes: [ClassLine; 3],
    turns: u32,
    last_turn: Option<Time>,
    mean_interval: Duration,
}

#[derive(Default)]
struct ClassLine {
    tenants: BTreeMap<TenantKey, TenantLine>,
    /// The place of each tenant's oldest request.
    order: BTreeSet<Place>,
    len: usize,
    passed_over: u64,
    /// Counts the turns of this class, in this line and in the lines that compete with it.
    turns: u64,
}

struct TenantLine {
    served: Option<u64>,
    waiting: BTreeSet<RequestId>,
    /// [`ClassLine::turns`] minus this is how many times other tenants have gone first.
    passed_over_since: u64,
}

impl Line {
    pub(super) fn is_empty(&self) -> bool {
        self.classes.iter().all(|class| class.len == 0)
    }

    pub(super) fn insert(&mut self, id: RequestId, sender: Sender, served: Option<u64>) {
        let class = &mut self.classes[sender.class as usize];
        let new = TenantLine { served, waiting: BTreeSet::new(), passed_over_since: class.turns };
        class.tenants.entry(sender.tenant).or_insert(new);
        class.len += 1;
        class.update(sender.tenant, |tenant| _ = tenant.waiting.insert(id));
    }

    pub(super) fn remove(&mut self, id: RequestId, sender: Sender) {
        let class = &mut self.classes[sender.class as usize];
        class.len -= 1;
        class.update(sender.tenant, |tenant| _ = tenant.waiting.remove(&id));
        if class.len == 0 {
            class.passed_over = 0;
        }
    }

    pub(super) fn head(&self) -> Option<Rank> {
        let heads = Class::ALL.into_iter().zip(&self.classes).filter_map(|(class, line)| {
            let yields_to_higher_classes = line.passed_over < PASSED_OVER_MAX;
            Some(Rank { yields_to_higher_classes, class, place: *line.order.first()? })
        });
        heads.min()
    }

    pub(super) fn place_of(&self, id: RequestId, sender: Sender) -> Option<Place> {
        let tenant = self.classes[sender.class as usize].tenants.get(&sender.tenant)?;
        Some(Place { served: tenant.served, id })
    }

    /// The number of tenants in the sender's class, or `None` unless the sender has exactly one
    /// request in this line.
    pub(super) fn tenants_if_last_of(&self, sender: Sender) -> Option<u64> {
        let tenants = &self.classes[sender.class as usize].tenants;
        (tenants.get(&sender.tenant)?.waiting.len() == 1).then_some(tenants.len() as u64)
    }

    pub(super) fn set_served(&mut self, sender: Sender, served: u64) {
        let class = &mut self.classes[sender.class as usize];
        let turns = class.turns;
        class.update(sender.tenant, |tenant| {
            if turns - tenant.passed_over_since < PASSED_OVER_MAX {
                tenant.served = tenant.served.and(Some(served));
            }
        });
    }

    /// A request at `place`, in this line or another, has taken something that this line waits for.
    pub(super) fn on_rivals_turn(&mut self, sender: Sender, place: Place) {
        let (up_to_own, lower) = self.classes.split_at_mut(sender.class as usize + 1);
        lower.iter_mut().filter(|class| class.len > 0).for_each(|class| class.passed_over += 1);
        let class = &mut up_to_own[sender.class as usize];
        // Reset the class's count only if the turn did not overtake this line's head. Otherwise
        // later requests, which more workers can serve, could use up all of the class's turns.
        if class.order.first() >= Some(&place) {
            class.passed_over = 0;
        }
        class.turns += 1;
        class.update(sender.tenant, |tenant| tenant.passed_over_since += 1);
    }

    /// Call it after [`Self::on_rivals_turn`], for the line that the request is in.
    pub(super) fn on_own_turn(&mut self, sender: Sender, now: Time) {
        let class = &mut self.classes[sender.class as usize];
        let turns = class.turns;
        class.passed_over = 0;
        class.update(sender.tenant, |tenant| tenant.passed_over_since = turns);
        if let Some(last) = self.last_turn.replace(now) {
            self.turns = (self.turns + 1).min(TURNS_AVERAGED);
            self.mean_interval =
                (self.mean_interval * (self.turns - 1) + now.saturating_sub(last)) / self.turns;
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
        let Some(tenant) = self.tenants.get_mut(&key) else { return };
        let place = |tenant: &TenantLine| {
            tenant.waiting.first().map(|&id| Place { served: tenant.served, id })
        };
        if let Some(before) = place(tenant) {
            self.order.remove(&before);
        }
        change(tenant);
        match place(tenant) {
            Some(after) => _ = self.order.insert(after),
            None => _ = self.tenants.remove(&key),
        }
    }
}
