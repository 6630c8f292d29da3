//! The logic of the vLLM connector. It knows nothing of vLLM's classes, so it is tested without.
//!
//! vLLM has one scheduler, which owns the block ids, and a worker for each rank, which owns memory.
//! At each step, the scheduler's commands go to every worker.

mod groups;
mod load;
mod scheduler;
mod worker;

use kvtransfer::{Digest, Sharding, Ticket};
use serde::{Deserialize, Serialize};

pub(crate) use self::{scheduler::Scheduler, worker::Worker};

/// A command about one request. Its list of tickets is indexed by rank.
#[derive(Serialize, Deserialize)]
enum Command {
    /// Lend these blocks. Each rank reports the request once, when its lease has ended.
    Lend { tickets: Vec<Ticket>, blocks: BlockIds, digest: Digest },
    /// Claim a hand-off that has arrived, and renew the claim while its request queues.
    Claim { tickets: Vec<Ticket>, method: Method },
    /// Read the prompt's last blocks into these. Each rank reports the request once, however the
    /// read ends, when nothing can write to the blocks any more.
    Load { blocks: BlockIds },
    /// End a claim, and cancel whatever is still in flight for it.
    Forget,
}

/// A list of blocks for each cache group.
type BlockIds = Vec<Vec<u32>>;

/// How the ranks of decode take a hand-off.
#[derive(Serialize, Deserialize)]
enum Method {
    /// Each reads its layers and heads from whichever ranks have them.
    Shards { digest: Digest, prefill: Sharding, decode: Sharding },
    /// This many ranks release the tickets unread, for this reason.
    Release { ranks: usize, reason: String },
}
