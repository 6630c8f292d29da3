//! The client's request, kept until the answer begins so that it can be sent again.

use std::sync::Arc;

use http::{HeaderMap, HeaderValue, Method, Request, Uri, header, request::Parts};
use kvgate_protocol::{
    ClientRequest,
    dialect::RANK_HEADER,
    http::{Pieces, REQUEST_ID, set_header, strip_hop_by_hop},
    shim::SLOT_HEADER,
    strip_internal_headers,
};
use kvgate_scheduler::ModelKey;

use crate::{config::Config, dispatch::BodyGuard};

pub(crate) struct Inbound {
    /// The settings that the request began with. A reload does not change them.
    pub(crate) config: Arc<Config>,
    pub(crate) request: ClientRequest,
    pub(crate) id: String,
    /// As the workers get them.
    pub(crate) headers: HeaderMap,
    pub(super) path: Uri,
    pub(super) budget: BodyGuard,
}

impl Inbound {
    pub(crate) fn new(
        config: &Arc<Config>,
        head: Parts,
        request: ClientRequest,
        id: &str,
        budget: BodyGuard,
    ) -> Self {
        let mut headers = head.headers;
        config.keys.swap_for_workers(&mut headers);
        strip_hop_by_hop(&mut headers);
        strip_internal_headers(&mut headers);
        headers.remove(SLOT_HEADER);
        headers.remove(RANK_HEADER);
        headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        Self {
            config: Arc::clone(config),
            request,
            id: id.to_owned(),
            headers,
            path: head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default(),
            budget,
        }
    }

    pub(crate) fn model(&self) -> Option<ModelKey> {
        self.request.model().map(|name| ModelKey::of(&name))
    }

    /// A request to a worker, with the client's path and headers.
    pub(super) fn upstream(&self, body: Pieces, id: &str, rank: Option<u32>) -> Request<Pieces> {
        let mut request = Request::new(body);
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.path.clone();
        let headers = request.headers_mut();
        headers.clone_from(&self.headers);
        set_header(headers, REQUEST_ID, Some(id));
        set_header(headers, RANK_HEADER, rank);
        request
    }
}
