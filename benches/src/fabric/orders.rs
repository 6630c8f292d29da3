//! What a fleet's driver and its agents tell each other, as JSON over HTTP.

use std::{collections::BTreeMap, io, time::Duration};

use kvtransfer::TransportKind;
use serde::{Deserialize, Serialize};

use super::workload::{ShapeError, Workload};

/// The path includes the protocol's version.
pub(super) const PATH: &str = "/fabric/v1";
pub(super) const MESSAGE_BYTES_MAX: usize = 64 << 20;

/// What an agent still holds and should not, by kind. Nothing in it is zero.
pub(super) type Leaks = BTreeMap<String, u64>;

#[derive(Serialize, Deserialize)]
pub(super) struct Envelope {
    /// The driver's random name for its run. An agent obeys no other run until that one ends.
    pub(super) run: u64,
    pub(super) order: Order,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Order {
    /// Begins a run, which ends by itself when no `Hold` has come for `timeout`.
    Open { timeout: Duration, faults: Option<String> },
    /// The heartbeat, with the fault plan as it now stands. It is answered after a pause, and the
    /// run ends if the driver leaves meanwhile.
    Hold { faults: Option<String> },
    /// Answered with [`Facts`].
    Describe,
    /// Starts a transport and fills its pool. Answered with [`Prepared`].
    Prepare(Setup),
    /// From a reader: lends the blocks of each transfer. Answered with [`Lent`].
    Lend { transfers: Vec<Vec<u32>> },
    /// Reads from the agents at these URLs, all at once. Answered with a flow for each.
    Read { lenders: Vec<String>, until: Until, counts_cpu: bool },
    /// Answered with [`Usage`].
    Usage,
    /// Waits for the ledger to show nothing but the pool and this many connections. Answered with
    /// [`Leaks`], or `None` where there is no ledger.
    Settle { connections: usize },
    /// Stops the transport, and waits for the ledger to empty. Answered like `Settle`.
    Release,
    /// Ends the run.
    Close,
}

#[derive(Clone, Serialize, Deserialize)]
pub(super) struct Setup {
    pub(super) workload: Workload,
    /// The agent's host, as the driver reached it.
    pub(super) host: String,
    pub(super) lends: bool,
    /// The most lenders that the agent will read from at once.
    pub(super) flows: usize,
    /// The only rail to use. `None` uses all.
    pub(super) rail: Option<usize>,
}

/// When a flow ends.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub(super) enum Until {
    /// After a warm-up and `count` rounds, or sooner after `time_max`, or at an outage.
    Rounds { count: usize, time_max: Duration },
    /// After this time, whatever fails.
    Elapsed(Duration),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Prepared {
    pub(super) transport: TransportKind,
    /// The devices or addresses that can each be used alone.
    pub(super) rails: Vec<String>,
    /// The versions of the libraries that carry the blocks.
    pub(super) libraries: BTreeMap<String, String>,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Lent {
    /// Decides what the lender's pool holds.
    pub(super) salt: u32,
    /// One for each transfer, in the transport's own form.
    pub(super) tickets: serde_json::Value,
}

/// A host, as it describes itself.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Facts {
    pub(super) hostname: String,
    pub(super) kernel: String,
    pub(super) kvgate: String,
    /// Each network card's name, with its speed and state.
    pub(super) devices: BTreeMap<String, String>,
    /// The cards' counters of errors, drops and congestion.
    pub(super) error_counters: BTreeMap<String, u64>,
}

/// What an agent and its child have used.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub(super) struct Usage {
    pub(super) cpu: Duration,
    pub(super) held_bytes: u64,
}

/// Why an order was not carried out.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    /// The settings do not fit together.
    #[error(transparent)]
    Shape(#[from] ShapeError),
    /// A reader and its lender have different workloads.
    #[error("the blocks of an order do not fit the run's workload")]
    Mismatch,
    /// The order does not fit the agent's state or settings.
    #[error("{0}")]
    Refused(&'static str),
    /// The transport would not start.
    #[error(transparent)]
    Transport(#[from] kvtransfer::TransportError),
    /// The memory was refused.
    #[error(transparent)]
    Register(#[from] kvtransfer::RegisterError),
    /// The fault plan cannot be used.
    #[error(transparent)]
    Plan(#[from] kvtransfer::PlanError),
    /// The system refused something.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A message is not what the protocol says.
    #[error("a message is malformed: {0}")]
    Malformed(#[from] serde_json::Error),
    /// An agent could not be reached.
    #[error("the agent {0}")]
    Unreachable(#[from] kvgate_http::ClientError),
    /// An agent hangs.
    #[error("the agent does not answer")]
    Silent,
    /// Another process failed, and said why.
    #[error("{0}")]
    Remote(String),
}

impl From<tokio::time::error::Elapsed> for BenchError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Silent
    }
}
