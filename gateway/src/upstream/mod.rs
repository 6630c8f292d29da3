//! The ways to a worker: HTTP to its engine, and the link to its shim.

mod borrowed_key;
mod build;
mod counter;
mod kv_cache;
mod liveness;
mod shim;
mod stats;
mod worker;

pub(crate) use kvtransfer::Dialer as Links;

pub use self::stats::LATENCY_BUCKETS;
pub(crate) use self::{
    borrowed_key::{Credentials, KeyVerdict, is_refusal},
    build::Build,
    counter::{Epoch, Reading},
    kv_cache::{KvCache, chain_hashes, chain_seed},
    shim::{ShimError, ShimLink, ShimSlot},
    stats::{Latencies, ModelStats},
    worker::{ListedModel, Worker, WorkerInfo, leg_of, tag_of_response},
};
