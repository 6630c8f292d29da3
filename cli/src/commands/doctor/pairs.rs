//! Sends a request through each pair of workers, with a gateway of our own on loopback.

use std::{net::Ipv4Addr, time::Duration};

use anyhow::{anyhow, ensure};
use bytes::Bytes;
use http::{Request, header};
use kvgate_gateway::{Config, Gateway, Mode, engines};
use kvgate_http::{Client, Key, Listener, RenderMetrics, collect};
use kvgate_protocol::prometheus::Scrape;
use rand::RngExt;
use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout};
use tokio_util::sync::CancellationToken;

use super::Finding;
use crate::{
    telemetry,
    workers::{Worker, Workers},
};

const REPLY_BYTES_MAX: usize = 1 << 20;
/// Enough for a whole KV block of any usual size.
const PROMPT_NUMBERS: usize = 100;
/// A request is counted once the record of its transfer has been fetched.
const COUNTED_WITHIN: Duration = Duration::from_secs(3);

struct PairChecker {
    config: Config,
    gateway: Client,
    metrics: RenderMetrics,
}

pub(super) async fn check(
    mut config: Config,
    report: &mut impl FnMut(Finding),
) -> anyhow::Result<()> {
    config.keys.admin = Some(format!("{:032x}", rand::random::<u128>()).parse()?);
    let metrics = telemetry::start_metrics()?;
    let stop = CancellationToken::new();
    let listener = Listener::bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let client = Client::new(listener.origin(), config.timeouts.connect);
    let (gateway, serving) =
        Gateway::start(config.clone(), Mode::Proxy, listener, stop.clone()).await?;
    let serving = tokio::spawn(serving);
    let checker = PairChecker { config, gateway: client, metrics };

    let Workers { mut workers } = serde_json::from_value(gateway.workers())?;
    if workers.is_empty() {
        let advice = "Check the workers file, the DNS names or the pods' labels.";
        report(Finding::fail("Workers", "their sources name none", advice));
    }
    for worker in &workers {
        report(health(worker));
        checker.admin("/workers/drain", &[worker]).await?;
    }
    workers.retain(|worker| worker.is_healthy);
    for worker in workers.extract_if(.., |worker| worker.is_regular()) {
        checker.admin("/workers/resume", &[&worker]).await?;
        report(checker.serve_alone(&worker).await);
        checker.admin("/workers/drain", &[&worker]).await?;
    }
    let (prefills, decodes): (Vec<_>, Vec<_>) =
        workers.iter().partition(|worker| worker.is_prefill());
    for prefill in prefills {
        for decode in partners(prefill, decodes.clone(), report) {
            checker.admin("/workers/resume", &[prefill, decode]).await?;
            report(checker.hand_off(prefill, decode).await);
            checker.admin("/workers/drain", &[prefill, decode]).await?;
        }
    }
    // Before the gateway stops, it releases the blocks of failed hand-offs.
    stop.cancel();
    Ok(serving.await?)
}

/// The decode workers that can take this worker's hand-offs. If some requirement leaves none, it is
/// reported.
fn partners<'a>(
    prefill: &Worker,
    mut decodes: Vec<&'a Worker>,
    report: &mut impl FnMut(Finding),
) -> Vec<&'a Worker> {
    let Worker { url, revision, kv_connector, build, .. } = prefill;
    let mut require = |is_met: &dyn Fn(&Worker) -> bool, if_unmet| {
        if decodes.extract_if(.., |decode| !is_met(decode)).count() > 0 && decodes.is_empty() {
            report(if_unmet);
        }
    };
    let advice = "Give prefill and decode the same model, and the same --served-model-name.";
    let unmet = Finding::fail(url, "no decode worker serves its model", advice);
    require(&|decode| common_model(prefill, decode).is_some(), unmet);
    let advice = "Start a decode worker of the same revision and dialect, or remove this one.";
    let unmet = Finding::warn(url, "no decode worker has its revision and dialect", advice);
    require(&|decode| decode.revision == *revision && decode.kv_connector == *kv_connector, unmet);
    let advice = "Run one release with the same weights, or give both one revision.";
    let problem = format!("no decode worker reports its build, \"{build}\"");
    require(&|decode| decode.build == *build, Finding::fail(url, problem, advice));
    decodes
}

