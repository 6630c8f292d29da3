//! The client's request, kept until the answer begins so that it can be sent again.

use std::{borrow::Cow, sync::Arc};

use bytes::Bytes;
use http::{HeaderMap, HeaderName, HeaderValue, Uri, header};
use kvgate_http::{Message, REQUEST_ID, remove_headers, strip_hop_by_hop};
use kvgate_protocol::{
    ClientRequest, Namespace, Pieces, Route,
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
    upstream::{ShimSlot, Worker},
};

#[derive(Clone)]
pub(crate) struct Inbound {
    /// The settings that the request began with. A reload does not change them.
    pub(crate) config: Arc<Config>,
    pub(crate) request: ClientRequest,
    pub(crate) id: HeaderValue,
    /// The namespace of its tenant's stored responses.
    pub(crate) tenant: Option<Namespace>,
    /// The headers for the workers, apart from the [`LegHeaders`].
    pub(crate) headers: HeaderMap,
    pub(crate) path: Uri,
    /// Whether its stream is to have token ids, so that it can be resumed.
    pub(crate) asks_for_ids: bool,
    /// Where decode's keep-alive comments go until the first token.
    pub(crate) keep_alive: Option<watch::Sender<Bytes>>,
    /// Keeps the body charged for as long as it is kept.
    pub(crate) _budget: Option<Arc<BodyGuard>>,
}

/// A client's headers, without what is meant for the gateway and what only a gateway may set.
pub(crate) fn headers_for_workers(config: &Config, mut headers: HeaderMap) -> HeaderMap {
    config.keys.swap_for_workers(&mut headers);
    strip_hop_by_hop(&mut headers);
    strip_internal_headers(&mut headers);
    remove_headers(&mut headers, |name| [REQUEST_ID, RANK_HEADER, SLOT_HEADER].contains(name));
    headers.insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
    headers
}

impl Inbound {
    pub(crate) fn model(&self) -> Option<ModelKey> {
        self.request.model().map(|name| ModelKey::of(&name))
    }

    /// The body for the worker that generates. A response that may be stored gets an id that leads
    /// back to this worker, unless the client has chosen one.
    pub(super) fn body_for(&self, worker: &Worker) -> Cow<'_, Object> {
        let ClientRequest { route, body } = &self.request;
        if self.asks_for_ids && worker.engine().token_id_routes.contains(route) {
            return Cow::Owned(body.edited(&[Edit::set("return_token_ids", "true")]));
        }
        if *route != Route::Responses
            || body.get("store") == Some(b"false")
            || body.get("request_id").is_some()
        {
            return Cow::Borrowed(body);
        }
        let id = response_id(worker.nonce(), self.tenant.as_ref());
        let id = Edit::Set("request_id", format!("\"{id}\"").into());
        Cow::Owned(body.edited(&[id]))
    }

    /// The body for a worker that gets no hand-off. `salt` replaces the request's `cache_salt`.
    pub(crate) fn body_alone(&self, worker: &Worker, salt: Option<Bytes>) -> Pieces {
        let salt = salt.map(|salt| Edit::Set("cache_salt", salt));
        self.body_for(worker).splice(salt.as_slice())
    }

    /// A leg with the client's headers. Without `path`, it has the client's path too.
    pub(super) fn post(
        &self,
        worker: &Worker,
        path: Option<&str>,
        leg: &LegHeaders,
        body: Pieces,
    ) -> Message {
        let own = self.path.path_and_query().map_or("/", |path| path.as_str());
        worker.client.post(path.unwrap_or(own), self.headers.iter().chain(leg.iter()), body)
    }
}

/// The headers that differ from leg to leg.
pub(crate) struct LegHeaders([(HeaderName, Option<HeaderValue>); 3]);

impl LegHeaders {
    pub(crate) fn of(id: &HeaderValue, slot: &DecodeSlot) -> Self {
        Self::new(id, slot.rank(), slot.shim_slot.as_ref())
    }

    pub(super) fn new(id: &HeaderValue, rank: Option<u32>, slot: Option<&ShimSlot>) -> Self {
        Self([
            (REQUEST_ID, Some(id.clone())),
            (RANK_HEADER, rank.map(HeaderValue::from)),
            (SLOT_HEADER, slot.and_then(|slot| slot.name().try_into().ok())),
        ])
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        self.0.iter().filter_map(|(name, value)| Some((name, value.as_ref()?)))
    }
}
