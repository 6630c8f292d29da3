//! Modelled workers as HTTP servers that answer like vLLM with NIXL, for any gateway to stand before.

use std::{
    io,
    net::Ipv4Addr,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use bytes::Bytes;
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode, header};
use http_body_util::StreamBody;
use hyper::body::{Frame, Incoming};
use kvgate_http::{
    Body, CLIENT_TIMEOUT, Listener, error_response, json_response, metrics_response, receive,
    set_header,
};
use kvgate_protocol::ApiError;
use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, sleep_until};
use tokio_util::sync::{CancellationToken, DropGuard};
use twox_hash::XxHash3_64;

use super::{
    Model,
    cache::PrefixCache,
    report::Tally,
    trace::{BLOCK_TOKENS, TOKEN_BYTES},
};

pub(super) const MODEL: &str = "modelled";
const BODY_BYTES_MAX: usize = 32 << 20;
/// vllm-router has every worker render every prompt. With an id for each token, it could not keep
/// up with a trace that is played faster than real time.
const TOKENS_PER_RENDERED_ID: usize = 16;

/// They serve until this is dropped.
pub(super) struct Workers {
    prefills: Vec<Arc<Worker>>,
    _stop: DropGuard,
}

struct Worker {
    model: Model,
    speed: f64,
    /// Only a prefill worker has this: its cache, and when its queue ends.
    prefill: Option<Mutex<(PrefixCache, Instant)>>,
    /// The prompts that it is computing, or that wait for that.
    prompts: AtomicU64,
    tokens_held: AtomicU64,
}

#[derive(Deserialize)]
struct Chat {
    messages: Vec<Message>,
    max_tokens: Option<u32>,
    #[serde(default)]
    stream: bool,
}

#[derive(Deserialize)]
struct Message {
    content: String,
}

impl Chat {
    fn parse(body: &[u8]) -> Result<Self, ApiError> {
        serde_json::from_slice(body).map_err(|error| ApiError::invalid(error.to_string()))
    }

    fn prompt(&self) -> String {
        self.messages.iter().map(|message| message.content.as_str()).collect()
    }
}

/// Without these ids, vllm-router's `cache_aware` silently routes by load alone.
fn rendered_ids(prompt: &str) -> Vec<u32> {
    let pieces = prompt.as_bytes().chunks(TOKENS_PER_RENDERED_ID * TOKEN_BYTES);
    pieces.map(|piece| (XxHash3_64::oneshot(piece) % (1 << 17)) as u32).collect()
}

impl Workers {
    /// On loopback, from `first_port` on: prefill's, and then decode's.
    pub(super) fn start(
        first_port: u16,
        [prefills, decodes]: [usize; 2],
        model: Model,
        speed: f64,
    ) -> io::Result<Self> {
        let stop = CancellationToken::new();
        let mut workers = Self { prefills: Vec::new(), _stop: stop.clone().drop_guard() };
        for index in 0..prefills + decodes {
            let port = u16::try_from(usize::from(first_port) + index).map_err(io::Error::other)?;
            let listener = Listener::bind((Ipv4Addr::LOCALHOST, port).into())?;
            let prefill = (index < prefills)
                .then(|| Mutex::new((PrefixCache::new(model.cache_tokens), Instant::now())));
            let worker = Arc::new(Worker {
                model,
                speed,
                prefill,
                prompts: AtomicU64::new(0),
                tokens_held: AtomicU64::new(0),
            });
            workers.prefills.extend((index < prefills).then(|| Arc::clone(&worker)));
            // Some gateways keep idle connections for long, and do not expect them to be closed.
            let listener = listener.with_client_timeout(Duration::from_secs(3600));
            tokio::spawn(listener.serve(stop.clone(), move |request| {
                let worker = Arc::clone(&worker);
                async { worker.handle(request).await.unwrap_or_else(error_response) }
            }));
        }
        Ok(workers)
    }

    /// What each prefill worker has been given since the last call.
    pub(super) fn take_tallies(&self) -> Vec<Tally> {
        let prefills = self.prefills.iter().filter_map(|worker| worker.prefill.as_ref());
        prefills.map(|prefill| std::mem::take(&mut prefill.lock().0.tally)).collect()
    }
}

impl Worker {
    async fn handle(
        self: Arc<Self>,
        request: Request<Incoming>,
    ) -> Result<Response<Body>, ApiError> {
        let (head, body) = request.into_parts();
        let body = receive(body, BODY_BYTES_MAX, CLIENT_TIMEOUT).await?;
        let reply = match head.uri.path() {
            "/health" | "/health_generate" => json!({}),
            "/metrics" => {
                let prompts = self.prompts.load(Relaxed);
                let running = prompts.min(1);
                let waiting = prompts - running;
                return Ok(metrics_response(format!(
                    "vllm:num_requests_running {running}\nvllm:num_requests_waiting {waiting}\n"
                )));
            }
            "/version" => json!({"version": "0.32.0"}),
            "/v1/models" => json!({"object": "list", "data": [
                {"id": MODEL, "object": "model", "owned_by": "vllm", "root": MODEL, "max_model_len": 1 << 23}
            ]}),
            "/v1/chat/completions" => return Ok(self.complete(Chat::parse(&body)?).await),
            "/v1/chat/completions/render" => {
                json!({"token_ids": rendered_ids(&Chat::parse(&body)?.prompt())})
            }
            _ => return Err(ApiError::no_route()),
        };
        Ok(json_response(StatusCode::OK, &reply))
    }

