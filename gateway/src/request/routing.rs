//! Finds out as much about a request as the policies in use need.

use std::{collections::HashMap, sync::Arc, time::Duration};

use kvgate_protocol::{ClientRequest, PromptPart, Route, json};
use kvgate_scheduler::{
    CacheReport, FirstOutput, PolicyKind, Prompt, Role, RoutingRequest, WorkerKinds,
};
use rand::seq::IndexedRandom;
use serde::Deserialize;
use tokio::time::timeout;
use twox_hash::XxHash3_64;

use crate::{
    dispatch::{Caller, Dispatcher},
    handoff::Inbound,
    upstream::{KvCache, Worker, chain_hashes, chain_seed},
};

/// If tokenizing takes longer, a guess at the caches is the better deal.
const TOKENIZE_TIMEOUT: Duration = Duration::from_secs(1);

/// The roles that the request's model has, with their policies. A model with no workers yet may get any.
fn policies(inbound: &Inbound, kinds: WorkerKinds) -> impl Iterator<Item = (Role, PolicyKind)> {
    let has_pools = kinds.dialects != 0 || !kinds.regular;
    let roles = Role::ALL
        .into_iter()
        .filter(move |&role| if role == Role::Regular { kinds.regular } else { has_pools });
    roles.map(|role| (role, inbound.config.scheduler.routing.policy(role)))
}

pub(super) fn routing_request(
    inbound: &Inbound,
    parts: &[PromptPart<'_>],
    kinds: WorkerKinds,
    caller: &Caller,
) -> RoutingRequest {
    let request = &inbound.request;
    let reads_prompt = policies(inbound, kinds).any(|(_, policy)| policy.reads_prompt());
    let prompt = match reads_prompt && request.route.generates() {
        true => Prompt::hashed(request.prompt_seeds(), parts),
        false => Prompt::measured(parts),
    };
    let session = policies(inbound, kinds)
        .any(|(_, policy)| policy == PolicyKind::ConsistentHash)
        .then(|| session_name(inbound).map(XxHash3_64::oneshot));
    RoutingRequest {
        model: inbound.model(),
        prompt,
        session: session.flatten(),
        max_wait: caller.max_wait,
        first_output: first_output(request),
        ..RoutingRequest::default()
    }
}

pub(super) fn session_name(Inbound { config, request, headers, .. }: &Inbound) -> Option<&[u8]> {
    let header = headers.get(&config.routing.session_header).map(|value| value.as_bytes());
    header.or_else(|| request.body.get("user"))
}

fn first_output(request: &ClientRequest) -> Option<FirstOutput> {
    const LIMITS: [&str; 4] =
        ["max_completion_tokens", "max_output_tokens", "max_tokens", "max_new_tokens"];
    let body = &request.body;
    let limit = |name| body.get(name).or_else(|| json::get(body.get("sampling_params")?, &[name]));
    let max_tokens = || serde_json::from_slice(LIMITS.into_iter().find_map(limit)?).ok();
    match request.route {
        // An engine's server answers these even if its model is stuck.
        Route::Tokenizer => None,
        Route::Responses if body.get("background") == Some(b"true") => None,
        Route::Pooling => Some(FirstOutput::Reply { max_tokens: Some(0) }),
        // A tool call or hidden reasoning may keep a stream silent for as long as a whole reply.
        _ if request.is_streamed() && !request.may_hide_output() => Some(FirstOutput::Token),
        _ => Some(FirstOutput::Reply { max_tokens: max_tokens() }),
    }
}

pub(super) fn needs_cache_reports(inbound: &Inbound, kinds: WorkerKinds) -> bool {
    inbound.request.route.generates()
        && policies(inbound, kinds).any(|(_, policy)| policy == PolicyKind::KvAware)
}

/// Adds what each worker's KV events say that it holds of the prompt. That takes the prompt's
/// tokens, which only an engine can give. If it fails, the policy guesses.
pub(super) async fn add_cache_reports(
    dispatcher: &Arc<Dispatcher>,
    inbound: &Inbound,
    parts: &[PromptPart<'_>],
    routing: &mut RoutingRequest,
) {
    let roles = Role::ALL.into_iter();
    let roles =
        roles.filter(|&role| inbound.config.scheduler.routing.policy(role) == PolicyKind::KvAware);
    let mut workers: Vec<_> =
        roles.flat_map(|role| dispatcher.workers_for(routing.model, role)).collect();
    workers.retain(|worker| !worker.kv_caches.lock().is_empty());
    let Some(tokenizer) = workers.choose(&mut rand::rng()) else { return };
    let tokens = timeout(TOKENIZE_TIMEOUT, tokenize(tokenizer, inbound)).await.ok().flatten();
    let source = if tokens.is_some() { "events" } else { "guess" };
    metrics::counter!("kvgate_kv_lookups_total", "by" => source).increment(1);
    let Some(tokens) = tokens else { return };

    let is_adapter =
        |name: &str| tokenizer.info.read().model(name).is_some_and(|it| it.parent.is_some());
    let adapter = inbound.request.model().filter(|name| is_adapter(name));
    let seed = chain_seed(adapter.as_deref(), inbound.request.cache_salt().as_deref());
    // Events match only up to the first image or sound. From there on, the policy's own memory counts.
    let is_text = parts.iter().all(|(_, tokens)| tokens.is_none());
    let mut hashes_by_block_size = HashMap::new();
    for worker in workers {
        let block_size =
            worker.kv_caches.lock().values().map(KvCache::block_size).max().unwrap_or(0);
        // The prompt is hashed outside the caches' lock.
        let hashes = hashes_by_block_size
            .entry(block_size)
            .or_insert_with(|| chain_hashes(seed, &tokens, block_size));
        routing.cache_reports.extend(worker.kv_caches.lock().iter().map(|(&rank, cache)| {
            CacheReport {
                worker: worker.id,
                rank,
                cached: cache.cached(&tokens, hashes),
                is_complete: is_text && cache.is_complete(),
            }
        }));
    }
    routing.prompt.set_tokens(tokens.len() as u64);
}

async fn tokenize(worker: &Worker, inbound: &Inbound) -> Option<Vec<u32>> {
    #[derive(Deserialize)]
    struct Tokenized {
        tokens: Vec<u32>,
    }
    let request = &inbound.request;
    let given = ["prompt", "token_ids"].iter().find_map(|name| request.body.get(name));
    if let Some(tokens) = given.and_then(|json| serde_json::from_slice(json).ok()) {
        return Some(tokens);
    }
    if !matches!(request.route, Route::Chat | Route::Completions) {
        return None;
    }
    // An engine's `/tokenize` takes the request as it is, and applies the same template and tools.
    let body = request.body.to_bytes();
    let reply: Tokenized = worker.ask_tokenizer("/tokenize", &inbound.headers, body).await?;
    Some(reply.tokens)
}
