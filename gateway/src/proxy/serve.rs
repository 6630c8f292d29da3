//! Takes a request in, has it attempted, and turns the outcome into a response.

use std::{
    io,
    pin::{Pin, pin},
    sync::Arc,
    time::Instant,
};

use bytes::Bytes;
use futures_util::FutureExt;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, request::Parts};
use kvgate_http::{Body, BodyReader, REQUEST_ID, RequestBody, error_response, full, set_header};
use kvgate_protocol::{ApiError, ClientRequest, Route, Samples};
use kvgate_scheduler::{ModelKey, PrefillNeed, Quota, RoutingRequest, Upload, WorkerKinds};
use tokio::{
    sync::watch,
    time::{Sleep, sleep_until},
};

use super::{
    attempt::{Answer, Attempts, PrefillOutcome},
    caller::{Caller, shortened},
    keep_alive::with_keep_alive,
    locked::unlock_workers,
    phases::Phase,
    plan::plan,
    record::RequestRecord,
    recorder::Recorder,
    relay::{DecodeLeg, Relay},
    resume::{ResumingRelay, Resumption},
    routing::{add_cache_reports, needs_cache_reports, routing_request},
    salt::check_salt_is_honoured,
    samples::merge_samples,
    stall::StallTimer,
    stored,
    traces::Exporter,
    whole::LargeReply,
};
use crate::{
    config::Config,
    dispatch::{BodyGuard, Dispatcher, RequestPermit},
    engines::Plan,
    handoff::{Content, Failure, Inbound, Releaser},
    resume::Obstacle,
};

pub(super) const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");

pub(crate) struct Proxy {
    pub(super) dispatcher: Arc<Dispatcher>,
    releaser: Arc<Releaser>,
    exporter: Option<Arc<Exporter>>,
    recorder: Option<Arc<Recorder>>,
}

impl Proxy {
    pub(crate) fn new(
        dispatcher: &Arc<Dispatcher>,
        releaser: &Arc<Releaser>,
        config: &Config,
    ) -> io::Result<Self> {
        Ok(Self {
            dispatcher: Arc::clone(dispatcher),
            releaser: Arc::clone(releaser),
            exporter: config.traces.clone().map(Exporter::start),
            recorder: config.recording.as_ref().map(Recorder::start).transpose()?.map(Arc::new),
        })
    }

    /// Waits for what goes on after requests have ended: releases, log lines and traces.
    pub(crate) async fn finish(&self) {
        self.releaser.finish().await;
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
        if let Some(recorder) = &self.recorder {
            recorder.flush().await;
        }
    }

    /// Counts a call of any kind against its tenant's rates.
    pub(crate) fn take_request(&self, caller: &Caller) -> Result<(), ApiError> {
        let Some(quota) = caller.quota() else { return Ok(()) };
        RequestPermit::take_request(&self.dispatcher, caller.sender(), quota)
    }

    /// Passes a call about a stored response to the worker that has it.
    pub(crate) async fn forward_stored(
        &self,
        config: &Config,
        caller: &Caller,
        id: &str,
        head: Parts,
    ) -> Result<Response<Body>, ApiError> {
        stored::forward(&self.dispatcher, config, caller, id, head).await
    }

