//! Lets pages from the allowed origins call the gateway from a browser.

use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{self, ACCESS_CONTROL_REQUEST_HEADERS, ACCESS_CONTROL_REQUEST_METHOD},
};
use kvgate_http::{Body, full, set_header};

const EXPOSED_HEADERS: &str = "x-request-id, retry-after, server-timing";
const PREFLIGHT_SECONDS: u32 = 3600;

/// What a request's response is to say about its origin.
pub(super) struct Cors {
    /// `None` if the request has no origin, or one that is not allowed.
    origin: Option<HeaderValue>,
}

impl Cors {
    /// `None` if no origins are configured. The engines' own headers then pass as they are.
    pub(super) fn of(allowed: &[String], headers: &HeaderMap) -> Option<Self> {
        let is_allowed = |origin: &&HeaderValue| {
            allowed
                .iter()
                .any(|name| name == "*" || name.as_bytes().eq_ignore_ascii_case(origin.as_bytes()))
        };
        (!allowed.is_empty())
            .then(|| Self { origin: headers.get(header::ORIGIN).filter(is_allowed).cloned() })
    }

    /// The answer, if the request is a browser's preflight. Those carry no key.
    pub(super) fn preflight<B>(&self, request: &Request<B>) -> Option<Response<Body>> {
        let asked = request.headers();
        if request.method() != Method::OPTIONS || !asked.contains_key(ACCESS_CONTROL_REQUEST_METHOD)
        {
            return None;
        }
        let mut response = Response::new(full(""));
        *response.status_mut() = StatusCode::NO_CONTENT;
        let headers = response.headers_mut();
        self.apply(headers);
        if self.origin.is_some() {
            set_header(headers, header::ACCESS_CONTROL_ALLOW_METHODS, Some("GET, POST, DELETE"));
            set_header(
                headers,
                header::ACCESS_CONTROL_ALLOW_HEADERS,
                asked.get(ACCESS_CONTROL_REQUEST_HEADERS),
            );
            set_header(headers, header::ACCESS_CONTROL_MAX_AGE, Some(PREFLIGHT_SECONDS));
        }
        Some(response)
    }

    /// vLLM allows every origin by default, so a worker's own headers are replaced.
    pub(super) fn apply(&self, headers: &mut HeaderMap) {
        headers.remove(header::ACCESS_CONTROL_ALLOW_CREDENTIALS);
        headers.append(header::VARY, HeaderValue::from_static("origin"));
        set_header(headers, header::ACCESS_CONTROL_ALLOW_ORIGIN, self.origin.as_ref());
        set_header(
            headers,
            header::ACCESS_CONTROL_EXPOSE_HEADERS,
            self.origin.as_ref().map(|_| EXPOSED_HEADERS),
        );
    }
}
