//! The routes on which an engine ignores the cache salt, and so has one prefix cache for all tenants.

use std::sync::Arc;

use http::StatusCode;
use kvgate_protocol::{ApiError, Route};
use kvgate_scheduler::Role;

use crate::{dispatch::Dispatcher, handoff::Inbound};

/// vLLM's `CohereEmbedRequest` has no `cache_salt`. Its other pooling requests have one.
const COHERE_EMBED: &str = "/v2/embed";

/// SGLang salts only what it generates: its `EmbeddingReqInput` and its scores have no salt.
pub(super) fn check_salt_is_honoured(
    dispatcher: &Arc<Dispatcher>,
    inbound: &Inbound,
) -> Result<(), ApiError> {
    if inbound.request.route != Route::Pooling {
        return Ok(());
    }
    // SGLang's decode workers serve none of these routes.
    let workers = dispatcher.workers_for(inbound.model(), Role::Regular);
    if inbound.path.path() != COHERE_EMBED && !workers.iter().any(|worker| worker.is_sglang()) {
        return Ok(());
    }
    let message = "the engine cannot keep tenants' caches apart on this route: see --tenant-cache";
    Err(ApiError::new(StatusCode::BAD_REQUEST, "unsalted_route", message))
}
