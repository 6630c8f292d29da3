//! The scheduler's side: a state machine that turns vLLM's calls into orders.

use std::collections::HashMap;

use kvtransfer::{Digest, Issuer, Ticket};
use pyo3::{exceptions::PyValueError, prelude::*};
use serde::Deserialize;

use super::Order;
use crate::errors::{Error, raise};

struct Rank {
    issuer: Issuer,
    /// All else that decides its pages' bytes.
    layout: String,
}

/// A request that came with a hand-off.
enum Incoming {
    Claimed {
        tokens: usize,
    },
    /// It has had its one chance. After a failure or a preemption it is computed here.
    Loading,
}

#[pyclass(module = "kvtransfer._native")]
pub(crate) struct Scheduler {
    model: String,
    block_tokens: usize,
    ranks: Vec<Rank>,
    incoming: HashMap<String, Incoming>,
    orders: Vec<(String, Order)>,
}

#[pymethods]
impl Scheduler {
    /// `workers` has each rank's issuer and layout.
    #[new]
    fn new(model: String, block_tokens: usize, workers: Vec<(String, String)>) -> PyResult<Self> {
        if block_tokens == 0 || workers.is_empty() {
            return Err(raise::<PyValueError>("a scheduler needs a block size and a worker"));
        }
        let rank = |(issuer, layout): (String, _)| {
            Ok(Rank { issuer: serde_json::from_str(&issuer)?, layout })
        };
        let ranks = workers.into_iter().map(rank).collect::<serde_json::Result<_>>();
        let (incoming, orders) = Default::default();
        Ok(Self {
            model,
            block_tokens,
            ranks: ranks.map_err(raise::<PyValueError>)?,
            incoming,
            orders,
        })
    }

    /// Prefill has finished a prompt. Returns its tickets, or `None` if its blocks are not held.
    ///
    /// `context` is what decides the KV besides the tokens: adapter, salt, images.
    fn lend(
        &mut self,
        id: String,
        tokens: Vec<u32>,
        context: &str,
        mut blocks: Vec<u32>,
    ) -> PyResult<Option<String>> {
        let count = tokens.len().div_ceil(self.block_tokens);
        if !(1..=blocks.len()).contains(&count) {
            return Ok(None);
        }
        blocks.truncate(count);
        let promise = |(rank, digest): (&Rank, _)| {
            rank.issuer.promise(count as u32, tokens.len() as u64, digest)
        };
        let tickets: Vec<_> =
            self.ranks.iter().zip(self.digests(&tokens, context)).map(promise).collect();
        let json = serde_json::to_string(&tickets).map_err(raise::<Error>)?;
        self.orders.push((id, Order::Lend { tickets, blocks }));
        Ok(Some(json))
    }

    /// A request has arrived with this hand-off. One that is unusable becomes a failed load.
    fn claim(&mut self, id: String, tokens: Vec<u32>, context: &str, handoff: &str) {
        #[derive(Deserialize)]
        struct Handoff {
            tickets: Vec<Ticket>,
        }
        let tickets = serde_json::from_str(handoff).map(|Handoff { tickets }| tickets);
        // Not serde's message, which may quote a lease id.
        let tickets =
            tickets.map_err(|_| "kv_transfer_params holds no tickets of kvtransfer".into());
        let (digests, blocks) =
            (self.digests(&tokens, context), tokens.len().div_ceil(self.block_tokens) as u32);
        self.incoming.insert(id.clone(), Incoming::Claimed { tokens: tokens.len() });
        self.orders.push((id, Order::Claim { tickets, digests, blocks }));
    }

    /// How many tokens can be loaded, beyond the `cached` ones.
    fn loadable(&self, id: &str, cached: usize) -> usize {
        match self.incoming.get(id) {
            Some(Incoming::Claimed { tokens }) => tokens.saturating_sub(cached),
            _ => 0,
        }
    }

    /// Whether [`Self::allocated`] has any use for the request's blocks.
    fn awaits_blocks(&self, id: &str) -> bool {
        matches!(self.incoming.get(id), Some(Incoming::Claimed { .. }))
    }

    /// The request has all these blocks now, and vLLM waits for its last `external` tokens.
    fn allocated(&mut self, id: String, blocks: Vec<u32>, external: usize) {
        let Some(&Incoming::Claimed { tokens }) = self.incoming.get(&id) else { return };
        if external == 0 {
            return self.finished(id);
        }
        let cached = tokens.saturating_sub(external);
        let missing = blocks.get(cached / self.block_tokens..tokens.div_ceil(self.block_tokens));
        // Part of a block cannot be loaded, and a load into no blocks fails.
        let missing = missing.filter(|_| cached.is_multiple_of(self.block_tokens));
        self.incoming.insert(id.clone(), Incoming::Loading);
        self.orders.push((id, Order::Load { blocks: missing.unwrap_or_default().to_vec() }));
    }

    /// The request is over, however it ended.
    fn finished(&mut self, id: String) {
        if self.incoming.remove(&id).is_some() {
            self.orders.push((id, Order::Forget));
        }
    }

    fn has_orders(&self) -> bool {
        !self.orders.is_empty()
    }

    /// For every worker's `obey`.
    fn take_orders(&mut self) -> PyResult<String> {
        serde_json::to_string(&std::mem::take(&mut self.orders)).map_err(raise::<Error>)
    }
}

impl Scheduler {
    /// Each side computes these by itself, so another prompt's, model's or rank's is never read.
    fn digests(&self, tokens: &[u32], context: &str) -> Vec<Digest> {
        let tokens: Vec<u8> = tokens.iter().flat_map(|token| token.to_le_bytes()).collect();
        let prompt = Digest::of([self.model.as_bytes(), context.as_bytes(), &tokens]);
        let of_rank = |(index, rank): (usize, &Rank)| {
            let place = serde_json::json!([prompt, index, self.ranks.len(), self.block_tokens]);
            Digest::of([place.to_string().as_bytes(), rank.layout.as_bytes()])
        };
        self.ranks.iter().enumerate().map(of_rank).collect()
    }
}