    pub(crate) async fn serve(
        self: &Arc<Self>,
        config: &Arc<Config>,
        route: Route,
        caller: Caller,
        request: Request<BodyReader>,
    ) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        let mut record = self.new_record(route, caller, &mut head.headers);
        let deadline = record.arrived + config.timeouts.request;
        let mut timer = pin!(sleep_until(deadline.into()));
        let planning = async {
            let mut admitted = self.admit(config, body, &mut record).await?;
            let Admitted { request, kinds, .. } = &mut admitted;
            unlock_workers(&self.dispatcher, config, &head.headers, request, kinds).await?;
            Ok((plan(&admitted.request, admitted.kinds, config.dialect)?, admitted))
        };
        let planned = until(timer.as_mut(), pin!(planning)).await;
        let outcome = match planned {
            Ok((Plan::Split(samples), admitted)) => {
                // The samples are charged in its place. If it kept its share, they might never fit.
                let Admitted { request, .. } = { admitted };
                return Box::pin(self.serve_samples(config, head, request, samples, record)).await;
            }
            Ok((plan, admitted)) if admitted.request.is_streamed() => {
                return self.serve_stream(config, head, admitted, plan, record).await;
            }
            Ok((plan, admitted)) => {
                let attempt = pin!(self.attempt(config, head, admitted, plan, None, &mut record));
                until(timer, attempt).await
            }
            Err(failure) => Err(failure),
        };
        respond(config, outcome, record)
    }

    /// Its attempts may outlive the response's head, so they own all that they need.
    fn serve_stream(
        self: &Arc<Self>,
        config: &Arc<Config>,
        head: Parts,
        admitted: Admitted,
        plan: Plan,
        mut record: RequestRecord,
    ) -> impl Future<Output = Response<Body>> + use<> {
        let (proxy, config) = (Arc::clone(self), Arc::clone(config));
        let (route, id) = (record.route, HeaderValue::try_from(&record.id).ok());
        let (keep_alive, comments) = watch::channel(Bytes::new());
        let serving = async move {
            let timer = pin!(sleep_until((record.arrived + config.timeouts.request).into()));
            let outcome = {
                let attempt =
                    proxy.attempt(&config, head, admitted, plan, Some(keep_alive), &mut record);
                until(timer, pin!(attempt)).await
            };
            let error = outcome.as_ref().err().map(Failure::to_error);
            (respond(&config, outcome, record), error)
        };
        with_keep_alive(route, id, comments, Box::pin(serving))
    }

    pub(super) fn new_record(
        &self,
        route: Route,
        caller: Caller,
        headers: &mut HeaderMap,
    ) -> RequestRecord {
        RequestRecord::new(route, caller, headers, self.exporter.as_ref())
    }

    pub(super) async fn admit(
        &self,
        config: &Config,
        body: BodyReader<impl RequestBody>,
        record: &mut RequestRecord,
    ) -> Result<Admitted, ApiError> {
        let permit =
            RequestPermit::arrive(&self.dispatcher, record.caller.sender(), record.caller.quota())?;
        let budget = permit.body_guard();
        let bytes = read_body(body, &permit, record).await;
        record.span("queue", record.arrived, bytes.as_ref().err().map(|error| error.cause));
        let mut request = ClientRequest::parse(record.route, bytes?)?;
        if !config.aliases.is_empty()
            && let Some(model) = request.model().and_then(|name| config.aliases.get(&*name))
        {
            request = request.with_model(model)?;
        }
        if let Some(isolation) = &record.caller.isolation {
            request = isolation.apply(request)?;
            if stored::is_follow_up(&request) {
                let resolving =
                    stored::resolve_follow_up(&self.dispatcher, config, &record.caller, request);
                request = Box::pin(resolving).await?;
            }
        }
        Ok(Admitted { kinds: self.kinds_for(&request), request, permit, budget, is_sample: false })
    }

    fn kinds_for(&self, request: &ClientRequest) -> WorkerKinds {
        let model = request.model().map(|name| ModelKey::of(&name));
        self.dispatcher.with_fleet(|fleet, _| fleet.kinds_for(model))
    }

    /// What the scheduler needs to know of a request. `record` gets its model and its size.
    pub(super) async fn routing_for(
        &self,
        inbound: &Inbound,
        kinds: WorkerKinds,
        plan: Plan,
        record: &mut RequestRecord,
    ) -> Result<RoutingRequest, ApiError> {
        record.model = inbound.request.model().map(|name| shortened(&name).into());
        if record.caller.needs_salt {
            check_salt_is_honoured(&self.dispatcher, inbound)?;
        }
        let mut routing = routing_request(inbound, kinds, &record.caller);
        if let Some(id) = stored::previous_response_id(&inbound.request) {
            let worker = Box::pin(stored::worker_for_follow_up(&self.dispatcher, inbound, &id));
            routing.pinned = worker.await?;
        }
        record.tokens.prompt_by_size = routing.prompt.tokens();
        if let Some(recorder) = self.recorder.as_ref().filter(|_| record.route.generates()) {
            let prompt = recorder.hash(&inbound.request);
            record.recording = prompt.map(|prompt| Box::new((prompt, Arc::clone(recorder))));
        }
        if needs_cache_reports(inbound, kinds) {
            let start = Instant::now();
            Box::pin(add_cache_reports(&self.dispatcher, inbound, &mut routing)).await;
            record.span("tokenize", start, None);
        }
        routing.prefill = match plan {
            _ if record.route == Route::Tokenizer => PrefillNeed::NoModel,
            Plan::DecodeAlone => PrefillNeed::None,
            _ => PrefillNeed::Wanted,
        };
        Ok(routing)
    }

    async fn attempt(
        &self,
        config: &Arc<Config>,
        head: Parts,
        Admitted { request, kinds, permit, budget, is_sample }: Admitted,
        plan: Plan,
        keep_alive: Option<watch::Sender<Bytes>>,
        record: &mut RequestRecord,
    ) -> Result<Begun, Failure> {
        let mut inbound =
            Inbound::new(config, head, request, &record.id, record.caller.namespace(), budget);
        let routing = self.routing_for(&inbound, kinds, plan, record).await?;
        let prefill_need = routing.prefill;
        let resumption =
            (config.resumes > 0 && inbound.request.is_streamed()).then(|| match is_sample {
                true => Err(Obstacle::Samples),
                false => Resumption::new(
                    &self.dispatcher,
                    &self.releaser,
                    &inbound,
                    &routing,
                    prefill_need,
                ),
            });
        inbound.keep_alive = keep_alive;
        inbound.asks_for_ids = matches!(resumption, Some(Ok(_)));
        let attempts = Attempts {
            dispatcher: &self.dispatcher,
            releaser: &self.releaser,
            permit: &permit,
            record,
            inbound: Arc::new(inbound),
            prefill_need,
            routing,
            handoff: None,
        };
        Ok(Begun { answer: attempts.run().await?, permit, resumption })
    }

    /// Each sample is a request of its own, with its own place in the queue and its own log line.
    fn serve_samples(
        self: &Arc<Self>,
        config: &Arc<Config>,
        head: Parts,
        original: ClientRequest,
        samples: Samples,
        first: RequestRecord,
    ) -> impl Future<Output = Response<Body>> + use<> {
        let route = original.route;
        let original = Arc::new(original);
        let mut records: Vec<_> =
            (1..samples.count()).map(|sample| first.for_sample(sample)).collect();
        records.insert(0, first);
        let responses = records.into_iter().enumerate().map(|(sample, mut record)| {
            let proxy = Arc::clone(self);
            let config = Arc::clone(config);
            let original = Arc::clone(&original);
            let head = head.clone();
            async move {
                let timer = pin!(sleep_until((record.arrived + config.timeouts.request).into()));
                let served = async {
                    let admitted =
                        proxy.admit_sample(original, &record.caller, samples, sample).await?;
                    proxy.attempt(&config, head, admitted, Plan::Together, None, &mut record).await
                };
                let outcome = until(timer, pin!(served)).await;
                respond(&config, outcome, record)
            }
        });
        merge_samples(samples, route, responses.map(FutureExt::boxed).collect())
    }

    /// The sample's copy of the body is made only once there is room for it.
    async fn admit_sample(
        &self,
        original: Arc<ClientRequest>,
        caller: &Caller,
        samples: Samples,
        sample: usize,
    ) -> Result<Admitted, ApiError> {
        // The request as a whole has been let in under the limit on open requests.
        let quota = caller.quota().map(|quota| Quota { open: None, ..quota });
        let permit = RequestPermit::arrive(&self.dispatcher, caller.sender(), quota)?;
        let budget = permit.body_guard();
        let size = original.body.bytes().len();
        permit.buffer(Upload { received: size, expected: size }).await?;
        let request = samples.request(&original, sample)?;
        Ok(Admitted { kinds: self.kinds_for(&request), request, permit, budget, is_sample: true })
    }
}

