//! One decode rank's reads of several leases, which count only if all of them are confirmed.

use std::sync::Arc;

use futures_util::future::try_join_all;
use tokio::sync::oneshot;

use super::{Digest, Fetch, Reader, Record, Ticket, TransferError, wire::Share};
use crate::{
    Blocks, GroupedBlocks, Link, NodeConfig, ShapeError, Shard, Sharding,
    shard::{Plan, Read},
};

/// What one rank of decode wants from the ranks of prefill.
#[derive(Clone, Copy, Debug)]
pub struct ShardFetch<'a> {
    /// Names the transfer in its [`Record`].
    pub request_id: &'a str,
    /// One for each rank of prefill.
    pub tickets: &'a [Ticket],
    /// The reader's own digest of the model and the prompt.
    pub digest: Digest,
    /// How prefill divides its cache.
    pub prefill: &'a Sharding,
    /// How decode divides its cache.
    pub decode: &'a Sharding,
    /// This rank's part of it.
    pub shard: &'a Shard,
}

pub(crate) async fn fetch_shard(
    link: &Link,
    config: &NodeConfig,
    fetch: ShardFetch<'_>,
    destination: impl Future<Output = Option<GroupedBlocks>>,
) -> (Result<Blocks, TransferError>, Record) {
    let ShardFetch { request_id, tickets, digest, shard, .. } = fetch;
    let reader_of = |ticket| {
        Reader::new(link, config, Fetch { request_id, ticket, digest, blocks: 0..ticket.blocks })
    };
    // The ranks of decode take turns to release the leases that none of them reads.
    let release_unread = |is_unread: &dyn Fn(usize) -> bool, outcome| {
        let own = (shard.rank..tickets.len()).step_by(fetch.decode.ranks().max(1));
        own.filter(|&lender| is_unread(lender))
            .for_each(|lender| reader_of(&tickets[lender]).end_unread(outcome));
    };
    let mut total = Record::new(request_id, tickets.first().map(Ticket::address), link.transport());
    let plan = match plan(&fetch) {
        Ok(plan) => plan,
        Err(error) => {
            total.outcome = error.label();
            release_unread(&|_| true, total.outcome);
            return (Err(error), total);
        }
    };
    release_unread(&|lender| plan.readers[lender] == 0, Record::OK);

    let ticket_of = |read: &Read| tickets[read.lender].of_share(read.index, digest);
    let share_tickets: Vec<_> = plan.reads.iter().map(ticket_of).collect();
    let (senders, views): (Vec<_>, Vec<_>) = plan.reads.iter().map(|_| oneshot::channel()).unzip();
    let reads = plan.reads.iter().zip(&share_tickets).zip(views).map(|((read, ticket), view)| {
        let share = Share {
            index: read.index,
            count: plan.readers[read.lender],
            digest,
            selection: read.selection.clone(),
        };
        let blocks = 0..ticket.blocks;
        let reader = Reader::new(link, config, Fetch { request_id, ticket, digest, blocks });
        let reader = reader.of_share(share);
        async move {
            let (outcome, record) = reader.run(async { view.await.ok() }).await;
            outcome.map(|_| record)
        }
    });
    let hand_out_views = async {
        let GroupedBlocks { mut blocks, counts } =
            destination.await.ok_or(TransferError::NoRoom)?;
        if !blocks.begin_write() {
            return Err(TransferError::BlocksShared);
        }
        let blocks = Arc::new(blocks);
        for (read, sender) in plan.reads.iter().zip(senders) {
            let view = shard.view(&blocks, &counts, &read.selection);
            drop(sender.send(view.ok_or(TransferError::NoRoom)?));
        }
        Ok(blocks)
    };
    // The first failure cancels the other reads. A cancelled read holds the blocks until it
    // completes.
    let outcome = tokio::try_join!(try_join_all(reads), hand_out_views);
    let outcome = outcome.and_then(|(records, blocks)| {
        if let Some(of_reads) = Record::total(records.iter()) {
            total = of_reads;
        }
        let mut blocks = Arc::into_inner(blocks).ok_or(TransferError::BlocksShared)?;
        blocks.end_write();
        Ok(blocks)
    });
    total.outcome = outcome.as_ref().map_or_else(TransferError::label, |_| Record::OK);
    (outcome, total)
}

fn plan(fetch: &ShardFetch<'_>) -> Result<Plan, TransferError> {
    if fetch.tickets.len() != fetch.prefill.ranks() {
        return Err(ShapeError::Invalid("there must be one ticket for each rank").into());
    }
    fetch.tickets.iter().try_for_each(Ticket::check_version).map_err(TransferError::Version)?;
    Ok(Plan::new(fetch.prefill, fetch.decode, fetch.shard.rank)?)
}
