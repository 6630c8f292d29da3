//! How fast one process fetches scattered blocks from another's pool.
//!
//! Each round draws new random blocks, and reads them into adjacent blocks. The timed window is the
//! whole protocol: lend, claim, read, commit, and both checksums if they are on. Every byte is
//! checked outside that window. CPU time is that of both processes.

mod channel;
mod config;
mod lender;
mod plot;
mod reader;

pub use self::{
    channel::ControlChannel,
    config::{BenchError, Config, ProcessConfig},
    lender::run_lender,
    plot::plot,
    reader::{Report, measure},
};