/// A request whose body has been read and charged.
pub(super) struct Admitted {
    pub(super) request: ClientRequest,
    /// The kinds of worker that its model has.
    pub(super) kinds: WorkerKinds,
    pub(super) permit: RequestPermit,
    pub(super) budget: BodyGuard,
    /// Whether it is one of the requests that the client's was split into.
    is_sample: bool,
}

/// A request whose answer has begun.
struct Begun {
    answer: Answer,
    permit: RequestPermit,
    /// `None` unless it is a stream, and streams are resumed.
    resumption: Option<Result<Box<Resumption>, Obstacle>>,
}

/// `served` is borrowed, since an `async fn` holds two copies of a future that it owns.
async fn until<T>(
    timer: Pin<&mut Sleep>,
    served: Pin<&mut impl Future<Output = Result<T, Failure>>>,
) -> Result<T, Failure> {
    tokio::select! {
        // If a leg's timeout has passed as well, the request's is reported, and no worker is blamed.
        biased;
        () = timer => Err(request_timeout().into()),
        outcome = served => outcome,
    }
}

pub(super) fn request_timeout() -> ApiError {
    let message = "the request had no answer within --request-timeout-secs";
    ApiError::new(StatusCode::GATEWAY_TIMEOUT, "request_timeout", message)
}

