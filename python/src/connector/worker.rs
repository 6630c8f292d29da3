//! One rank's side: it executes the scheduler's commands in the background, and collects the
//! results.

use std::{collections::HashMap, sync::Arc};

use futures_util::{FutureExt, future::join_all};
use kvtransfer::{Adopted, Digest, Fetch, Node, Ticket};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};
use serde::Serialize;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Command;
use crate::{
    errors::{Error, raise},
    node::Shared,
    pool::{Pool, ReadResult},
};

/// The most tickets that one rank releases when prefill has another number of ranks. Any others
/// expire by themselves.
const RELEASES_MAX: usize = 256;

/// What has happened since vLLM last asked.
#[derive(Default, Serialize)]
struct Results {
    /// Requests whose lent blocks are free.
    lent: Vec<String>,
    /// Requests whose load has ended, well or not.
    loaded: Vec<String>,
    /// Those of them whose blocks hold nothing that may be used.
    failed: Vec<String>,
    failed_blocks: Vec<u32>,
    records: Vec<ReadResult>,
}

struct Claim {
    block_ids: Option<oneshot::Sender<Vec<u32>>>,
    _cancel_on_drop: DropGuard,
}

#[pyclass(module = "kvtransfer._native")]
pub(crate) struct Worker {
    shared: Arc<Shared>,
    cache: Adopted,
    rank: usize,
    claims: HashMap<String, Claim>,
    results: Arc<Mutex<Results>>,
}

/// Reports a lease's end, on drop.
struct ReportLeaseEnd(String, Arc<Mutex<Results>>);

impl Drop for ReportLeaseEnd {
    fn drop(&mut self) {
        self.1.lock().lent.push(std::mem::take(&mut self.0));
    }
}

#[pymethods]
impl Worker {
    #[new]
    fn new(pool: &Pool, rank: usize) -> Self {
        Self {
            shared: Arc::clone(&pool.shared),
            cache: pool.cache.clone(),
            rank,
            claims: HashMap::new(),
            results: Arc::default(),
        }
    }

    /// For the scheduler to make this rank's tickets with.
    fn issuer(&self) -> PyResult<String> {
        serde_json::to_string(&self.shared.node()?.issuer()).map_err(raise::<Error>)
    }

    /// Starts the commands, and returns without waiting for them.
    fn execute(&mut self, commands: &str) -> PyResult<()> {
        let commands: Vec<(String, Command)> =
            serde_json::from_str(commands).map_err(raise::<PyValueError>)?;
        for (id, command) in commands {
            match command {
                Command::Lend { tickets, blocks } => self.lend(id, tickets, &blocks)?,
                Command::Claim { tickets, digests, blocks, conflict } => {
                    self.claim(id, tickets, digests, blocks, conflict)?
                }
                Command::Load { blocks } => {
                    let block_ids =
                        self.claims.get_mut(&id).and_then(|claim| claim.block_ids.take());
                    block_ids.and_then(|block_ids| block_ids.send(blocks).ok());
                }
                Command::Forget => drop(self.claims.remove(&id)),
            }
        }
        Ok(())
    }

    /// Takes the results since the last call, as JSON.
    fn take_results(&self) -> PyResult<String> {
        let results = std::mem::take(&mut *self.results.lock());
        serde_json::to_string(&results).map_err(raise::<Error>)
    }
}

impl Worker {
    fn lend(&self, id: String, tickets: Vec<Ticket>, blocks: &[u32]) -> PyResult<()> {
        let blocks = self.cache.blocks(blocks, ReportLeaseEnd(id, Arc::clone(&self.results)));
        if let Some((ticket, blocks)) = tickets.into_iter().nth(self.rank).zip(blocks) {
            let node = self.shared.node()?;
            self.shared.spawn(async move { node.lend_with_ticket(&ticket, blocks).await });
        }
        Ok(())
    }

    fn claim(
        &mut self,
        id: String,
        tickets: Result<Vec<Ticket>, String>,
        digests: Vec<Digest>,
        blocks: u32,
        conflict: Option<String>,
    ) -> PyResult<()> {
        let (sender, block_ids) = oneshot::channel();
        let cancelled = self.shared.closing.child_token();
        let claim =
            Claim { block_ids: Some(sender), _cancel_on_drop: cancelled.clone().drop_guard() };
        self.claims.insert(id.clone(), claim);
        let node = self.shared.node()?;
        let cache = self.cache.clone();
        let results = Arc::clone(&self.results);
        let load = Load { id, rank: self.rank, digests, blocks, conflict, node, cancelled };
        self.shared.spawn(async move {
            let block_ids = block_ids.shared();
            let (in_use, returned) = oneshot::channel::<()>();
            let destination = block_ids.clone().map(move |ids| cache.blocks(&ids.ok()?, in_use));
            let read_result = load.run(tickets, destination).await;
            // Wait until no read can write to the blocks, since vLLM will reuse them.
            let _ = returned.await;
            // A claim can fail while its request still queues. Report the failure only once vLLM
            // has allocated blocks and waits for the load.
            let block_ids = load
                .cancelled
                .run_until_cancelled(block_ids.clone())
                .await
                .or(block_ids.now_or_never());
            let mut results = results.lock();
            if let Some(Ok(blocks)) = block_ids {
                if !read_result.is_ok() {
                    results.failed.push(load.id.clone());
                    results.failed_blocks.extend(blocks);
                }
                results.loaded.push(load.id);
            }
            results.records.push(read_result);
        });
        Ok(())
    }
}

struct Load {
    id: String,
    rank: usize,
    digests: Vec<Digest>,
    blocks: u32,
    conflict: Option<String>,
    node: Arc<Node>,
    cancelled: CancellationToken,
}

impl Load {
    async fn run(
        &self,
        tickets: Result<Vec<Ticket>, String>,
        destination: impl Future<Output = Option<kvtransfer::Blocks>>,
    ) -> ReadResult {
        let tickets = match tickets {
            Ok(tickets) => tickets,
            Err(reason) => return ReadResult::failure(&self.id, "mismatch", reason),
        };
        let own = tickets
            .get(self.rank)
            .zip(self.digests.get(self.rank))
            .filter(|_| self.conflict.is_none());
        let Some((ticket, &digest)) = own else {
            let share = tickets
                .iter()
                .skip(self.rank)
                .step_by(self.digests.len().max(1))
                .take(RELEASES_MAX);
            join_all(share.map(|ticket| self.node.link().release(ticket))).await;
            let reason = self.conflict.clone().unwrap_or_default();
            return ReadResult::failure(&self.id, "mismatch", reason);
        };
        let fetch = Fetch { request_id: &self.id, ticket, digest, blocks: 0..self.blocks };
        ReadResult::of_fetch(&self.node, fetch, destination, &self.cancelled).await
    }
}
