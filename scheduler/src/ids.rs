//! How the scheduler and its driver name things to each other.

use twox_hash::XxHash3_64;

/// The time since the driver started, real or virtual.
pub type Time = std::time::Duration;

slotmap::new_key_type! {
    /// Names a worker. The id of a removed worker is not reused, and events about it are ignored.
    pub struct WorkerId;
}

/// Names a request. Ids rise in the order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct RequestId(pub(crate) u64);

impl RequestId {
    pub(crate) const MAX: Self = Self(u64::MAX);
}

/// The hash of a model's name, so that the scheduler never holds a client's text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ModelKey(pub(crate) u64);

impl ModelKey {
    /// Stands for any name that no worker lists.
    pub(crate) const UNLISTED: Self = Self(0);

    /// The key of this name.
    pub fn of(name: &str) -> Self {
        Self(XxHash3_64::oneshot(name.as_bytes()))
    }
}

/// The hash of an engine's release and its weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Revision(pub(crate) u64);

/// The part of a request that a worker serves.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    /// Computes the prompt's KV cache.
    Prefill,
    /// Generates the answer.
    Decode,
    /// Does both, with no hand-off.
    #[default]
    #[serde(alias = "plain")]
    Regular,
}

impl Role {
    /// All of them.
    pub const ALL: [Self; 3] = [Self::Prefill, Self::Decode, Self::Regular];

    /// Whether such a worker generates answers.
    pub fn generates(self) -> bool {
        self != Self::Prefill
    }

    /// The name in settings, logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Prefill => "prefill",
            Self::Decode => "decode",
            Self::Regular => "regular",
        }
    }
}