/// Reads the body, and has each part of it charged to the budget before the next is read.
async fn read_body(
    mut body: BodyReader<impl RequestBody>,
    permit: &RequestPermit,
    record: &mut RequestRecord,
) -> Result<Bytes, ApiError> {
    while !body.is_finished() {
        body.read_more().await?;
        record.phases.enter(Phase::Queue);
        let upload = Upload { received: body.received(), expected: body.expected() };
        permit.buffer(upload).await?;
        record.phases.enter(Phase::Read);
    }
    Ok(body.into_bytes())
}

fn respond(
    config: &Config,
    outcome: Result<Begun, Failure>,
    mut record: RequestRecord,
) -> Response<Body> {
    let id = HeaderValue::try_from(&record.id).ok();
    let timing = record.server_timing();
    let mut response = match outcome {
        Ok(begun) => pass_on(config, begun, record),
        Err(Failure::Rejected(response)) => {
            record.outcome = "rejected";
            record.status = Some(response.status());
            (*response).map(full)
        }
        Err(Failure::Error(error, _)) => {
            record.on_error(&error);
            record.status = Some(error.status);
            error_response(error)
        }
    };
    set_header(response.headers_mut(), REQUEST_ID, id);
    set_header(response.headers_mut(), SERVER_TIMING, Some(timing));
    response
}

fn pass_on(config: &Config, begun: Begun, mut record: RequestRecord) -> Response<Body> {
    let Begun { answer, mut permit, resumption } = begun;
    let Answer { reply, slot, prefill, may_hide_output } = answer;
    let (head, content) = reply.into_parts();
    record.status = Some(head.status);
    record.add_transfer_from(&head.headers);
    let body = match content {
        Content::Stream(stream) => {
            let stall = StallTimer::new(&config.timeouts, may_hide_output);
            let relay = Relay::new(DecodeLeg::new(stream, slot, prefill, stall), record, permit);
            match resumption {
                None => Body::new(relay),
                Some(resumption) => ResumingRelay::body(relay, resumption),
            }
        }
        Content::Whole(bytes, guard) => {
            slot.on_success();
            let bytes = match prefill {
                PrefillOutcome::Done(mut correction) => correction.reply(bytes),
                PrefillOutcome::Pending(_) => bytes,
            };
            record.tokens.usage.read(&bytes);
            permit.output_tokens = record.tokens.output();
            match guard.filter(|_| !bytes.is_empty()) {
                Some(guard) => {
                    Body::new(LargeReply { unsent: bytes, record, _guards: (guard, permit) })
                }
                None => {
                    record.outcome = "ok";
                    full(bytes)
                }
            }
        }
    };
    Response::from_parts(head, body)
}
