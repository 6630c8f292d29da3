//! Finds out as much about a request as the policies in use need.

use std::time::Instant;

use kvgate_protocol::{ApiError, Route};
use twox_hash::XxHash3_64;

use super::inbound::Inbound;
use crate::{
    Shared,
    account::Account,
    fleet::Wish,
    kv_events,
    policy::{PolicyKind, Query},
};

pub(super) async fn of(
    shared: &Shared,
    inbound: &Inbound,
    account: &mut Account,
) -> Result<Wish, ApiError> {
    let (routing, Inbound { request, headers, .. }) = (&shared.config.routing, inbound);
    let policies = [routing.prefill, routing.decode];
    let mut wish = shared.fleet.wish(|| request.model().map(Into::into))?;
    let reads_prompt =
        request.route != Route::Single && policies.iter().any(|it| it.reads_prompt());
    wish.query = if reads_prompt { Query::of_prompt } else { Query::of_size }(&request.body);

    if policies.contains(&PolicyKind::ConsistentHash) {
        let header = headers.get(&routing.session_header).map(|value| value.as_bytes());
        let session = header.or_else(|| request.body.get("user"));
        wish.query.session = session.map(XxHash3_64::oneshot);
    }
    if reads_prompt && policies.contains(&PolicyKind::KvAware) {
        let start = Instant::now();
        Box::pin(kv_events::add_reports(shared, request, headers, &mut wish)).await;
        account.span("tokenize", start, None);
    }
    Ok(wish)
}
