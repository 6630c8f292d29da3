//! The client's request, kept until the answer begins so that it can be sent again.

use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Method, Request, Response, Uri, header, request::Parts,
};
use kvgate_protocol::{
    ClientRequest, Leg,
    dialect::RANK_HEADER,
    http::{Download, Pieces, REQUEST_ID, collect, set_header, strip_hop_by_hop},
    shim::SLOT_HEADER,
};

use super::failure::Failure;
use crate::admission::BodyPermit;

/// Replies with `logprobs` or embeddings can be large.
const REPLY_BYTES_MAX: usize = 256 << 20;

/// Headers with which a client could steer a hand-off, here or at llm-d's sidecar.
const STEERING_HEADERS: [HeaderName; 6] = [
    SLOT_HEADER,
    RANK_HEADER,
    HeaderName::from_static("x-prefiller-host-port"),
    HeaderName::from_static("x-encoder-hosts-ports"),
    HeaderName::from_static("x-kv-cache-source-host-port"),
    HeaderName::from_static("x-data-parallel-host-port"),
];

pub(super) struct Inbound {
    pub(super) request: ClientRequest,
    pub(super) id: String,
    pub(super) path: Uri,
    pub(super) headers: HeaderMap,
    _permit: BodyPermit,
}

impl Inbound {
    pub(super) fn new(head: Parts, request: ClientRequest, id: &str, permit: BodyPermit) -> Self {
        let mut headers = head.headers;
        strip_hop_by_hop(&mut headers);
        for name in STEERING_HEADERS {
            headers.remove(name);
        }
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let path = head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default();
        Self { request, id: id.to_owned(), path, headers, _permit: permit }
    }

    /// A request to a worker, with the client's path and headers.
    pub(super) fn upstream(&self, body: Pieces, id: &str, rank: Option<u32>) -> Request<Pieces> {
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut()) = (Method::POST, self.path.clone());
        let headers = request.headers_mut();
        headers.clone_from(&self.headers);
        set_header(headers, REQUEST_ID, Some(id));
        set_header(headers, RANK_HEADER, rank);
        request
    }
}

/// Reads a worker's whole reply, and passes it if it is a success.
pub(super) async fn read_whole(
    leg: Leg,
    reply: Response<Download>,
) -> Result<Response<Bytes>, Failure> {
    let (mut head, body) = reply.into_parts();
    let body =
        collect(body, REPLY_BYTES_MAX).await.map_err(|it| Failure::connection(leg, &it.into()))?;
    strip_hop_by_hop(&mut head.headers);
    Failure::check(leg, Response::from_parts(head, body))
}
