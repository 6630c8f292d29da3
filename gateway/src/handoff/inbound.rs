//! The client's request, kept until the answer begins so that it can be sent again.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Method, Request, Uri, header, request::Parts};
use kvgate_http::{REQUEST_ID, set_header, strip_hop_by_hop};
use kvgate_protocol::{
    ApiError, ClientRequest, Namespace, Pieces, Route,
    json::{Edit, Object},
    response_id,
    shim::SLOT_HEADER,
    strip_internal_headers,
};
use kvgate_scheduler::ModelKey;
use tokio::sync::watch;

use crate::{
    config::Config,
    dispatch::{BodyGuard, DecodeSlot},
    engines::RANK_HEADER,
    resume::asking_for_ids,
    upstream::{ShimSlot, Worker},
};

pub(crate) struct Inbound {
    /// The settings that the request began with. A reload does not change them.
    pub(crate) config: Arc<Config>,
    pub(crate) request: ClientRequest,
    pub(crate) id: String,
    /// The namespace of its tenant's stored responses.
    pub(crate) tenant: Option<Namespace>,
    /// As the workers get them.
    pub(crate) headers: HeaderMap,
    pub(crate) path: Uri,
    /// Whether its stream is to have token ids, so that it can be resumed.
    pub(crate) asks_for_ids: bool,
    /// Where decode's keep-alive comments go until the first token.
    pub(crate) keep_alive: Option<watch::Sender<Bytes>>,
    pub(crate) budget: BodyGuard,
}

/// A client's headers, without what is meant for the gateway and what only a gateway may set.
pub(crate) fn headers_for_workers(config: &Config, mut headers: HeaderMap) -> HeaderMap {
    config.keys.swap_for_workers(&mut headers);
    strip_hop_by_hop(&mut headers);
    strip_internal_headers(&mut headers);
    headers.remove(SLOT_HEADER);
    headers.remove(RANK_HEADER);
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers
}

impl Inbound {
    pub(crate) fn new(
        config: &Arc<Config>,
        head: Parts,
        request: ClientRequest,
        id: &str,
        tenant: Option<Namespace>,
        budget: BodyGuard,
    ) -> Self {
        Self {
            config: Arc::clone(config),
            request,
            id: id.to_owned(),
            tenant,
            headers: headers_for_workers(config, head.headers),
            path: head.uri.path_and_query().cloned().map(Uri::from).unwrap_or_default(),
            asks_for_ids: false,
            keep_alive: None,
            budget,
        }
    }

    pub(crate) fn model(&self) -> Option<ModelKey> {
        self.request.model().map(|name| ModelKey::of(&name))
    }

    /// The body for the worker that generates. A response that may be stored gets an id that leads
    /// back to this worker, unless the client has chosen one.
    pub(super) fn body_for(&self, worker: &Worker) -> Result<Cow<'_, Object>, ApiError> {
        let ClientRequest { route, body } = &self.request;
        if self.asks_for_ids
            && let Some(asking) = asking_for_ids(&self.request, worker.is_sglang())
        {
            return Ok(Cow::Owned(Object::parse(asking)?));
        }
        if *route != Route::Responses
            || body.get("store") == Some(b"false")
            || body.get("request_id").is_some()
        {
            return Ok(Cow::Borrowed(body));
        }
        let id = response_id(worker.nonce(), self.tenant.as_ref());
        let id = Edit::Set("request_id", format!("\"{id}\"").into());
        Ok(Cow::Owned(Object::parse(body.splice(&[id]).into_bytes())?))
    }

    /// The request for the worker that generates, without a hand-off.
    pub(crate) fn for_decode(
        &self,
        slot: &DecodeSlot,
        salt: Option<Bytes>,
    ) -> Result<Request<Pieces>, ApiError> {
        let body = self.body_for(slot.worker())?;
        let body = match salt {
            Some(salt) => body.splice(&[Edit::Set("cache_salt", salt)]),
            None => body.bytes().clone().into(),
        };
        let mut request = self.upstream(body, &self.id, slot.rank());
        set_header(request.headers_mut(), SLOT_HEADER, slot.shim_slot.as_ref().map(ShimSlot::name));
        Ok(request)
    }

    /// A request to a worker, with the client's path and headers.
    pub(super) fn upstream<B>(&self, body: B, id: &str, rank: Option<u32>) -> Request<B> {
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
