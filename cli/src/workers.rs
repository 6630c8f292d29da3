//! The fields of a gateway's `GET /workers` that `top`, `doctor` and `chaos` read.

use serde::Deserialize;

#[derive(Deserialize)]
pub(crate) struct Workers {
    pub(crate) workers: Vec<Worker>,
}

#[derive(Deserialize)]
pub(crate) struct Worker {
    pub(crate) url: String,
    pub(crate) worker_type: String,
    pub(crate) revision: Option<String>,
    #[serde(default)]
    pub(crate) build: String,
    pub(crate) kv_connector: Option<String>,
    pub(crate) is_healthy: bool,
    pub(crate) problem: Option<String>,
    pub(crate) state: String,
    pub(crate) breaker_open: bool,
    #[serde(default)]
    pub(crate) recomputing: bool,
    pub(crate) load: u64,
    pub(crate) leases: u64,
    pub(crate) models: Vec<String>,
    pub(crate) pairs: Vec<AvoidedPair>,
    pub(crate) memory: Option<Memory>,
}

#[derive(Deserialize)]
pub(crate) struct AvoidedPair {
    pub(crate) prefill: String,
    pub(crate) why: String,
}

#[derive(Deserialize)]
pub(crate) struct Memory {
    pub(crate) verdict: String,
    pub(crate) held_bytes: u64,
    pub(crate) growth_bytes_per_min: f64,
    pub(crate) registered_bytes: u64,
    pub(crate) unaccounted_bytes: u64,
    pub(crate) seconds_left: Option<f64>,
}

impl Worker {
    pub(crate) fn is_prefill(&self) -> bool {
        self.worker_type == "prefill"
    }

    pub(crate) fn is_regular(&self) -> bool {
        self.worker_type == "regular"
    }
}
