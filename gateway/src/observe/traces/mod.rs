//! One trace for each request, for OpenTelemetry.
//!
//! A request's record already has every phase and its time. So spans are plain values that are sent
//! when the request ends, and a request that is not traced pays nothing.

mod export;
mod trace;

pub(super) use self::{
    export::Exporter,
    trace::{Span, SpanKind, Trace},
};
