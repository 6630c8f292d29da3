//! A closed loop of users against any OpenAI endpoint.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use http::{HeaderValue, Method, Request, Uri, header};
use http_body_util::BodyExt;
use kvgate_protocol::{
    http::{Client, Download, Origin, Pieces, collect, set_header},
    reply::{self, Events},
    sse::{self, Framer},
};
use rand::seq::IndexedRandom;
use serde::Serialize;
use serde_json::{Value, json};
use tokio::time::timeout;

use crate::Percentiles;

const REPLY_BYTES_MAX: usize = 64 << 20;
/// Each is one token in most vocabularies.
const WORDS: [&str; 16] = [
    " the", " river", " runs", " past", " old", " mill", " and", " under", " stone", " bridge",
    " to", " sea", " a", " boat", " came", " down",
];

/// What to send.
#[derive(Clone, Debug)]
pub struct Config {
    /// The endpoint.
    pub url: Origin,
    /// The model. By default, the first that the endpoint lists.
    pub model: Option<String>,
    /// A bearer token.
    pub api_key: Option<String>,
    /// How many requests are open at once.
    pub users: usize,
    /// How many are sent in all.
    pub requests: u64,
    /// The length of each prompt. Each is drawn anew, so that no cache helps.
    pub prompt_words: usize,
    /// Each request's `max_tokens`.
    pub max_tokens: u64,
    /// Whether answers are streamed.
    pub stream: bool,
    /// How long one request may take.
    pub timeout: Duration,
}

/// What was seen. Times and tokens count only requests that succeeded.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// The model that was asked for.
    pub model: String,
    /// Requests that were answered whole.
    pub succeeded: u64,
    /// The others, by cause.
    pub failed: BTreeMap<String, u64>,
    /// The length of the run.
    pub seconds: f64,
    /// Successes a second.
    pub requests_per_s: f64,
    /// Completion tokens a second, by the answers' `usage`.
    pub tokens_per_s: f64,
    /// The time to a stream's first text.
    pub ttft_ms: Option<Percentiles>,
    /// The time between a stream's texts.
    pub inter_token_ms: Option<Percentiles>,
    /// The time to an answer's end.
    pub total_ms: Option<Percentiles>,
}

/// Why a run could not begin.
#[derive(Debug, thiserror::Error)]
pub enum LoadError {
    /// The endpoint named no model.
    #[error("cannot list the models of {0} ({1}): is it up? If it is, give --model")]
    NoModel(Origin, String),
    /// The key cannot go in a header.
    #[error("the API key has characters that no header can hold")]
    Key,
}

#[derive(Default)]
struct Samples {
    first_tokens: Vec<Duration>,
    gaps: Vec<Duration>,
    totals: Vec<Duration>,
    tokens: u64,
    failed: BTreeMap<String, u64>,
}

/// One answer. The times count from the request's start.
#[derive(Default)]
struct Answer {
    texts_at: Vec<Duration>,
    tokens: u64,
}

/// Sends the requests, and calls `on_done` after each.
pub async fn run(config: &Config, on_done: impl Fn()) -> Result<Report, LoadError> {
    let key = config.api_key.as_ref().map(|key| HeaderValue::try_from(format!("Bearer {key}")));
    let key = key.transpose().map_err(|_| LoadError::Key)?;
    let endpoint = Endpoint { client: Client::new(config.url.clone(), config.timeout), key };
    let model = match &config.model {
        Some(model) => model.clone(),
        None => within(config.timeout, endpoint.first_model())
            .await
            .map_err(|cause| LoadError::NoModel(config.url.clone(), cause))?,
    };

    let (left, samples, start) =
        (Cell::new(config.requests), RefCell::new(Samples::default()), Instant::now());
    let user = async || {
        while let Some(rest) = left.get().checked_sub(1) {
            left.set(rest);
            let (body, sent) = (body(config, &model), Instant::now());
            let answer = within(config.timeout, endpoint.ask(body, config.stream, sent)).await;
            samples.borrow_mut().add(answer, sent.elapsed());
            on_done();
        }
    };
    join_all((0..config.users).map(|_| user())).await;

    let (seconds, samples) = (start.elapsed().as_secs_f64(), samples.into_inner());
    Ok(Report {
        version: 1,
        model,
        succeeded: samples.totals.len() as u64,
        failed: samples.failed,
        seconds,
        requests_per_s: samples.totals.len() as f64 / seconds,
        tokens_per_s: samples.tokens as f64 / seconds,
        ttft_ms: Percentiles::of(samples.first_tokens),
        inter_token_ms: Percentiles::of(samples.gaps),
        total_ms: Percentiles::of(samples.totals),
    })
}

