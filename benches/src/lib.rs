//! The benchmarks behind `kvgate bench`, and the campaigns of `kvgate chaos`.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

pub mod chaos;
mod endpoint;
pub mod load;
mod percentiles;
mod plot;
pub mod replay;
pub mod soak;
pub mod transfer;

pub use percentiles::Percentiles;
