//! Registered memory, whose blocks are lent and read into.

use std::sync::Arc;

use kvtransfer::{Adopted, BlockIdError, Blocks, Digest, Fetch, Record, Ticket, TransferError};
use pyo3::{
    exceptions::{PyIndexError, PyValueError},
    prelude::*,
};
use serde::Serialize;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use crate::{
    errors::{Error, raise},
    pending::{Outcome, Pending},
    shared::Shared,
};

#[pyclass(frozen, module = "kvtransfer._native")]
pub(crate) struct Pool {
    pub(crate) shared: Arc<Shared>,
    pub(crate) cache: Adopted,
}

#[pymethods]
impl Pool {
    /// Returns the ticket, and a handle that completes when the lease ends.
    fn lend(&self, ids: Vec<u32>, holds: &[u8], tokens: u64) -> PyResult<(String, Pending)> {
        let node = self.shared.node()?;
        let (in_use, returned) = oneshot::channel();
        let blocks = self.blocks(&ids, in_use)?;
        let ticket = node.issuer().issue(ids.len() as u32, tokens, Digest::of([holds]));
        let json = serde_json::to_string(&ticket).map_err(raise::<Error>)?;
        let pending = self.start(|_| async move {
            node.lend_with_ticket(&ticket, blocks).await;
            drop(node);
            let _ = returned.await;
            "null".into()
        });
        Ok((json, pending))
    }

    /// Reads the last blocks of a lease, as many as there are `ids`.
    fn read(
        &self,
        ticket: &str,
        ids: Vec<u32>,
        holds: &[u8],
        request_id: String,
    ) -> PyResult<Pending> {
        let ticket = parse_ticket(ticket)?;
        let digest = Digest::of([holds]);
        let node = self.shared.node()?;
        let lent = ticket.blocks();
        if ids.len() > lent as usize {
            return Err(raise::<PyIndexError>(format!("the ticket lends {lent} blocks")));
        }
        let (in_use, returned) = oneshot::channel();
        let destination = std::future::ready(Some(self.blocks(&ids, in_use)?));
        Ok(self.start(|cancelled| async move {
            let blocks = lent - ids.len() as u32..lent;
            let fetch = Fetch { request_id: &request_id, ticket: &ticket, digest, blocks };
            let fetching = node.fetch_last(fetch, destination);
            let read_result = ReadResult::unless_cancelled(&request_id, fetching, &cancelled).await;
            let _ = returned.await;
            serde_json::to_string(&read_result).unwrap_or_default()
        }))
    }
}

impl Pool {
    /// `in_use` is dropped when the engine may use the blocks again.
    fn blocks(&self, ids: &[u32], in_use: oneshot::Sender<()>) -> PyResult<Blocks> {
        self.cache.try_blocks(ids, in_use).map_err(|error| match error {
            BlockIdError::PastTheEnd(_) => raise::<PyIndexError>(error),
            _ => raise::<PyValueError>(error),
        })
    }

    fn start<F: Future<Output = String> + Send + 'static>(
        &self,
        work: impl FnOnce(CancellationToken) -> F,
    ) -> Pending {
        let outcome = Arc::<Outcome>::default();
        let cancelled = self.shared.closing.child_token();
        let work = work(cancelled.clone());
        let for_task = Arc::clone(&outcome);
        self.shared.spawn(async move { for_task.set(work.await) });
        Pending { outcome, cancelled }
    }
}

/// How a read ended, in the fields of Python's `Record`.
#[derive(Default, Serialize)]
pub(crate) struct ReadResult {
    request_id: String,
    outcome: &'static str,
    error: Option<String>,
    lane: String,
    blocks: u64,
    bytes: u64,
    claim_seconds: f64,
    wait_seconds: f64,
    read_seconds: f64,
    commit_seconds: f64,
}

impl ReadResult {
    /// Awaits a fetch. A cancelled read may still hold its blocks when this returns.
    pub(crate) async fn unless_cancelled(
        request_id: &str,
        fetching: impl Future<Output = (Result<Blocks, TransferError>, Record)>,
        cancelled: &CancellationToken,
    ) -> Self {
        tokio::select! {
            // Poll the fetch first, so that even a fetch that is cancelled at once releases its
            // lease.
            biased;
            (blocks, record) = fetching => Self::new(record, blocks.err().map(|error| error.to_string())),
            () = cancelled.cancelled() => Self::failure(request_id, "cancelled", "the read was cancelled".into()),
        }
    }

    fn new(record: Record, error: Option<String>) -> Self {
        let Record { request_id, outcome, lane, blocks, bytes, claim, wait, read, commit, .. } =
            record;

        Self {
            request_id,
            outcome,
            error,
            lane,
            blocks,
            bytes,
            claim_seconds: claim.as_secs_f64(),
            wait_seconds: wait.as_secs_f64(),
            read_seconds: read.as_secs_f64(),
            commit_seconds: commit.as_secs_f64(),
        }
    }

    pub(crate) fn failure(request_id: &str, outcome: &'static str, error: String) -> Self {
        let request_id = request_id.into();
        let lane = "none".into();
        Self { request_id, outcome, error: Some(error), lane, ..Self::default() }
    }

    pub(crate) fn is_ok(&self) -> bool {
        self.error.is_none()
    }
}

pub(crate) fn parse_ticket(json: &str) -> PyResult<Ticket> {
    serde_json::from_str(json)
        .map_err(|error| raise::<PyValueError>(format!("not a ticket: {error}")))
}
