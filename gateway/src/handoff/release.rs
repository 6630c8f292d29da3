//! Frees the blocks of an orphan: a hand-off that no decode worker will use. If this fails, they
//! are freed when their lease runs out.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::Uri;
use kvgate_protocol::{Leg, json::Object};
use kvgate_scheduler::{PrefillNeed, RoutingRequest, WorkerId};
use tokio::{
    runtime::Handle,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{
    lease::Lease,
    mooncake::{self, OpenLeg},
    reply::read_whole,
    tickets::release_tickets,
};
use crate::{
    dispatch::Dispatcher,
    engines::{KvSource, Release, capped, tiny_request},
    upstream::{Links, ShimSlot, Worker, leg_of},
};

const TASKS_MAX: usize = 32_768;
const AT_ONCE_MAX: usize = 64;
const ATTEMPTS: usize = 2;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
const DECODE_ABORT_TIMEOUT: Duration = Duration::from_secs(1);
/// Time for a decode worker to notice that its request was dropped. If it read on after the release,
/// it could put another request's KV into its prefix cache.
const ABORT_DELAY: Duration = Duration::from_millis(200);

/// Runs the clean-up that goes on after requests have ended.
pub(crate) struct Releaser {
    dispatcher: Arc<Dispatcher>,
    links: Arc<Links>,
    tasks: TaskTracker,
    concurrency: Semaphore,
    runtime: Handle,
}

impl Releaser {
    pub(crate) fn new(dispatcher: &Arc<Dispatcher>, links: &Arc<Links>) -> Self {
        Self {
            dispatcher: Arc::clone(dispatcher),
            links: Arc::clone(links),
            tasks: TaskTracker::new(),
            concurrency: Semaphore::new(AT_ONCE_MAX),
            runtime: Handle::current(),
        }
    }

    pub(crate) fn links(&self) -> &Links {
        &self.links
    }

    pub(crate) fn dispatcher(&self) -> &Dispatcher {
        &self.dispatcher
    }

    /// Runs a task that a shutdown waits for. Past the limit, the task is dropped.
    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if self.tasks.len() < TASKS_MAX {
            self.tasks.spawn_on(task, &self.runtime);
        } else {
            count("dropped");
        }
    }

    /// Waits until no task is left.
    pub(crate) async fn finish(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }

    pub(super) fn release(self: &Arc<Self>, lease: Box<Lease>, open_leg: Option<OpenLeg>) {
        let releaser = Arc::clone(self);
        self.spawn(async move {
            let outcome = match open_leg {
                Some(leg) => {
                    Box::pin(mooncake::close(&lease, leg)).await.map_or("failed", |()| "ok")
                }
                None => releaser.try_release(&lease).await,
            };
            count(outcome);
            if outcome == "failed" {
                tracing::warn!(
                    id = lease.request_id,
                    prefill = %lease.prefill().url,
                    "could not release an orphan's blocks: they wait out their lease"
                );
            }
        });
    }

    /// Returns the outcome, as the metric names it.
    async fn try_release(&self, lease: &Lease) -> &'static str {
        let how = lease.prefill().dialect.traits().release;
        let is_by_decode = !matches!(how, Release::Ticket | Release::Abort);
        match how {
            Release::CappedDecode if !lease.is_untouched => return "skipped",
            // A decode that has seen the hand-off frees the blocks itself when its request is dropped.
            Release::TinyDecodeOnce if lease.sent_to.is_some() => return "skipped",
            Release::Abort if lease.abort.is_none() => return "skipped",
            _ if is_by_decode && lease.sent_to.is_some() => sleep(ABORT_DELAY).await,
            _ => {}
        }
        let _permit = self.concurrency.acquire().await;
        let mut tried = Vec::new();
        let mut was_sent = false;
        for _ in 0..ATTEMPTS {
            if is_by_decode && Instant::now() >= lease.deadline {
                return "expired";
            }
            if was_sent && how == Release::TinyDecodeOnce {
                break;
            }
            let released = async {
                match how {
                    Release::Ticket => release_tickets(&self.links, &lease.members).await,
                    Release::Abort => abort_both_legs(lease).await,
                    Release::TinyDecode | Release::TinyDecodeOnce | Release::CappedDecode => {
                        let decode = self.decode_for(lease, &tried).await?;
                        tried.push(decode.id);
                        fetch_and_discard(lease, how, &decode, &mut was_sent).await
                    }
                }
            };
            if let Ok(Some(())) = timeout(ATTEMPT_TIMEOUT, released).await {
                return "ok";
            }
        }
        "failed"
    }

    /// The decode worker that had the request is asked first, since it then sees the request's
    /// abort before the release.
    ///
    /// Another is asked only once the first has shown that it is listening, or is gone. One that
    /// is cut off from us may still read the blocks, and no lease would run out to tell of that.
    async fn decode_for(&self, lease: &Lease, tried: &[WorkerId]) -> Option<Arc<Worker>> {
        if let Some(worker) = &lease.sent_to {
            if tried.is_empty() {
                return Some(Arc::clone(worker));
            }
            let check =
                worker.client.get_with("/health", lease.inbound.config.keys.engine.as_ref());
            if check.await.is_err_and(|error| !error.is_refused()) {
                return None;
            }
        }
        self.dispatcher.any_decode(&RoutingRequest {
            model: lease.inbound.model(),
            prefill: PrefillNeed::DoneBy(lease.prefill().id),
            tried: tried.into(),
            ..RoutingRequest::default()
        })
    }
}

fn count(outcome: &'static str) {
    metrics::counter!("kvgate_releases_total", "outcome" => outcome).increment(1);
}

async fn abort_both_legs(lease: &Lease) -> Option<()> {
    let abort = async |worker: &Worker| {
        let mut request =
            lease.inbound.upstream(lease.abort.clone()?.into(), &lease.request_id, None);
        *request.uri_mut() = Uri::from_static("/abort_request");
        read_whole(leg_of(worker.role()), worker.client.send(request).await.ok()?).await.ok()
    };
    // Only prefill's answer counts: it holds the blocks, and decode may be the one that failed.
    let decode = timeout(DECODE_ABORT_TIMEOUT, abort(lease.sent_to.as_ref()?));
    let (prefill, _) = tokio::join!(abort(lease.prefill()), decode);
    prefill.map(drop)
}

/// Stock vLLM has no call that frees a hand-off. A request for one token makes `decode` fetch the
/// blocks, which frees them.
async fn fetch_and_discard(
    lease: &Lease,
    how: Release,
    decode: &Worker,
    was_sent: &mut bool,
) -> Option<()> {
    let original = &lease.inbound.request;
    let body = match how {
        Release::CappedDecode => {
            Object::parse(capped(original, Vec::new()).ok()?.into_bytes()).ok()?
        }
        _ => tiny_request(original.body.get("model")).ok()?,
    };
    // These blocks may not be the prompt's, so whatever decode caches of them must never be used.
    let salt = Some(KvSource(rand::random()).salt(None));
    let shim_slot = decode.shim().map(ShimSlot::unreserved);
    let mut request = lease.decode_request(salt, &body, shim_slot.as_ref(), None).await.ok()?;
    if how != Release::CappedDecode {
        *request.uri_mut() = Uri::from_static("/v1/completions");
    }
    let call = decode.client.start(request).await.ok()?;
    *was_sent = true;
    read_whole(Leg::Decode, call.await.ok()?).await.ok().map(drop)
}
