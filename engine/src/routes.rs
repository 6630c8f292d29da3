//! The engine's HTTP routes.

use std::sync::{Arc, atomic::Ordering::Relaxed};

use bytes::Bytes;
use futures_util::{StreamExt, future::join_all, stream};
use http::{HeaderValue, Request, Response, StatusCode, header};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use kvgate_http::{
    Body, CLIENT_TIMEOUT, RenderMetrics, error_response, json_response, metrics_response, receive,
    request_id, set_header,
};
use kvgate_protocol::{ApiError, RECORD_HEADER, sse};
use kvtransfer::KernelView;
use metrics::{counter, gauge};
use serde_json::json;
use tokio::sync::mpsc;
use tokio_util::task::AbortOnDropHandle;

use crate::{
    Engine,
    api::{self, GenerationRequest},
    render::ResponseBuilder,
    sequence::{Output, Sequence, model_failed},
};

/// Far more than any prompt that fits the context.
const BODY_BYTES_MAX: usize = 4 << 20;
const OUTPUTS_BUFFERED: usize = 16;

pub(crate) async fn handle(
    engine: Arc<Engine>,
    render_metrics: RenderMetrics,
    request: Request<Incoming>,
) -> Response<Body> {
    if let Some(key) = &engine.config.api_key
        && !matches!(request.uri().path(), "/health" | "/metrics")
        && let Err(refusal) = key.check("API", request.headers())
    {
        return error_response(refusal);
    }
    let ok = |json| json_response(StatusCode::OK, &json);
    let chat = match (request.method().as_str(), request.uri().path()) {
        ("POST", "/v1/completions") => false,
        ("POST", "/v1/chat/completions") => true,
        ("POST", "/detokenize") => {
            let body = receive(request.into_body(), BODY_BYTES_MAX, CLIENT_TIMEOUT).await;
            let text = body.and_then(|body| api::detokenize(&engine, &body));
            return text.map_or_else(error_response, |text| ok(json!({"prompt": text})));
        }
        ("GET", "/health") => {
            if !engine.config.health_delay.is_zero() {
                tokio::time::sleep(engine.config.health_delay).await;
            }
            return ok(json!({"status": "ok"}));
        }
        ("GET", "/v1/models") => {
            return ok(json!({"object": "list", "data": [{
                "id": engine.config.served_name, "object": "model", "created": 0,
                "owned_by": "kvgate", "max_model_len": engine.model_info.context,
            }]}));
        }
        ("GET", "/ledger") => {
            let snapshot = engine.ledger.snapshot();
            let kernel = KernelView::of_process(std::process::id());
            let mut ledger = json!(snapshot);
            ledger["kernel"] = json!(kernel);
            ledger["kernel"]["expected_pinned_bytes"] = snapshot.expected_pinned_bytes().into();
            ledger["kernel"]["unexplained_bytes"] = kernel.unexplained_bytes(&snapshot).into();
            ledger["prompt_tokens_computed"] = engine.prompt_tokens_computed.load(Relaxed).into();
            return ok(ledger);
        }
        ("GET", "/metrics") => {
            engine.ledger.snapshot().publish();
            let open = engine.config.max_sequences - engine.sequence_permits.available_permits();
            gauge!("kvgate_engine_sequences").set(open as f64);
            counter!("kvgate_engine_prompt_tokens_computed_total")
                .absolute(engine.prompt_tokens_computed.load(Relaxed));
            return metrics_response(render_metrics());
        }
        _ => return error_response(ApiError::no_route()),
    };
    complete(engine, request, chat).await.unwrap_or_else(error_response)
}

/// A request whose sequences are running. Dropping it ends them.
struct Running {
    task: Arc<GenerationRequest>,
    response_builder: ResponseBuilder,
    outputs: mpsc::Receiver<Output>,
    _sequences: AbortOnDropHandle<()>,
}

async fn complete(
    engine: Arc<Engine>,
    request: Request<Incoming>,
    chat: bool,
) -> Result<Response<Body>, ApiError> {
    let mut running = Running::start(&engine, request, chat).await?;
    // Send the headers only once blocks are allocated, so that a full pool is a 503 for streams
    // too.
    let record = match running.outputs.recv().await {
        Some(Output::Started(record)) => record,
        Some(Output::Failed(error)) => return Err(error),
        _ => return Err(model_failed()),
    };
    let mut response =
        if running.task.stream { running.stream() } else { running.whole(&engine).await? };
    set_header(response.headers_mut(), RECORD_HEADER, record.as_ref().map(ToString::to_string));
    Ok(response)
}

