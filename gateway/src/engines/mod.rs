//! Each engine's protocol for prefill and decode: how to write the two legs, whether they run in
//! turn or together, and how to free an orphan's blocks. Nothing here does I/O.

mod kvtransfer;
mod mooncake;
mod nixl;
mod salt;
mod sglang;
mod vllm;

use bytes::Bytes;
use http::HeaderName;

pub use self::{
    kvtransfer::KvTransfer,
    mooncake::{DecodeQueue, GENERATED_TOKENS, Mooncake, engine_ids},
    nixl::{EXPIRED_LEASES, LATE_READS_METRIC, NixlPull, NixlPush},
    salt::{KvSource, salt_owner},
    sglang::Sglang,
    vllm::{ABORTED_REQUESTS, Counter, capped, handoff_for, tiny_request},
};
use kvgate_protocol::{ApiError, ClientRequest, Pieces, Samples, json::Object};

/// Picks a data-parallel rank, on vLLM and on SGLang's OpenAI routes.
pub const RANK_HEADER: HeaderName = HeaderName::from_static("x-data-parallel-rank");

/// Where engines listen for their peers unless told otherwise.
pub const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;

/// Every dialect.
pub const ALL: [&dyn Dialect; 5] = [&NixlPull, &NixlPush, &Mooncake, &Sglang, &KvTransfer];

/// How a request is served.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Plan {
    /// Prefill, and then decode with what prefill replied.
    InTurn,
    /// Both at once: prefill does not finish until decode has joined it.
    Together,
    /// One set of blocks cannot serve it, so decode computes the prompt itself.
    DecodeAlone,
    /// As one request for each sample, whose replies are merged.
    Split(Samples),
}

/// How to free blocks that no decode will fetch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Release {
    /// Send any decode a [`tiny_request`] with the hand-off.
    TinyDecode,
    /// The same, but only once, and only if no decode has seen the hand-off. Prefill takes a second
    /// request for the same blocks for a transfer that is yet to come, and waits minutes for it.
    TinyDecodeOnce,
    /// Send any decode the request itself, [`capped`] at one token. If the blocks have been
    /// fetched already, that decode waits for them for minutes.
    CappedDecode,
    /// Tell the lender that the hand-off's ticket names.
    Ticket,
    /// POST [`Legs::abort`] to both workers' `/abort_request`.
    Abort,
}

/// The kinds of engine, which differ in their pages of health and metrics.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Engine {
    /// vLLM, or the built-in engine.
    Vllm,
    /// SGLang.
    Sglang,
}

/// What a dialect needs from the gateway, and how it behaves.
#[derive(Clone, Copy, Debug)]
pub struct Traits {
    /// The value of `--kv-connector`.
    pub name: &'static str,
    /// Whose engines speak it.
    pub engine: Engine,
    /// How orphans are freed.
    pub release: Release,
    /// Whether the engines match the legs by request id, so that a repeated id would cross two
    /// requests' KV.
    pub needs_unique_id: bool,
    /// Whether [`Pair::engine_id`] must be known.
    pub needs_engine_id: bool,
    /// Whether decode can get another request's KV, with no error, once a lease has run out.
    /// Prefill's [`EXPIRED_LEASES`] is then the only evidence.
    pub may_read_late: bool,
}

/// The two workers of one attempt.
pub struct Pair<'a> {
    /// Random, and new for each attempt.
    pub nonce: u128,
    /// Whose seal the id of a stored response gets.
    pub tenant: Option<&'a kvgate_protocol::Namespace>,
    /// Prefill's host, with brackets if it is an IPv6 address.
    pub prefill_host: &'a str,
    /// Where prefill listens for its peers.
    pub bootstrap_port: u16,
    /// Prefill's data-parallel rank, if one was picked.
    pub prefill_rank: Option<u32>,
    /// Decode's data-parallel rank, if one was picked.
    pub decode_rank: Option<u32>,
    /// The id of that prefill rank, from its bootstrap server.
    pub engine_id: Option<&'a str>,
}

/// What is known of an attempt before it starts.
pub struct Legs {
    /// The body for prefill.
    pub prefill: Pieces,
    /// The members to add to decode's body, if they do not depend on prefill's reply.
    pub handoff: Option<Object>,
    /// The body that aborts both legs, for [`Release::Abort`].
    pub abort: Option<Bytes>,
}

/// One engine's P/D protocol.
pub trait Dialect: Send + Sync {
    /// Its fixed properties.
    fn traits(&self) -> Traits;

    /// How to serve a request, or why it cannot be.
    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError>;

    /// Writes the legs.
    fn legs(&self, request: &ClientRequest, pair: &Pair<'_>) -> Result<Legs, ApiError>;

    /// The members to add to decode's body, after prefill's reply. `None` if it kept no blocks.
    fn handoff(&self, planned: Option<Object>, prefill_reply: &Object) -> Option<Object>;
}

fn object_of(value: &serde_json::Value) -> Result<Object, ApiError> {
    Ok(Object::parse(value.to_string().into())?)
}
