//! Takes a request in, has it attempted, and turns the outcome into a response.

use std::{sync::Arc, time::Instant};

use bytes::Bytes;
use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use kvgate_protocol::{
    ApiError, ClientRequest, Route,
    dialect::{Plan, RECORD_HEADER},
    http::{Body, BodyReader, REQUEST_ID, full, set_header},
};
use kvgate_scheduler::Upload;
use tokio::time::sleep_until;

use super::{
    attempt::{Answer, Attempts},
    record::RequestRecord,
    relay::Relay,
    routing::{add_cache_reports, needs_cache_reports, routing_request},
    traces::Exporter,
};
use crate::{
    config::Config,
    dispatch::{Dispatcher, RequestPermit},
    handoff::{Content, Failure, Inbound, Releaser},
};

const SERVER_TIMING: HeaderName = HeaderName::from_static("server-timing");

pub(crate) struct Proxy {
    dispatcher: Arc<Dispatcher>,
    releaser: Arc<Releaser>,
    exporter: Option<Arc<Exporter>>,
}

impl Proxy {
    pub(crate) fn new(
        dispatcher: &Arc<Dispatcher>,
        releaser: &Arc<Releaser>,
        config: &Config,
    ) -> Self {
        Self {
            dispatcher: Arc::clone(dispatcher),
            releaser: Arc::clone(releaser),
            exporter: config.traces.clone().map(Exporter::start),
        }
    }

    /// Waits for what goes on after requests have ended: releases, log lines and traces.
    pub(crate) async fn finish(&self) {
        self.releaser.finish().await;
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
    }

    pub(crate) async fn serve(
        &self,
        config: &Arc<Config>,
        route: Route,
        mut request: Request<BodyReader>,
    ) -> Response<Body> {
        let mut record = RequestRecord::new(route, request.headers_mut(), self.exporter.as_ref());
        let deadline = record.arrived + config.timeouts.request;
        let outcome = tokio::select! {
            // If a leg's timeout has passed as well, the request's is reported, and no worker is blamed.
            biased;
            () = sleep_until(deadline.into()) => {
                let message = "the request had no answer within --request-timeout-secs";
                Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, "request_timeout", message).into())
            }
            outcome = self.run(config, &mut record, request) => outcome,
        };

        let id = HeaderValue::try_from(&record.id).ok();
        let timing = record.server_timing();
        let mut response = match outcome {
            Ok((answer, permit)) => respond(config, answer, record, permit),
            Err(Failure::Rejected(response)) => {
                record.outcome = "rejected";
                record.status = Some(response.status());
                (*response).map(full)
            }
            Err(Failure::Error(error, _)) => {
                record.outcome = error.cause;
                record.status = Some(error.status);
                error.response()
            }
        };
        set_header(response.headers_mut(), REQUEST_ID, id);
        set_header(response.headers_mut(), SERVER_TIMING, Some(timing));
        response
    }

    async fn run(
        &self,
        config: &Arc<Config>,
        record: &mut RequestRecord,
        request: Request<BodyReader>,
    ) -> Result<(Answer, RequestPermit), Failure> {
        let (head, body) = request.into_parts();
        let permit = RequestPermit::arrive(&self.dispatcher)?;
        let budget = permit.body_guard();
        let bytes = read_body(body, &permit, record).await;
        record.span("queue", record.arrived, bytes.as_ref().err().map(|error| error.cause));

        let request = ClientRequest::parse(record.route, bytes?).map_err(ApiError::from)?;
        let plan = match request.route {
            Route::Single => Plan::DecodeAlone,
            _ => config.dialect.plan(&request)?,
        };
        let inbound = Arc::new(Inbound::new(config, head, request, &record.id, budget));
        let mut routing = routing_request(&inbound);
        if needs_cache_reports(&inbound) {
            let start = Instant::now();
            Box::pin(add_cache_reports(&self.dispatcher, &inbound, &mut routing)).await;
            record.span("tokenize", start, None);
        }
        let attempts = Attempts {
            dispatcher: &self.dispatcher,
            releaser: &self.releaser,
            permit: &permit,
            record,
            inbound,
            plan,
            routing,
            handoff: None,
        };
        Ok((attempts.run().await?, permit))
    }
}

/// Reads the body, and has each part of it charged to the budget before the next is read.
async fn read_body(
    mut body: BodyReader,
    permit: &RequestPermit,
    record: &mut RequestRecord,
) -> Result<Bytes, ApiError> {
    while !body.is_finished() {
        body.read_more().await?;
        let queued = Instant::now();
        let upload = Upload { received: body.received(), expected: body.expected() };
        let charged = permit.buffer(upload).await;
        record.queue += queued.elapsed();
        charged?;
    }
    Ok(body.into_bytes())
}

fn respond(
    config: &Config,
    answer: Answer,
    mut record: RequestRecord,
    permit: RequestPermit,
) -> Response<Body> {
    let Answer { reply, slot, correction } = answer;
    let (head, content) = reply.into_parts();
    record.status = Some(head.status);
    if let Some(transfer) = head.headers.get(RECORD_HEADER).and_then(|value| value.to_str().ok()) {
        record.add_transfer(transfer);
    }
    let body = match content {
        Content::Whole(bytes) => {
            record.outcome = "ok";
            slot.on_success();
            full(correction.iter().fold(bytes, |bytes, correction| correction.reply(bytes)))
        }
        Content::Stream(stream) => {
            Body::new(Relay::new(stream, slot, correction, record, permit, &config.timeouts))
        }
    };
    Response::from_parts(head, body)
}
