//! What Envoy and an endpoint picker of the Gateway API Inference Extension say to each other.

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Request, Response, StatusCode, request::Parts};
use kvgate_protocol::ApiError;

#[allow(
    missing_docs,
    unreachable_pub,
    clippy::all,
    clippy::too_many_lines,
    clippy::allow_attributes_without_reason,
    reason = "generated"
)]
mod generated {
    pub mod ext_proc {
        include!(concat!(env!("OUT_DIR"), "/envoy.service.ext_proc.v3.rs"));
    }
    pub mod health {
        include!(concat!(env!("OUT_DIR"), "/grpc.health.v1.rs"));
    }
}

use generated::ext_proc::{
    AppendAction, BodyMode, BodyMutation, Changes, Header, HeaderMutation, HeaderOption, HttpBody,
    HttpStatus, ImmediateResponse, PartReply, Struct, Trailers, Value, processing_response::Reply,
    value::Kind,
};
pub(super) use generated::{
    ext_proc::{
        HttpHeaders, ProcessingRequest, ProcessingResponse,
        external_processor_server::{ExternalProcessor, ExternalProcessorServer, SERVICE_NAME},
        processing_request::Part,
    },
    health::{
        HealthCheckRequest, HealthCheckResponse, ServingStatus,
        health_server::{Health, HealthServer},
    },
};

/// The `ip:port` that Envoy sends the request to.
pub(super) const DESTINATION_HEADER: HeaderName =
    HeaderName::from_static("x-gateway-destination-endpoint");
/// The `ip:port` that llm-d's sidecar sends the prefill leg to.
pub(super) const PREFILL_HEADER: HeaderName = HeaderName::from_static("x-prefiller-host-port");

const DESTINATION_NAMESPACE: &str = "envoy.lb";
const SUBSET_NAMESPACE: &str = "envoy.lb.subset_hint";
const SUBSET_KEY: &str = "x-gateway-destination-endpoint-subset";
/// A request's body goes back to Envoy in pieces of this size.
const PIECE_BYTES: usize = 64 << 10;

/// The part with which a request or a response ends.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum End {
    Headers,
    Body,
    Trailers,
}

impl ProcessingRequest {
    /// The only destinations that the proxy allows, if it has named any.
    pub(super) fn subset(&self) -> Option<Vec<&str>> {
        let hints = self.metadata_context.as_ref()?.filter_metadata.get(SUBSET_NAMESPACE)?;
        let hint = hints.fields.get(SUBSET_KEY)?;
        let values = match &hint.kind {
            Some(Kind::List(list)) => &list.values[..],
            _ => std::slice::from_ref(hint),
        };
        let texts = values.iter().filter_map(|value| match &value.kind {
            Some(Kind::Text(text)) => Some(text),
            _ => None,
        });
        Some(texts.flat_map(|text| text.split(',')).map(str::trim).collect())
    }

    /// Refuses a proxy that says it will not stream both bodies.
    pub(super) fn check_body_modes(&self) -> Result<(), ApiError> {
        let mut modes = self
            .protocol_config
            .iter()
            .flat_map(|config| [config.request_body_mode(), config.response_body_mode()]);
        if modes.all(|mode| mode == BodyMode::FullDuplexStreamed) {
            return Ok(());
        }
        let message = "set the ext_proc filter's request_body_mode and response_body_mode to FULL_DUPLEX_STREAMED";
        Err(ApiError::new(StatusCode::INTERNAL_SERVER_ERROR, "proxy_misconfigured", message))
    }
}

impl HttpHeaders {
    fn all(&self) -> impl Iterator<Item = &Header> {
        self.headers.iter().flat_map(|list| &list.headers)
    }

    fn value_of(&self, name: &str) -> &[u8] {
        self.all().find(|header| header.key == name).map_or(&[], |header| &header.raw_value)
    }

    pub(super) fn content_length(&self) -> Option<u64> {
        str::from_utf8(self.value_of("content-length")).ok()?.parse().ok()
    }

    fn header_map(&self) -> Result<HeaderMap, http::Error> {
        let headers = self.all().filter(|header| !header.key.starts_with(':'));
        headers
            .map(|it| Ok(((&it.key).try_into()?, it.raw_value[..].try_into()?)))
            .collect::<Result<Vec<(HeaderName, _)>, _>>()
            .map(HeaderMap::from_iter)
    }

    /// The head of a request.
    pub(super) fn to_request(&self) -> Result<Parts, ApiError> {
        let start = Request::builder().method(self.value_of(":method")).uri(self.value_of(":path"));
        let request = start.body(()).and_then(|request| Ok((request, self.header_map()?)));
        let (request, headers) = request.map_err(|error| ApiError::invalid(error.to_string()))?;
        let mut head = request.into_parts().0;
        head.headers = headers;
        Ok(head)
    }

