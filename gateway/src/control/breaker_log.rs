//! Logs each worker and each pair that the scheduler begins to avoid, and when it uses them again.

use std::{collections::HashMap, sync::Arc};

use kvgate_scheduler::{PairProblem, WorkerId};

use crate::{dispatch::Dispatcher, upstream::Worker};

/// A worker, and for a pair, its prefill worker.
type Subject = (WorkerId, Option<WorkerId>);

/// Compares each state with the last, since a breaker can close with no event, as time passes.
#[derive(Default)]
pub(super) struct BreakerLog {
    open: HashMap<Subject, PairProblem>,
}

impl BreakerLog {
    pub(super) fn update(
        &mut self,
        workers: &HashMap<WorkerId, Arc<Worker>>,
        dispatcher: &Dispatcher,
    ) {
        let mut open = HashMap::new();
        for &id in workers.keys() {
            let Some(status) = dispatcher.with_fleet(|fleet, now| fleet.status(id, now)) else {
                continue;
            };
            open.extend(status.is_breaker_open.then_some(((id, None), PairProblem::Failing)));
            open.extend(status.avoided.iter().map(|&(prefill, why)| ((id, Some(prefill)), why)));
        }
        let url = |id| workers.get(&id).map(|worker| &worker.url);
        let opened = open.iter().filter(|&(subject, why)| self.open.get(subject) != Some(why));
        for (&(id, prefill), why) in opened {
            match (url(id), prefill.map(url)) {
                (Some(worker), None) => tracing::warn!(
                    %worker,
                    "a worker's breaker has opened: its requests keep failing, or get no output"
                ),
                (Some(decode), Some(Some(prefill))) => {
                    tracing::warn!(%prefill, %decode, why = %why.name(), "a pair's breaker has opened");
                }
                _ => {}
            }
        }
        for &(id, prefill) in self.open.keys().filter(|subject| !open.contains_key(subject)) {
            match (url(id), prefill.map(url)) {
                (Some(worker), None) => tracing::info!(%worker, "a worker's breaker has closed"),
                (Some(decode), Some(Some(prefill))) => {
                    tracing::info!(%prefill, %decode, "a pair's breaker has closed");
                }
                _ => {}
            }
        }
        self.open = open;
    }
}
