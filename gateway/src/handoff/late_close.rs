//! Closes a decode leg that is not streamed, where decode then asks for its blocks a second time.
//!
//! Prefill no longer has them, and must be given something else to send. That must not come while
//! the first blocks are still held: it would take their place, and they would never be freed. So the
//! leg stays open until decode's metrics show that it has fetched them, or else to its end.

use std::time::{Duration, Instant};

use kvgate_http::Call;
use kvgate_protocol::Leg;
use tokio::time::{sleep, sleep_until, timeout};

use super::{lease::Lease, reply::read_whole};
use crate::{
    engines::LateClose,
    upstream::{Arrival, CounterWatch, Reading},
};

/// Time for a request to reach decode's queue, apart from a slow rendering of its prompt.
const ARRIVAL_TIME: Duration = Duration::from_secs(1);
/// Rendering is assumed to take as long as prefill's whole leg did, up to this limit.
const RENDERING_MAX: Duration = Duration::from_secs(10);
/// Requests that are sent closer together than this may reach the queue in either order.
const ORDER_MARGIN: Duration = Duration::from_millis(50);
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// A decode leg that has had no reply.
pub(super) struct OpenLeg {
    pub(super) call: Box<Call>,
    pub(super) arrival: Arrival,
}

/// `None` if a sender of prefill may have been left waiting.
pub(super) async fn close(lease: &Lease, mut leg: OpenLeg) -> Option<()> {
    let timeouts = &lease.inbound.config.timeouts;
    let decode = lease.sent_to.as_ref()?;
    let rules = decode.dialect.capabilities().late_close?;
    let fetched =
        until_fetched(lease, rules, decode.decode_queue(&lease.inbound.config)?, &leg.arrival);
    tokio::select! {
        biased;
        _ = &mut leg.call => return Some(()),
        fetched = timeout(timeouts.request, fetched) => fetched.ok()?,
    }
    // A request that has ended just now asks for nothing more, and its reply still comes.
    leg.call.hang_up();
    if let Ok(Ok(_)) = timeout(timeouts.first_token, &mut leg.call).await {
        return Some(());
    }
    drop(leg);
    sleep(POLL_INTERVAL).await;
    let (path, body) = (rules.refill)(&lease.inbound.request, &lease.members)?;
    let refill = lease.post(lease.prefill(), path, lease.prefill_rank, body);
    let reply = timeout(timeouts.first_token, refill.send()).await;
    read_whole(Leg::Prefill, reply.ok()?.ok()?).await.ok().map(drop)
}

/// Decode takes requests in order. So this request has left the queue if a later one has been
/// answered, or if the later ones alone account for the queue's length.
async fn until_fetched(
    lease: &Lease,
    rules: &LateClose,
    decode: CounterWatch<'_>,
    arrival: &Arrival,
) {
    let mut since = arrival.sent + ARRIVAL_TIME + lease.prefill_time.min(RENDERING_MAX);
    let later = arrival.sent + ORDER_MARGIN;
    let mut generated = None;
    loop {
        // Abandoned requests share one scrape in each interval.
        sleep_until((since + POLL_INTERVAL).into()).await;
        let asked = since.max(Instant::now() - POLL_INTERVAL);
        let reading = decode.read_since(asked).await;
        since = Instant::now();
        let Reading::Counted { page, .. } = reading else { continue };
        let Some(queue) = (rules.queue)(&page, arrival.rank) else { continue };
        // The gauges of a decode that is not generating may be old.
        let is_current =
            generated.replace(queue.generated).is_some_and(|last| last < queue.generated);
        let has_left = queue.waiting == 0
            || queue.is_one_queue
                && (arrival.has_answer_after(later)
                    || queue.waiting <= arrival.open_among(later..asked - ARRIVAL_TIME));
        if is_current && has_left && queue.fetching == 0 {
            return;
        }
    }
}
