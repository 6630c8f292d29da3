//! Frees the blocks of an orphan: a hand-off that no decode worker will use. If this fails, they
//! are freed when their lease runs out.

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::FutureExt;
use kvgate_http::Call;
use kvgate_protocol::{Leg, json::Object};
use kvgate_scheduler::{PrefillNeed, RoutingRequest, WorkerId};
use tokio::{
    runtime::Handle,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{
    inbound::LegHeaders,
    late_close::{self, OpenLeg},
    lease::Lease,
    lenders::release_tickets,
    reply::read_whole,
};
use crate::{
    dispatch::Dispatcher,
    engines::{KvSource, Orphan, Page, Release},
    upstream::{Links, PendingTransfer, ShimSlot, Worker, leg_of},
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
    pub(crate) links: Arc<Links>,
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
                    Box::pin(late_close::close(&lease, leg)).await.map_or("failed", |()| "ok")
                }
                None => releaser.try_release(&lease).await,
            };
            count(outcome);
            if outcome == "failed" {
                tracing::warn!(
                    id = lease.request_id.to_str().ok(),
                    prefill = %lease.prefill().url,
                    "could not release an orphan's blocks: they wait out their lease"
                );
            }
        });
    }

    /// Returns the outcome, as the metric names it.
    async fn try_release(&self, lease: &Lease) -> &'static str {
        let orphan = Orphan {
            request: &lease.inbound.request,
            abort: lease.abort.as_ref(),
            was_sent: lease.sent_to.is_some(),
            is_untouched: lease.is_untouched,
        };
        let Some(how) = lease.prefill().dialect.release(&orphan) else { return "skipped" };
        let is_by_decode = matches!(how, Release::Fetch { .. });
        if is_by_decode && orphan.was_sent {
            sleep(ABORT_DELAY).await;
        }
        let _permit = self.concurrency.acquire().await;
        let mut tried = Vec::new();
        let mut was_sent = false;
        for _ in 0..ATTEMPTS {
            if is_by_decode && Instant::now() >= lease.deadline {
                return "expired";
            }
            let released = async {
                match &how {
                    Release::Tickets => release_tickets(&self.links, &lease.tickets()?).await,
                    Release::Abort(path, body) => abort_both_legs(lease, path, body).await,
                    Release::Fetch { may_repeat: false, .. } if was_sent => None,
                    Release::Fetch { path, body, .. } => {
                        let decode = self.decode_for(lease, &tried).await?;
                        tried.push(decode.id);
                        let _transfer = PendingTransfer::begin(lease.prefill(), &decode);
                        let call = start_fetch(lease, &decode, *path, body).await?;
                        was_sent = true;
                        read_whole(Leg::Decode, call.await.ok()?).await.ok().map(drop)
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
            let pages = worker.pages(&lease.inbound.config);
            let check = pages.get(Page::At(worker.engine().health_paths[0]));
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

async fn abort_both_legs(lease: &Lease, path: &str, body: &Bytes) -> Option<()> {
    let abort = async |worker: &Worker| {
        let reply = lease.post(worker, path, None, body.clone().into()).send().await.ok()?;
        read_whole(leg_of(worker.role()), reply).await.ok()
    };
    // Only prefill's answer counts: it holds the blocks, and decode may be the one that failed.
    let decode = timeout(DECODE_ABORT_TIMEOUT, abort(lease.sent_to.as_ref()?));
    let (prefill, _) = tokio::join!(abort(lease.prefill()), decode);
    prefill.map(drop)
}

/// Sends `decode` the request that makes it fetch the blocks. The shim's slot, if any, lasts as
/// long as the call.
async fn start_fetch(
    lease: &Lease,
    decode: &Worker,
    path: Option<&str>,
    body: &Object,
) -> Option<impl Future<Output = <Call as Future>::Output> + use<>> {
    // These blocks may not be the prompt's, so whatever decode caches of them must never be used.
    let salt = Some(KvSource(rand::random()).salt(None));
    let shim_slot = decode.shim().map(ShimSlot::unreserved);
    let body = lease.decode_body((&lease.members, salt), body, shim_slot.as_ref()).await.ok()?;
    let headers = LegHeaders::new(&lease.request_id, None, shim_slot.as_ref());
    let call = lease.inbound.post(decode, path, &headers, body).start().await.ok()?;
    Some(call.inspect(move |_| drop(shim_slot)))
}
