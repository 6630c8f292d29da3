//! The transports' names.

use kvgate_ucx::Library;
use serde::{Deserialize, Serialize};

/// The transports.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    Serialize,
    Deserialize,
    strum::Display,
    strum::EnumString,
    strum::IntoStaticStr,
)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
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
    /// NIXL, which the [tap](crate::tap) observes. No link runs on it.
    Nixl,
    /// Mooncake's transfer engine, which is also only observed.
    Mooncake,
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

    /// Offers the `libucp` at `path`, which was built with CUDA, if UCX is `wanted` or the host has
    /// a GPU. Otherwise it is ignored, so that `auto` does not pick a transport that peers may
    /// lack.
    pub fn offer_ucx(wanted: Option<Self>, path: std::path::PathBuf) {
        if wanted == Some(Self::Ucx) || kvgate_ucx::has_nvidia_gpu() {
            Library::offer(path);
        }
    }

    /// The name in flags, addresses and metrics.
    pub fn name(self) -> &'static str {
        self.into()
    }
}