    async fn complete(self: Arc<Self>, chat: Chat) -> Response<Body> {
        let prompt = chat.prompt();
        let tokens = prompt.len().div_ceil(TOKEN_BYTES) as u64;
        let outputs = chat.max_tokens.unwrap_or(1).max(1);
        let mut reply = json!({
            "id": "chatcmpl-0", "object": "chat.completion", "created": 0, "model": MODEL,
            "choices": [{"index": 0, "message": {"role": "assistant", "content": " a"}, "finish_reason": "length"}],
            "usage": {"prompt_tokens": tokens, "completion_tokens": outputs, "total_tokens": tokens + u64::from(outputs)},
        });
        if let Some((cached, end)) = self.enqueue(&prompt, tokens) {
            // The prompt is computed even if its client leaves.
            let worker = Arc::clone(&self);
            worker.prompts.fetch_add(1, Relaxed);
            let computed = tokio::spawn(async move {
                sleep_until(end).await;
                worker.prompts.fetch_sub(1, Relaxed);
            });
            let _ = computed.await;
            reply["usage"]["prompt_tokens_details"] = json!({"cached_tokens": cached});
            reply["kv_transfer_params"] = json!({"do_remote_prefill": true, "remote_engine_id": MODEL,
                "remote_block_ids": [[0]], "remote_request_id": "0", "remote_host": "127.0.0.1", "remote_port": 0});
        } else {
            sleep(self.model.transfer_time(tokens).div_f64(self.speed)).await;
        }
        if chat.stream {
            self.stream(reply, tokens, outputs)
        } else {
            json_response(StatusCode::OK, &reply)
        }
    }

    /// Its queue is first come, first served, so all is known of a prompt when it arrives.
    fn enqueue(&self, prompt: &str, tokens: u64) -> Option<(u64, Instant)> {
        let (prefill, busy_until) = &mut *self.prefill.as_ref()?.lock();
        let blocks = prompt.as_bytes().chunks(BLOCK_TOKENS as usize * TOKEN_BYTES);
        // A prompt may end inside a block, so its first words name it.
        let starts = blocks.map(|block| &block[..block.len().min(8 * TOKEN_BYTES)]);
        let chain = |hash: &mut u64, start| {
            *hash = XxHash3_64::oneshot_with_seed(*hash, start);
            Some(*hash)
        };
        let blocks: Vec<_> = starts.scan(0, chain).collect();
        let cached = prefill.begin(&blocks, tokens);
        let time = self.model.prefill_time(cached, tokens);
        prefill.store(&blocks);
        *busy_until = Instant::now().max(*busy_until) + time.div_f64(self.speed);
        Some((cached, *busy_until))
    }

    /// The first token, and then all the others in one event, at the pace of this moment.
    fn stream(self: Arc<Self>, mut reply: Value, tokens: u64, outputs: u32) -> Response<Body> {
        let held = Held(Arc::clone(&self), tokens);
        let step = self
            .model
            .step_time(self.tokens_held.fetch_add(tokens, Relaxed) + tokens)
            .div_f64(self.speed);
        let usage = reply["usage"].take();
        let mut event = |finish_reason: Option<&str>, usage: Value| {
            reply["object"] = "chat.completion.chunk".into();
            reply["usage"] = usage;
            reply["choices"] =
                json!([{"index": 0, "delta": {"content": " a"}, "finish_reason": finish_reason}]);
            format!("data: {reply}\n\n")
        };
        let events = [
            (step, event(None, Value::Null)),
            (step * (outputs - 1), event(Some("length"), usage) + "data: [DONE]\n\n"),
        ];
        let frames = stream::iter(events).then(move |(wait, text)| {
            let _until_the_body_is_dropped = &held;
            async move {
                sleep(wait).await;
                Ok(Frame::data(Bytes::from(text)))
            }
        });
        let mut response = Response::new(Body::new(StreamBody::new(frames)));
        set_header(response.headers_mut(), header::CONTENT_TYPE, Some("text/event-stream"));
        response
    }
}

/// A stream's prompt tokens, which count in its worker's batch until the stream ends.
struct Held(Arc<Worker>, u64);

impl Drop for Held {
    fn drop(&mut self) {
        self.0.tokens_held.fetch_sub(self.1, Relaxed);
    }
}
