//! The formats that travel between clients, kvgate's services and engines. Nothing here does I/O.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod error;
pub mod json;
mod pieces;
pub mod prometheus;
pub mod reply;
mod request;
pub mod shim;
pub mod sse;

pub use error::{ApiError, Leg};
pub use pieces::Pieces;
pub use request::{
    ClientRequest, Isolation, Namespace, PromptPart, Route, Samples, StreamMerger, response_id,
    strip_internal_headers, unsealed_response_id,
};

/// On the built-in engine's reply: the record of its transfer.
pub const RECORD_HEADER: http::HeaderName = http::HeaderName::from_static("x-kv-transfer");
