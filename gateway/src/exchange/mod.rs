//! One request, from admission to its answer's first byte, with retries.

mod attempt;
mod decode;
mod detached;
mod failure;
mod handoff;
mod inbound;
mod prefill;
mod relay;
mod release;
mod seat;
mod wish;

use std::{
    sync::Arc,
    time::{Duration, Instant},
};

use http::{HeaderName, HeaderValue, Request, Response, StatusCode};
use hyper::body::{Body as _, Incoming};
use kvgate_protocol::{
    ApiError, ClientRequest, Route,
    dialect::{Plan, RECORD_HEADER},
    http::{Body, BodyError, REQUEST_ID, full, receive, request_id, set_header},
};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{sleep, sleep_until},
};

pub(crate) use self::release::Releases;
use self::{
    attempt::{Answer, Exchange},
    decode::Content,
    failure::{Blame, Failure},
    inbound::Inbound,
    relay::Relay,
};
use crate::{Shared, account::Account, traces::Trace};

/// A retry that goes back to the same worker should not find it in the same instant.
const RETRY_PAUSE: Duration = Duration::from_millis(20);
/// Tries that failed on a connection which the engine had closed. They are not counted as retries.
const FREE_RETRIES: u32 = 2;

pub(crate) async fn serve(
    shared: Arc<Shared>,
    route: Route,
    mut request: Request<Incoming>,
) -> Response<Body> {
    let mut account = Account::new(request_id(request.headers()), route);
    account.trace = shared.exporter.as_ref().and_then(|it| Trace::begin(it, request.headers_mut()));
    let deadline = account.arrived + shared.config.timeouts.request;
    let outcome = tokio::select! {
        // When a leg's limit has passed as well, the request's came first, and no worker is blamed.
        biased;
        () = sleep_until(deadline.into()) => {
            let message = "the request had no answer within --request-timeout-secs";
            Err(ApiError::new(StatusCode::GATEWAY_TIMEOUT, "request_timeout", message).into())
        }
        outcome = admit_and_run(&shared, &mut account, request) => outcome,
    };

    let (id, timing) = (HeaderValue::try_from(&account.id), account.server_timing());
    let mut response = match outcome {
        Ok((answer, permit)) => respond(&shared, answer, account, permit),
        Err(Failure::Rejected(response)) => {
            (account.outcome, account.status) = ("rejected", Some(response.status()));
            (*response).map(full)
        }
        Err(Failure::Error(error, _)) => {
            (account.outcome, account.status) = (error.cause, Some(error.status));
            error.response()
        }
    };
    set_header(response.headers_mut(), REQUEST_ID, id.ok());
    set_header(response.headers_mut(), HeaderName::from_static("server-timing"), Some(timing));
    response
}

fn respond(
    shared: &Shared,
    answer: Answer,
    mut account: Account,
    permit: OwnedSemaphorePermit,
) -> Response<Body> {
    let Answer { reply, seat, correction } = answer;
    let (head, content) = reply.into_parts();
    account.status = Some(head.status);
    if let Some(record) = head.headers.get(RECORD_HEADER).and_then(|it| it.to_str().ok()) {
        account.transfers.push(record.into());
        account.inquiry.as_mut().and_then(|inquiry| inquiry.handoffs.pop());
    }
    let body = match content {
        Content::Whole(bytes) => {
            account.outcome = "ok";
            seat.on_success();
            full(correction.iter().fold(bytes, |bytes, correction| correction.reply(bytes)))
        }
        Content::Stream(stream) => Body::new(Relay::new(
            stream,
            seat,
            correction,
            account,
            permit,
            &shared.config.timeouts,
        )),
    };
    Response::from_parts(head, body)
}

async fn admit_and_run(
    shared: &Arc<Shared>,
    account: &mut Account,
    request: Request<Incoming>,
) -> Result<(Answer, OwnedSemaphorePermit), Failure> {
    let (config, (mut head, body)) = (&shared.config, request.into_parts());
    let (limit, declared) = (config.limits.payload_bytes, body.size_hint().lower());
    if declared > limit as u64 {
        return Err(ApiError::from(BodyError::TooLarge(limit)).into());
    }
    let admitted = shared.admission.admit(declared as usize, config.timeouts.queue).await;
    account.queue = account.arrived.elapsed();
    account.span("queue", account.arrived, admitted.as_ref().err().map(|error| error.cause));
    let (permit, mut body_permit) = admitted?;
    let bytes =
        receive(body, limit, config.timeouts.client, |len| body_permit.grow_to(len)).await?;

    let request = ClientRequest::parse(account.route, bytes).map_err(ApiError::from)?;
    let plan = if request.route == Route::Single {
        Plan::DecodeAlone
    } else {
        config.dialect.plan(&request)?
    };
    config.keys.swap_for_workers(&mut head.headers);
    let inbound = Arc::new(Inbound::new(head, request, &account.id, body_permit));
    let wish = wish::of(shared, &inbound, account).await?;
    let exchange = Exchange { shared, inbound, plan, wish, account, handoff: None };
    Ok((with_retries(exchange).await?, permit))
}

async fn with_retries(mut exchange: Exchange<'_>) -> Result<Answer, Failure> {
    let (mut retries, mut free_retries) = (exchange.shared.config.retries, FREE_RETRIES);
    let mut earlier = None;
    loop {
        exchange.account.attempts += 1;
        let (error, blame) = match exchange.attempt().await {
            // That no worker is left says less than how the last one failed.
            Err(Failure::Error(error, Blame::Final)) if error.cause == "no_worker" => {
                return Err(earlier.unwrap_or(error).into());
            }
            Err(Failure::Error(error, blame)) if blame != Blame::Final => (error, blame),
            outcome => return outcome,
        };
        if blame == Blame::StaleConnection && free_retries > 0 {
            free_retries -= 1;
        } else if retries > 0 {
            retries -= 1;
            let paused = Instant::now();
            sleep(RETRY_PAUSE).await;
            exchange.account.queue += paused.elapsed();
        } else {
            return Err(error.into());
        }
        metrics::counter!("kvgate_retries_total", "leg" => error.leg.name(), "cause" => error.cause).increment(1);
        earlier = Some(error);
    }
}
