//! Looks a prompt up in the workers' caches. That takes its tokens, which only an engine can give.

use std::{collections::HashMap, sync::Arc, time::Duration};

use http::{HeaderMap, Method, Request, Uri};
use kvgate_protocol::{ClientRequest, Leg, Route, http::collect};
use rand::seq::IndexedRandom;
use serde::Deserialize;
use tokio::time::timeout;

use super::cache::{chain, seed};
use crate::{
    Shared,
    fleet::{Wish, Worker},
    policy::{PolicyKind, Report},
};

/// Past this, guessing is the better deal.
const TOKENIZE_TIMEOUT: Duration = Duration::from_secs(1);
const REPLY_BYTES_MAX: usize = 32 << 20;

/// Adds to `wish` what each worker holds of the prompt. If that fails, the policy guesses.
pub(crate) async fn add_reports(
    shared: &Shared,
    request: &ClientRequest,
    headers: &HeaderMap,
    wish: &mut Wish,
) {
    let roles = [Leg::Prefill, Leg::Decode].into_iter();
    let roles = roles.filter(|&role| shared.config.routing.policy(role) == PolicyKind::KvAware);
    let mut workers: Vec<_> = roles.flat_map(|role| shared.fleet.available(role)).collect();
    workers.retain(|worker| worker.has_model(wish) && worker.cache.lock().is_some());
    let Some(tokenizer) = workers.choose(&mut rand::rng()) else { return };
    let tokens =
        timeout(TOKENIZE_TIMEOUT, tokens(tokenizer, request, headers)).await.ok().flatten();
    let source = if tokens.is_some() { "events" } else { "guess" };
    metrics::counter!("kvgate_kv_lookups_total", "by" => source).increment(1);
    let Some(tokens) = tokens else { return };

    // Adapters follow the base model in the list, as do its other names.
    let is_adapter =
        |model: &str| tokenizer.facts.read().models.iter().skip(1).any(|it| it == model);
    let seeds =
        [Some(seed(None)), request.model().filter(|it| is_adapter(it)).map(|it| seed(Some(&it)))];
    let mut chains = HashMap::new();
    let report = |worker: &Arc<Worker>| {
        let size = worker.cache.lock().as_ref()?.block_size();
        let chains = chains.entry(size).or_insert_with(|| {
            seeds.map(|seed| seed.filter(|_| size > 0).map(|seed| chain(seed, &tokens, size)))
        });
        let cache = worker.cache.lock();
        let cache = cache.as_ref()?;
        let held = chains.iter().rev().flatten().map(|chain| cache.cached(chain));
        let cached = { held }.find(|&tokens| tokens > 0).unwrap_or(0);
        Some(Report { worker: worker.key, cached, is_whole: cache.is_whole() })
    };
    wish.query.reports = workers.iter().filter_map(report).collect();
    wish.query.set_tokens(tokens.len() as u64);
}

async fn tokens(worker: &Worker, request: &ClientRequest, headers: &HeaderMap) -> Option<Vec<u32>> {
    #[derive(Deserialize)]
    struct Tokenized {
        tokens: Vec<u32>,
    }
    let given = ["prompt", "token_ids"].iter().find_map(|name| request.body.get(name));
    if let Some(tokens) = given.and_then(|json| serde_json::from_slice(json).ok()) {
        return Some(tokens);
    }
    if !matches!(request.route, Route::Chat | Route::Completions) {
        return None;
    }
    // It takes the request as it is, and applies the same template and tools.
    let mut call = Request::new(request.body.bytes().clone().into());
    (*call.method_mut(), *call.uri_mut()) = (Method::POST, Uri::from_static("/tokenize"));
    call.headers_mut().clone_from(headers);
    let reply = collect(worker.client.send(call).await.ok()?.into_body(), REPLY_BYTES_MAX).await;
    Some(serde_json::from_slice::<Tokenized>(&reply.ok()?).ok()?.tokens)
}
