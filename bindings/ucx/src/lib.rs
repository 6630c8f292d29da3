//! A safe wrapper over the part of UCX that `kvtransfer` uses: active messages and gets between
//! endpoints that connect by socket address.
//!
//! Ownership orders teardown. An operation keeps its [`Mapping`] and [`RemoteKey`] until UCX
//! completes it, a mapping keeps its memory, and everything keeps the [`Context`].
//!
//! Peers are trusted: only the framing of their keys is checked, and they can reach mapped memory.
#![allow(unsafe_code, reason = "this crate is the boundary to C")]

mod context;
mod cuda_ipc;
mod error;
mod exit;
mod lane;
mod library;
mod loopback_route;
mod operation;
mod packed_key;
mod pause;
mod remote_key;
mod report;
mod version;
mod worker;

pub use context::{Buffer, Context, Features, Mapping, list_allows};
pub use cuda_ipc::{KEYS_OWN_MAPPINGS, has_nvidia_gpu};
pub use error::{Error, LIBRARY_VARIABLE};
pub use lane::Lanes;
pub use library::Library;
pub use operation::{Get, Payload};
pub use remote_key::RemoteKey;
pub use version::Version;
pub use worker::{EndpointId, Event, Message, Worker};
