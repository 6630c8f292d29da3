//! One handle of an observed library: its transfers, their records, and the lender's confirmation.

use std::{
    sync::{Weak, mpsc},
    time::{Duration, Instant},
};

use super::{
    calls::{Call, call},
    control::Tap,
};
use crate::{
    Address, PeerState, Record, Refusal, TransferError, TransportError, TransportKind,
    ledger::{ObservedPeer, RegionUse},
};

/// Enough for a lender in the same cluster to answer, so that a read seldom waits for the engine's
/// next step.
const VERDICT_WAIT: Duration = Duration::from_micros(600);
/// A record has room for this much of a request's name, which a client may have chosen.
const NAME_CHARACTERS_MAX: usize = 160;

/// The peer, transport and lane of a transfer.
#[derive(Clone)]
pub(super) struct Route {
    pub(super) tap: Tap,
    pub(super) transport: TransportKind,
    pub(super) lane: String,
    pub(super) peer: String,
    pub(super) peer_entry: Weak<ObservedPeer>,
}

impl Route {
    fn publish(&self, request: Option<&str>, record: Record, lender: Option<&Address>) {
        if let Some(request) = request {
            let (peer, length) = (&self.peer, NAME_CHARACTERS_MAX);
            self.tap
                .ledger()
                .observe_transfer(format!("request={request:.length$} peer={peer} {record}"));
            self.tap.leave(request, record, lender);
        }
    }
}

/// One request's part of a transfer.
#[derive(Clone, Default)]
pub struct Share {
    /// `None` for a transfer that serves no request, which leaves no record.
    pub request: Option<String>,
    /// Its size.
    pub bytes: u64,
    /// Its number of contiguous pieces.
    pub pieces: u64,
}

/// What the lender has said of a read: that it counts, or why not.
pub type Verdict = Result<(), TransferError>;

/// A library's transfer handle, which is on the ledger until it is dropped. A transfer that is
/// still in flight then is recorded as cancelled.
pub struct Transfer {
    route: Route,
    entry: ObservedPeer,
    regions: Vec<RegionUse>,
    flight: Option<Flight>,
    confirmation: Option<mpsc::Receiver<Verdict>>,
}

struct Flight {
    request: Option<String>,
    lender: Option<Address>,
    began: Instant,
    post: Option<Duration>,
}

impl Transfer {
    pub(super) fn new(route: Route, entry: ObservedPeer, regions: Vec<RegionUse>) -> Self {
        Self { route, entry, regions, flight: None, confirmation: None }
    }

    /// Call this just before the library posts the transfer. For a read, `lender` is the peer's
    /// tap.
    pub fn begin(&mut self, request: Option<String>, lender: Option<Address>) {
        self.cancel();
        self.regions.iter().for_each(RegionUse::begin);
        self.entry.on_used(PeerState::InFlight);
        self.flight = Some(Flight { request, lender, began: Instant::now(), post: None });
    }

    /// Call this when the library's post returns, with the transfer running in the background.
    pub fn on_posted(&mut self) {
        if let Some(flight) = &mut self.flight {
            flight.post = Some(flight.began.elapsed());
        }
    }

    /// Records the end of a transfer that needs no confirmation.
    pub fn end(&mut self, has_succeeded: bool, shares: &[Share]) {
        let Some((flight, record)) = self.land(has_succeeded) else { return };
        for Share { request, bytes, pieces } in shares {
            let record = Record { bytes: *bytes, pieces: *pieces, ..record.clone() };
            self.route.publish(request.as_deref(), record, flight.lender.as_ref());
        }
    }

    /// Ends a successful read, and asks its lender to confirm it: see [`Self::verdict`].
    pub fn end_read(&mut self, bytes: u64, pieces: u64) {
        let Some((Flight { request, lender, .. }, record)) = self.land(true) else { return };
        let (Some(request), Some(lender)) = (request, lender) else { return };
        let (sender, receiver) = mpsc::sync_channel(1);
        self.confirmation = Some(receiver);
        let (route, began) = (self.route.clone(), Instant::now());
        self.route.tap.link().runtime().spawn(async move {
            let verdict = confirm(&route.tap, &lender, &request).await;
            let outcome = verdict.as_ref().map_or_else(TransferError::label, |()| Record::OK);
            let record = Record { outcome, bytes, pieces, commit: began.elapsed(), ..record };
            if verdict.is_ok() {
                route.tap.ledger().count_bytes_read(bytes);
            }
            // The engine may have released the handle.
            let _ = sender.send(verdict);
            route.publish(Some(&request), record, Some(&lender));
        });
    }

    /// The answer to [`Self::end_read`], once. `None` if the lender has not answered yet.
    pub fn verdict(&mut self, may_wait: bool) -> Option<Verdict> {
        let wait = if may_wait { VERDICT_WAIT } else { Duration::ZERO };
        match self.confirmation.as_ref().map(|receiver| receiver.recv_timeout(wait)) {
            Some(Ok(verdict)) => Some(verdict),
            Some(Err(mpsc::RecvTimeoutError::Timeout)) => None,
            _ => Some(Err(TransportError::closed().into())),
        }
    }

    fn land(&mut self, has_succeeded: bool) -> Option<(Flight, Record)> {
        let (flight, mut record) = self.take_flight()?;
        let state = if has_succeeded { PeerState::Idle } else { PeerState::Failed };
        self.entry.on_used(state);
        if let Some(peer) = self.route.peer_entry.upgrade() {
            peer.on_used(state);
        }
        record.outcome = if has_succeeded { Record::OK } else { "transport" };
        Some((flight, record))
    }

    fn take_flight(&mut self) -> Option<(Flight, Record)> {
        let flight = self.flight.take()?;
        self.regions.iter().for_each(RegionUse::end);
        let record = Record {
            lane: self.route.lane.clone(),
            post: flight.post.unwrap_or_default(),
            read: flight.began.elapsed(),
            ..Record::new("", None, self.route.transport)
        };
        Some((flight, record))
    }

    fn cancel(&mut self) {
        if let Some((Flight { request, lender, .. }, record)) = self.take_flight() {
            self.route.publish(request.as_deref(), record, lender.as_ref());
        }
    }
}

impl Drop for Transfer {
    fn drop(&mut self) {
        self.cancel();
    }
}

async fn confirm(tap: &Tap, lender: &Address, request: &str) -> Verdict {
    let question = Call::IsHeld { request };
    let is_held = match call(tap.link(), lender, &question).await {
        // A reader that was stalled finds its connection closed only when it uses it.
        Err(error) if !matches!(error, TransportError::TimedOut) => {
            call(tap.link(), lender, &question).await?
        }
        answer => answer?,
    };
    if is_held { Ok(()) } else { Err(TransferError::Refused(Refusal::Expired)) }
}
