//! One rank's claim and read of a hand-off.

use std::sync::Arc;

use futures_util::future::join_all;
use kvtransfer::{GroupedBlocks, Node, Shard, ShardFetch, Ticket};
use tokio_util::sync::CancellationToken;

use super::Method;
use crate::pool::ReadResult;

/// The most tickets that one rank releases. Any others expire by themselves.
const RELEASES_MAX: usize = 256;

pub(super) struct Load {
    pub(super) id: String,
    pub(super) rank: usize,
    pub(super) shard: Arc<Shard>,
    pub(super) tickets: Vec<Ticket>,
    pub(super) method: Method,
    pub(super) node: Arc<Node>,
    pub(super) cancelled: CancellationToken,
}

impl Load {
    pub(super) async fn run(
        &self,
        destination: impl Future<Output = Option<GroupedBlocks>>,
    ) -> ReadResult {
        let Self { id: request_id, rank, shard, tickets, node, cancelled, .. } = self;
        match &self.method {
            Method::Shards { digest, prefill, decode } => {
                let fetch =
                    ShardFetch { request_id, tickets, digest: *digest, prefill, decode, shard };
                let fetching = node.fetch_shard(fetch, destination);
                ReadResult::unless_cancelled(request_id, fetching, cancelled).await
            }
            Method::Release { ranks, reason } => {
                let own = tickets.iter().skip(*rank).step_by(*ranks).take(RELEASES_MAX);
                join_all(own.map(|ticket| node.link().release(ticket))).await;
                ReadResult::failure(request_id, "mismatch", reason.clone())
            }
        }
    }
}