impl Samples {
    fn add(&mut self, answer: Result<Answer, String>, total: Duration) {
        match answer {
            Ok(Answer { texts_at, tokens }) => {
                self.first_tokens.extend(texts_at.first());
                self.gaps.extend(texts_at.windows(2).map(|pair| pair[1] - pair[0]));
                self.totals.push(total);
                self.tokens = self.tokens.saturating_add(tokens);
            }
            Err(cause) => *self.failed.entry(cause).or_default() += 1,
        }
    }
}

fn body(config: &Config, model: &str) -> Bytes {
    let mut rng = rand::rng();
    let prompt: String =
        (0..config.prompt_words).filter_map(|_| WORDS.choose(&mut rng).copied()).collect();
    let mut body = json!({
        "model": model,
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": config.max_tokens,
        "stream": config.stream,
    });
    if config.stream {
        body["stream_options"] = json!({"include_usage": true});
    }
    body.to_string().into()
}

async fn within<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    timeout(limit, work).await.unwrap_or_else(|_| Err("timed out".into()))
}

/// Its errors are causes in words, by which failures are counted.
struct Endpoint {
    client: Client,
    key: Option<HeaderValue>,
}

impl Endpoint {
    async fn send(
        &self,
        method: Method,
        path: &'static str,
        body: Pieces,
    ) -> Result<Download, String> {
        let mut request = Request::new(body);
        (*request.method_mut(), *request.uri_mut()) = (method, Uri::from_static(path));
        request
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        set_header(request.headers_mut(), header::AUTHORIZATION, self.key.as_ref());
        let response = self.client.send(request).await.map_err(|error| error.to_string())?;
        match response.status() {
            status if status.is_success() => Ok(response.into_body()),
            status => Err(format!("HTTP {}", status.as_u16())),
        }
    }

    async fn first_model(&self) -> Result<String, String> {
        let list =
            read_json(self.send(Method::GET, "/v1/models", Pieces::default()).await?).await?;
        list["data"][0]["id"].as_str().map(str::to_owned).ok_or_else(|| "it lists none".into())
    }

    async fn ask(&self, body: Bytes, stream: bool, sent: Instant) -> Result<Answer, String> {
        let tokens_in = |reply: &Value| reply["usage"]["completion_tokens"].as_u64();
        let mut download = self.send(Method::POST, "/v1/chat/completions", body.into()).await?;
        let mut answer = Answer::default();
        if !stream {
            answer.tokens = tokens_in(&read_json(download).await?).unwrap_or(0);
            return Ok(answer);
        }
        let (mut framer, mut is_complete) = (Framer::default(), false);
        while let Some(Ok(frame)) = download.frame().await {
            let events =
                framer.push(frame.into_data().unwrap_or_default()).map_err(|it| it.to_string())?;
            let found = Events::inspect(&events);
            if found.failure.is_some() {
                return Err("an error in the stream".into());
            }
            is_complete |= found.is_complete;
            for chunk in
                sse::data(&events).filter_map(|data| serde_json::from_slice::<Value>(data).ok())
            {
                let delta = &chunk["choices"][0]["delta"];
                let has = |field: &str| delta[field].as_str().is_some_and(|text| !text.is_empty());
                if ["content", "reasoning", "reasoning_content"].into_iter().any(has) {
                    answer.texts_at.push(sent.elapsed());
                }
                answer.tokens = tokens_in(&chunk).unwrap_or(answer.tokens);
            }
        }
        if is_complete { Ok(answer) } else { Err("the stream broke off".into()) }
    }
}

async fn read_json(download: Download) -> Result<Value, String> {
    let bytes = collect(download, REPLY_BYTES_MAX).await.map_err(|error| error.to_string())?;
    if reply::failure(&bytes).is_some() {
        return Err("an error under status 200".into());
    }
    serde_json::from_slice(&bytes).map_err(|_| "the reply is not JSON".into())
}
