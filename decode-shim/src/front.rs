//! The shim's HTTP port: gRPC, its own metrics and reports, and everything else passed to the engine.

use std::{io, sync::Arc, time::Duration};

use http::{HeaderValue, Request, Response, StatusCode, Uri, header};
use http_body_util::BodyExt;
use hyper::body::Incoming;
use kvgate_audit::render::Page;
use kvgate_http::{
    Body, CLIENT_TIMEOUT, RenderMetrics, error_response, full, metrics_response, receive,
    set_header, strip_hop_by_hop,
};
use kvgate_protocol::{
    ApiError, ClientRequest, Leg, Pieces, Route,
    json::Object,
    shim::{INCARNATION_HEADER, Phase, SLOT_HEADER, ShimServer},
    strip_internal_headers,
};
use tokio::{
    sync::OwnedSemaphorePermit,
    time::{sleep, timeout},
};
use tonic::{Status, codegen::Service, server::NamedService};

use crate::{Shim, UPKEEP_INTERVAL, control::Control, gauges};

/// The time that gateways get to see that a pod is terminating, and to stop sending to it.
const GATEWAY_NOTICE: Duration = Duration::from_secs(5);
/// The kubelet gives up sooner, at the end of the pod's grace period.
const IDLE_WAIT_MAX: Duration = Duration::from_secs(3600);

pub(crate) async fn handle(
    shim: Arc<Shim>,
    render_metrics: RenderMetrics,
    mut request: Request<Incoming>,
) -> Response<Body> {
    match request.uri().path() {
        path if path.starts_with("/kvgate.shim.") => return grpc(shim, request).await,
        "/metrics" => {
            gauges::publish(&shim).await;
            return metrics_response(render_metrics());
        }
        path @ ("/audit" | "/audit.html") => {
            return report(&shim, path.ends_with(".html")).await.unwrap_or_else(error_response);
        }
        "/idle" => return until_idle(&shim).await.unwrap_or_else(error_response),
        "/engine/metrics" => *request.uri_mut() = Uri::from_static("/metrics"),
        _ => {}
    }
    let is_check = matches!(request.uri().path(), "/health" | "/ready");
    let incarnation = is_check.then_some(&shim.description.incarnation);
    let mut response =
        forward(&shim, request).await.unwrap_or_else(|error| error_response(error.on(Leg::Decode)));
    set_header(response.headers_mut(), INCARNATION_HEADER, incarnation);
    response
}

async fn grpc(shim: Arc<Shim>, request: Request<Incoming>) -> Response<Body> {
    let ours = ShimServer::<Control>::NAME;
    let theirs = request.uri().path().split('/').nth(1).unwrap_or_default();
    let Ok(response) = if theirs == ours {
        ShimServer::new(Control(shim)).call(request).await
    } else {
        let message = format!("the caller's wire version is {theirs:.40}, and ours is {ours}");
        tracing::warn!("refused a gRPC call: {message}");
        Ok(Status::unimplemented(message).into_http())
    };
    response.map(|body| body.map_err(io::Error::other).boxed_unsync())
}

/// For a pod's `preStop` hook: answers once no request is open.
async fn until_idle(shim: &Shim) -> Result<Response<Body>, ApiError> {
    let busy = |message| unavailable("busy", message);
    let _waiting = shim.idle_waits.try_acquire().map_err(|_| busy("too many wait already"))?;
    let wait = async {
        if *shim.slots.phase.borrow() != Phase::Drained {
            sleep(GATEWAY_NOTICE).await;
        }
        while !shim.is_idle() {
            sleep(UPKEEP_INTERVAL).await;
        }
    };
    timeout(IDLE_WAIT_MAX, wait).await.map_err(|_| busy("requests are still open"))?;
    Ok(Response::new(full("")))
}

async fn report(shim: &Shim, as_page: bool) -> Result<Response<Body>, ApiError> {
    let report = shim.audit().report().await.map_err(|error| unavailable("no_report", error))?;
    let (text, kind) = if as_page {
        (Page::of(&report).html(), "text/html; charset=utf-8")
    } else {
        let json = serde_json::to_string(&report);
        (json.map_err(|error| unavailable("no_report", error))?, "application/json")
    };
    let mut response = Response::new(full(text));
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(kind));
    Ok(response)
}

async fn forward(shim: &Shim, request: Request<Incoming>) -> Result<Response<Body>, ApiError> {
    let (mut head, body) = request.into_parts();
    let route = Route::of(head.uri.path()).unwrap_or(Route::Pooling);
    let (permit, offer) = admit(shim, route, head.headers.remove(SLOT_HEADER))?;
    let bytes = receive(body, shim.config.max_payload_bytes, CLIENT_TIMEOUT).await?;
    let body = match &offer {
        None if bytes.is_empty() => Pieces::default(),
        None => ClientRequest::parse(route, bytes)?.body.splice(&[]),
        Some(offer) => ClientRequest::parse(route, bytes)?.body.splice(&offer.as_edits()),
    };

    strip_hop_by_hop(&mut head.headers);
    strip_internal_headers(&mut head.headers);
    let mut upstream = Request::new(body);
    *upstream.uri_mut() = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
    *upstream.method_mut() = head.method;
    *upstream.headers_mut() = head.headers;
    let mut response =
        shim.engine.send(upstream).await.map_err(|error| match error.is_local() {
            true => ApiError::no_descriptors(),
            false => {
                ApiError::new(StatusCode::BAD_GATEWAY, "unreachable", format!("the engine {error}"))
            }
        })?;
    strip_hop_by_hop(response.headers_mut());
    Ok(response.map(|body| {
        // The slot is in use until the last byte, or until the client leaves.
        body.inspect_frame(move |_| _ = &permit).boxed_unsync()
    }))
}

fn admit(
    shim: &Shim,
    route: Route,
    slot: Option<HeaderValue>,
) -> Result<(OwnedSemaphorePermit, Option<Object>), ApiError> {
    if let Some(slot) = slot {
        let reserved = slot.to_str().ok().and_then(|slot| shim.slots.take(slot));
        return reserved.ok_or_else(|| unavailable("slot_expired", "the slot is not reserved"));
    }
    let pool = if route.generates() { &shim.slots.free } else { &shim.others };
    let Ok(permit) = Arc::clone(pool).try_acquire_owned() else {
        let message = "every slot of the engine is in use";
        return Err(ApiError::new(StatusCode::TOO_MANY_REQUESTS, "no_slot", message));
    };
    // While it drains it is still healthy. Once drained, a failing check gets it restarted.
    let is_drained = *shim.slots.phase.borrow() == Phase::Drained;
    if is_drained || (route.generates() && shim.slots.is_closed()) {
        return Err(unavailable("draining", "the engine is drained for a restart"));
    }
    Ok((permit, None))
}

fn unavailable(cause: &'static str, message: impl ToString) -> ApiError {
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, cause, message.to_string())
}
