//! Raw bindings to `libibverbs`, loaded at run time with [`Verbs::new`].
//!
//! `scripts/regenerate-rdma-sys` writes them from the header of rdma-core 44.

#[allow(unsafe_code, missing_docs, nonstandard_style, reason = "bindgen's output")]
#[allow(clippy::all, clippy::undocumented_unsafe_blocks, reason = "bindgen's output")]
#[allow(clippy::too_many_lines, reason = "bindgen's output")]
mod generated;

pub use generated::*;
