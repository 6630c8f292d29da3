//! Sorts the workers by their base model.

use std::collections::{HashMap, HashSet};

use crate::{
    ids::{ModelKey, WorkerId},
    worker::{Listing, Worker, Workers},
};

pub(super) type Members<'a> = Vec<(WorkerId, &'a Worker)>;

/// What to do with workers whose models are unknown. Decode and regular workers count as one role.
/// Some engines answer to any name, so a guess could give a client the wrong model's answer.
#[derive(Clone, Copy)]
enum Unlisted {
    /// Nothing suggests that the fleet has several models.
    Admit,
    /// The other role's workers list their models, so those that have failed to will soon.
    AwaitFailed,
    /// Other workers of the role list their models.
    Exclude,
}

impl Unlisted {
    fn of(workers: &Workers, generates: bool) -> Self {
        let of_role = || workers.values().filter(|worker| worker.role.generates() == generates);
        if of_role().any(|worker| !worker.models.is_empty()) {
            Self::Exclude
        } else if of_role().count() > 1 && workers.values().any(|worker| !worker.models.is_empty())
        {
            Self::AwaitFailed
        } else {
            Self::Admit
        }
    }

    fn admits(self, worker: &Worker) -> bool {
        match self {
            Self::Admit => true,
            Self::AwaitFailed => worker.listing != Listing::Failed,
            Self::Exclude => !worker.models.is_empty(),
        }
    }
}

/// The workers of each base model, in the order in which they joined.
pub(super) fn by_model(workers: &Workers) -> Vec<(Option<ModelKey>, Members<'_>)> {
    let unlisted = [false, true].map(|generates| Unlisted::of(workers, generates));
    let is_placed = |worker: &Worker| unlisted[usize::from(worker.role.generates())].admits(worker);
    let mut all: Members<'_> = workers.iter().filter(|(_, worker)| is_placed(worker)).collect();
    all.sort_unstable_by_key(|(_, worker)| worker.serial);
    let names = BaseNames::of(workers);
    let has_several_models = |generates: bool| {
        let of_role = workers.values().filter(|worker| worker.role.generates() == generates);
        of_role.filter_map(|worker| names.model_of(worker)).collect::<HashSet<_>>().len() > 1
    };
    // Prefill and decode may know their one model by different names, such as by two paths.
    if !has_several_models(false) && !has_several_models(true) {
        return vec![(None, all)];
    }
    let mut pools = Vec::new();
    let mut index_of = HashMap::new();
    for (id, worker) in all {
        let Some(model) = names.model_of(worker) else { continue };
        let index = *index_of.entry(model).or_insert_with(|| {
            pools.push((Some(model), Vec::new()));
            pools.len() - 1
        });
        pools[index].1.push((id, worker));
    }
    pools
}

/// An engine can serve its model under several names. Names that any worker lists together stand
/// for one model, and each leads here to a smaller one, up to the smallest.
struct BaseNames(HashMap<ModelKey, ModelKey>);

impl BaseNames {
    fn of(workers: &Workers) -> Self {
        let mut names = Self(HashMap::new());
        for worker in workers.values() {
            let roots: Vec<_> = worker.base_names().map(|name| names.root(name)).collect();
            let Some(&smallest) = roots.iter().min() else { continue };
            let others = roots.into_iter().filter(|&root| root != smallest);
            names.0.extend(others.map(|root| (root, smallest)));
        }
        names
    }

    fn root(&self, mut name: ModelKey) -> ModelKey {
        while let Some(&smaller) = self.0.get(&name) {
            name = smaller;
        }
        name
    }

    fn model_of(&self, worker: &Worker) -> Option<ModelKey> {
        worker.base_names().next().map(|name| self.root(name))
    }
}
