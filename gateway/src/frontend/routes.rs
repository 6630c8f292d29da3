//! The gateway's HTTP routes.

use std::sync::Arc;

use arc_swap::ArcSwap;
use http::{HeaderMap, Method, Request, Response, StatusCode};
use hyper::body::Incoming;
use kvgate_protocol::{
    ApiError, Route,
    http::{Body, BodyReader, ClientAddress, json_response},
};
use kvgate_scheduler::Role;
use serde_json::{Value, json};

use super::{admin, clients::Clients, pages};
use crate::{
    config::Config,
    dispatch::WorkerRegistry,
    proxy::{Caller, Proxy},
};

pub(crate) struct Frontend {
    settings: ArcSwap<Settings>,
    registry: Arc<WorkerRegistry>,
    proxy: Arc<Proxy>,
}

struct Settings {
    config: Arc<Config>,
    clients: Clients,
}

impl Settings {
    /// Checks the client's key and rate, before the body is read.
    fn admit(&self, headers: &HeaderMap, caller: &mut Caller) -> Result<(), ApiError> {
        let Some(client) = self.clients.identify(headers)? else { return Ok(()) };
        caller.key = Some(Arc::clone(&client.key));
        client.take_request()
    }
}

impl Frontend {
    pub(crate) fn new(
        config: &Arc<Config>,
        registry: &Arc<WorkerRegistry>,
        proxy: Arc<Proxy>,
    ) -> Self {
        let clients = Clients::new(&config.keys.clients, None);
        let settings = ArcSwap::from_pointee(Settings { config: Arc::clone(config), clients });
        Self { settings, registry: Arc::clone(registry), proxy }
    }

    pub(crate) fn reload(&self, config: &Arc<Config>) {
        let clients = Clients::new(&config.keys.clients, Some(&self.settings.load().clients));
        self.settings.store(Arc::new(Settings { config: Arc::clone(config), clients }));
    }

    pub(crate) fn proxy(&self) -> &Proxy {
        &self.proxy
    }

    pub(crate) async fn handle(self: Arc<Self>, request: Request<Incoming>) -> Response<Body> {
        let settings = self.settings.load_full();
        let config = &settings.config;
        let path = request.uri().path();
        let route = Route::of(path).filter(|_| request.method() == Method::POST);
        let address = request.extensions().get().map(|&ClientAddress(address)| address);
        let mut caller = Caller { address, key: None };
        if (route.is_some() || pages::is_workers_page(path))
            && let Err(error) = settings.admit(request.headers(), &mut caller)
        {
            metrics::counter!("kvgate_refused_total", "cause" => error.cause).increment(1);
            caller.log_refusal(path, &error);
            return error.response();
        }
        let Some(route) = route else {
            let uri = request.uri().clone();
            // Boxed, so that the future of every generation request does not carry this one.
            let answer = Box::pin(self.answer(config, request)).await;
            return answer.unwrap_or_else(|error| {
                if uri.path() != "/readiness" {
                    caller.log_refusal(uri.path(), &error);
                }
                error.response()
            });
        };
        let reader = |body| BodyReader::new(body, config.payload_bytes, config.timeouts.client);
        self.proxy.serve(config, route, caller, request.map(reader)).await
    }

    /// The routes that the gateway answers itself.
    async fn answer(
        &self,
        config: &Config,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, ApiError> {
        let reply = match (request.method().as_str(), request.uri().path()) {
            ("GET" | "HEAD", "/health" | "/liveness") => json!({"status": "ok"}),
            ("GET" | "HEAD", "/readiness") => self.readiness(config)?,
            ("GET", path) if pages::is_workers_page(path) => {
                return pages::answer(&self.registry, config, path, request.headers()).await;
            }
            _ => admin::handle(&self.registry, config, request).await?,
        };
        Ok(json_response(StatusCode::OK, &reply))
    }

    fn readiness(&self, config: &Config) -> Result<Value, ApiError> {
        let prefill = self.registry.available(Role::Prefill).len();
        let decode = self.registry.available(Role::Decode).len();
        if decode == 0 || (prefill == 0 && !config.scheduler.routing.decode_without_prefill) {
            let message = format!("{prefill} prefill and {decode} decode workers are available");
            return Err(ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "no_worker", message));
        }
        Ok(json!({"status": "ready", "prefill": prefill, "decode": decode}))
    }
}
