//! One connector's protocol for prefill and decode: how to write the two legs, whether they run in
//! turn or together, and how to free an orphan's blocks.

use std::collections::BTreeMap;

use bytes::Bytes;
use http::HeaderName;
use kvgate_protocol::{
    ApiError, ClientRequest, Namespace, Pieces, json::Object, prometheus::Scrape,
};
use kvtransfer::Address;
use serde::Deserialize;

use super::{
    engine::{Counter, Engine, Plan},
    transfer_counts::TransferCounters,
};

/// Picks a data-parallel rank, on vLLM and on SGLang's OpenAI routes.
pub(crate) const RANK_HEADER: HeaderName = HeaderName::from_static("x-data-parallel-rank");

/// Where engines listen for their peers unless told otherwise.
pub(crate) const DEFAULT_BOOTSTRAP_PORT: u16 = 8998;

/// One connector's P/D protocol.
pub trait Dialect: Send + Sync {
    /// Its fixed properties.
    fn capabilities(&self) -> &'static Capabilities;

    /// How to serve a request, or why it cannot be.
    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError> {
        (self.capabilities().engine.plan)(request)
    }

    /// Writes the legs.
    fn legs(&self, request: &ClientRequest, pair: &Pair<'_>) -> Result<Legs, ApiError>;

    /// The members to add to decode's body, after prefill's reply. `None` if it kept no blocks.
    fn handoff(
        &self,
        request: &ClientRequest,
        planned: Option<Object>,
        prefill_reply: &Object,
    ) -> Option<Object>;

    /// How to free blocks that no decode will fetch. `None` if that is needless, or would do harm.
    fn release(&self, orphan: &Orphan<'_>) -> Option<Release>;

    /// The JSON of the list of a hand-off's `kvtransfer` tickets.
    fn tickets<'a>(&self, _handoff: &'a Object) -> Option<&'a [u8]> {
        None
    }

    /// The taps that will have a hand-off's record. `collector` is the one that prefill's bootstrap
    /// server names.
    fn taps(&self, _handoff: &Object, _collector: Option<&Address>) -> Option<Taps> {
        None
    }
}

