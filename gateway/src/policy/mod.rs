//! How a worker is picked among those that could serve a request. There is no I/O here, so
//! `bench replay` runs this same code in virtual time.

mod cache_aware;
mod consistent_hash;
mod least_load;
mod power_of_two;
mod prefix_index;
mod query;
mod random;
mod round_robin;
mod shares;

use rand::{SeedableRng, rngs::SmallRng};

pub use self::query::{Query, Report};

/// What a prefill costs whatever its length, in tokens.
const PREFILL_OVERHEAD: u64 = 64;
/// A sequence slows each of decode's steps about as much as this many more tokens of KV would.
const DECODE_OVERHEAD: u64 = 2048;

/// The policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyKind {
    /// Each in turn.
    RoundRobin,
    /// Any.
    Random,
    /// The less loaded of two drawn at random.
    PowerOfTwo,
    /// The least loaded.
    LeastLoad,
    /// The same for each session.
    ConsistentHash,
    /// Where the prompt's beginning was sent before, unless the queue there costs more.
    CacheAware,
    /// The same, by what the engines say that they hold.
    KvAware,
}

impl PolicyKind {
    /// All of them.
    pub const ALL: [Self; 7] = [
        Self::RoundRobin,
        Self::Random,
        Self::PowerOfTwo,
        Self::LeastLoad,
        Self::ConsistentHash,
        Self::CacheAware,
        Self::KvAware,
    ];

    /// The value of `--policy`.
    pub fn name(self) -> &'static str {
        match self {
            Self::RoundRobin => "round_robin",
            Self::Random => "random",
            Self::PowerOfTwo => "power_of_two",
            Self::LeastLoad => "least_load",
            Self::ConsistentHash => "consistent_hash",
            Self::CacheAware => "cache_aware",
            Self::KvAware => "kv_aware",
        }
    }

    /// Whether it needs [`Query::of_prompt`], and not just the prompt's size.
    pub fn reads_prompt(self) -> bool {
        matches!(self, Self::CacheAware | Self::KvAware)
    }

    /// A new one, which remembers prompts in at most `index_bytes`.
    pub fn build(self, index_bytes: usize) -> Box<dyn Policy> {
        match self {
            Self::RoundRobin => Box::<round_robin::RoundRobin>::default(),
            Self::Random => Box::new(random::Random),
            Self::PowerOfTwo => Box::new(power_of_two::PowerOfTwo),
            Self::LeastLoad => Box::new(least_load::LeastLoad),
            Self::ConsistentHash => Box::new(consistent_hash::ConsistentHash),
            Self::CacheAware | Self::KvAware => Box::new(cache_aware::CacheAware::new(index_bytes)),
        }
    }
}

/// The workers of one role, by index. A policy asks only about those that it considers.
#[derive(Clone, Copy)]
pub struct Candidates<'a> {
    /// Each one's [`worker_key`].
    pub keys: &'a [u64],
    /// Whether it may be picked.
    pub is_eligible: &'a dyn Fn(usize) -> bool,
    /// The sum of [`Pick::prefill_work`] or [`Pick::decode_work`] over its open requests.
    pub load: &'a dyn Fn(usize) -> u64,
    /// All the chance that a pick may use.
    pub luck: u64,
}

impl Candidates<'_> {
    fn rng(&self) -> SmallRng {
        SmallRng::seed_from_u64(self.luck)
    }
}

/// Names a worker alike in every replica.
pub fn worker_key(name: &str) -> u64 {
    twox_hash::XxHash3_64::oneshot(name.as_bytes())
}

/// A policy's choice.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Pick {
    /// The worker.
    pub index: usize,
    /// The prompt's tokens that it is thought to have cached.
    pub cached: u64,
}

impl Pick {
    fn blind(index: usize) -> Self {
        Self { index, cached: 0 }
    }

    /// What the request adds to a prefill worker's load: the tokens that it must compute.
    pub fn prefill_work(self, query: &Query) -> u64 {
        PREFILL_OVERHEAD + query.tokens.saturating_sub(self.cached)
    }

    /// What it adds to a decode worker's: one more sequence, and the KV that it holds.
    pub fn decode_work(self, query: &Query) -> u64 {
        DECODE_OVERHEAD + query.tokens
    }
}

/// Picks workers.
pub trait Policy: Send + Sync {
    /// An eligible worker, if there is any. The policy may take it that the request goes there.
    fn pick(&self, candidates: &Candidates<'_>, query: &Query) -> Option<Pick>;
}

#[cfg(test)]
mod tests;
