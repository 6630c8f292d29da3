//! Keeps the fleet in step with its sources. A worker that none names any more drains, and then goes.

use std::{
    collections::{BTreeMap, HashSet},
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use kvgate_protocol::Leg;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::AbortOnDropHandle;

use super::{Count, Worker, monitor::Monitor};
use crate::{Gateway, discovery::Member};

pub(crate) const WORKERS_MAX: usize = 8192;
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

pub(crate) struct Roll {
    state: Mutex<State>,
    /// Monitors run here, and not on the thread of a request that added a worker.
    runtime: Handle,
}

#[derive(Default)]
struct State {
    by_source: BTreeMap<String, Vec<Member>>,
    /// In the order of joining, each with its monitor.
    workers: Vec<(Arc<Worker>, AbortOnDropHandle<()>)>,
}

impl Roll {
    pub(crate) fn new() -> Self {
        Self { state: Mutex::default(), runtime: Handle::current() }
    }
}

impl State {
    /// Each server once, as the first source has it.
    fn named(&self) -> Vec<Member> {
        let mut seen = HashSet::new();
        let all = self.by_source.values().flatten();
        let named: Vec<_> = all.filter(|it| seen.insert((it.role, &it.url))).collect();
        if named.len() > WORKERS_MAX {
            tracing::warn!("{} workers are named, and only {WORKERS_MAX} are used", named.len());
        }
        named.into_iter().take(WORKERS_MAX).cloned().collect()
    }

    fn all(&self) -> Vec<Arc<Worker>> {
        self.workers.iter().map(|(worker, _)| Arc::clone(worker)).collect()
    }

    /// The roles in which a newcomer awaits its first check, so that those who leave stand in.
    fn awaited(&self) -> HashSet<Leg> {
        let unchecked = self.workers.iter().filter(|(it, _)| !it.checked.is_cancelled());
        unchecked.map(|(worker, _)| worker.role).collect()
    }
}

impl Gateway {
    pub(crate) fn set_members(&self, source: &str, members: Vec<Member>) {
        self.edit_members(source, |known| *known = members);
    }

    /// Changes what one source names.
    pub(crate) fn edit_members<T>(
        &self,
        source: &str,
        edit: impl FnOnce(&mut Vec<Member>) -> T,
    ) -> T {
        let mut state = self.0.roll.state.lock();
        let members = state.by_source.entry(source.to_owned()).or_default();
        let before = members.clone();
        let outcome = edit(members);
        if *members != before {
            self.follow(&mut state);
        }
        outcome
    }

    fn follow(&self, state: &mut State) {
        let (shared, named, present) = (self.current(), state.named(), state.all());
        let known: HashSet<_> = present.iter().map(|worker| &worker.member).collect();
        for member in named.iter().filter(|member| !known.contains(member)) {
            let worker = Arc::new(Worker::new(member.clone(), &shared.config));
            let monitor = self.0.roll.runtime.spawn(Monitor::new(self, &worker).run());
            state.workers.push((worker, AbortOnDropHandle::new(monitor)));
        }
        shared.fleet.set_workers(&state.all());

        let (named, awaited) = (HashSet::<_>::from_iter(&named), state.awaited());
        // Those who come back are marked first, so that there is no moment without any.
        let (staying, leaving): (Vec<_>, _) =
            present.iter().partition(|it| named.contains(&it.member));
        staying.iter().for_each(|worker| worker.leaving.store(false, Relaxed));
        for worker in leaving {
            if !worker.leaving.load(Relaxed) {
                worker.stands_in.store(awaited.contains(&worker.role), Relaxed);
                worker.leaving.store(true, Relaxed);
                tracing::info!(worker = %worker.url, "a {} worker leaves", worker.role.name());
            }
        }
    }

    /// Closes idle connections, and forgets the workers that have left and are drained.
    pub(crate) async fn keep_roll(self) {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            let mut state = self.0.roll.state.lock();
            state.workers.iter().for_each(|(worker, _)| worker.client.close_idle());
            if state.workers.iter().any(|(worker, _)| worker.leaving.load(Relaxed)) {
                self.sweep(&mut state);
            }
        }
    }

    fn sweep(&self, state: &mut State) {
        let awaited = state.awaited();
        let gone = state.workers.extract_if(.., |(worker, _)| {
            let stands_in = awaited.contains(&worker.role);
            let stood_in = worker.stands_in.fetch_and(stands_in, Relaxed);
            let is_idle = worker.count(Count::Load) + worker.count(Count::Leases) == 0;
            worker.leaving.load(Relaxed) && is_idle && !stood_in
        });
        if gone.count() > 0 {
            let workers = state.all();
            let keys: HashSet<_> = workers.iter().map(|worker| worker.key).collect();
            workers.iter().for_each(|worker| worker.pairs.lock().retain(|key| keys.contains(&key)));
            self.current().fleet.set_workers(&workers);
        }
    }
}