/// What a dialect needs from the gateway, and how it behaves.
#[derive(Clone, Copy)]
pub struct Capabilities {
    /// The value of `--kv-connector`.
    pub name: &'static str,
    pub(crate) engine: &'static Engine,
    /// Prefill does not finish until decode has joined it, and neither can serve alone.
    pub runs_legs_together: bool,
    /// Whether decode renews its leases through tickets, and leaves a record of each transfer.
    pub has_tickets: bool,
    /// Whether the engines match the legs by request id, so that a repeated id would cross two
    /// requests' KV.
    pub(crate) needs_unique_id: bool,
    /// The page of prefill's bootstrap server that has [`Pair::engine_id`], and how to read it.
    pub(crate) engine_ids: Option<(&'static str, ReadEngineIds)>,
    /// Whether prefill's bootstrap server names a tap, if the engine has one.
    pub(crate) has_collector: bool,
    pub(crate) late_reads: Option<&'static LateReads>,
    pub(crate) late_close: Option<&'static LateClose>,
    pub(crate) transfer_counters: Option<&'static TransferCounters>,
}

/// By data-parallel rank.
pub(super) type EngineIds = BTreeMap<u32, String>;
type ReadEngineIds = fn(&[u8]) -> Option<EngineIds>;

impl Capabilities {
    /// A dialect whose legs run in turn, and that needs nothing else.
    pub(super) const fn plain(name: &'static str, engine: &'static Engine) -> Self {
        Self {
            name,
            engine,
            runs_legs_together: false,
            has_tickets: false,
            needs_unique_id: false,
            engine_ids: None,
            has_collector: false,
            late_reads: None,
            late_close: None,
            transfer_counters: None,
        }
    }
}

/// How to detect late reads. In some dialects, decode can get another request's KV, with no error,
/// once a lease has run out.
pub(crate) struct LateReads {
    /// Counts the leases that ran out before a decode had read their blocks. It rises in the step
    /// that frees the blocks, and so before any other request can be given them.
    pub(crate) expired_leases: Counter,
    /// Counts the reads of blocks that prefill no longer held, whether their lease had run out or
    /// they had been read before.
    pub(crate) reads_metric: &'static str,
    /// Reads the id of the engine that made a hand-off. `None` if that hand-off cannot be read
    /// late.
    pub(crate) lender: fn(&Object) -> Option<&[u8]>,
    /// Whether the blocks of a request that is closed in decode's queue wait out their lease.
    pub(crate) closing_strands_blocks: bool,
}

/// How to close a decode leg that is not streamed. In some dialects, closing it makes decode ask
/// for its blocks a second time.
pub(crate) struct LateClose {
    /// The counter whose page has all that `queue` reads.
    pub(crate) counter: Counter,
    /// Reads the queue of one rank, or of all ranks if none is given.
    pub(crate) queue: fn(&Scrape, Option<u32>) -> Option<DecodeQueue>,
    /// The path and the body that give prefill something to send for that hand-off.
    pub(crate) refill: fn(&ClientRequest, &Object) -> Option<(&'static str, Pieces)>,
}

/// The requests at a decode that do not have their blocks yet.
pub(crate) struct DecodeQueue {
    /// All of them.
    pub(crate) waiting: usize,
    /// Those whose transfer is under way.
    pub(crate) fetching: usize,
    /// The tokens generated so far, which show that the other figures are being updated.
    pub(crate) generated: u64,
    /// False if the figures are sums over several data-parallel ranks.
    pub(crate) is_one_queue: bool,
}

/// The two workers of one attempt.
pub struct Pair<'a> {
    /// Random, and new for each attempt.
    pub(crate) nonce: u128,
    /// The tenant whose seal goes into the id of a stored response.
    pub(crate) tenant: Option<&'a Namespace>,
    /// Prefill's host, with brackets if it is an IPv6 address.
    pub(crate) prefill_host: &'a str,
    /// Where prefill listens for its peers.
    pub(crate) bootstrap_port: u16,
    /// Prefill's data-parallel rank, if one was picked.
    pub(crate) prefill_rank: Option<u32>,
    /// Decode's data-parallel rank, if one was picked.
    pub(crate) decode_rank: Option<u32>,
    /// The id of that prefill rank, from its bootstrap server.
    pub(crate) engine_id: Option<&'a str>,
}

/// What is known of an attempt before it starts.
pub struct Legs {
    /// The body for prefill.
    pub(crate) prefill: Pieces,
    /// The members to add to decode's body, if they do not depend on prefill's reply.
    pub(crate) handoff: Option<Object>,
    /// The body that aborts both legs, in dialects that have one.
    pub(crate) abort: Option<Bytes>,
}

/// Where the records of a hand-off's transfers will be.
#[derive(Clone, Deserialize, PartialEq)]
pub struct Taps {
    /// The lender's name for the request.
    pub(crate) request: String,
    pub(crate) addresses: Vec<Address>,
    /// Whether a decode with a tap has its reads confirmed there.
    pub(crate) confirms: bool,
}

/// A hand-off that no decode worker will use.
pub struct Orphan<'a> {
    pub(crate) request: &'a ClientRequest,
    /// [`Legs::abort`].
    pub(crate) abort: Option<&'a Bytes>,
    /// Whether a decode worker has been sent it, and so may have used it.
    pub(crate) was_sent: bool,
    /// Whether it is certain that no engine has begun to fetch the blocks, even if it was sent.
    pub(crate) is_untouched: bool,
}

/// How to free an orphan's blocks.
pub enum Release {
    /// Send any decode a request with the hand-off. Fetching the blocks frees them.
    Fetch {
        /// `None` for the client's own.
        path: Option<&'static str>,
        body: Object,
        /// Whether it may be sent again after a failure.
        may_repeat: bool,
    },
    /// Tell the lenders that [`Dialect::tickets`] names.
    Tickets,
    /// Post this body to this path of both workers.
    Abort(&'static str, Bytes),
}

pub(super) fn object_of(value: &serde_json::Value) -> Result<Object, ApiError> {
    Ok(Object::parse(value.to_string().into())?)
}
