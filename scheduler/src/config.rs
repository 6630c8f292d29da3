//! The scheduler's settings. The defaults are those of `kvgate serve`.

use std::time::Duration;

use crate::{
    ids::{ModelKey, Role},
    policy::PolicyKind,
};

/// The scheduler's settings. All of them may change while it runs.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Config {
    /// The bounds on work.
    pub limits: Limits,
    /// How workers are chosen.
    pub routing: Routing,
    /// The data-parallel ranks of a worker that does not report its own number.
    pub ranks: u32,
    /// How long an open breaker waits before it lets one request try.
    pub cool_down: Duration,
    /// The models whose demand is counted before any worker has listed them.
    pub expected_models: Vec<ModelKey>,
    /// Whether requests wait in the queue while their engines say that they are full.
    pub waits_for_full_engines: bool,
}

impl Default for Config {
    fn default() -> Self {
        Self {
            limits: Limits::default(),
            routing: Routing::default(),
            ranks: 1,
            cool_down: Duration::from_secs(5),
            expected_models: Vec::new(),
            waits_for_full_engines: false,
        }
    }
}

/// The bounds on work.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Limits {
    /// The most requests that are assigned to workers at once.
    pub requests: usize,
    /// The most requests that wait in the queue.
    pub queue: usize,
    /// The limit on each of a request's waits in the queue.
    pub queue_timeout: Duration,
    /// The bodies of all requests whose answer has not begun, in bytes.
    pub buffered_bytes: usize,
    /// The requests that one decode or regular worker is given at once.
    pub decode_slots: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            requests: 32_768,
            queue: 1024,
            queue_timeout: Duration::from_secs(60),
            buffered_bytes: 1 << 30,
            decode_slots: 4096,
        }
    }
}

/// How workers are chosen.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Routing {
    /// The policy for prefill workers.
    pub prefill: PolicyKind,
    /// The policy for decode workers.
    pub decode: PolicyKind,
    /// The policy for regular workers.
    pub regular: PolicyKind,
    /// The memory that each role may spend on remembering prompts.
    pub index_bytes: usize,
    /// Prefill is skipped if decode lacks fewer of the prompt's tokens than this.
    pub prefill_min_tokens: u64,
    /// Whether decode serves alone while no prefill worker is available.
    pub decode_without_prefill: bool,
    /// If latency targets are set, a request starts only on a worker whose running requests would
    /// still meet them. A decode worker also computes a prompt itself when the targets allow that.
    pub targets: Targets,
}

/// The latencies that requests should have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Targets {
    /// The time to the first token.
    pub ttft: Option<Duration>,
    /// The time per output token, after the first.
    pub tpot: Option<Duration>,
}

impl Targets {
    /// Whether either target is set.
    pub fn are_set(self) -> bool {
        self != Self::default()
    }
}

impl Routing {
    /// The policy for workers of this role.
    pub fn policy(&self, role: Role) -> PolicyKind {
        self.policies()[role as usize]
    }

    /// Whether routing for this role uses the load that the engines report.
    pub fn heeds_engine_load(&self, role: Role) -> bool {
        self.policy(role).reads_prompt() || self.targets.are_set()
    }

    /// The policies of all roles, in the order of [`Role::ALL`].
    pub fn policies(&self) -> [PolicyKind; 3] {
        [self.prefill, self.decode, self.regular]
    }
}

impl Default for Routing {
    fn default() -> Self {
        Self {
            prefill: PolicyKind::CacheAware,
            decode: PolicyKind::CacheAware,
            regular: PolicyKind::CacheAware,
            index_bytes: 64 << 20,
            prefill_min_tokens: 0,
            decode_without_prefill: false,
            targets: Targets::default(),
        }
    }
}
