//! A closed loop of users against any OpenAI endpoint.

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::join_all;
use kvgate_protocol::{Key, http::Origin};
use rand::seq::IndexedRandom;
use serde::Serialize;
use serde_json::json;

use crate::{
    Percentiles,
    endpoint::{Answer, Endpoint, within},
};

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
    pub api_key: Option<Key>,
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
}

#[derive(Default)]
struct Samples {
    first_tokens: Vec<Duration>,
    gaps: Vec<Duration>,
    totals: Vec<Duration>,
    tokens: u64,
    failed: BTreeMap<String, u64>,
}

/// Sends the requests, and calls `on_done` after each.
pub async fn run(config: &Config, on_done: impl Fn()) -> Result<Report, LoadError> {
    let endpoint = Endpoint::new(&config.url, config.api_key.as_ref(), config.timeout);
    let model = endpoint.model(config.model.as_deref(), config.timeout).await?;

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
            Ok(answer) => {
                let (tokens, texts_at) = (answer.tokens(), answer.texts_at);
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
