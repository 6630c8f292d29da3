//! A gateway's settings.

use std::time::Duration;

use kvgate_protocol::{dialect::Dialect, http::Origin};

use crate::policy::PolicyKind;

/// A gateway's settings.
#[derive(Clone)]
pub struct Config {
    /// The prefill workers.
    pub prefill: Vec<PrefillWorker>,
    /// The decode workers, or their shims.
    pub decode: Vec<Origin>,
    /// The engines' P/D protocol.
    pub dialect: &'static dyn Dialect,
    /// How prefill workers are chosen.
    pub prefill_policy: PolicyKind,
    /// How decode workers are chosen.
    pub decode_policy: PolicyKind,
    /// The data-parallel ranks of each worker, which get requests in turn. With 1, none is named.
    pub ranks: u32,
    /// How long prefill keeps blocks that no decode has asked for.
    pub kv_lease: Duration,
    /// How often a request is tried again before its first byte.
    pub retries: u32,
    /// How often a healthy worker is checked. A breaker stays open as long.
    pub health_interval: Duration,
    /// The bearer token of the admin routes. Without one they are off.
    pub admin_key: Option<String>,
    /// For the links to shims and lenders, each of which takes its peer's transport.
    pub link: kvtransfer::LinkConfig,
    /// The bounds on work.
    pub limits: Limits,
    /// The bounds on time.
    pub timeouts: Timeouts,
}

/// A prefill worker.
#[derive(Clone, Debug)]
pub struct PrefillWorker {
    /// Its HTTP server.
    pub origin: Origin,
    /// Where SGLang and Mooncake listen for their peers.
    pub bootstrap_port: u16,
}

/// The bounds on work.
#[derive(Clone, Debug)]
pub struct Limits {
    /// Requests that are admitted and have not ended.
    pub requests: usize,
    /// Requests that wait for admission.
    pub queue: usize,
    /// One request's body, in bytes.
    pub payload_bytes: usize,
    /// The bodies of all requests that have not begun to be answered, in bytes.
    pub buffered_bytes: usize,
    /// The requests that this gateway gives one decode worker at once.
    pub decode_slots: usize,
}

/// The bounds on time.
#[derive(Clone, Debug)]
pub struct Timeouts {
    /// For a client's headers, a pause in its body, and its idle connection.
    pub client: Duration,
    /// For admission, and again for a decode slot.
    pub queue: Duration,
    /// For a connection to a worker.
    pub connect: Duration,
    /// For prefill's reply, and again for the first event of decode's stream.
    pub first_token: Duration,
    /// For each later event.
    pub token_gap: Duration,
    /// For all that comes before the answer's first byte.
    pub request: Duration,
}
