//! The policies, which pick a worker among those that could serve a request.

mod cache_aware;
mod candidates;
mod consistent_hash;
mod least_load;
mod power_of_two;
mod prefix_index;
mod random;
mod residents;
mod round_robin;

pub use self::candidates::PickReason;
pub(crate) use self::{
    candidates::{
        Candidates, Context, DECODE_OVERHEAD, PREFILL_OVERHEAD, Pick, Policy, Target, decode_work,
    },
    prefix_index::{Match, PrefixIndex},
    residents::Residents,
};

/// The policies.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum PolicyKind {
    /// Each worker in turn.
    RoundRobin,
    /// Any worker.
    Random,
    /// The less loaded of two drawn at random.
    PowerOfTwo,
    /// The least loaded.
    LeastLoad,
    /// The same worker for all requests of a session.
    ConsistentHash,
    /// Where the prompt's prefix was sent before, unless the queue there costs more.
    CacheAware,
    /// The same, by what the engines report to have cached.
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

    /// Whether it needs [`Prompt::hashed`](crate::Prompt::hashed), and not just the length.
    pub fn reads_prompt(self) -> bool {
        matches!(self, Self::CacheAware | Self::KvAware)
    }

    pub(crate) fn build(self) -> Box<dyn Policy> {
        match self {
            Self::RoundRobin => Box::<round_robin::RoundRobin>::default(),
            Self::Random => Box::new(random::Random),
            Self::PowerOfTwo => Box::new(power_of_two::PowerOfTwo),
            Self::LeastLoad => Box::new(least_load::LeastLoad),
            Self::ConsistentHash => Box::new(consistent_hash::ConsistentHash),
            Self::CacheAware | Self::KvAware => Box::<cache_aware::CacheAware>::default(),
        }
    }
}

#[cfg(test)]
mod tests;
