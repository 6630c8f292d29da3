//! Who a request is for, how urgent it is, and how much its sender may ask.

use std::{num::NonZeroU32, str::FromStr, time::Duration};

use twox_hash::XxHash3_64;

/// A request's priority. An earlier class goes first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Class {
    /// A person is waiting.
    Interactive,
    /// What a request is unless it says otherwise.
    #[default]
    Default,
    /// It may wait, and is the first to be shed.
    Bulk,
}

impl Class {
    /// All of them, highest first.
    pub const ALL: [Self; 3] = [Self::Interactive, Self::Default, Self::Bulk];

    /// The name in headers, settings and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Interactive => "interactive",
            Self::Default => "default",
            Self::Bulk => "bulk",
        }
    }

    /// The class with this name, in any letter case.
    pub fn named(name: &[u8]) -> Option<Self> {
        Self::ALL.into_iter().find(|class| class.name().as_bytes().eq_ignore_ascii_case(name))
    }
}

/// Names a tenant by hashes. The default is for requests with no client key that name no tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TenantKey {
    pub(crate) key: u64,
    pub(crate) name: u64,
}

impl TenantKey {
    /// The tenant of the client key with this digest.
    pub fn of_key(digest: &[u8]) -> Self {
        Self { key: XxHash3_64::oneshot(digest), name: 0 }
    }

    /// The tenant with this name under the same client key.
    #[must_use]
    pub fn child(self, name: &[u8]) -> Self {
        Self { name: XxHash3_64::oneshot_with_seed(self.key, name), ..self }
    }
}

/// Whose turn a request waits for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Sender {
    /// Within a class, tenants take turns.
    pub tenant: TenantKey,
    /// Its priority.
    pub class: Class,
}

/// An amount in a period. All of it may be used at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    /// How many.
    pub count: NonZeroU32,
    /// In what time.
    pub period: Duration,
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate = text.trim().split_once('/').and_then(|(count, unit)| {
            let seconds = match &*unit.to_lowercase() {
                "s" | "sec" | "second" => 1,
                "min" | "minute" => 60,
                "h" | "hour" => 3600,
                _ => return None,
            };
            Some(Self { count: count.parse().ok()?, period: Duration::from_secs(seconds) })
        });
        rate.ok_or("expected a rate above zero, such as 10/s, 600/min or 1000/h")
    }
}

/// What one tenant may ask of this replica.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Quota {
    /// New requests.
    pub requests: Option<Rate>,
    /// Tokens of prompts and answers together.
    pub tokens: Option<Rate>,
    /// Requests that are open or queued.
    pub open: Option<usize>,
}
