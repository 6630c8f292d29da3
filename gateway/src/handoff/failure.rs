//! How an attempt can fail, and whose fault that is.

use std::fmt::Display;

use bytes::Bytes;
use http::{Response, StatusCode, header};
use kvgate_http::ClientError;
use kvgate_protocol::{ApiError, Leg, json, reply::disguised_status};

use crate::upstream::ShimError;

pub(crate) enum Failure {
    /// An engine says that the request itself is wrong. The client gets that reply as it is.
    Rejected(Box<Response<Bytes>>),
    Error(ApiError, Blame),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Blame {
    /// No other attempt would do better.
    Final,
    /// The worker of the error's leg.
    Worker,
    /// Either worker, or the link between them.
    Pair,
    /// The worker is sound but busy, or was slow to take the hand-off.
    Load,
    /// Some lease of the prefill worker has run out, or may have, and it may be this request's.
    Lease,
    /// The prefill worker cannot show that the lease held, so another hand-off would do no better.
    NoEvidence,
    /// The engine had closed an idle connection, and never received the request.
    StaleConnection,
    /// The gateway lacks something that may soon be free.
    Gateway,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Error(error, Blame::Final)
    }
}

impl Failure {
    pub(crate) fn cause(&self) -> &'static str {
        match self {
            Self::Rejected(_) => "rejected",
            Self::Error(error, _) => error.cause,
        }
    }

    /// For a stream whose status has been sent.
    pub(crate) fn to_error(&self) -> ApiError {
        match self {
            Self::Error(error, _) => error.clone(),
            Self::Rejected(reply) => {
                let message = json::get(reply.body(), &["error", "message"])
                    .and_then(|message| serde_json::from_slice::<String>(message).ok());
                let message = message.unwrap_or_else(|| "an engine refused the request".into());
                ApiError::new(reply.status(), self.cause(), message)
            }
        }
    }

    /// `what` must hold no address, since the client may see it.
    fn of_worker(
        leg: Leg,
        status: StatusCode,
        cause: &'static str,
        what: impl Display,
        blame: Blame,
    ) -> Self {
        let message = format!("the {} worker {what}", leg.name());
        Self::Error(ApiError::new(status, cause, message).on(leg), blame)
    }

    pub(super) fn connection(leg: Leg, error: &ClientError) -> Self {
        let (cause, blame) = match error {
            _ if error.is_local() => {
                return Self::Error(ApiError::no_descriptors(), Blame::Gateway);
            }
            ClientError::Connect(_) => ("unreachable", Blame::Worker),
            ClientError::Stale => ("stale_connection", Blame::StaleConnection),
            ClientError::Broken(_) | ClientError::Body(_) => ("broken", Blame::Worker),
        };
        Self::of_worker(leg, StatusCode::BAD_GATEWAY, cause, error, blame)
    }

    pub(crate) fn bad_reply(leg: Leg, what: &str) -> Self {
        Self::of_worker(leg, StatusCode::BAD_GATEWAY, "bad_reply", what, Blame::Worker)
    }

    pub(crate) fn too_slow(leg: Leg) -> Self {
        let status = StatusCode::GATEWAY_TIMEOUT;
        Self::of_worker(leg, status, "first_token_timeout", "gave no token in time", blame_for(leg))
    }

    pub(crate) fn worker_lost(leg: Leg) -> Self {
        let what = "stopped answering, and was taken out";
        Self::of_worker(leg, StatusCode::BAD_GATEWAY, "worker_down", what, Blame::Worker)
    }

    pub(super) fn lease_missed() -> Self {
        let what = "did not take the hand-off before its lease ran out";
        Self::of_worker(Leg::Decode, StatusCode::GATEWAY_TIMEOUT, "lease_missed", what, Blame::Load)
    }

    pub(super) fn unconfirmed_read(blame: Blame) -> Self {
        let what = "may have read KV blocks after their lease, so its answer was dropped";
        Self::of_worker(Leg::Decode, StatusCode::BAD_GATEWAY, "unconfirmed_read", what, blame)
    }

    pub(super) fn aborted() -> Self {
        let what = "has aborted its requests, or has gone";
        Self::of_worker(Leg::Decode, StatusCode::BAD_GATEWAY, "engine_failed", what, Blame::Worker)
    }

    pub(crate) fn shim_failed(blame: Blame) -> Self {
        let what = "has a shim that failed";
        Self::of_worker(Leg::Decode, StatusCode::BAD_GATEWAY, "shim_failed", what, blame)
    }

    pub(super) fn offer_failed(error: &ShimError) -> Self {
        tracing::warn!("a shim failed: {error}");
        Self::shim_failed(if matches!(error, ShimError::Link(_)) {
            Blame::Worker
        } else {
            Blame::Load
        })
    }

    /// An engine's own message on a 5xx may name its peers or quote the prompt, so it is dropped.
    pub(super) fn answered(leg: Leg, reply: Response<Bytes>) -> Self {
        let status = disguised_status(reply.status(), reply.body()).unwrap_or(reply.status());
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            let message = format!("the {} worker is overloaded", leg.name());
            let seconds = reply.headers().get(header::RETRY_AFTER);
            let retry_after = seconds.and_then(|seconds| seconds.to_str().ok()?.parse().ok());
            let error = ApiError { retry_after, ..ApiError::new(status, "overloaded", message) };
            return Self::Error(error.on(leg), Blame::Load);
        }
        // With 501, an engine says that its model lacks what the request asks for.
        if status.is_client_error() || status == StatusCode::NOT_IMPLEMENTED {
            return Self::Rejected(Box::new(reply));
        }
        let what = format_args!("failed with status {}", status.as_u16());
        Self::of_worker(leg, StatusCode::BAD_GATEWAY, "engine_failed", what, blame_for(leg))
    }
}

/// A decode worker also fails, or stalls, when it cannot read prefill's blocks.
fn blame_for(leg: Leg) -> Blame {
    if leg == Leg::Decode { Blame::Pair } else { Blame::Worker }
}
