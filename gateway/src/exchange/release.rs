//! Frees the blocks of a hand-off that no decode will use. If this fails, their lease runs out.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use http::Uri;
use kvgate_protocol::{
    Leg,
    dialect::{Release, capped, tiny_request},
    json::Object,
};
use kvtransfer::Ticket;
use tokio::{
    runtime::Handle,
    sync::Semaphore,
    time::{sleep, timeout},
};
use tokio_util::task::TaskTracker;

use super::{decode::with_handoff, handoff::Lease, inbound::read_whole};
use crate::{
    fleet::{ShimSlot, Worker},
    transfers::tickets,
};

const WAITING_MAX: usize = 32_768;
const AT_ONCE_MAX: usize = 64;
const ATTEMPTS: usize = 2;
const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);
/// Time for a decode to notice that its request was dropped. If it read on after the release, it
/// could put another request's KV into its prefix cache.
const ABORT_DELAY: Duration = Duration::from_millis(200);

/// The clean-up that goes on after requests have ended.
pub(crate) struct Releases {
    tasks: TaskTracker,
    turns: Semaphore,
    runtime: Handle,
}

impl Releases {
    pub(crate) fn new() -> Self {
        Self {
            tasks: TaskTracker::new(),
            turns: Semaphore::new(AT_ONCE_MAX),
            runtime: Handle::current(),
        }
    }

    pub(crate) fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if self.tasks.len() < WAITING_MAX {
            self.tasks.spawn_on(task, &self.runtime);
        } else {
            count("dropped");
        }
    }

    /// Waits until none is left.
    pub(crate) async fn finish(&self) {
        self.tasks.close();
        self.tasks.wait().await;
    }
}

fn count(outcome: &'static str) {
    metrics::counter!("kvgate_releases_total", "outcome" => outcome).increment(1);
}

pub(super) fn start(lease: Box<Lease>) {
    Arc::clone(&lease.shared).releases.spawn(async move {
        let outcome = release(&lease).await;
        count(outcome);
        if outcome == "failed" {
            let (id, prefill) = (&lease.id, &lease.prefill.url);
            tracing::warn!(id, %prefill, "could not release an orphan's blocks: they wait out their lease");
        }
    });
}

async fn release(lease: &Lease) -> &'static str {
    let how = lease.shared.config.dialect.traits().release;
    match (how, &lease.sent_to) {
        (Release::CappedDecode, _) if !lease.is_untouched => return "skipped",
        (Release::Abort, _) if lease.abort.is_none() => return "skipped",
        (Release::TinyDecode | Release::CappedDecode, Some(_)) => sleep(ABORT_DELAY).await,
        _ => {}
    }
    let _turn = lease.shared.releases.turns.acquire().await;
    for attempt in 0..ATTEMPTS {
        let by_decode = matches!(how, Release::TinyDecode | Release::CappedDecode);
        if by_decode && Instant::now() >= lease.deadline {
            return "expired";
        }
        let released = async {
            match how {
                Release::Ticket => by_ticket(lease).await,
                Release::Abort => by_abort(lease).await,
                Release::TinyDecode | Release::CappedDecode => {
                    by_request(lease, how, attempt).await
                }
            }
        };
        if let Ok(Some(())) = timeout(ATTEMPT_TIMEOUT, released).await {
            return "ok";
        }
    }
    "failed"
}

async fn by_ticket(lease: &Lease) -> Option<()> {
    let release = async |ticket: Ticket| {
        lease.shared.links.to(ticket.address()).ok()?.release(&ticket).await.ok()
    };
    join_all(tickets(&lease.members)?.into_iter().map(release)).await.into_iter().collect()
}

async fn by_abort(lease: &Lease) -> Option<()> {
    let abort = async |worker: &Worker| {
        let mut request = lease.inbound.upstream(lease.abort.clone()?.into(), &lease.id, None);
        *request.uri_mut() = Uri::from_static("/abort_request");
        read_whole(worker.role, worker.client.send(request).await.ok()?).await.ok()
    };
    // Only prefill holds blocks for another's sake. Decode may well be the one that failed.
    let (prefill, _) = tokio::join!(abort(&lease.prefill), abort(lease.sent_to.as_ref()?));
    prefill.map(drop)
}

async fn by_request(lease: &Lease, how: Release, attempt: usize) -> Option<()> {
    let (fleet, request) = (&lease.shared.fleet, &lease.inbound.request);
    let mut wish = fleet.wish(|| request.model().map(Into::into)).ok()?;
    // First the decode that had the request, since it takes the two in order.
    let worker = match lease.sent_to.clone() {
        Some(worker) if attempt == 0 && worker.is_available() => worker,
        sent_to => {
            wish.tried.extend(sent_to);
            Arc::clone(&*fleet.pick_decode(&wish, Some(&lease.prefill)).ok()?)
        }
    };
    let (body, path) = if how == Release::TinyDecode {
        (tiny_request(request.body.get("model")).ok()?, Uri::from_static("/v1/completions"))
    } else {
        (
            Object::parse(capped(request, Vec::new()).ok()?.into_bytes()).ok()?,
            lease.inbound.path.clone(),
        )
    };
    let shim_slot = worker.facts.read().shim.clone().map(ShimSlot::unreserved);
    let mut request = with_handoff(lease, &body, shim_slot.as_ref(), None).await.ok()?;
    *request.uri_mut() = path;
    let call = worker.client.start(request).await.ok()?;
    if lease.sent_to.is_some() {
        lease.prefill.doubtful_releases.fetch_add(1, Relaxed);
    }
    read_whole(Leg::Decode, call.await.ok()?).await.ok().map(drop)
}
