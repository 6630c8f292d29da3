//! What a policy is given, and what it returns.

use rand::rngs::SmallRng;
use twox_hash::XxHash3_64;

use super::{prefix_index::PrefixIndex, residents::Residents};
use crate::{
    ids::{Role, WorkerId},
    prompt::Prompt,
    request::RoutingRequest,
};

/// What a prefill costs whatever its length, in tokens.
pub(crate) const PREFILL_OVERHEAD: u64 = 64;
/// One more sequence slows each decode step about as much as this many more tokens of KV would.
pub(crate) const DECODE_OVERHEAD: u64 = 2048;

/// What a policy picks: one data-parallel rank of a worker, with a cache and a queue of its own.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Target {
    pub(crate) worker: WorkerId,
    pub(crate) rank: u32,
    /// A hash that is the same in every replica.
    pub(crate) key: u64,
}

impl Target {
    pub(crate) fn new(worker: WorkerId, worker_key: u64, rank: u32) -> Self {
        let key = match rank {
            0 => worker_key,
            _ => XxHash3_64::oneshot_with_seed(worker_key, &rank.to_le_bytes()),
        };
        Self { worker, rank, key }
    }

    /// The target's key in the prefix index. It is never 0, which marks an empty slot there.
    pub(crate) fn tag(&self) -> u32 {
        self.key as u32 | 1
    }
}

/// A pool's targets of one role. A policy asks only about those that it considers, so a pick in a
/// large pool need not look at all of them.
#[derive(Clone, Copy)]
pub(crate) struct Candidates<'a> {
    pub(crate) targets: &'a [Target],
    /// Whether the target at this index may be picked.
    pub(crate) is_eligible: &'a dyn Fn(usize) -> bool,
    /// The sum of [`Pick::work`] over its open requests.
    pub(crate) load: &'a dyn Fn(usize) -> u64,
    /// The same with the requests of other replicas, as far as its engine has said.
    pub(crate) full_load: &'a dyn Fn(usize) -> u64,
    /// The size of its cache, if its engine has said.
    pub(crate) cache_tokens: &'a dyn Fn(usize) -> Option<u64>,
}

/// The request, and the state that the policies of all pools share.
pub(crate) struct Context<'a> {
    pub(crate) request: &'a RoutingRequest,
    pub(crate) index: &'a PrefixIndex,
    pub(crate) residents: &'a Residents,
    pub(crate) role: Role,
    pub(crate) rng: &'a mut SmallRng,
}

/// Why a policy picked a worker.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PickReason {
    /// It has the prompt's beginning.
    Cached,
    /// The conversation's or the session's hash names it.
    Home,
    /// The worker that would have had one of those reasons is too busy.
    Overflow,
    /// It has the least load.
    Lightest,
    /// It was its turn, or chance.
    Any,
}

impl PickReason {
    /// All of them.
    pub const ALL: [Self; 5] =
        [Self::Cached, Self::Home, Self::Overflow, Self::Lightest, Self::Any];

    /// The name in logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Cached => "cached",
            Self::Home => "home",
            Self::Overflow => "overflow",
            Self::Lightest => "lightest",
            Self::Any => "any",
        }
    }

    /// A pick for this reason, of a target that has none of the prompt.
    pub(super) fn pick(self, index: usize) -> Pick {
        Pick { index, cached: 0, reason: self }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Pick {
    /// An index into [`Candidates::targets`].
    pub(crate) index: usize,
    /// The prompt's tokens that the target is thought to have cached.
    pub(crate) cached: u64,
    pub(crate) reason: PickReason,
}

impl Pick {
    /// What the request adds to the target's load. For prefill that is the tokens to compute, and
    /// for decode one more sequence with its KV.
    pub(crate) fn work(self, role: Role, prompt: &Prompt) -> u64 {
        match role {
            Role::Prefill => PREFILL_OVERHEAD + prompt.tokens.saturating_sub(self.cached),
            Role::Decode | Role::Regular => decode_work(prompt),
        }
    }
}

/// The load of one sequence with its KV. Unlike prefill's, it does not depend on what is cached.
pub(crate) fn decode_work(prompt: &Prompt) -> u64 {
    DECODE_OVERHEAD + prompt.tokens
}

pub(crate) trait Policy: Send {
    /// An eligible target, if there is any.
    fn pick(&mut self, candidates: &Candidates<'_>, context: &mut Context<'_>) -> Option<Pick>;
}
