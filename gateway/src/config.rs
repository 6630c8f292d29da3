//! A gateway's settings.

use std::time::Duration;

use http::{HeaderMap, HeaderName};
use kvgate_protocol::{Key, Leg, dialect::Dialect, http::ClientTls};

use crate::{
    clients::ClientKey,
    discovery::{Discovery, Member},
    policy::PolicyKind,
    traces::TraceConfig,
};

/// A gateway's settings.
#[derive(Clone)]
pub struct Config {
    /// The workers that are named outright.
    pub workers: Vec<Member>,
    /// Where more are found.
    pub discovery: Discovery,
    /// The engines' P/D protocol.
    pub dialect: &'static dyn Dialect,
    /// How workers are chosen.
    pub routing: Routing,
    /// The data-parallel ranks of each worker, which get requests in turn. With 1, none is named.
    pub ranks: u32,
    /// How long prefill keeps blocks that no decode has asked for.
    pub kv_lease: Duration,
    /// How often a request is tried again before its first byte.
    pub retries: u32,
    /// How often a healthy worker is checked. A breaker stays open as long.
    pub health_interval: Duration,
    /// Who may call, and what workers are shown.
    pub keys: Keys,
    /// For `https://` workers, in place of the system's certificates.
    pub worker_tls: Option<ClientTls>,
    /// Where spans go, if anywhere.
    pub traces: Option<TraceConfig>,
    /// For the links to shims and lenders, each of which takes its peer's transport.
    pub link: kvtransfer::LinkConfig,
    /// The bounds on work.
    pub limits: Limits,
    /// The bounds on time.
    pub timeouts: Timeouts,
}

/// How workers are chosen.
#[derive(Clone, Debug)]
pub struct Routing {
    /// For prefill.
    pub prefill: PolicyKind,
    /// For decode.
    pub decode: PolicyKind,
    /// What a policy may spend on remembering prompts.
    pub index_bytes: usize,
    /// The header that names a session. Without it, the body's `user` does.
    pub session_header: HeaderName,
    /// Decode alone serves a prompt of which it lacks fewer tokens than this.
    pub prefill_min_tokens: u64,
    /// Whether decode alone serves while no prefill worker is available.
    pub decode_without_prefill: bool,
    /// Where a worker publishes KV events, and replays them, unless it says otherwise.
    pub kv_ports: [u16; 2],
}

impl Routing {
    pub(crate) fn policy(&self, role: Leg) -> PolicyKind {
        if role == Leg::Prefill { self.prefill } else { self.decode }
    }
}

/// Who may call, and what workers are shown.
#[derive(Clone, Debug)]
pub struct Keys {
    /// With any, a client needs one.
    pub clients: Vec<ClientKey>,
    /// For the admin routes. Without one they are off.
    pub admin: Option<Key>,
    /// Sent to the workers, in place of the client's.
    pub engine: Option<Key>,
}

impl Keys {
    /// A key that was meant for this gateway goes no further. Any other is the engines' to check.
    pub(crate) fn swap_for_workers(&self, headers: &mut HeaderMap) {
        match &self.engine {
            Some(key) => key.put_in(headers),
            None if !self.clients.is_empty() => Key::strip(headers),
            None => {}
        }
    }
}

/// The bounds on work.
#[derive(Clone, Debug, PartialEq, Eq)]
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
