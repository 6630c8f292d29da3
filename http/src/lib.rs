//! The HTTP that the services share: one listener loop, one client, bounded bodies, TLS and keys.
//!
//! This crate serves the `kvgate` binary. It is not a stable interface.

mod body;
mod client;
mod frames;
mod headers;
mod http1;
mod http2;
mod idle;
mod key;
mod origin;
mod server;
mod tls;

pub use body::{
    Body, BodyError, BodyReader, ReplyBody, RequestBody, collect, collect_paced, error_response,
    full, json_response, metrics_response, receive,
};
pub use client::{Call, Client, ClientError, Download, Message};
pub use headers::{
    REQUEST_ID, is_event_stream, remove_headers, request_id, set_header, strip_hop_by_hop,
};
pub use idle::IdleLimits;
pub use key::{Key, KeyDigest, KeyError};
pub use origin::{Origin, OriginError};
pub use server::{CLIENT_TIMEOUT, ClientAddress, Listener};
pub use tls::{ClientTls, Identity, ServerTls, TlsError};

/// Renders the process's metrics in Prometheus's text format.
pub type RenderMetrics = std::sync::Arc<dyn Fn() -> String + Send + Sync>;
