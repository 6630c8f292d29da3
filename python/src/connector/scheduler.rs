//! The scheduler's side: a state machine that turns vLLM's calls into commands for the workers.

use std::collections::{BTreeMap, HashMap};

use kvtransfer::{Digest, Issuer, Ticket};
use pyo3::{exceptions::PyValueError, prelude::*};
use serde::Deserialize;

use super::Command;
use crate::errors::{Error, raise};

/// What must be equal in both engines besides the digest, by name.
type Traits = BTreeMap<String, String>;

struct Rank {
    issuer: Issuer,
    /// A description of the rank's cache layout, which goes into its digests.
    layout: String,
}

/// A request that came with a hand-off.
enum Incoming {
    Claimed {
        tokens: usize,
    },
    /// The load has started. A request loads only once: after a failure or a preemption, its prompt
    /// is computed locally.
    Loading,
}

#[pyclass(module = "kvtransfer._native")]
pub(crate) struct Scheduler {
    model: String,
    block_tokens: usize,
    ranks: Vec<Rank>,
    traits: Traits,
    incoming: HashMap<String, Incoming>,
    commands: Vec<(String, Command)>,
}

#[pymethods]
impl Scheduler {
    /// `workers` has each rank's issuer and layout.
    #[new]
    #[pyo3(signature = (model, block_tokens, workers, traits = Traits::new()))]
    fn new(
        model: String,
        block_tokens: usize,
        workers: Vec<(String, String)>,
        traits: Traits,
    ) -> PyResult<Self> {
        if block_tokens == 0 || workers.is_empty() {
            return Err(raise::<PyValueError>("a scheduler needs a block size and a worker"));
        }
        let rank = |(issuer, layout): (String, _)| {
            Ok(Rank { issuer: serde_json::from_str(&issuer)?, layout })
        };
        let ranks = workers.into_iter().map(rank).collect::<serde_json::Result<_>>();

        Ok(Self {
            model,
            block_tokens,
            ranks: ranks.map_err(raise::<PyValueError>)?,
            traits,
            incoming: HashMap::new(),
            commands: Vec::new(),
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
        let issue = |(rank, digest): (&Rank, _)| {
            rank.issuer.issue(count as u32, tokens.len() as u64, digest)
        };
        let tickets: Vec<_> =
            self.ranks.iter().zip(self.digests(&tokens, context)).map(issue).collect();
        let json = serde_json::to_string(&tickets).map_err(raise::<Error>)?;
        self.commands.push((id, Command::Lend { tickets, blocks }));
        Ok(Some(json))
    }

    /// Claims the hand-off of a new request. An unusable hand-off becomes a failed load.
    fn claim(&mut self, id: String, tokens: Vec<u32>, context: &str, handoff: &str) {
        #[derive(Deserialize)]
        struct Handoff {
            tickets: Vec<Ticket>,
            #[serde(default)]
            traits: Traits,
        }
        let handoff = serde_json::from_str::<Handoff>(handoff);
        let conflict = handoff
            .as_ref()
            .ok()
            .and_then(|handoff| self.conflict(&handoff.tickets, &handoff.traits));
        let tickets = handoff.map(|handoff| handoff.tickets);
        // Replace serde's message, which may quote a lease id.
        let tickets =
            tickets.map_err(|_| "kv_transfer_params holds no tickets of kvtransfer".into());
        let digests = self.digests(&tokens, context);
        let blocks = tokens.len().div_ceil(self.block_tokens) as u32;
        self.incoming.insert(id.clone(), Incoming::Claimed { tokens: tokens.len() });
        self.commands.push((id, Command::Claim { tickets, digests, blocks, conflict }));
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

    /// vLLM has allocated `blocks` for the request, and waits for the KV of its last `external`
    /// tokens.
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
        self.commands.push((id, Command::Load { blocks: missing.unwrap_or_default().to_vec() }));
    }

    /// The request is over, however it ended.
    fn finished(&mut self, id: String) {
        if self.incoming.remove(&id).is_some() {
            self.commands.push((id, Command::Forget));
        }
    }

    fn has_commands(&self) -> bool {
        !self.commands.is_empty()
    }

    /// Takes the queued commands, as JSON for each worker's `execute`.
    fn take_commands(&mut self) -> PyResult<String> {
        serde_json::to_string(&std::mem::take(&mut self.commands)).map_err(raise::<Error>)
    }
}

impl Scheduler {
    /// Why this engine cannot use blocks with these tickets and traits, if it cannot.
    fn conflict(&self, tickets: &[Ticket], traits: &Traits) -> Option<String> {
        let theirs = tickets.len();
        let ours = self.ranks.len();
        if theirs != ours {
            return Some(format!(
                "prefill has a tensor-parallel size of {theirs}, and decode of {ours}"
            ));
        }
        let mut own_traits = self.traits.iter();
        let (name, _) =
            own_traits.find(|&(name, own)| traits.get(name).is_some_and(|other| other != own))?;
        Some(format!("prefill and decode differ in their {name}"))
    }

    /// The digest for each rank. Prefill and decode each compute these, so the blocks of another
    /// prompt, model or rank are never read.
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