impl Running {
    async fn start(
        engine: &Arc<Engine>,
        request: Request<Incoming>,
        chat: bool,
    ) -> Result<Self, ApiError> {
        let acquire_permits = |count: usize| {
            Arc::clone(&engine.sequence_permits).try_acquire_many_owned(count as u32).map_err(
                |_| {
                    ApiError::new(
                        StatusCode::SERVICE_UNAVAILABLE,
                        "overloaded",
                        "too many sequences are open",
                    )
                },
            )
        };
        let mut sequence_permits = acquire_permits(1)?;
        let id = request_id(request.headers()).to_str().unwrap_or_default().to_owned();
        let body = receive(request.into_body(), BODY_BYTES_MAX, CLIENT_TIMEOUT).await?;
        let parser = Arc::clone(engine);
        let task =
            tokio::task::spawn_blocking(move || GenerationRequest::parse(&parser, &body, chat))
                .await;
        let task = Arc::new(task.map_err(|_| model_failed())??);
        sequence_permits.merge(acquire_permits(task.prompts.len() - 1)?);

        let response_builder =
            ResponseBuilder::new(&id, &engine.config.served_name, chat, task.prompt_tokens);
        let (sender, outputs) = mpsc::channel(OUTPUTS_BUFFERED);
        let engine = Arc::clone(engine);
        let shared_task = Arc::clone(&task);
        let sequences = tokio::spawn(async move {
            let engine = &*engine;
            let task = &*shared_task;
            let request_id = &*id;
            let outputs = &sender;
            let sequence = |choice| Sequence { engine, task, request_id, choice, outputs }.run();
            join_all((0..task.prompts.len()).map(sequence)).await;
            drop(sequence_permits);
        });
        Ok(Self { task, response_builder, outputs, _sequences: AbortOnDropHandle::new(sequences) })
    }

    async fn whole(mut self, engine: &Engine) -> Result<Response<Body>, ApiError> {
        let mut choices = vec![(String::new(), ""); self.task.prompts.len()];
        let mut unfinished = choices.len();
        let mut tokens = 0;
        let mut to_lend = None;
        while unfinished > 0 {
            match self.outputs.recv().await.ok_or_else(model_failed)? {
                Output::Started(_) => {}
                Output::Text(piece) => choices[piece.choice].0 += &piece.text,
                Output::Finished(finish) => {
                    choices[finish.last.choice].0 += &finish.last.text;
                    choices[finish.last.choice].1 = finish.reason;
                    unfinished -= 1;
                    tokens += finish.tokens;
                    to_lend = finish.blocks;
                }
                Output::Failed(error) => return Err(error),
            }
        }
        let mut reply = self.response_builder.whole(&choices, tokens);
        // Lend last, so that a caller who disconnects earlier leaves no lease behind.
        if let Some(blocks) = to_lend {
            reply["kv_transfer_params"] = engine.lend(&self.task.prompts[0], blocks).await;
        }
        Ok(json_response(StatusCode::OK, &reply))
    }

    fn stream(self) -> Response<Body> {
        let choices = self.task.prompts.len();
        let events =
            Events { running: self, begun: vec![false; choices], unfinished: choices, tokens: 0 };
        let events =
            stream::unfold(events, |mut events| async { Some((events.next().await?, events)) });
        let body = StreamBody::new(events.map(|event| Ok(Frame::data(event))));
        let mut response = Response::new(body.boxed_unsync());
        response
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("text/event-stream"));
        response
    }
}

struct Events {
    running: Running,
    begun: Vec<bool>,
    unfinished: usize,
    tokens: usize,
}

impl Events {
    async fn next(&mut self) -> Option<Bytes> {
        let Running { task, response_builder, outputs, .. } = &mut self.running;
        let mut first = |choice: usize| !std::mem::replace(&mut self.begun[choice], true);
        while self.unfinished > 0 {
            match outputs.recv().await.unwrap_or_else(|| Output::Failed(model_failed())) {
                Output::Started(_) => {}
                Output::Text(piece) => {
                    return Some(response_builder.event(task, &piece, first(piece.choice), None));
                }
                Output::Finished(end) => {
                    let mut events = vec![response_builder.event(
                        task,
                        &end.last,
                        first(end.last.choice),
                        Some(end.reason),
                    )];
                    self.unfinished -= 1;
                    self.tokens += end.tokens;
                    if self.unfinished == 0 {
                        events.extend(
                            task.include_usage.then(|| response_builder.usage_event(self.tokens)),
                        );
                        events.push(Bytes::from_static(sse::DONE));
                    }
                    return Some(events.concat().into());
                }
                Output::Failed(error) => {
                    self.unfinished = 0;
                    return Some(error.event());
                }
            }
        }
        None
    }
}
