//! The one queue. Whatever requests wait for, they get it in one order: by class, then retries, then
//! the tenant that has been served the fewest tokens, then by arrival.
//!
//! Requests that wait for the same thing form a line. If a line's head cannot go, neither can the
//! rest of the line. So the cost of an event grows with the number of lines, and not of requests.

mod backlog;
mod line;
mod usage;

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    time::Duration,
};

pub(crate) use self::line::Rank;
use self::{backlog::Backlog, line::Line, usage::Usage};
use crate::{
    budget::{Buffer, Upload},
    decision::Load,
    ids::{RequestId, Time, WorkerId},
    placement::Admission,
    pools::Scope,
    request::RoutingRequest,
    tenant::{Class, Sender, TenantKey},
};

/// What the requests in one line wait for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum LineKey {
    Bytes(Buffer),
    /// A decode or regular worker. `conditions` is a hash of all that narrows the scope.
    Workers {
        scope: Scope,
        conditions: u64,
        is_retry: bool,
    },
}

impl LineKey {
    pub(crate) fn of(scope: Scope, request: &RoutingRequest, admission: Option<Admission>) -> Self {
        let RoutingRequest { subset, revision, prefill, tried, is_retry, .. } = request;
        let hasher = BuildHasherDefault::<DefaultHasher>::default();
        let standing = admission.map(|admission| admission.standing);
        let conditions = hasher.hash_one((subset, revision, prefill, tried, standing));
        Self::Workers { scope, conditions, is_retry: *is_retry }
    }
}

pub(crate) enum Need {
    /// Room in the budget for `upload`, of which `charged` bytes are already counted.
    Bytes {
        buffer: Buffer,
        upload: Upload,
        charged: usize,
    },
    Workers(LineKey, RoutingRequest),
    /// A slot from its decode worker's shim. The request has had its turn, and does not count as
    /// queued.
    ShimSlot(RoutingRequest, Load),
}

pub(crate) struct Waiter {
    pub(crate) need: Need,
    pub(crate) sender: Sender,
    pub(crate) deadline: Time,
    /// The bytes of its body that a higher class may take by shedding it.
    pub(crate) held: usize,
}

impl Waiter {
    fn line(&self) -> Option<LineKey> {
        match self.need {
            Need::Bytes { buffer, .. } => Some(LineKey::Bytes(buffer)),
            Need::Workers(line, _) => Some(line),
            Need::ShimSlot(..) => None,
        }
    }

    /// Waits for a reply's bytes or for a shim's slot do not count as queued: those calls have
    /// their own timeouts.
    fn is_queued(&self) -> bool {
        matches!(self.need, Need::Bytes { buffer: Buffer::Body, .. } | Need::Workers(..))
    }

    fn is_retry(&self) -> bool {
        matches!(&self.need, Need::Workers(_, request) if request.is_retry)
    }
}

/// Groups the waiting uploads. Within a group, the upload with the fewest bytes left is the
/// likeliest to fit.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct UploadKind {
    pub(crate) buffer: Buffer,
    pub(crate) class: Class,
    pub(crate) has_begun: bool,
}

#[derive(Default)]
pub(crate) struct Queue {
    waiters: BTreeMap<RequestId, Waiter>,
    /// None of them is empty.
    lines: BTreeMap<LineKey, Line>,
    /// By class. It is reset whenever the queue is empty.
    usage: [Usage; 3],
    deadlines: BTreeSet<(Time, RequestId)>,
    /// The requests that count against the queue's limit. Retries do not: they have been let in.
    backlog: Backlog,
    /// Those of them that hold bytes, and how many bytes each class holds.
    holders: Backlog,
    held: [usize; 3],
    uploads: BTreeSet<(UploadKind, usize, RequestId)>,
    at_shims: BTreeSet<(WorkerId, Class, RequestId)>,
}

fn set<T: Ord>(set: &mut BTreeSet<T>, value: T, is_in: bool) {
    _ = if is_in { set.insert(value) } else { set.remove(&value) };
}

impl Queue {
    pub(crate) fn len(&self) -> usize {
        self.deadlines.len()
    }

    /// Without retries.
    pub(crate) fn len_by_class(&self) -> [usize; 3] {
        self.backlog.by_class
    }

    pub(crate) fn get(&self, id: RequestId) -> Option<&Waiter> {
        self.waiters.get(&id)
    }

    pub(crate) fn insert(&mut self, id: RequestId, waiter: Waiter) {
        if let Some(line) = waiter.line() {
            let Sender { tenant, class } = waiter.sender;
            let served = (!waiter.is_retry()).then(|| self.usage[class as usize].of(tenant));
            self.lines.entry(line).or_default().insert(id, waiter.sender, served);
        }
        self.index(id, &waiter, true);
        self.waiters.insert(id, waiter);
    }

    pub(crate) fn remove(&mut self, id: RequestId) -> Option<Waiter> {
        let waiter = self.waiters.remove(&id)?;
        self.index(id, &waiter, false);
        if let Some(key) = waiter.line() {
            let line = self.lines.get_mut(&key)?;
            line.remove(id, waiter.sender);
            if line.is_empty() {
                self.lines.remove(&key);
            }
        }
        if self.lines.is_empty() {
            self.usage = Default::default();
        }
        Some(waiter)
    }

