//! What the scheduler knows of a request.

use std::time::Duration;

use crate::{
    ids::{ModelKey, Revision, Role, WorkerId},
    prompt::Prompt,
};

/// What a request needs from its workers, and what the policies choose them by.
#[derive(Clone, Default)]
pub struct RoutingRequest {
    /// The model that it names.
    pub model: Option<ModelKey>,
    /// Its prompt's length, and perhaps its hashes.
    pub prompt: Prompt,
    /// The hash of its session's name.
    pub session: Option<u64>,
    /// How much of the prompt the engines report to have cached.
    pub cache_reports: Vec<CacheReport>,
    /// Whether it needs a prefill worker.
    pub prefill: PrefillNeed,
    /// How long it is willing to wait, if that is less than the queue's limit.
    pub max_wait: Option<Duration>,
    /// The worker that has the stored response that this request continues.
    pub pinned: Option<WorkerId>,
    /// The only workers that may generate its answer, in order, if a proxy has limited them.
    pub subset: Option<Box<[WorkerId]>>,
    /// The revision that has begun its answer. No other may finish that.
    pub revision: Option<Revision>,
    /// The kind of output that shows that its workers are responding. `None` if the request does
    /// not run the model.
    pub first_output: Option<FirstOutput>,
    /// Whether another proxy runs its legs, so that the end of its prefill is not seen.
    pub is_forwarded: bool,
    /// Whether it has had workers before. A retry goes ahead of the new requests of its class.
    pub is_retry: bool,
    /// Whether this is the last attempt after a failed hand-off. Decode then computes the prompt
    /// itself, if it can.
    pub has_given_up_handoffs: bool,
    /// The workers that have failed it. They get it again only if no other worker could.
    pub tried: Vec<WorkerId>,
}

impl RoutingRequest {
    /// Whether its subset and its revision allow this worker.
    pub(crate) fn allows(&self, id: WorkerId, role: Role, revision: Revision) -> bool {
        let subset = self.subset.as_ref().filter(|_| role.generates());
        subset.is_none_or(|subset| subset.binary_search(&id).is_ok())
            && self.revision.is_none_or(|own| own == revision)
    }
}

/// The first part of an answer that reaches the client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FirstOutput {
    /// A stream's first token.
    Token,
    /// The whole reply.
    Reply {
        /// The limit on its length, if the request has one.
        max_tokens: Option<u32>,
    },
}

/// Whether a request needs a prefill worker.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum PrefillNeed {
    /// It does, unless the settings let decode compute this prompt.
    #[default]
    Wanted,
    /// One worker must serve it alone.
    None,
    /// It does not run the model, so that even a decode that needs a prefill can serve it.
    NoModel,
    /// This worker has computed the prompt for an earlier attempt, and still holds the blocks.
    DoneBy(WorkerId),
}

/// How much of a prompt a worker holds, according to its KV events.
#[derive(Clone, Copy, Debug)]
pub struct CacheReport {
    /// The worker.
    pub worker: WorkerId,
    /// Its data-parallel rank.
    pub rank: u32,
    /// The cached tokens.
    pub cached: u64,
    /// False if events were missed, so that the worker may hold more.
    pub is_complete: bool,
}
