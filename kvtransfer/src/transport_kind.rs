//! The transports' names.

use std::fmt;

use kvgate_ucx::Library;
use serde::{Deserialize, Serialize};

/// The transports.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum TransportKind {
    /// InfiniBand, RoCE, shared memory or TCP, through `libucp`.
    Ucx,
    /// InfiniBand or RoCE, through `libibverbs` alone.
    Verbs,
    /// Encrypted, over UDP, with no library needed.
    Quic,
    /// Several TCP connections, with no library needed. Encrypted if the link has credentials.
    Tcp,
}

impl TransportKind {
    /// UCX if its library loads or `KVTRANSFER_UCX_LIBRARY` names one, and else QUIC.
    pub fn best_available() -> Self {
        if Library::chosen_path().is_some() || Library::load().is_ok() {
            Self::Ucx
        } else {
            Self::Quic
        }
    }

    pub(crate) fn named(name: &str) -> Option<Self> {
        [Self::Ucx, Self::Verbs, Self::Quic, Self::Tcp].into_iter().find(|kind| kind.name() == name)
    }

    /// The name in flags, addresses and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Ucx => "ucx",
            Self::Verbs => "verbs",
            Self::Quic => "quic",
            Self::Tcp => "tcp",
        }
    }
}

impl fmt::Display for TransportKind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}
