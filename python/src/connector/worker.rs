//! One rank's side: it executes the scheduler's commands in the background, and collects the
//! results.

use std::{collections::HashMap, sync::Arc};

use futures_util::FutureExt;
use kvtransfer::{Adopted, Digest, GroupedBlocks, Shard, Ticket};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};
use serde::Serialize;
use tokio::sync::oneshot;
use tokio_util::sync::DropGuard;

use super::{BlockIds, Command, Method, load::Load};
use crate::{
    errors::{Error, raise},
    pool::{Pool, ReadResult},
    shared::Shared,
};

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
    block_ids: Option<oneshot::Sender<BlockIds>>,
    _cancel_on_drop: DropGuard,
}

#[pyclass(module = "kvtransfer._native")]
pub(crate) struct Worker {
    shared: Arc<Shared>,
    cache: Adopted,
    rank: usize,
    shard: Arc<Shard>,
    claims: HashMap<String, Claim>,
    results: Arc<Mutex<Results>>,
}

#[pymethods]
impl Worker {
    /// `sets` is the JSON of this rank's sets of layers, each with its pages.
    #[new]
    fn new(pool: &Pool, rank: usize, tensor_ranks: u32, sets: &str) -> PyResult<Self> {
        let sets = serde_json::from_str(sets).map_err(raise::<PyValueError>)?;
        let shard = Shard::new(rank, tensor_ranks, sets).map_err(raise::<PyValueError>)?;
        Ok(Self {
            shared: Arc::clone(&pool.shared),
            cache: pool.cache.clone(),
            rank,
            shard: Arc::new(shard),
            claims: HashMap::new(),
            results: Arc::default(),
        })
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
                Command::Lend { tickets, blocks, digest } => {
                    self.lend(id, &tickets, &blocks, digest)?
                }
                Command::Claim { tickets, method } => self.claim(id, tickets, method)?,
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
    fn lend(
        &self,
        id: String,
        tickets: &[Ticket],
        blocks: &BlockIds,
        digest: Digest,
    ) -> PyResult<()> {
        let results = Arc::clone(&self.results);
        let report_lease_end = scopeguard::guard(id, move |id| results.lock().lent.push(id));
        let blocks = take_blocks(&self.cache, blocks, report_lease_end);
        if let Some((ticket, blocks)) = tickets.get(self.rank).cloned().zip(blocks) {
            let node = self.shared.node()?;
            let shard = Arc::clone(&self.shard);
            self.shared.spawn(async move { node.lend_shard(&ticket, &shard, blocks, digest) });
        }
        Ok(())
    }

    fn claim(&mut self, id: String, tickets: Vec<Ticket>, method: Method) -> PyResult<()> {
        let (sender, block_ids) = oneshot::channel();
        let cancelled = self.shared.closing.child_token();
        let claim =
            Claim { block_ids: Some(sender), _cancel_on_drop: cancelled.clone().drop_guard() };
        self.claims.insert(id.clone(), claim);
        let node = self.shared.node()?;
        let cache = self.cache.clone();
        let results = Arc::clone(&self.results);
        let shard = Arc::clone(&self.shard);
        let load = Load { id, rank: self.rank, shard, tickets, method, node, cancelled };
        self.shared.spawn(async move {
            let block_ids = block_ids.shared();
            let (in_use, returned) = oneshot::channel::<()>();
            let destination =
                block_ids.clone().map(move |ids| take_blocks(&cache, &ids.ok()?, in_use));
            let read_result = load.run(destination).await;
            // Wait until no read can write to the blocks, since vLLM will reuse them.
            let _ = returned.await;
            // A claim can fail while its request still queues. Report the failure only once vLLM
            // has allocated blocks and waits for the load.
            let allocated = load.cancelled.run_until_cancelled(block_ids.clone()).await;
            let block_ids = allocated.or(block_ids.now_or_never());
            let mut results = results.lock();
            if let Some(Ok(blocks)) = block_ids {
                if !read_result.is_ok() {
                    results.failed.push(load.id.clone());
                    results.failed_blocks.extend(blocks.concat());
                }
                results.loaded.push(load.id);
            }
            results.records.push(read_result);
        });
        Ok(())
    }
}

fn take_blocks(
    cache: &Adopted,
    ids: &BlockIds,
    guard: impl Send + Sync + 'static,
) -> Option<GroupedBlocks> {
    let blocks = cache.blocks(&ids.concat(), guard)?;
    Some(GroupedBlocks { blocks, counts: ids.iter().map(Vec::len).collect() })
}
