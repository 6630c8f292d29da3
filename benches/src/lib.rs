//! The benchmarks behind `kvgate bench`.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

pub mod load;
mod percentiles;
pub mod transfer;

pub use percentiles::Percentiles;
