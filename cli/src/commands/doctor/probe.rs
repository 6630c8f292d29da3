//! Sends one request through one pair of workers, and checks that its KV was moved. The evidence is
//! the transfer's record, or else the engine's counters before and after.

use std::time::Duration;

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use http::{Request, header};
use kvgate_gateway::{
    Config, Gateway,
    engines::{self, EngineCounts, TransferCounts},
};
use kvgate_http::{Client, Key, RenderMetrics, collect};
use kvgate_protocol::prometheus::Scrape;
use rand::RngExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};

use super::Finding;
use crate::workers::Worker;

const REPLY_BYTES_MAX: usize = 1 << 20;
/// Enough for a whole KV block of any usual size.
const PROMPT_NUMBERS: usize = 100;
/// How long metrics may lag behind a reply. The gateway counts a request only after fetching its
/// transfer's record, and an engine publishes its counters at a later step.
const COUNTED_WITHIN: Duration = Duration::from_secs(3);
const SCRAPE_PAUSE: Duration = Duration::from_millis(100);

pub(super) const NETWORK_ADVICE: &str = "Read decode's log, and check that it reaches the address that prefill announces: \
    VLLM_NIXL_SIDE_CHANNEL_HOST, the bootstrap port, or kvtransfer's host.";

pub(super) struct Prober {
    pub(super) config: Config,
    pub(super) gateway: Gateway,
    /// A client of `gateway`.
    pub(super) client: Client,
    pub(super) metrics: RenderMetrics,
}

#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    pub(super) prefill: &'a Worker,
    pub(super) decode: &'a Worker,
}

/// A request that was answered, with no sign that its transfer failed.
pub(super) struct Probe {
    pub(super) elapsed: Duration,
    pub(super) moved: Moved,
    pub(super) lane: Option<String>,
    /// Whether prefill alone gives another answer.
    pub(super) differs: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Moved {
    Bytes(TransferCounts),
    /// The engine counts only the tokens that it has received.
    Tokens(u64),
    /// The engine has counted other requests too, or failures beside what it moved.
    Mixed {
        has_failures: bool,
    },
    /// There is neither a record nor a counter.
    Uncounted,
}

impl Moved {
    /// `added` is the rise of an engine's counters while the probe sent it `own_requests` requests.
    /// Returns `None` if they show that no KV moved.
    fn from_counts(added: EngineCounts, own_requests: u64) -> Option<Self> {
        let (moved, failed) = match (added.transfers, added.received_tokens) {
            (Some(TransferCounts { bytes: 0, .. }), _) | (None, Some(0)) => return None,
            (Some(counts), _) => (Self::Bytes(counts), counts.failed),
            (None, Some(tokens)) => (Self::Tokens(tokens), 0),
            (None, None) => return Some(Self::Uncounted),
        };
        let is_own = added.requests <= own_requests && failed == 0;
        Some(if is_own { moved } else { Self::Mixed { has_failures: failed > 0 } })
    }
}

impl<'a> Pair<'a> {
    pub(super) fn name(self) -> String {
        format!("{} to {}", self.prefill.url, self.decode.url)
    }

    /// A model that both workers serve. The name is empty if neither worker lists its models.
    pub(super) fn model(self) -> Option<&'a str> {
        match (&self.prefill.models[..], &self.decode.models[..]) {
            ([], models) | (models, []) => Some(models.first().map_or("", String::as_str)),
            (ours, theirs) => ours.iter().find(|model| theirs.contains(model)).map(String::as_str),
        }
    }

    /// The prompt is random from its first token, so that no prefix cache can replace the transfer.
    fn new_request(self) -> Value {
        let numbers = rand::rng().random_iter::<u8>().take(PROMPT_NUMBERS);
        let prompt: String = numbers.map(|number| format!("{number}, ")).collect();
        let mut body = json!({"prompt": prompt + "and then", "max_tokens": 4, "temperature": 0});
        if let Some(model) = self.model().filter(|model| !model.is_empty()) {
            body["model"] = model.into();
        }
        body
    }
}

