//! The ways to a worker: HTTP to its engine, and the link to its shim.

mod arrivals;
mod borrowed_key;
mod counter;
mod kv_cache;
mod liveness;
mod pages;
mod shim;
mod sources;
mod stats;
mod worker;

pub(crate) use kvtransfer::Dialer as Links;

pub use self::stats::LATENCY_BUCKETS;
pub(crate) use self::{
    arrivals::Arrival,
    borrowed_key::{Credentials, KeyVerdict, is_refusal},
    counter::{CounterWatch, Epoch, Reading},
    kv_cache::{KvCache, chain_hashes, chain_seed},
    shim::{ShimError, ShimLink, ShimSlot},
    stats::{Latencies, ModelStats},
    worker::{CachedFrom, Worker, WorkerInfo, leg_of, tag_of_response},
};
