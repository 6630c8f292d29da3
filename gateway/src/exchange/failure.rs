//! How an attempt can fail, and whose fault that is.

use bytes::Bytes;
use http::{Response, StatusCode};
use kvgate_protocol::{ApiError, Leg, http::ClientError, reply};

use crate::fleet::ShimError;

pub(super) enum Failure {
    /// An engine says that the request itself is wrong. The client gets that reply as it is.
    Rejected(Box<Response<Bytes>>),
    Error(ApiError, Blame),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Blame {
    /// No other attempt would do better.
    Final,
    /// The worker of the error's leg.
    Worker,
    /// Either worker, or the way between them.
    Pair,
    /// The worker is sound but busy, or was slow to take the hand-off.
    Load,
    /// The engine closed an idle connection just as it was reused.
    StaleConnection,
}

impl From<ApiError> for Failure {
    fn from(error: ApiError) -> Self {
        Self::Error(error, Blame::Final)
    }
}

impl Failure {
    pub(super) fn cause(&self) -> &'static str {
        match self {
            Self::Rejected(_) => "rejected",
            Self::Error(error, _) => error.cause,
        }
    }

    /// `what` must hold no address: the client may see it.
    fn of(
        leg: Leg,
        status: StatusCode,
        cause: &'static str,
        what: impl std::fmt::Display,
        blame: Blame,
    ) -> Self {
        let message = format!("the {} worker {what}", leg.name());
        Self::Error(ApiError::new(status, cause, message).on(leg), blame)
    }

    pub(super) fn connection(leg: Leg, error: &ClientError) -> Self {
        let (cause, blame) = match error {
            ClientError::Connect(_) => ("unreachable", Blame::Worker),
            ClientError::Stale => ("stale_connection", Blame::StaleConnection),
            ClientError::Broken(_) | ClientError::Body(_) => ("broken", Blame::Worker),
        };
        Self::of(leg, StatusCode::BAD_GATEWAY, cause, error, blame)
    }

    pub(super) fn bad_reply(leg: Leg, what: &str) -> Self {
        Self::of(leg, StatusCode::BAD_GATEWAY, "bad_reply", what, Blame::Worker)
    }

    pub(super) fn too_slow(leg: Leg) -> Self {
        let blame = if leg == Leg::Decode { Blame::Pair } else { Blame::Worker };
        Self::of(
            leg,
            StatusCode::GATEWAY_TIMEOUT,
            "first_token_timeout",
            "gave no token in time",
            blame,
        )
    }

    pub(super) fn lease_missed() -> Self {
        let what = "did not take the hand-off before its lease ran out";
        Self::of(Leg::Decode, StatusCode::GATEWAY_TIMEOUT, "lease_missed", what, Blame::Load)
    }

    pub(super) fn shim(error: &ShimError) -> Self {
        tracing::warn!("a shim failed: {error}");
        let blame = if matches!(error, ShimError::Link(_)) { Blame::Worker } else { Blame::Load };
        Self::of(
            Leg::Decode,
            StatusCode::BAD_GATEWAY,
            "shim_failed",
            "has a shim that failed",
            blame,
        )
    }

    /// Passes a whole reply if it is a success, by its status and by its content.
    pub(super) fn check(leg: Leg, mut reply: Response<Bytes>) -> Result<Response<Bytes>, Self> {
        if reply.status().is_success() {
            let Some(inside) = reply::failure(reply.body()) else { return Ok(reply) };
            *reply.status_mut() = inside.status;
        }
        Err(Self::answered(leg, reply))
    }

    /// An engine's own words on a 5xx may name its peers or quote the prompt, so they are dropped.
    pub(super) fn answered(leg: Leg, reply: Response<Bytes>) -> Self {
        let status = reply.status();
        if matches!(status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            return Self::of(leg, status, "overloaded", "is overloaded", Blame::Load);
        }
        if status.is_client_error() {
            return Self::Rejected(Box::new(reply));
        }
        let blame = if leg == Leg::Decode { Blame::Pair } else { Blame::Worker };
        let what = format_args!("failed with status {}", status.as_u16());
        Self::of(leg, StatusCode::BAD_GATEWAY, "engine_failed", what, blame)
    }
}
