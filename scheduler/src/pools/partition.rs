//! Sorts the workers by their base model. Only a name in common shows that two serve one model.

use std::collections::{HashMap, HashSet};

use crate::{
    ids::{ModelKey, WorkerId},
    worker::{Listing, Worker, Workers},
};

#[derive(Clone, Copy)]
pub(super) struct Member<'a> {
    pub(super) id: WorkerId,
    pub(super) worker: &'a Worker,
    /// Two different models may share an alias, such as `default`. Their workers then share the
    /// alias's requests, but have different variants and are never paired.
    pub(super) variant: Option<ModelKey>,
}

/// The workers of each base model, in the order in which they joined. There is at least one model.
pub(super) fn by_model(workers: &Workers) -> Vec<(Option<ModelKey>, Vec<Member<'_>>)> {
    let first_names: HashSet<_> =
        workers.values().filter_map(|worker| worker.base_names().next()).collect();
    let models = Synonyms::of(workers, |_| true);
    let variants = Synonyms::of(workers, |name| first_names.contains(name));
    let all_variants: HashSet<_> = first_names.iter().map(|&name| variants.root(name)).collect();
    let has_lists = [false, true].map(|generates| {
        let mut of_role = workers.values().filter(|worker| worker.role.generates() == generates);
        of_role.any(|worker| !worker.models.is_empty())
    });
    // Some engines answer to any name, so a wrong guess could give a client another model's answer.
    // A worker that lists no models is placed only if nothing suggests that the fleet has two
    // models.
    let may_be_guessed = |worker: &Worker| {
        matches!(worker.listing, Listing::NotAsked | Listing::Answered)
            && all_variants.len() <= 1
            && !has_lists[usize::from(worker.role.generates())]
    };
    let member = |(id, worker)| {
        let variant = match variants.root_of(worker) {
            None if may_be_guessed(worker) => all_variants.iter().next().copied(),
            listed => Some(listed?),
        };
        Some(Member { id, worker, variant })
    };
    let mut members: Vec<_> = workers.iter().filter_map(member).collect();
    members.sort_unstable_by_key(|member| member.worker.serial);
    if all_variants.len() <= 1 {
        return vec![(None, members)];
    }
    let mut groups = Vec::new();
    let mut index_of = HashMap::new();
    for member in members {
        let model = models.root_of(member.worker);
        let index = *index_of.entry(model).or_insert_with(|| {
            groups.push((model, Vec::new()));
            groups.len() - 1
        });
        groups[index].1.push(member);
    }
    groups
}

/// A union-find over model names: names that any worker lists together belong to one model. Each
/// name maps to a smaller name of the same model, and the smallest is the root.
struct Synonyms(HashMap<ModelKey, ModelKey>);

impl Synonyms {
    fn of(workers: &Workers, counts: impl Fn(&ModelKey) -> bool) -> Self {
        let mut names = Self(HashMap::new());
        for worker in workers.values() {
            let roots: Vec<_> =
                worker.base_names().filter(&counts).map(|name| names.root(name)).collect();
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

    fn root_of(&self, worker: &Worker) -> Option<ModelKey> {
        worker.base_names().next().map(|name| self.root(name))
    }
}