fn health(worker: &Worker) -> Finding {
    let subject = format!("{} {}", worker.worker_type, worker.url);
    match &worker.problem {
        None if worker.models.is_empty() => Finding::warn(
            subject,
            "up, but it lists no model",
            "If it wants a key, give --api-key.",
        ),
        None => Finding::ok(subject, format!("up, with {}", worker.models.join(", "))),
        Some(problem) => Finding::fail(
            subject,
            problem,
            "Check its URL, and read its log: it may still be loading its model.",
        ),
    }
}

/// A model that both workers serve. The name is empty if neither worker lists its models.
fn common_model<'a>(prefill: &'a Worker, decode: &'a Worker) -> Option<&'a str> {
    match (&prefill.models[..], &decode.models[..]) {
        ([], models) | (models, []) => Some(models.first().map_or("", String::as_str)),
        (ours, theirs) => ours.iter().find(|model| theirs.contains(model)).map(String::as_str),
    }
}

impl PairChecker {
    async fn admin(&self, path: &str, workers: &[&Worker]) -> anyhow::Result<()> {
        let key = self.config.keys.admin.as_ref();
        for worker in workers {
            self.post(&self.gateway, path, key, &json!({"url": worker.url})).await?;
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

    async fn serve_alone(&self, worker: &Worker) -> Finding {
        let mut body = json!({"prompt": "One, two,", "max_tokens": 4});
        worker.models.first().inspect(|&model| body["model"] = model.as_str().into());
        let start = Instant::now();
        match self.post(&self.gateway, "/v1/completions", None, &body).await {
            Ok(_) => {
                Finding::ok(&worker.url, format!("answered in {} ms", start.elapsed().as_millis()))
            }
            Err(error) => Finding::fail(&worker.url, format!("{error:#}"), "Read its log."),
        }
    }

    async fn hand_off(&self, prefill: &Worker, decode: &Worker) -> Finding {
        // Use a new prompt each time, so that no prefix cache can replace the transfer.
        let numbers = rand::rng().random_iter::<u8>().take(PROMPT_NUMBERS);
        let prompt: String = numbers.map(|number| format!("{number}, ")).collect();
        let mut body = json!({"prompt": prompt + "and then", "max_tokens": 4, "temperature": 0});
        if let Some(model) = common_model(prefill, decode).filter(|model| !model.is_empty()) {
            body["model"] = model.into();
        }
        let before = Scrape::parse((self.metrics)());
        let start = Instant::now();
        let answer = self.post(&self.gateway, "/v1/completions", None, &body).await;
        let millis = start.elapsed().as_millis();
        let added = self.counted_since(&before).await;

        let subject = format!("{} to {}", prefill.url, decode.url);
        let dialect = prefill.kv_connector.as_deref().and_then(engines::named);
        let dialect = dialect.unwrap_or(self.config.dialect).capabilities();
        let connector = format!(
            "Start both engines with the connector for --kv-connector {}, or name theirs.",
            dialect.name
        );
        let network = "Read decode's log, and check that it reaches the address that prefill announces: \
            VLLM_NIXL_SIDE_CHANNEL_HOST, the bootstrap port, or kvtransfer's host.";
        let transfers = added.by("kvgate_transfers_total", "outcome");
        let answer = match (answer, transfers.iter().find(|(outcome, _)| *outcome != "ok")) {
            (_, Some(("mismatch", _))) => {
                let advice =
                    "Give both the same model, block size, data type and attention backend.";
                return Finding::fail(subject, "their KV caches do not match", advice);
            }
            (_, Some((outcome, _))) => {
                return Finding::fail(subject, format!("the transfer failed ({outcome})"), network);
            }
            (Err(error), _) => {
                return Finding::fail(
                    subject,
                    format!("{error:#}"),
                    format!("{connector} {network}"),
                );
            }
            (Ok(answer), None) => answer,
        };
        if added.sum("kvgate_handoffs_absent_total").unwrap_or(0.0) > 0.0
            || (dialect.has_tickets && transfers.is_empty())
        {
            return Finding::fail(
                subject,
                "no KV was handed off, so decode computed the prompt",
                connector,
            );
        }
        let lanes = added.by("kvgate_transfer_bytes_total", "lane");
        let lane = lanes.first().map(|(lane, _)| format!(", on lane {lane}")).unwrap_or_default();
        if !dialect.runs_legs_together && self.differs_alone(prefill, &body, &answer).await {
            let advice = "Check that both have the same weights and data type. GPUs can differ by rounding: run this again.";
            return Finding::warn(
                subject,
                "the answer is not the one that prefill gives alone",
                advice,
            );
        }
        Finding::ok(subject, format!("handed off in {millis} ms{lane}"))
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
