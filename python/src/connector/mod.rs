//! The logic of the vLLM connector. It knows nothing of vLLM's classes, so it is tested without.
//!
//! vLLM has one scheduler, which owns the block ids, and a worker for each tensor-parallel rank,
//! which owns memory. Each step, the scheduler's orders go to every worker.

mod scheduler;
mod worker;

use kvtransfer::{Digest, Ticket};
use serde::{Deserialize, Serialize};

pub(crate) use self::{scheduler::Scheduler, worker::Worker};

/// Each order is about one request. Its lists of tickets and digests go by rank.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Each rank reports the request once, when its lease has ended.
    Lend { tickets: Vec<Ticket>, blocks: Vec<u32> },
    /// A hand-off has arrived. It is claimed, and renewed while its request queues.
    Claim { tickets: Result<Vec<Ticket>, String>, digests: Vec<Digest>, blocks: u32 },
    /// The last of the prompt's blocks go here. Each rank reports the request once, however the
    /// read ends, when nothing can write to them any more.
    Load { blocks: Vec<u32> },
    /// The last order of a claim. It cancels whatever is still under way.
    Forget,
}