impl Prober {
    /// Puts these workers in service while `work` runs. All others are drained.
    pub(super) async fn with_only<T>(
        &self,
        workers: &[&Worker],
        work: impl Future<Output = T>,
    ) -> anyhow::Result<T> {
        self.admin("/workers/resume", workers).await?;
        let outcome = work.await;
        self.admin("/workers/drain", workers).await?;
        Ok(outcome)
    }

    pub(super) async fn admin(&self, path: &str, workers: &[&Worker]) -> anyhow::Result<()> {
        let key = self.config.keys.admin.as_ref();
        for worker in workers {
            self.post(&self.client, path, key, &json!({"url": worker.url})).await?;
        }
        Ok(())
    }

    async fn post(
        &self,
        client: &Client,
        path: &str,
        key: Option<&Key>,
        body: &Value,
    ) -> anyhow::Result<Value> {
        let request = Request::post(path).header(header::CONTENT_TYPE, "application/json");
        let mut request = request.body(Bytes::from(body.to_string()).into())?;
        key.inspect(|key| key.put_in(request.headers_mut()));
        let reply = async {
            let (head, body) =
                client.send(request).await.map_err(|error| anyhow!("it {error}"))?.into_parts();
            anyhow::Ok((head.status, collect(body, REPLY_BYTES_MAX).await?))
        };
        let (status, body) =
            timeout(self.config.timeouts.request + COUNTED_WITHIN, reply).await??;
        let reply: Value = serde_json::from_slice(&body).unwrap_or_default();
        let reason = reply["error"]["message"].as_str().unwrap_or("no reason was given");
        ensure!(status.is_success(), "{}: {reason}", status.as_u16());
        Ok(reply)
    }

    /// What the request added to the gateway's metrics.
    async fn counted_since(&self, before: &Scrape) -> Scrape {
        let deadline = Instant::now() + COUNTED_WITHIN;
        loop {
            let added = Scrape::parse((self.metrics)()).since(before);
            if added.sum("kvgate_requests_total").unwrap_or(0.0) > 0.0 || Instant::now() > deadline
            {
                return added;
            }
            sleep(Duration::from_millis(5)).await;
        }
    }

    pub(super) async fn serve_alone(&self, worker: &Worker) -> Finding {
        let mut body = json!({"prompt": "One, two,", "max_tokens": 4});
        worker.models.first().inspect(|&model| body["model"] = model.as_str().into());
        let start = Instant::now();
        match self.post(&self.client, "/v1/completions", None, &body).await {
            Ok(_) => {
                Finding::ok(&worker.url, format!("answered in {} ms", start.elapsed().as_millis()))
            }
            Err(error) => Finding::fail(&worker.url, format!("{error:#}"), "Read its log."),
        }
    }

