//! The demo's HTTP client: one streamed chat request, and a read of an engine's ledger.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::Request;
use http_body_util::BodyExt;
use kvgate_http::{Client, Origin, collect};
use kvgate_protocol::{
    RECORD_HEADER,
    sse::{self, Framer},
};
use kvtransfer::Record;
use serde_json::{Value, json};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
const ANSWER_TOKENS: u32 = 64;
const ERROR_BYTES_MAX: usize = 1 << 20;

#[derive(Default)]
pub(super) struct Answer {
    pub(super) text: String,
    pub(super) usage: Value,
    pub(super) streamed_for: Duration,
    pub(super) transfer: Option<Record>,
    /// From the `Server-Timing` header.
    phases_ms: HashMap<String, f64>,
}

impl Answer {
    pub(super) fn phase_ms(&self, name: &str) -> f64 {
        self.phases_ms.get(name).copied().unwrap_or_default()
    }
}

/// Streams a greedy answer to `on_text`.
pub(super) async fn ask(
    gateway: &Origin,
    question: &str,
    on_text: impl Fn(&str),
) -> anyhow::Result<Answer> {
    let body = json!({
        "messages": [{"role": "user", "content": question}],
        "temperature": 0,
        "max_tokens": ANSWER_TOKENS,
        "stream": true,
        "stream_options": {"include_usage": true},
    });
    let request =
        Request::post("/v1/chat/completions").body(Bytes::from(body.to_string()).into())?;
    let response = Client::new(gateway.clone(), CONNECT_TIMEOUT).send(request).await;
    let (head, mut body) = response.context("the gateway failed")?.into_parts();
    if !head.status.is_success() {
        let error: Value = serde_json::from_slice(&collect(body, ERROR_BYTES_MAX).await?)?;
        bail!("the gateway answered {}: {}", head.status, error["error"]["message"]);
    }

    let header = |name: &str| {
        head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default()
    };
    let phases = header("server-timing").split(", ").filter_map(|phase| phase.split_once(";dur="));
    let phases_ms = phases.filter_map(|(name, ms)| Some((name.into(), ms.parse().ok()?))).collect();
    let transfer = Record::parse(header(RECORD_HEADER.as_str()).as_bytes());

    let mut answer = Answer { transfer, phases_ms, ..Answer::default() };
    let mut framer = Framer::default();
    let start = Instant::now();
    while let Some(frame) = body.frame().await {
        let events = framer.push(frame?.into_data().unwrap_or_default())?;
        for mut chunk in
            sse::data(&events).filter_map(|data| serde_json::from_slice::<Value>(data).ok())
        {
            if let Some(error) = chunk.get("error") {
                bail!("the answer broke off: {}", error["message"]);
            }
            let text = chunk["choices"][0]["delta"]["content"].as_str().unwrap_or_default();
            on_text(text);
            answer.text += text;
            if let Some(usage) = chunk.get_mut("usage") {
                answer.usage = usage.take();
            }
        }
    }
    Ok(Answer { streamed_for: start.elapsed(), ..answer })
}

pub(super) async fn ledger(engine: &Origin) -> anyhow::Result<Value> {
    let response = Client::new(engine.clone(), CONNECT_TIMEOUT).get("/ledger").await;
    Ok(serde_json::from_slice(response.context("the decode engine failed")?.body())?)
}
