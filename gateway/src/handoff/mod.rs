//! The two legs of a request, and the hand-off of KV blocks between them.

mod decode;
mod detached;
mod failure;
mod guard;
mod inbound;
mod lease;
mod prefill;
mod release;
mod reply;
mod tickets;

pub(crate) use self::{
    decode::{Content, EventStream, run_decode},
    failure::{Blame, Failure},
    guard::Handoff,
    inbound::{Inbound, headers_for_workers},
    prefill::PrefillLeg,
    release::Releaser,
    tickets::fetch_transfer_records,
};
