//! The ways to a worker: HTTP to its engine, and the link to its shim.

mod kv_cache;
mod links;
mod shim;
mod worker;

pub(crate) use self::{
    kv_cache::{KvCache, chain_hashes, chain_seed},
    links::Links,
    shim::{ShimError, ShimLink, ShimSlot},
    worker::{ListedModel, Worker, WorkerInfo, leg_of},
};