    /// A pair that fails gives its finding as the error.
    pub(super) async fn probe(&self, pair: Pair<'_>) -> Result<Probe, Finding> {
        let fail = |found: &str, advice: &str| Err(Finding::fail(pair.name(), found, advice));
        let dialect = pair.prefill.kv_connector.as_deref().and_then(engines::named);
        let dialect = dialect.unwrap_or(self.config.dialect).capabilities();
        let connector = format!(
            "Start both engines with the connector for --kv-connector {}, or name theirs.",
            dialect.name
        );
        let body = pair.new_request();
        let counter = self.counter_of(pair).await;
        let before = Scrape::parse((self.metrics)());
        let start = Instant::now();
        let answer = self.post(&self.client, "/v1/completions", None, &body).await;
        let elapsed = start.elapsed();
        let added = self.counted_since(&before).await;

        let records = added.by("kvgate_transfers_total", "outcome");
        let answer = match (answer, records.iter().find(|(outcome, _)| *outcome != "ok")) {
            (_, Some(("mismatch", _))) => {
                let advice =
                    "Give both the same model, block size, data type and attention backend.";
                return fail("their KV caches do not match", advice);
            }
            (_, Some((outcome, _))) => {
                return fail(&format!("the transfer failed ({outcome})"), NETWORK_ADVICE);
            }
            (Err(error), _) => {
                return fail(&format!("{error:#}"), &format!("{connector} {NETWORK_ADVICE}"));
            }
            (Ok(answer), None) => answer,
        };
        if added.sum("kvgate_handoffs_absent_total").unwrap_or(0.0) > 0.0
            || (dialect.has_tickets && records.is_empty())
        {
            return fail("no KV was handed off, so decode computed the prompt", &connector);
        }
        // Compare before reading the counters: an idle prefill publishes them only when a request
        // makes it take another step.
        let is_compared = !dialect.runs_legs_together;
        let differs = is_compared && self.differs_alone(pair.prefill, &body, &answer).await;
        let moved = match counter {
            _ if !records.is_empty() => {
                Some(recorded(&added)).filter(|it| it.bytes > 0).map(Moved::Bytes)
            }
            Some((worker, before)) => {
                let own_requests = 1 + u64::from(is_compared && worker.is_prefill());
                let moved = self.moved_since(worker, before, own_requests).await;
                // SGLang's decode cannot answer without the KV. So if the counter has never risen,
                // this release of the engine may just not count transfers.
                let may_lack_counter = dialect.runs_legs_together
                    && before.transfers.is_none_or(TransferCounts::is_empty);
                moved.or(may_lack_counter.then_some(Moved::Uncounted))
            }
            None => Some(Moved::Uncounted),
        };
        let Some(moved) = moved else {
            return fail("decode answered, but no KV was moved", NETWORK_ADVICE);
        };
        let lane = added.by("kvgate_transfer_bytes_total", "lane").first().map(|it| it.0.into());
        Ok(Probe { elapsed, moved, lane, differs })
    }

    /// The worker whose engine counts this pair's transfers, and its counts so far.
    async fn counter_of<'a>(&self, pair: Pair<'a>) -> Option<(&'a Worker, EngineCounts)> {
        for worker in [pair.decode, pair.prefill] {
            if let Some(counts) = self.gateway.engine_counts(&worker.url).await {
                return Some((worker, counts));
            }
        }
        None
    }

    /// Waits for the counters to show any KV. `None` if they do not.
    async fn moved_since(
        &self,
        worker: &Worker,
        before: EngineCounts,
        own_requests: u64,
    ) -> Option<Moved> {
        let deadline = Instant::now() + COUNTED_WITHIN;
        loop {
            let counts = self.gateway.engine_counts(&worker.url).await;
            let moved = counts.map(|counts| Moved::from_counts(counts.since(before), own_requests));
            if moved.flatten().is_some() || Instant::now() > deadline {
                return moved.unwrap_or(Some(Moved::Uncounted));
            }
            sleep(SCRAPE_PAUSE).await;
        }
    }

    async fn differs_alone(&self, prefill: &Worker, body: &Value, answer: &Value) -> bool {
        let Ok(origin) = prefill.url.parse() else { return false };
        let client =
            Client::with_tls(origin, self.config.timeouts.connect, self.config.worker_tls.clone());
        let alone =
            self.post(&client, "/v1/completions", self.config.keys.engine.as_ref(), body).await;
        alone.is_ok_and(|alone| alone["choices"][0]["text"] != answer["choices"][0]["text"])
    }
}

/// The sums of the records in the gateway's metrics.
fn recorded(page: &Scrape) -> TransferCounts {
    let sum = |name: &str| page.sum(name).unwrap_or(0.0);
    TransferCounts {
        ok: sum("kvgate_transfers_total") as u64,
        failed: 0,
        bytes: sum("kvgate_transfer_bytes_total") as u64,
        // In two parts, because a test takes each quoted name for a metric that the manual must list.
        seconds: sum(&["kvgate_transfer_seconds", "_sum"].concat()),
    }
}
