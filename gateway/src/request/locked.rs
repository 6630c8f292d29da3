//! Workers that list their models only to a key that clients bring. Such a worker gets no request
//! until a client's key has shown what it serves.

use std::time::Duration;

use futures_util::future::join_all;
use kvgate_http::Key;
use kvgate_protocol::ApiError;
use tokio::time::{sleep, timeout};

use crate::{
    dispatch::Dispatcher,
    handoff::Inbound,
    upstream::{Credentials, KeyVerdict, Worker},
};

const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Offers the request's key to the locked workers. The request waits for them only if the others
/// cannot serve it.
pub(super) async fn unlock_workers(
    dispatcher: &Dispatcher,
    inbound: &Inbound,
) -> Result<(), ApiError> {
    let model = inbound.model();
    let can_serve = || dispatcher.with_fleet(|fleet, _| fleet.can_serve_model(model));
    let workers = dispatcher.locked_workers();
    let limit = inbound.config.health_timeout;
    let credentials = Credentials::of(&inbound.headers);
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
