//! Leases: who may read which blocks, and whether what they read counts.

mod lender;
mod reader;
mod record;
mod record_cache;
mod shards;
mod table;
mod ticket;
pub(crate) mod wire;

pub(crate) use lender::{ControlService, Lender, LentShard};
pub use reader::{Fetch, TransferError};
pub(crate) use reader::{Reader, record_of, release};
pub use record::Record;
pub use shards::ShardFetch;
pub(crate) use shards::fetch_shard;
pub use table::Refusal;
pub(crate) use ticket::ControlAddress;
pub use ticket::{Digest, Issuer, Ticket};
