//! Raw bindings to UCX's `libucp`, loaded at run time with [`Ucp::new`].
//!
//! `scripts/regenerate-ucx-sys` writes them from the headers of UCX 1.13. They hold for every
//! version up to 1.23, whose structures only gained trailing fields that a mask must ask for.
//! One constant changed its value: never pass `UCS_MEMORY_TYPE_UNKNOWN`.

#[allow(unsafe_code, missing_docs, nonstandard_style, reason = "bindgen's output")]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks, reason = "bindgen's output")]
#[allow(clippy::too_many_lines, reason = "bindgen's output")]
mod generated;

pub use generated::*;
