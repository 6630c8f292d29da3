//! Workers that list their models only to a key that clients bring. Such a worker gets no request
//! until a client's key has shown what it serves.

use std::{sync::Arc, time::Duration};

use futures_util::future::join_all;
use http::HeaderMap;
use kvgate_http::Key;
use kvgate_protocol::{ApiError, ClientRequest};
use kvgate_scheduler::{ModelKey, WorkerKinds};
use tokio::time::{sleep, timeout};

use crate::{
    config::Config,
    dispatch::Dispatcher,
    upstream::{Credentials, KeyVerdict, Worker},
};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Offers the request's key to the locked workers. The request waits for them only if the others
/// cannot serve it, and `kinds` is then read again.
pub(super) async fn unlock_workers(
    dispatcher: &Arc<Dispatcher>,
    config: &Config,
    headers: &HeaderMap,
    request: &ClientRequest,
    kinds: &mut WorkerKinds,
) -> Result<(), ApiError> {
    if !kinds.locked {
        return Ok(());
    }
    let model = request.model().map(|name| ModelKey::of(&name));
    let outcome = Box::pin(unlock_for(dispatcher, config, headers, model)).await;
    *kinds = dispatcher.with_fleet(|fleet, _| fleet.kinds_for(model));
    outcome
}

async fn unlock_for(
    dispatcher: &Arc<Dispatcher>,
    config: &Config,
    headers: &HeaderMap,
    model: Option<ModelKey>,
) -> Result<(), ApiError> {
    let can_serve = || dispatcher.with_fleet(|fleet, _| fleet.can_serve_model(model));
    let workers = dispatcher.locked_workers();
    let limit = config.health_timeout;
    // A key that was meant for this gateway goes no further.
    let mut headers = headers.clone();
    config.keys.swap_for_workers(&mut headers);
    let credentials = Credentials::of(&headers);
    if workers.is_empty() || can_serve() {
        let Some(credentials) = credentials else { return Ok(()) };
        for worker in workers {
            if !worker.borrowed_key.is_settled_or_busy(&credentials) {
                let credentials = credentials.clone();
                tokio::spawn(async move { offer(&worker, &credentials, limit).await });
            }
        }
        return Ok(());
    }
    let credentials = credentials.ok_or_else(|| Key::refusal("API"))?;
    let verdicts = join_all(workers.iter().map(|worker| offer(worker, &credentials, limit))).await;
    let is_pending =
        |worker: &Worker| worker.borrowed_key.get().is_some() && worker.info.read().is_locked;
    let checked = async {
        while workers.iter().any(|worker| is_pending(worker)) {
            sleep(POLL_INTERVAL).await;
        }
    };
    let _ = timeout(limit, checked).await;
    match verdicts.contains(&KeyVerdict::Refused) && !can_serve() {
        true => Err(Key::refusal("API")),
        false => Ok(()),
    }
}

async fn offer(worker: &Worker, credentials: &Credentials, limit: Duration) -> KeyVerdict {
    let verdict = worker.borrowed_key.offer(&worker.client, credentials, limit).await;
    if verdict == KeyVerdict::Unlocked {
        worker.request_check();
    }
    verdict
}
