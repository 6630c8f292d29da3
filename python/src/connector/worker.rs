//! One rank's side: it obeys orders in the background, and collects what has finished.

use std::{collections::HashMap, sync::Arc};

use futures_util::{FutureExt, future::join_all};
use kvtransfer::{Adopted, Digest, Fetch, Node, Ticket};
use parking_lot::Mutex;
use pyo3::{exceptions::PyValueError, prelude::*};
use serde::Serialize;
use tokio::sync::oneshot;
use tokio_util::sync::{CancellationToken, DropGuard};

use super::Order;
use crate::{
    errors::{Error, raise},
    node::Shared,
    pool::{Pool, Summary},
};

/// Of the tickets of a prefill with another number of ranks. Any more run out by themselves.
const RELEASES_MAX: usize = 256;

/// What has happened since vLLM last asked.
#[derive(Default, Serialize)]
struct News {
    /// Requests whose lent blocks are free.
    lent: Vec<String>,
    /// Requests whose load has ended, well or not.
    loaded: Vec<String>,
    /// Those of them whose blocks hold nothing that may be used.
    failed: Vec<String>,
    failed_blocks: Vec<u32>,
    records: Vec<Summary>,
}

struct Claim {
    room: Option<oneshot::Sender<Vec<u32>>>,
    _cancel_on_drop: DropGuard,
}

#[pyclass(module = "kvtransfer._native")]
pub(crate) struct Worker {
    shared: Arc<Shared>,
    cache: Adopted,
    rank: usize,
    claims: HashMap<String, Claim>,
    news: Arc<Mutex<News>>,
}

/// Reports a lease's end, on drop.
struct Lent(String, Arc<Mutex<News>>);

impl Drop for Lent {
    fn drop(&mut self) {
        self.1.lock().lent.push(std::mem::take(&mut self.0));
    }
}

#[pymethods]
impl Worker {
    #[new]
    fn new(pool: &Pool, rank: usize) -> Self {
        let (claims, news) = Default::default();
        Self { shared: Arc::clone(&pool.shared), cache: pool.cache.clone(), rank, claims, news }
    }

    /// For the scheduler to make this rank's tickets with.
    fn issuer(&self) -> PyResult<String> {
        serde_json::to_string(&self.shared.node()?.issuer()).map_err(raise::<Error>)
    }

    /// It does not wait for anything.
    fn obey(&mut self, orders: &str) -> PyResult<()> {
        let orders: Vec<(String, Order)> =
            serde_json::from_str(orders).map_err(raise::<PyValueError>)?;
        for (id, order) in orders {
            match order {
                Order::Lend { tickets, blocks } => self.lend(id, tickets, &blocks)?,
                Order::Claim { tickets, digests, blocks } => {
                    self.claim(id, tickets, digests, blocks)?
                }
                Order::Load { blocks } => {
                    let room = self.claims.get_mut(&id).and_then(|claim| claim.room.take());
                    room.and_then(|room| room.send(blocks).ok());
                }
                Order::Forget => drop(self.claims.remove(&id)),
            }
        }
        Ok(())
    }

    /// As JSON. Each thing is told once.
    fn take_news(&self) -> PyResult<String> {
        let news = std::mem::take(&mut *self.news.lock());
        serde_json::to_string(&news).map_err(raise::<Error>)
    }
}

impl Worker {
    fn lend(&self, id: String, tickets: Vec<Ticket>, blocks: &[u32]) -> PyResult<()> {
        let blocks = self.cache.blocks(blocks, Lent(id, Arc::clone(&self.news)));
        if let Some((ticket, blocks)) = tickets.into_iter().nth(self.rank).zip(blocks) {
            let node = self.shared.node()?;
            self.shared.spawn(async move { node.honour(&ticket, blocks).await });
        }
        Ok(())
    }

    fn claim(
        &mut self,
        id: String,
        tickets: Result<Vec<Ticket>, String>,
        digests: Vec<Digest>,
        blocks: u32,
    ) -> PyResult<()> {
        let ((sender, room), cancelled) = (oneshot::channel(), self.shared.closing.child_token());
        let claim = Claim { room: Some(sender), _cancel_on_drop: cancelled.clone().drop_guard() };
        self.claims.insert(id.clone(), claim);
        let (node, cache, news) = (self.shared.node()?, self.cache.clone(), Arc::clone(&self.news));
        let load = Load { id, rank: self.rank, digests, blocks, node, cancelled };
        self.shared.spawn(async move {
            let (room, (in_use, returned)) = (room.shared(), oneshot::channel::<()>());
            let destination = room.clone().map(move |ids| cache.blocks(&ids.ok()?, in_use));
            let summary = load.run(tickets, destination).await;
            // Until then a read may still write there, so vLLM must not reuse the blocks.
            let _ = returned.await;
            // A claim can fail while its request still queues. vLLM hears once it waits for news.
            let room =
                load.cancelled.run_until_cancelled(room.clone()).await.or(room.now_or_never());
            let mut news = news.lock();
            if let Some(Ok(blocks)) = room {
                if !summary.is_ok() {
                    news.failed.push(load.id.clone());
                    news.failed_blocks.extend(blocks);
                }
                news.loaded.push(load.id);
            }
            news.records.push(summary);
        });
        Ok(())
    }
}

struct Load {
    id: String,
    rank: usize,
    digests: Vec<Digest>,
    blocks: u32,
    node: Arc<Node>,
    cancelled: CancellationToken,
}

impl Load {
    async fn run(
        &self,
        tickets: Result<Vec<Ticket>, String>,
        destination: impl Future<Output = Option<kvtransfer::Blocks>>,
    ) -> Summary {
        let tickets = match tickets {
            Ok(tickets) => tickets,
            Err(flaw) => return Summary::failure(&self.id, "mismatch", flaw),
        };
        let (theirs, ours) = (tickets.len(), self.digests.len());
        let own =
            tickets.get(self.rank).zip(self.digests.get(self.rank)).filter(|_| theirs == ours);
        let Some((ticket, &digest)) = own else {
            let share = tickets.iter().skip(self.rank).step_by(ours.max(1)).take(RELEASES_MAX);
            join_all(share.map(|ticket| self.node.link().release(ticket))).await;
            let flaw =
                format!("prefill has a tensor-parallel size of {theirs}, and decode of {ours}");
            return Summary::failure(&self.id, "mismatch", flaw);
        };
        let fetch = Fetch { request_id: &self.id, ticket, digest, blocks: 0..self.blocks };
        Summary::of_fetch(&self.node, fetch, destination, &self.cancelled).await
    }
}
