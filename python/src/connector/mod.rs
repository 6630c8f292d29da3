//! The logic of the vLLM connector. It knows nothing of vLLM's classes, so it is tested without.
//!
//! vLLM has one scheduler, which owns the block ids, and a worker for each tensor-parallel rank,
//! which owns memory. At each step, the scheduler's commands go to every worker.

mod scheduler;
mod worker;

use kvtransfer::{Digest, Ticket};
use serde::{Deserialize, Serialize};

pub(crate) use self::{scheduler::Scheduler, worker::Worker};

/// A command about one request. Its lists of tickets and digests are indexed by rank.
#[derive(Serialize, Deserialize)]
enum Command {
    /// Lend these blocks. Each rank reports the request once, when its lease has ended.
    Lend { tickets: Vec<Ticket>, blocks: Vec<u32> },
    /// Claim a hand-off that has arrived, and renew the claim while its request queues.
    /// With a `conflict` between the two engines, release the hand-off unread.
    Claim {
        tickets: Result<Vec<Ticket>, String>,
        digests: Vec<Digest>,
        blocks: u32,
        conflict: Option<String>,
    },
    /// Read the prompt's last blocks into these. Each rank reports the request once, however the
    /// read ends, when nothing can write to the blocks any more.
    Load { blocks: Vec<u32> },
    /// End a claim, and cancel whatever is still in flight for it.
    Forget,
}
