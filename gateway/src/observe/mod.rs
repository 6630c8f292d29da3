//! Watches requests: the log line, metrics, traces and the recording. It calls no worker, and decides
//! nothing.

mod log_line;
mod metrics;
mod observer;
mod phases;
mod placement;
mod request_record;
mod tokens;
mod trace_file;
mod traces;
mod transfers;

pub(crate) use self::{
    log_line::log_refusal,
    metrics::{count_first_token, count_token_gap},
    observer::Observer,
    phases::Phase,
    request_record::RequestRecord,
    transfers::{Ranks, overall_outcome},
};