    pub(super) fn to_response<B>(&self, body: B) -> Response<B> {
        let mut response = Response::new(body);
        let status = StatusCode::from_bytes(self.value_of(":status"));
        *response.status_mut() = status.unwrap_or(StatusCode::BAD_GATEWAY);
        *response.headers_mut() = self.header_map().unwrap_or_default();
        response
    }
}

impl ProcessingResponse {
    /// Turns a request's headers from `before` into `after`, and sends it to `destination`.
    pub(super) fn route(destination: &str, before: &HeaderMap, mut after: HeaderMap) -> Self {
        kvgate_http::set_header(&mut after, DESTINATION_HEADER, Some(destination));
        let header_mutation = Some(mutation(before, &after));
        let changes = Changes { header_mutation, clear_route_cache: true, body_mutation: None };
        let destination = object(DESTINATION_HEADER.as_str(), Kind::Text(destination.into()));
        Self {
            reply: Some(Reply::RequestHeaders(PartReply { changes: Some(changes) })),
            dynamic_metadata: Some(object(DESTINATION_NAMESPACE, Kind::Object(destination))),
        }
    }

    /// The whole body of a request. With `has_trailers`, those end the request.
    pub(super) fn request_body(body: Bytes, has_trailers: bool) -> impl Iterator<Item = Self> {
        let pieces = (0..body.len()).step_by(PIECE_BYTES).map(move |start| {
            let end = body.len().min(start + PIECE_BYTES);
            let end_of_stream = end == body.len() && !has_trailers;
            Reply::RequestBody(streamed(HttpBody { body: body.slice(start..end), end_of_stream }))
        });
        pieces.chain(has_trailers.then_some(Reply::RequestTrailers(Trailers {}))).map(Self::of)
    }

    /// Passes a response's headers on, with `added`.
    pub(super) fn response_headers(added: &HeaderMap) -> Self {
        let header_mutation = Some(mutation(&HeaderMap::new(), added));
        let changes = Some(Changes { header_mutation, ..Changes::default() });
        Self::of(Reply::ResponseHeaders(PartReply { changes }))
    }

    /// Passes a piece of a response on.
    pub(super) fn response_body(body: Bytes) -> Self {
        Self::of(Reply::ResponseBody(streamed(HttpBody { body, end_of_stream: false })))
    }

    /// Ends a response as its worker did. Without `end`, the rest of the worker's is dropped.
    pub(super) fn response_end(end: Option<End>) -> Option<Self> {
        let last = HttpBody { body: Bytes::new(), end_of_stream: true };
        match end {
            Some(End::Headers) => None,
            Some(End::Trailers) => Some(Self::of(Reply::ResponseTrailers(Trailers {}))),
            Some(End::Body) | None => Some(Self::of(Reply::ResponseBody(streamed(last)))),
        }
    }

    /// Answers the client in place of any worker.
    pub(super) fn immediate(response: Response<Bytes>) -> Self {
        Self::of(Reply::Immediate(ImmediateResponse {
            status: Some(HttpStatus { code: response.status().as_u16().into() }),
            headers: Some(mutation(&HeaderMap::new(), response.headers())),
            body: response.into_body(),
        }))
    }

    fn of(reply: Reply) -> Self {
        Self { reply: Some(reply), dynamic_metadata: None }
    }
}

fn object(key: &str, value: Kind) -> Struct {
    Struct { fields: [(key.to_owned(), Value { kind: Some(value) })].into() }
}

fn streamed(piece: HttpBody) -> PartReply {
    let body_mutation = Some(BodyMutation { streamed_response: Some(piece) });
    PartReply { changes: Some(Changes { body_mutation, ..Changes::default() }) }
}

/// Envoy removes first, and then sets. A header that has changed is removed too, so that none of a
/// client's values is left beside ours.
fn mutation(before: &HeaderMap, after: &HeaderMap) -> HeaderMutation {
    let has_changed = |name: &HeaderName| before.get_all(name) != after.get_all(name);
    let overwrite = |(name, value): (&HeaderName, &HeaderValue)| HeaderOption {
        header: Some(Header {
            key: name.to_string(),
            raw_value: Bytes::copy_from_slice(value.as_bytes()),
        }),
        append_action: AppendAction::Overwrite.into(),
    };
    let removed = before.keys().filter(|name| has_changed(name));
    HeaderMutation {
        remove_headers: removed.map(HeaderName::to_string).collect(),
        set_headers: after.iter().filter(|(name, _)| has_changed(name)).map(overwrite).collect(),
    }
}