    fn index(&mut self, id: RequestId, waiter: &Waiter, is_in: bool) {
        let class = waiter.sender.class;
        match &waiter.need {
            &Need::Bytes { buffer, upload, charged } => {
                let kind = UploadKind { buffer, class, has_begun: charged > 0 };
                set(&mut self.uploads, (kind, upload.expected.saturating_sub(charged), id), is_in);
            }
            Need::ShimSlot(_, load) => set(&mut self.at_shims, (load.worker, class, id), is_in),
            Need::Workers(..) => {}
        }
        if waiter.is_queued() {
            set(&mut self.deadlines, (waiter.deadline, id), is_in);
        }
        if waiter.is_queued() && !waiter.is_retry() {
            self.backlog.set(id, waiter.sender, is_in);
            self.holders.set(id, waiter.sender, is_in && waiter.held > 0);
            let held = &mut self.held[class as usize];
            *held = if is_in { *held + waiter.held } else { *held - waiter.held };
        }
    }

    /// Removes a request that has got what it waited for, and charges its tenant `tokens`.
    /// `is_rival` says whether another line's head was competing for the same resource.
    pub(crate) fn take_turn(
        &mut self,
        id: RequestId,
        tokens: u64,
        is_rival: impl Fn(&Need) -> bool,
        now: Time,
    ) -> Option<Waiter> {
        let waiter = self.waiters.get(&id)?;
        let (key, sender) = (waiter.line()?, waiter.sender);
        let place = self.lines.get(&key)?.place_of(id, sender)?;
        for (&other, line) in &mut self.lines {
            let head = line.head().and_then(|head| self.waiters.get(&head.id()));
            if other == key || head.is_some_and(|head| is_rival(&head.need)) {
                line.on_rivals_turn(sender, place);
            }
        }
        let line = self.lines.get_mut(&key)?;
        line.on_own_turn(sender, now);
        if let Some(served) = place.served {
            // When a tenant's last request leaves the line, raise the floor by its tokens divided
            // among the tenants. Otherwise a stream of new tenants would all go ahead of a tenant
            // that has had a turn.
            let share = line.tenants_if_last_of(sender).map_or(0, |tenants| tokens / tenants);
            self.charge(sender, |served| served.saturating_add(tokens));
            self.usage[sender.class as usize].raise_floor(share, served);
        }
        self.remove(id)
    }

    /// Changes the count of the tokens that a sender has been served.
    pub(crate) fn charge(&mut self, sender: Sender, change: impl FnOnce(u64) -> u64) {
        if self.lines.is_empty() {
            return;
        }
        let usage = &mut self.usage[sender.class as usize];
        usage.set(sender.tenant, change(usage.of(sender.tenant)));
        let served = usage.of(sender.tenant);
        self.lines.values_mut().for_each(|line| line.set_served(sender, served));
    }

    pub(crate) fn head(&self, line: LineKey) -> Option<Rank> {
        self.lines.get(&line)?.head()
    }

    pub(crate) fn lines_for_workers(&self) -> impl Iterator<Item = LineKey> {
        self.lines.keys().copied().filter(|line| matches!(line, LineKey::Workers { .. }))
    }

    /// The requests that wait for workers.
    pub(crate) fn requests(&self) -> impl Iterator<Item = (RequestId, LineKey, &RoutingRequest)> {
        self.waiters.iter().filter_map(|(&id, waiter)| match &waiter.need {
            Need::Workers(line, request) => Some((id, *line, request)),
            _ => None,
        })
    }

    /// The requests that wait for this worker's shim, by class and then by arrival.
    pub(crate) fn at_shim(&self, worker: WorkerId) -> impl DoubleEndedIterator<Item = RequestId> {
        let all =
            (worker, Class::Interactive, RequestId(0))..=(worker, Class::Bulk, RequestId::MAX);
        self.at_shims.range(all).map(|&(.., id)| id)
    }

    pub(crate) fn shortest_upload(&self, kind: UploadKind) -> Option<RequestId> {
        let all = (kind, 0, RequestId(0))..=(kind, usize::MAX, RequestId::MAX);
        self.uploads.range(all).next().map(|&(.., id)| id)
    }

    pub(crate) fn expected_wait(&self, line: LineKey, sender: Sender) -> Option<Duration> {
        self.lines.get(&line)?.expected_wait(sender)
    }

    /// The request to shed to make a place for `id`, which may be in the queue already. `None` if
    /// `id` itself should be refused.
    pub(crate) fn victim_for(&mut self, id: RequestId, sender: Sender) -> Option<RequestId> {
        self.backlog.set(id, sender, true);
        let victim = self.backlog.victim(sender.tenant);
        self.backlog.set(id, sender, self.waiters.contains_key(&id));
        victim.filter(|&victim| victim != id)
    }

    /// The next request to shed for its bytes, if the classes below `class` hold that many.
    pub(crate) fn victim_with_bytes(&self, class: Class, bytes: usize) -> Option<RequestId> {
        let held: usize = self.held[class as usize + 1..].iter().sum();
        self.holders.victim(TenantKey::default()).filter(|_| (1..=held).contains(&bytes))
    }

    pub(crate) fn shorten_deadlines(&mut self, latest: Time) {
        for (_, id) in self.deadlines.split_off(&(latest, RequestId(0))) {
            self.waiters.entry(id).and_modify(|waiter| waiter.deadline = latest);
            self.deadlines.insert((latest, id));
        }
    }

    pub(crate) fn first_expired(&self, now: Time) -> Option<RequestId> {
        self.deadlines.first().filter(|(deadline, _)| *deadline <= now).map(|&(_, request)| request)
    }
}
