//! What travels between kvgate's services, and the HTTP that carries it.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

pub mod dialect;
mod error;
pub mod http;
pub mod json;
mod key;
pub mod picker;
pub mod prometheus;
pub mod reply;
mod request;
pub mod resume;
pub mod shim;
pub mod sse;

pub use error::{ApiError, Leg};
pub use key::{Key, KeyDigest, KeyError};
pub use request::{
    ClientRequest, Isolation, Namespace, PromptPart, Route, Samples, StreamMerger, response_id,
    strip_internal_headers, unsealed_response_id,
};
