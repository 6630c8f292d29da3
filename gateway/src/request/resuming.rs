//! A stream that goes on at another worker when its own breaks, or is about to be restarted.

use std::{
    future::poll_fn,
    sync::Arc,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::stream;
use http::{HeaderMap, Uri};
use http_body_util::StreamBody;
use hyper::body::Frame;
use kvgate_http::Body;
use kvgate_protocol::ClientRequest;
use kvgate_scheduler::{Role, RoutingRequest, WorkerId};
use metrics::{counter, histogram};
use parking_lot::Mutex;
use rand::seq::SliceRandom;
use serde_json::Value;
use tokio::time::timeout;

use super::{
    attempt::{Answer, Attempts},
    relay::{Break, DecodeLeg, Relay},
    roll_call,
};
use crate::{
    config::Config,
    dispatch::{Dispatcher, KeptGuard},
    handoff::{Content, Inbound},
    resume::{Obstacle, Seam, Transcript},
    upstream::Worker,
};

/// How many workers are asked to turn ids into text, and how long each may take.
const TOKENIZERS_MAX: usize = 3;
const TOKENIZER_TIMEOUT: Duration = Duration::from_secs(2);
/// How often a stream checks which other workers have died, and tries again without them.
const ROLL_CALLS_MAX: usize = 3;
/// A stream whose worker still serves waits at most this long for another worker, and then as long
/// again before its next try.
const MOVE_TIMEOUT: Duration = Duration::from_secs(1);

/// What it takes to send a request again. Its body is not kept.
pub(crate) struct Resumption {
    dispatcher: Arc<Dispatcher>,
    config: Arc<Config>,
    path: Uri,
    headers: HeaderMap,
    routing: RoutingRequest,
    transcript: Transcript,
    budget: KeptGuard,
    resumes_left: u32,
}

impl Resumption {
    /// Fails if the request could not be continued.
    pub(super) fn new(
        dispatcher: &Arc<Dispatcher>,
        inbound: &Inbound,
        routing: &RoutingRequest,
    ) -> Result<Box<Self>, Obstacle> {
        let transcript = Transcript::new(&inbound.request)?;
        let mut budget = KeptGuard::new(dispatcher);
        if !budget.cover(transcript.bytes()) {
            return Err(Obstacle::Budget);
        }
        Ok(Box::new(Self {
            dispatcher: Arc::clone(dispatcher),
            config: Arc::clone(&inbound.config),
            path: inbound.path.clone(),
            headers: inbound.headers.clone(),
            routing: RoutingRequest {
                is_retry: true,
                cache_reports: Vec::new(),
                ..routing.clone()
            },
            transcript,
            budget,
            resumes_left: inbound.config.resume_max,
        }))
    }

    /// The available workers of every role that could have a part in the rest of the answer.
    fn candidates(&self) -> Vec<Arc<Worker>> {
        let mut workers =
            Role::ALL.map(|role| self.dispatcher.workers_for(self.routing.model, role)).concat();
        self.dispatcher.with_fleet(|fleet, _| {
            workers.retain(|worker| fleet.revision_of(worker.id) == self.routing.revision);
        });
        workers
    }

    async fn find_seam(&self, failed: &[WorkerId]) -> Result<(ClientRequest, Seam), Obstacle> {
        if self.resumes_left == 0 {
            return Err(Obstacle::Limit);
        }
        let mut workers = self.candidates();
        workers.shuffle(&mut rand::rng());
        workers.sort_by_key(|worker| failed.contains(&worker.id));
        workers.truncate(TOKENIZERS_MAX);
        workers.reverse();
        let workers = Mutex::new(workers);
        self.transcript.find_seam(|path, body| self.ask_any(&workers, path, body)).await
    }

    /// A worker that fails is not asked again.
    async fn ask_any(
        &self,
        workers: &Mutex<Vec<Arc<Worker>>>,
        path: &'static str,
        body: Value,
    ) -> Option<Value> {
        let body = Bytes::from(body.to_string());
        loop {
            let worker = Arc::clone(workers.lock().last()?);
            let reply = worker.ask_tokenizer(path, &self.headers, body.clone());
            if let Ok(Some(reply)) = timeout(TOKENIZER_TIMEOUT, reply).await {
                return Some(reply);
            }
            workers.lock().pop();
        }
    }

    /// Other workers may have died with `old`, and the scheduler learns that only from their checks.
    async fn continue_after_failure(
        &mut self,
        relay: &mut Relay,
        old: &Worker,
    ) -> Result<(), Obstacle> {
        let start = Instant::now();
        let mut failed = vec![old.id];
        for _ in 0..ROLL_CALLS_MAX {
            let candidates = self.candidates();
            match self.continue_elsewhere(relay, &failed, None, start).await {
                Err(Obstacle::NoWorker) => {}
                outcome => return outcome,
            }
            let mut missing = roll_call::missing(&self.dispatcher, &candidates).await;
            missing.retain(|id| !failed.contains(id));
            if missing.is_empty() {
                return Err(Obstacle::NoWorker);
            }
            failed.extend(missing);
        }
        self.continue_elsewhere(relay, &failed, None, start).await
    }

    /// Starts the rest of the answer at another worker. The relay is changed only if that succeeds.
    async fn continue_elsewhere(
        &mut self,
        relay: &mut Relay,
        failed: &[WorkerId],
        max_wait: Option<Duration>,
        start: Instant,
    ) -> Result<(), Obstacle> {
        let (request, seam) = self.find_seam(failed).await?;
        let (config, open) = (&self.config, &mut *relay.open);
        let inbound = Inbound {
            config: Arc::clone(config),
            request,
            id: open.record.id.clone(),
            tenant: open.record.caller.namespace(),
            headers: self.headers.clone(),
            path: self.path.clone(),
            asks_for_ids: true,
            keep_alive: None,
            _budget: None,
        };
        let routing = RoutingRequest { tried: failed.to_vec(), max_wait, ..self.routing.clone() };
        let answer =
            timeout(config.timeouts.request, Attempts::new(open, inbound, routing).run()).await;
        let Ok(Ok(Answer { reply, slot, prefill })) = answer else {
            return Err(Obstacle::NoWorker);
        };
        let Content::Stream(stream) = reply.into_body() else { return Err(Obstacle::NoWorker) };
        open.on_stream_begun(slot);
        relay.leg = Some(DecodeLeg::new(config, stream, prefill, open.may_hide_output));
        relay.open.record.resumes += 1;
        self.transcript.continue_from(seam);
        self.resumes_left -= 1;
        histogram!("kvgate_resume_seconds").record(start.elapsed());
        Ok(())
    }
}

/// A relay, with `--resume-max` above 0.
pub(super) struct ResumingRelay {
    relay: Relay,
    resumption: Result<Box<Resumption>, Obstacle>,
    next_move: Instant,
}

impl ResumingRelay {
    pub(super) fn body(relay: Relay, mut resumption: Result<Box<Resumption>, Obstacle>) -> Body {
        if let (Ok(resumption), Some(slot)) = (&mut resumption, relay.open.slot()) {
            let Resumption { dispatcher, routing, .. } = &mut **resumption;
            dispatcher.with_fleet(|fleet, _| fleet.bind_to_weights_of(slot.worker().id, routing));
        }
        let this = Box::new(Self { relay, resumption, next_move: Instant::now() });
        let frames = stream::unfold(this, |mut this| async {
            Some((Ok(Frame::data(this.next().await?)), this))
        });
        Body::new(StreamBody::new(frames))
    }

    async fn next(&mut self) -> Option<Bytes> {
        loop {
            if self.relay.open.slot()?.worker().liveness.is_about_to_restart() {
                Box::pin(self.try_to_move()).await;
            }
            let broken = match poll_fn(|cx| self.relay.poll_next(cx)).await? {
                Ok(events) => match self.pass(events) {
                    Ok(events) => return Some(events),
                    Err(obstacle) => return Some(self.refuse_continuation(obstacle)),
                },
                Err(broken) => broken,
            };
            if let Some(last_events) = Box::pin(self.recover(broken)).await {
                return Some(last_events);
            }
        }
    }

    fn pass(&mut self, events: Bytes) -> Result<Bytes, Obstacle> {
        let Ok(resumption) = &mut self.resumption else { return Ok(events) };
        let Resumption { transcript, budget, .. } = &mut **resumption;
        let events = transcript.pass(events)?;
        if !budget.cover(transcript.bytes()) {
            transcript.give_up(Obstacle::Budget);
        }
        if self.relay.open.record.resumes > 0 {
            self.relay.open.record.tokens.usage.read(&events);
        }
        Ok(events)
    }

    /// Ends a stream whose new worker has not begun where it was asked to.
    fn refuse_continuation(&mut self, obstacle: Obstacle) -> Bytes {
        self.count(obstacle.name());
        let broken = self.relay.break_off(
            "stream_broken",
            "the decode worker's stream broke off, and another could not continue it",
            false,
        );
        self.relay.end(broken)
    }

    /// Returns the stream's last events, unless it goes on.
    async fn recover(&mut self, mut broken: Break) -> Option<Bytes> {
        let outcome = match (&mut self.resumption, self.relay.open.record.decode_worker.clone()) {
            (Err(obstacle), _) => Err(*obstacle),
            (Ok(resumption), Some(old)) if broken.may_resume => {
                if let Some(ending) = resumption.transcript.ending() {
                    self.relay.open.record.outcome = "ok";
                    self.count("resumed");
                    return Some(ending);
                }
                self.relay.open.record.on_attempt_failed(broken.error.leg, broken.error.cause);
                resumption.continue_after_failure(&mut self.relay, &old).await
            }
            (Ok(_), _) => Err(Obstacle::NoWorker),
        };
        self.count(outcome.map_or_else(Obstacle::name, |()| "resumed"));
        outcome.err()?;
        broken.events = self.pass(std::mem::take(&mut broken.events)).unwrap_or_default();
        Some(self.relay.end(broken))
    }

    /// The old worker goes on serving the stream if no other takes it.
    async fn try_to_move(&mut self) {
        let (Ok(resumption), Some(slot)) = (&mut self.resumption, self.relay.open.slot()) else {
            return;
        };
        if Instant::now() < self.next_move || resumption.transcript.ending().is_some() {
            return;
        }
        let old = [slot.worker().id];
        let before = self.relay.open.record.begin_move();
        let moved = resumption
            .continue_elsewhere(&mut self.relay, &old, Some(MOVE_TIMEOUT), Instant::now())
            .await;
        self.relay.open.record.end_move(before, moved.is_ok());
        match moved {
            Ok(()) => self.count("moved"),
            Err(_) => self.next_move = Instant::now() + MOVE_TIMEOUT,
        }
    }

    fn count(&mut self, outcome: &'static str) {
        self.relay.open.record.last_resume = Some(outcome);
        counter!("kvgate_resumes_total", "outcome" => outcome).increment(1);
    }
}
