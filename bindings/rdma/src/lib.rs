//! A safe wrapper over the part of `libibverbs` that `kvtransfer` uses: reliable queue pairs that
//! send messages and read a peer's memory.
//!
//! Ownership sets the order of teardown. [`QueuePairs`] keep alive each [`Region`] that the device
//! may write to, a region keeps its memory, and both keep the [`Device`]. Memory that the device
//! fails to release is leaked, never freed.
#![allow(unsafe_code, reason = "this crate is the boundary to C")]

mod completions;
mod device;
mod handshake;
mod library;
mod port;
mod queue_pair;
mod region;

pub use device::{Device, PathSettings};
pub use handshake::{Hello, PreparedQueuePairs};
pub use library::Error;
pub use port::Selection;
pub use queue_pair::{
    CHAIN_READS_MAX, Event, MESSAGE_MEMORY_BYTES, QUEUE_PAIRS_MAX, QueuePairs, Read,
};
pub use region::{Access, Buffer, Region};
