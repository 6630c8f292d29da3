//! One file for each engine and connector. No code outside asks which one a worker has: it reads the
//! worker's [`Engine`] and calls its [`Dialect`]. Nothing here does I/O.

mod build;
mod dialect;
mod engine;
mod kv_events;
mod kvtransfer;
mod load;
mod mooncake;
mod nixl;
mod salt;
mod sglang;
mod tap;
mod transfer_counts;
mod vllm;

pub(crate) use self::{
    build::Build,
    dialect::{DEFAULT_BOOTSTRAP_PORT, LateClose, Legs, Orphan, Pair, RANK_HEADER, Release, Taps},
    engine::{AdminCall, Counter, Engine, ListedModel, Page, Plan},
    kv_events::{BlockHash, KvEvent},
    load::EngineMetrics,
    salt::KvSource,
    tap::{COLLECTOR_PATH, collector_in, for_tapped_decode},
};
pub use self::{
    dialect::Dialect,
    salt::salt_owner,
    transfer_counts::{EngineCounts, TransferCounts},
};

/// Every dialect. The first is the default.
pub const ALL: [&dyn Dialect; 5] = [
    &nixl::NixlPull,
    &nixl::NixlPush,
    &mooncake::Mooncake,
    &sglang::Sglang,
    &kvtransfer::KvTransfer,
];

/// The dialect that `--kv-connector` calls `name`.
pub fn named(name: &str) -> Option<&'static dyn Dialect> {
    ALL.into_iter().find(|dialect| dialect.capabilities().name == name)
}

pub(crate) fn engines() -> impl Iterator<Item = &'static Engine> {
    ALL.into_iter().map(|dialect| dialect.capabilities().engine)
}

/// The engine that has put its own name in this listing.
pub(crate) fn engine_of(models: &[ListedModel]) -> Option<&'static Engine> {
    let owner = models.first()?.owned_by.as_deref()?;
    engines().find(|engine| engine.owner == owner)
}
