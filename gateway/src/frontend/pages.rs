//! The pages about models and servers, which the gateway gets from its decode and regular workers.

use std::{
    collections::{HashMap, HashSet},
    sync::Arc,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream::FuturesUnordered};
use http::{HeaderMap, Request, Response, StatusCode, header};
use kvgate_http::{Body, collect, json_response, set_header};
use kvgate_protocol::{ApiError, Leg, Pieces};
use kvgate_scheduler::Role;
use percent_encoding::percent_decode_str;
use rand::seq::SliceRandom;
use serde_json::{Value, json};
use tokio::time::{sleep, timeout};

use super::redact::redact;
use crate::{config::Config, dispatch::WorkerRegistry, upstream::Worker};

const MODELS: &str = "/v1/models";
/// vLLM's and SGLang's, which benchmarks and clients ask for.
const INFO_PAGES: [&str; 5] =
    ["/model_info", "/get_model_info", "/server_info", "/get_server_info", "/version"];
const REPLY_BYTES_MAX: usize = 4 << 20;
/// If a worker has not answered well in this time, another is asked as well.
const HEDGE_AFTER: Duration = Duration::from_millis(200);
const WORKERS_ASKED_MAX: usize = 8;

pub(super) fn is_workers_page(path: &str) -> bool {
    INFO_PAGES.contains(&path) || path == MODELS || path.starts_with("/v1/models/")
}

pub(super) async fn answer(
    registry: &WorkerRegistry,
    config: &Config,
    path: &str,
    headers: &HeaderMap,
) -> Result<Response<Body>, ApiError> {
    let asker = Asker { config, headers };
    let workers = [Role::Decode, Role::Regular].map(|role| registry.available(role)).concat();
    let (status, page) = match path.strip_prefix(MODELS) {
        None => {
            let (status, mut page) = asker.ask_any(workers, path).await.ok_or_else(no_answer)?;
            redact(&mut page);
            (status, page)
        }
        Some("" | "/") => asker.list_models(workers).await?,
        Some(rest) => match asker.list_models(workers).await? {
            (StatusCode::OK, list) => {
                let name = percent_decode_str(&rest[1..]).decode_utf8_lossy();
                let mut entries = list["data"].as_array().into_iter().flatten();
                let entry = entries.find(|entry| entry["id"] == *name);
                (StatusCode::OK, entry.ok_or_else(ApiError::no_model)?.clone())
            }
            refusal => refusal,
        },
    };
    Ok(json_response(status, &page))
}

fn no_answer() -> ApiError {
    let status = StatusCode::SERVICE_UNAVAILABLE;
    ApiError::new(status, "no_worker", "no worker gave that page").on(Leg::Decode)
}

/// Asks with the key that the client's requests would carry.
struct Asker<'a> {
    config: &'a Config,
    headers: &'a HeaderMap,
}

impl Asker<'_> {
    /// Merges the workers' lists. Among workers whose last checks showed equal lists, one answer is
    /// enough.
    async fn list_models(
        &self,
        workers: Vec<Arc<Worker>>,
    ) -> Result<(StatusCode, Value), ApiError> {
        let mut groups = Vec::<Vec<_>>::new();
        let mut index_of = HashMap::new();
        for worker in workers {
            let models = worker.info.read().models.clone();
            // Lists that are unknown may differ.
            let list = (models.is_empty().then_some(worker.id), models);
            let index = *index_of.entry(list).or_insert(groups.len());
            groups.resize(groups.len().max(index + 1), Vec::new());
            groups[index].push(worker);
        }
        let replies = join_all(groups.into_iter().map(|group| self.ask_any(group, MODELS))).await;
        let replies: Vec<_> = replies.into_iter().flatten().collect();
        let mut seen = HashSet::new();
        let entries = replies.iter().filter_map(|(_, list)| list["data"].as_array()).flatten();
        let merged = Vec::from_iter(entries.filter(|entry| seen.insert(entry["id"].as_str())));
        if merged.is_empty() {
            return replies
                .into_iter()
                .find(|(status, _)| status.is_client_error())
                .ok_or_else(no_answer);
        }
        let aliases = self.config.aliases.iter().filter_map(|(alias, model)| {
            let mut entry = merged.iter().copied().find(|entry| entry["id"] == *model)?.clone();
            entry["id"] = alias.as_str().into();
            Some(entry)
        });
        let is_shadowed = |entry: &Value| {
            entry["id"].as_str().is_some_and(|name| self.config.aliases.contains_key(name))
        };
        let listed = merged.iter().filter(|entry| !is_shadowed(entry)).map(|&entry| entry.clone());
        Ok((
            StatusCode::OK,
            json!({"object": "list", "data": Vec::from_iter(listed.chain(aliases))}),
        ))
    }

    /// The first success among the workers' answers, or else a refusal.
    async fn ask_any(
        &self,
        mut workers: Vec<Arc<Worker>>,
        path: &str,
    ) -> Option<(StatusCode, Value)> {
        workers.shuffle(&mut rand::rng());
        workers.truncate(WORKERS_ASKED_MAX);
        let mut asks = FuturesUnordered::new();
        let mut refusal = None;
        loop {
            let next = workers.pop();
            asks.extend(
                next.map(|worker| timeout(self.config.timeouts.connect, self.ask(worker, path))),
            );
            let answered = tokio::select! {
                answered = asks.next() => answered,
                () = sleep(HEDGE_AFTER), if !workers.is_empty() => continue,
            };
            match answered.map(|reply| reply.ok().flatten()) {
                None => return refusal,
                Some(Some((status, page))) if status.is_success() => return Some((status, page)),
                Some(reply) => {
                    refusal = refusal.or(reply.filter(|(status, _)| status.is_client_error()))
                }
            }
        }
    }

    async fn ask(&self, worker: Arc<Worker>, path: &str) -> Option<(StatusCode, Value)> {
        let mut request = Request::get(path).body(Pieces::default()).ok()?;
        set_header(
            request.headers_mut(),
            header::AUTHORIZATION,
            self.headers.get(header::AUTHORIZATION),
        );
        self.config.keys.swap_for_workers(request.headers_mut());
        let (head, body) = worker.client.send(request).await.ok()?.into_parts();
        let body = collect(body, REPLY_BYTES_MAX).await.ok()?;
        Some((head.status, serde_json::from_slice(&body).ok()?))
    }
}
