//! The models that the fleet has served or is expected to, including those with no worker left.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{
    ids::{ModelKey, Role, Time},
    worker::Model,
};

const MODELS_MAX: usize = 256;
const NAMES_MAX: usize = 4096;

#[derive(Clone, Copy, Default)]
pub(crate) struct KnownModel {
    /// By role, whether it has had such a worker.
    pub(crate) roles: [bool; 3],
    pub(crate) last_request: Option<Time>,
}

#[derive(Default)]
pub(crate) struct Catalog {
    /// By the first name that its workers list. `None` stands for workers that list nothing.
    pub(crate) models: BTreeMap<Option<ModelKey>, KnownModel>,
    first_name_of: FxHashMap<ModelKey, ModelKey>,
    /// The first name of each adapter's model.
    base_of: FxHashMap<ModelKey, ModelKey>,
}

impl Catalog {
    pub(crate) fn add(&mut self, model: Option<ModelKey>, role: Option<Role>) {
        if self.models.len() < MODELS_MAX || self.models.contains_key(&model) {
            let known = self.models.entry(model).or_default();
            role.inspect(|&role| known.roles[role as usize] = true);
        }
    }

    pub(crate) fn add_name(&mut self, listed: Model, first_name: ModelKey) {
        let names = if listed.is_adapter { &mut self.base_of } else { &mut self.first_name_of };
        if names.len() < NAMES_MAX || names.contains_key(&listed.name) {
            names.insert(listed.name, first_name);
        }
    }

    pub(crate) fn base_of(&self, adapter: ModelKey) -> Option<ModelKey> {
        self.base_of.get(&adapter).copied()
    }

    pub(crate) fn model_named(&self, name: ModelKey) -> Option<ModelKey> {
        self.first_name_of.get(&name).copied()
    }

    pub(crate) fn on_request(&mut self, model: Option<ModelKey>, now: Time) {
        if let Some(known) = self.models.get_mut(&model) {
            known.last_request = Some(now);
        }
    }
}
