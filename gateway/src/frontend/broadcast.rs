//! The engines' own admin calls, which an operator sends to all of them at once.

use std::sync::Arc;

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode, header};
use hyper::body::Incoming;
use kvgate_http::{Body, collect, json_response, receive};
use kvgate_protocol::ApiError;
use serde_json::{Value, json};
use strum::IntoEnumIterator;
use tokio::time::timeout;

use crate::{
    config::Config,
    dispatch::WorkerRegistry,
    engines::{AdminCall, engines},
    upstream::Worker,
};

const BODY_BYTES_MAX: usize = 64 << 10;
const AT_ONCE_MAX: usize = 256;

pub(super) struct Broadcast(AdminCall);

impl Broadcast {
    /// Accepts the path that any kind of engine has for the call.
    pub(super) fn of(path: &str) -> Option<Self> {
        let is_named =
            |&call: &AdminCall| engines().any(|engine| (engine.admin_path)(call) == path);
        AdminCall::iter().find(is_named).map(Self)
    }

    /// `?model=NAME` picks the workers that list this name. The rest of the query is passed on.
    pub(super) async fn send(
        &self,
        registry: &WorkerRegistry,
        config: &Config,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, ApiError> {
        let (head, body) = request.into_parts();
        config.keys.admin.as_ref().ok_or_else(ApiError::no_route)?.check("admin", &head.headers)?;
        let body = receive(body, BODY_BYTES_MAX, config.limits.client_timeout).await?;
        let query = form_urlencoded::parse(head.uri.query().unwrap_or_default().as_bytes());
        let (models, others): (Vec<_>, Vec<_>) = query.partition(|(name, _)| name == "model");
        let query = form_urlencoded::Serializer::new(String::new()).extend_pairs(others).finish();

        let mut workers = registry.workers();
        for (_, name) in &models {
            let name = config.aliases.get(&**name).map_or(&**name, String::as_str);
            workers.retain(|worker| worker.info.read().model(name).is_some());
        }
        if workers.is_empty() {
            return Err(ApiError::no_model());
        }
        let calls = Vec::from_iter(
            workers.into_iter().map(|worker| self.call(worker, config, &query, &body)),
        );
        let results: Vec<_> = stream::iter(calls).buffered(AT_ONCE_MAX).collect().await;
        let failed = results.iter().filter(|result| result["ok"] == false).count();
        tracing::info!(
            path = head.uri.path(),
            workers = results.len(),
            failed,
            "an admin call went to the engines"
        );
        let status = if failed == 0 { StatusCode::OK } else { StatusCode::BAD_GATEWAY };
        Ok(json_response(status, &json!({"failed": failed, "results": results})))
    }

    async fn call(&self, worker: Arc<Worker>, config: &Config, query: &str, body: &Bytes) -> Value {
        let path = (worker.engine().admin_path)(self.0);
        let call = async {
            let uri = if query.is_empty() { path.into() } else { format!("{path}?{query}") };
            let request = Request::post(uri).header(header::CONTENT_TYPE, "application/json");
            let mut request =
                request.body(body.clone().into()).map_err(|error| error.to_string())?;
            config.keys.swap_for_workers(request.headers_mut());
            let (head, body) = worker
                .client
                .send(request)
                .await
                .map_err(|error| format!("it {error}"))?
                .into_parts();
            Ok((head.status, collect(body, BODY_BYTES_MAX).await.unwrap_or_default()))
        };
        let outcome = timeout(config.timeouts.first_token, call).await;
        let outcome = outcome
            .unwrap_or_else(|_| Err("it did not answer within --first-token-timeout".to_owned()));
        // Its list of adapters may have changed.
        worker.request_check();
        let mut result = match outcome {
            Ok((status, body)) => {
                let reply = serde_json::from_slice(&body)
                    .unwrap_or_else(|_| Value::from(String::from_utf8_lossy(&body)));
                // vLLM answers 200 when blocks in use keep it from resetting its cache.
                json!({"ok": status.is_success() && reply["success"] != false, "status": status.as_u16(), "reply": reply})
            }
            Err(error) => json!({"ok": false, "error": error}),
        };
        result["url"] = worker.url.as_str().into();
        result["worker_type"] = worker.role().name().into();
        result
    }
}
