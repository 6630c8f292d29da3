//! Our own errors, in OpenAI's shape.

use std::borrow::Cow;

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use serde_json::json;

const NO_DESCRIPTORS: &str = "no_descriptors";

/// Where a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Leg {
    /// In the service that the client called, before any worker.
    #[serde(skip)]
    Front,
    /// At a prefill worker.
    Prefill,
    /// At a decode worker or its shim.
    Decode,
}

impl Leg {
    /// The name in errors, logs and metrics.
    pub fn name(self) -> &'static str {
        match self {
            Self::Front => "front",
            Self::Prefill => "prefill",
            Self::Decode => "decode",
        }
    }
}

/// An error for a client. Its message never holds a worker's address.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{message}")]
pub struct ApiError {
    /// The HTTP status.
    pub status: StatusCode,
    /// A word from a closed set, which also labels metrics.
    pub cause: &'static str,
    /// Where it happened.
    pub leg: Leg,
    /// The seconds for the `Retry-After` header of a 429 or a 503, if not 1.
    pub retry_after: Option<u32>,
    /// For people.
    pub message: Cow<'static, str>,
}

impl ApiError {
    /// An error of the service that the client called.
    pub fn new(
        status: StatusCode,
        cause: &'static str,
        message: impl Into<Cow<'static, str>>,
    ) -> Self {
        Self { status, cause, leg: Leg::Front, retry_after: None, message: message.into() }
    }

    /// A 400.
    pub fn invalid(message: impl Into<Cow<'static, str>>) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "invalid_request", message)
    }

    /// A 404 for a path, or a method on it, that is not served.
    pub fn no_route() -> Self {
        Self::new(StatusCode::NOT_FOUND, "no_route", "there is no such route")
    }

    /// A 404 for a model that is not served.
    pub fn no_model() -> Self {
        Self::new(StatusCode::NOT_FOUND, "unknown_model", "no such model is served: see /v1/models")
    }

    /// A 503 from a service that cannot open another connection.
    pub fn no_descriptors() -> Self {
        let message = "this service has run out of file descriptors: raise its limit on open files";
        Self::new(StatusCode::SERVICE_UNAVAILABLE, NO_DESCRIPTORS, message)
    }

    /// The same error, on another leg.
    #[must_use]
    pub fn on(self, leg: Leg) -> Self {
        Self { leg, ..self }
    }

    pub(crate) fn json(&self) -> serde_json::Value {
        let kind = match self.status {
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            status if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        json!({"type": "error", "error": {
            "message": self.message, "type": kind, "param": null, "code": self.status.as_u16(),
            "cause": self.cause, "leg": self.leg.name(),
        }})
    }

    /// As the last event of a stream of chat or completions.
    pub fn event(&self) -> Bytes {
        format!("data: {}\n\n", self.json()).into()
    }

    /// As a whole response.
    pub fn response(&self) -> Response<Bytes> {
        let mut response = Response::new(self.json().to_string().into());
        *response.status_mut() = self.status;
        let json = HeaderValue::from_static("application/json");
        response.headers_mut().insert(header::CONTENT_TYPE, json);
        if matches!(self.status, StatusCode::TOO_MANY_REQUESTS | StatusCode::SERVICE_UNAVAILABLE) {
            response
                .headers_mut()
                .insert(header::RETRY_AFTER, self.retry_after.unwrap_or(1).into());
        }
        if self.cause == NO_DESCRIPTORS {
            response.headers_mut().insert(header::CONNECTION, HeaderValue::from_static("close"));
        }
        if self.status == StatusCode::UNAUTHORIZED {
            let scheme = HeaderValue::from_static("Bearer");
            response.headers_mut().insert(header::WWW_AUTHENTICATE, scheme);
        }
        response
    }
}
