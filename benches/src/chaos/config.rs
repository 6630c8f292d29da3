//! A campaign's settings and errors.

use std::{io, time::Duration};

use kvtransfer::{TransportKind, tap::RemoteError};

use super::plan::Plan;
use crate::endpoint::SetupError;

/// A campaign.
pub struct Config {
    /// The faults and the events.
    pub plan: Plan,
    /// Overrides the plan's seed.
    pub seed: u32,
    /// The least number of requests under faults. A phase also lasts until its events are over.
    pub requests: u64,
    /// How many are open at once.
    pub users: usize,
    /// The transport.
    pub transport: TransportKind,
    /// The RDMA devices for verbs. Prefill and the gateway use the first, and decode and the shims
    /// use the last.
    pub rdma_devices: Vec<String>,
    /// Whether transfers are checksummed.
    pub checksums: bool,
    /// How many readers each lease has.
    pub readers: u8,
    /// Whether the gateway resumes broken streams. Answers are then longer, so that some do break.
    pub resumes: bool,
    /// How long a message or a read may take. The cluster's other limits are multiples of it.
    pub patience: Duration,
}

/// Why a campaign could not be run to its end.
#[derive(Debug, thiserror::Error)]
pub enum ChaosError {
    /// A process ended before it was ready. Holds its name and its last log line.
    #[error("{0} did not start: {1}")]
    Start(String, String),
    /// A process runs, and does not answer.
    #[error("{0} does not answer")]
    Hung(String),
    /// A process lacks a metric that a check relies on.
    #[error("{0} has no metric {1}")]
    NoMetric(String, &'static str),
    /// `ip` or `tc` refused.
    #[error("`{0}` failed: {1}")]
    Link(String, String),
    /// The kernel keeps this process from its child's sockets.
    #[error("drop_packets needs Linux 5.6 and the right to trace a child process: {0}")]
    DropPackets(io::Error),
    /// A worker names no tap.
    #[error("{0} names no tap: start it with KVTRANSFER_TAP=1 and KVTRANSFER_FAULT_KEY ({1})")]
    NoTap(String, String),
    /// A worker's tap failed.
    #[error("the tap of {0}: {1}")]
    Tap(String, RemoteError),
    /// The plan has something that a drill cannot do to these workers.
    #[error("a drill of these workers cannot inject {0}")]
    CannotInject(&'static str),
    /// The router names no model.
    #[error(transparent)]
    Model(#[from] SetupError),
    /// Without faults, the model recalls too little for its answers to be judged.
    #[error(
        "without any fault, only {0} of {1} requests got the expected answer: run kvgate doctor"
    )]
    NoRecall(u64, u64),
    /// A file or a process could not be made.
    #[error(transparent)]
    Io(#[from] io::Error),
}
