//! Modelled workers for a live replay: mocks of vLLM with NIXL that take as long as the model says.
//! Any gateway can front them.

use std::{
    io,
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use kvgate_http::Listener;
use kvgate_scheduler::Role;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::{
    sync::mpsc,
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::{CancellationToken, DropGuard};
use twox_hash::XxHash3_64;

use super::{
    cache::PrefixCache, live_batch::LiveBatch, model::Model, report::Tally, trace::TOKEN_BYTES,
};
use crate::mock::{Act, DONE, Engine, Fabric, MockEngine, Seen, prefill_reply};

pub(super) const MODEL: &str = "modelled";
const CHAT: &str = "/v1/chat/completions";
/// vllm-router has every worker render every prompt. With an id for each token, it could not keep
/// up with a trace that is played faster than real time.
const TOKENS_PER_RENDERED_ID: usize = 16;

/// Modelled workers on loopback.
#[derive(Clone, Copy, Debug)]
pub(super) struct Modelled {
    /// Prefill's ports begin here, and decode's follow.
    pub(super) first_port: u16,
    pub(super) prefills: usize,
    pub(super) decodes: usize,
    /// Their sizes and speeds.
    pub(super) model: Model,
    /// The size of their caches' blocks.
    pub(super) block_tokens: u64,
    /// The workers and the trace run this many times faster than real time. Reported times are
    /// scaled back.
    pub(super) speed: f64,
}

/// They serve until this is dropped.
pub(super) struct Workers {
    all: Vec<Arc<Worker>>,
    _stop: DropGuard,
}

struct Worker {
    modelled: Modelled,
    role: Role,
    cache: Mutex<PrefixCache>,
    /// When a prefill worker's queue ends.
    busy_until: Mutex<Instant>,
    batch: LiveBatch,
    open: AtomicU64,
    finished: AtomicU64,
    /// The prompt tokens of a decode worker's open requests.
    tokens_held: AtomicU64,
}

struct Asked {
    blocks: Vec<u64>,
    tokens: u64,
    outputs: u32,
    stream: bool,
    is_handed_off: bool,
}

/// Counts a request as open at its worker until it is dropped.
struct OpenRequest(Arc<Worker>, u64);

impl OpenRequest {
    fn new(worker: &Arc<Worker>, tokens_held: u64) -> Self {
        worker.open.fetch_add(1, Relaxed);
        worker.tokens_held.fetch_add(tokens_held, Relaxed);
        Self(Arc::clone(worker), tokens_held)
    }
}

impl Drop for OpenRequest {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
        self.0.tokens_held.fetch_sub(self.1, Relaxed);
        self.0.finished.fetch_add(1, Relaxed);
    }
}

/// Without these ids, vllm-router's `cache_aware` silently routes by load alone.
fn rendered_ids(prompt: &str) -> Vec<u32> {
    let pieces = prompt.as_bytes().chunks(TOKENS_PER_RENDERED_ID * TOKEN_BYTES);
    pieces.map(|piece| (XxHash3_64::oneshot(piece) % (1 << 17)) as u32).collect()
}

impl Workers {
    pub(super) fn start(modelled: &Modelled) -> io::Result<Self> {
        let Modelled { first_port, prefills, decodes, model, block_tokens, speed } = *modelled;
        let stop = CancellationToken::new();
        let mut workers = Self { all: Vec::new(), _stop: stop.clone().drop_guard() };
        let fabric = Fabric::new("nixl");
        for index in 0..prefills + decodes {
            let port = u16::try_from(usize::from(first_port) + index).map_err(io::Error::other)?;
            let listener = Listener::bind((Ipv4Addr::LOCALHOST, port).into())?;
            let role = if index < prefills { Role::Prefill } else { Role::Decode };
            let worker = Arc::new(Worker {
                modelled: *modelled,
                role,
                cache: Mutex::new(PrefixCache::new(model.cache_tokens_of(role), block_tokens)),
                busy_until: Mutex::new(Instant::now()),
                batch: LiveBatch::new(model, speed),
                open: AtomicU64::new(0),
                finished: AtomicU64::new(0),
                tokens_held: AtomicU64::new(0),
            });
            workers.all.push(Arc::clone(&worker));
            let stepping = Arc::clone(&worker);
            tokio::spawn(
                stop.clone().run_until_cancelled_owned(async move { stepping.batch.run().await }),
            );
            // Some gateways keep idle connections for long, and do not expect them to be closed.
            let listener = listener.with_client_timeout(Duration::from_secs(3600));
            let engine = Engine::new(role.name(), MODEL);
            MockEngine::new(&fabric, engine, move |seen| worker.act(seen))
                .serve(listener, stop.clone());
        }
        Ok(workers)
    }

    /// What each worker has been given since the last call, prefill's first.
    pub(super) fn take_tallies(&self) -> Vec<Tally> {
        self.all.iter().map(|worker| std::mem::take(&mut worker.cache.lock().tally)).collect()
    }
}

impl Worker {
    fn act(self: &Arc<Self>, seen: &Seen) -> Act {
        let messages = seen.json["messages"].as_array().into_iter().flatten();
        let prompt: String = messages.filter_map(|message| message["content"].as_str()).collect();
        let reply = match &*seen.path {
            "/health" | "/version" if seen.is_page => return Act::Usual,
            "/health_generate" => json!({}),
            "/metrics" => return Act::Reply(200, self.metrics()),
            "/v1/models" => json!({"object": "list", "data": [
                {"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL, "max_model_len": 1 << 23}
            ]}),
            CHAT => {
                let outputs = seen.json["max_tokens"].as_u64().and_then(|max| max.try_into().ok());
                let asked = Asked {
                    blocks: self
                        .blocks(&prompt, seen.json["cache_salt"].as_str().unwrap_or_default()),
                    tokens: prompt.len().div_ceil(TOKEN_BYTES) as u64,
                    outputs: outputs.unwrap_or(1).max(1),
                    stream: seen.json["stream"] == true,
                    is_handed_off: seen.json["kv_transfer_params"].is_object(),
                };
                return Act::Later(Box::pin(Arc::clone(self).complete(asked)));
            }
            "/v1/chat/completions/render" => json!({"token_ids": rendered_ids(&prompt)}),
            _ => return Act::status(404),
        };
        Act::Reply(200, reply.to_string())
    }

    fn metrics(&self) -> String {
        let open = self.open.load(Relaxed);
        let (sequences, gap_seconds, gaps) = self.batch.counts();
        let running = open.min(if self.role == Role::Prefill { 1 } else { sequences as u64 });
        let capacity = self.modelled.model.cache_tokens_of(self.role).unwrap_or(1 << 32).max(1);
        format!(
            "vllm:num_requests_running {running}\n\
             vllm:num_requests_waiting {}\n\
             vllm:kv_cache_usage_perc {}\n\
             vllm:cache_config_info{{block_size=\"1\",num_gpu_blocks=\"{capacity}\"}} 1\n\
             vllm:request_success_total{{finished_reason=\"length\"}} {}\n\
             vllm:inter_token_latency_seconds_sum {gap_seconds}\n\
             vllm:inter_token_latency_seconds_count {gaps}\n\
             vllm:nixl_num_kv_expired_reqs_total 0\n\
             vllm:nixl_num_kv_expired_reqs_created 1\n",
            open - running,
            self.tokens_held.load(Relaxed) as f64 / capacity as f64,
            self.finished.load(Relaxed),
        )
    }

    /// The prompt's blocks. As in vLLM, prompts with different salts share none.
    fn blocks(&self, prompt: &str, salt: &str) -> Vec<u64> {
        let blocks = prompt.as_bytes().chunks(self.modelled.block_tokens as usize * TOKEN_BYTES);
        // A prompt may end inside a block, so its first words name it.
        let starts = blocks.map(|block| &block[..block.len().min(8 * TOKEN_BYTES)]);
        let chain = |hash: &mut u64, start| {
            *hash = XxHash3_64::oneshot_with_seed(*hash, start);
            Some(*hash)
        };
        starts.scan(XxHash3_64::oneshot(salt.as_bytes()), chain).collect()
    }

    async fn complete(self: Arc<Self>, asked: Asked) -> Act {
        let Asked { blocks, tokens, outputs, stream, is_handed_off } = asked;
        let Modelled { model, speed, .. } = self.modelled;
        let mut reply = prefill_reply(CHAT);
        reply["model"] = MODEL.into();
        reply["usage"] = json!({"prompt_tokens": tokens, "completion_tokens": outputs, "total_tokens": tokens + u64::from(outputs)});
        let open = OpenRequest::new(&self, if self.role == Role::Decode { tokens } else { 0 });
        if self.role == Role::Prefill {
            let (cached, end) = self.enqueue(&blocks, tokens);
            // The prompt is computed even if its client leaves.
            let _ = tokio::spawn(sleep_until(end).map(|()| drop(open))).await;
            reply["usage"]["prompt_tokens_details"] = json!({"cached_tokens": cached});
            reply["kv_transfer_params"]["remote_prefill_cached_tokens"] = cached.into();
            return Act::Reply(200, reply.to_string());
        }
        reply["kv_transfer_params"] = Value::Null;
        let time = match is_handed_off {
            true => model.transfer_time(self.cache.lock().begin_transfer(&blocks, tokens)),
            false => model.prefill_time(self.cache.lock().begin(&blocks, tokens), tokens),
        };
        // Without a hand-off it computes the prompt, and its other sequences stand still meanwhile.
        self.batch.pause(if is_handed_off { Duration::ZERO } else { time });
        sleep(time.div_f64(speed)).await;
        self.cache.lock().store(&blocks);
        let [first_token, last_token] = self.batch.add(tokens, outputs.into());
        if !stream {
            let _ = last_token.await;
            return Act::Reply(200, reply.to_string());
        }
        // The first token, and then all the others in one event.
        let usage = reply["usage"].take();
        let mut event = |finish_reason: Option<&str>, usage: Value| {
            reply["object"] = "chat.completion.chunk".into();
            reply["usage"] = usage;
            reply["choices"] =
                json!([{"index": 0, "delta": {"content": " a"}, "finish_reason": finish_reason}]);
            format!("data: {reply}\n\n")
        };
        let events = [
            (first_token, event(None, Value::Null)),
            (last_token, event(Some("length"), usage) + DONE),
        ];
        let (sender, receiver) = mpsc::channel(events.len());
        tokio::spawn(async move {
            for (token, event) in events {
                let _ = token.await;
                let _ = sender.try_send(event);
            }
            drop(open);
        });
        Act::Live(receiver)
    }

    /// Queues a prompt at a prefill worker, and returns its cached tokens and when it will be done.
    /// The queue is FIFO, so both are known on arrival.
    fn enqueue(&self, blocks: &[u64], tokens: u64) -> (u64, Instant) {
        let (mut cache, mut busy_until) = (self.cache.lock(), self.busy_until.lock());
        let cached = cache.begin(blocks, tokens);
        cache.store(blocks);
        let time = self.modelled.model.prefill_time(cached, tokens).div_f64(self.modelled.speed);
        *busy_until = Instant::now().max(*busy_until) + time;
        (cached, *busy_until)
    }
}
