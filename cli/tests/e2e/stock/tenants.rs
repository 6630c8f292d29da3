//! Classes, fairness and quotas. Waits are counted in turns of the one slot, so no test is timed.

use http::Request;
use tokio::task::JoinHandle;

use super::*;
use crate::support::{Reply, kvgate, output_of};

pub(super) const TENANT: &str = "x-llm-d-inference-fairness-id";
pub(super) const PRIORITY: &str = "x-kvgate-priority";

/// A gateway before one regular worker, for tests of the order in its queue.
pub(super) struct Line {
    pub(super) gateway: Process,
    pub(super) worker: Mock,
}

impl Line {
    pub(super) async fn new(flags: &str) -> Self {
        let worker = Mock::start(&Fabric::new("nixl"), "regular", "smol");
        let gateway = Process::serve(&format!("--worker-urls {} {flags}", worker.url())).await;
        Self { gateway, worker }
    }

    pub(super) fn send(&self, prompt: &str, headers: &[(&str, &str)]) -> JoinHandle<Reply> {
        let head = headers.iter().fold(Request::post("/v1/completions"), |head, (name, value)| {
            head.header(*name, *value)
        });
        let client = (*self.gateway).clone();
        let body = ask(prompt);
        tokio::spawn(async move { client.send(head, body).await.rest().await })
    }

    /// Takes a slot until the gate opens.
    pub(super) async fn hold(&self, headers: &[(&str, &str)]) -> Gate {
        let gate = Gate::new();
        self.worker.once(Act::After(gate.clone()));
        self.send("holder", headers);
        until(1, async || self.worker.open()).await;
        gate
    }

    async fn queued(&self) -> u64 {
        self.gateway.metric("kvgate_requests_queued", "").await
    }

    pub(super) async fn enqueue(
        &self,
        prompt: &str,
        headers: &[(&str, &str)],
    ) -> JoinHandle<Reply> {
        let before = self.queued().await;
        let reply = self.send(prompt, headers);
        until(before + 1, async || self.queued().await).await;
        reply
    }

    /// The turns in which the worker got this prompt, counted from 1 after the holder's.
    pub(super) fn turns_of(&self, prompt: &str) -> Vec<usize> {
        let seen = self.worker.seen().into_iter().enumerate();
        seen.filter(|(_, seen)| seen.json["prompt"] == prompt).map(|(turn, _)| turn).collect()
    }
}

#[tokio::test]
async fn a_tenant_who_sends_twenty_times_as_much_does_not_delay_three_others() {
    let mut waits = Vec::new();
    for factor in [1, 20] {
        let line = Line::new("--decode-slots 1 --trust-tenant-header").await;
        let gate = line.hold(&[]).await;
        let mut replies = Vec::new();
        for (tenant, count) in [("a", 3 * factor), ("b", 3), ("c", 3), ("d", 3)] {
            for _ in 0..count {
                replies.push(line.enqueue(tenant, &[(TENANT, tenant)]).await);
            }
        }
        gate.cancel();
        assert!(join_all(replies).await.into_iter().all(|reply| reply.unwrap().status == 200));
        waits.push(
            ["b", "c", "d"].into_iter().flat_map(|tenant| line.turns_of(tenant)).sum::<usize>(),
        );
    }
    println!("the three waited {waits:?} turns in all");
    assert!(2 * waits[1] <= 3 * waits[0], "{waits:?}");
}

#[tokio::test]
async fn interactive_takes_the_next_slot_and_bulk_still_moves() {
    let line = Line::new("--decode-slots 1 --queue-size 50").await;
    let gate = line.hold(&[]).await;
    let mut replies = Vec::new();
    for class in [
        ["bulk"; 10],
        ["Interactive"; 10],
        ["interactive"; 10],
        ["interactive"; 10],
        ["interactive"; 10],
    ]
    .concat()
    {
        replies.push(line.enqueue(&class.to_lowercase(), &[(PRIORITY, class)]).await);
    }
    assert_eq!(line.gateway.metric("kvgate_class_requests_queued", "bulk").await, 10);
    let top = output_of(kvgate(&format!(
        "top --once --interval 1ms --url {}",
        line.gateway.metrics.url()
    )))
    .await;
    assert!(top.contains("40 interactive, 10 bulk") && top.contains("SATURATION"), "{top}");

    assert_eq!(
        line.send("p", &[(PRIORITY, "bulk")]).await.unwrap().error(),
        "429 queue_full front"
    );
    assert_eq!(
        line.send("p", &[(PRIORITY, "urgent")]).await.unwrap().error(),
        "400 invalid_request front"
    );
    replies.push(line.send("default", &[]));
    let shed = replies.remove(9).await.unwrap();
    assert_eq!((shed.error(), shed.header("retry-after")), ("429 shed front".into(), "1"));
    gate.cancel();
    assert!(join_all(replies).await.into_iter().all(|reply| reply.unwrap().status == 200));
    let interactive = line.turns_of("interactive");
    assert!(interactive[0] == 1 && line.turns_of("bulk")[0] < interactive[39], "{interactive:?}");
}

#[tokio::test]
async fn a_client_gets_no_class_above_its_keys_and_no_other_keys_tenant() {
    let keys = "--client-key low class=bulk name=batch --client-key plain --client-key high class=interactive open=1 name=chat";
    let line = Line::new(&format!("--decode-slots 1 --trust-tenant-header {keys}")).await;
    let gate = line.hold(&[("x-api-key", "plain"), (TENANT, "chat")]).await;
    let mut replies = Vec::new();
    for key in ["low", "plain", "high"] {
        replies.push(line.enqueue(key, &[("x-api-key", key), (PRIORITY, "interactive")]).await);
    }
    assert_eq!(
        line.send("p", &[("x-api-key", "high")]).await.unwrap().error(),
        "429 too_many_open front"
    );
    gate.cancel();
    join_all(replies).await;
    assert_eq!(["high", "plain", "low"].map(|key| line.turns_of(key)), [[1], [2], [3]]);
    until([1, 1], async || {
        let scrape = line.gateway.scrape().await;
        let tenants = scrape.by("kvgate_tenant_tokens_total", "tenant");
        ["key-2/chat", "batch"]
            .map(|name| tenants.iter().filter(|(tenant, _)| *tenant == name).count())
    })
    .await;
}

#[tokio::test]
async fn a_tenant_is_charged_for_its_answers_and_many_tenants_share_one_label() {
    let line = Line::new("--trust-tenant-header --client-token-limit 600/h").await;
    line.worker.once(Act::Reply(
        200,
        json!({"usage": {"prompt_tokens": 1, "completion_tokens": 700}}).to_string(),
    ));
    assert_eq!(line.send("p", &[(TENANT, "a")]).await.unwrap().status, 200);
    let refused = line.send("p", &[(TENANT, "a")]).await.unwrap();
    assert_eq!(refused.error(), "429 token_limited front");
    assert!(refused.header("retry-after").parse::<u32>().unwrap() > 500);
    for tenant in 0..150 {
        assert_eq!(
            line.send("p", &[(TENANT, &format!("\"{tenant}\\"))]).await.unwrap().status,
            200
        );
    }
    assert_eq!(line.gateway.scrape().await.by("kvgate_tenant_requests_total", "tenant").len(), 101);
}

#[tokio::test]
async fn requests_wait_at_the_gateway_while_their_engine_says_that_it_is_full() {
    let line = Line::new(
        "--wait-for-full-engines --engine-load-interval 20ms --health-check-interval-secs 50ms",
    )
    .await;
    line.worker.on_one_page("/metrics", || Act::Reply(200, "vllm:num_requests_waiting{engine=\"0\"} 40.0\nvllm:num_requests_running{engine=\"0\"} 20.0\n".into()));
    until(40, async || line.gateway.metric("kvgate_pool_requests_waiting", "smol").await).await;
    let waiting = line.enqueue("p", &[]).await;
    assert_eq!(line.send("p", &[("x-llm-d-slo-ttft-ms", "30")]).await.unwrap().status, 429);
    assert!(
        line.worker.seen().is_empty()
            && line.gateway.metric("kvgate_pool_workers_wanted", "smol").await > 1
    );
    line.worker.on_page(|_| Act::Usual);
    assert_eq!(waiting.await.unwrap().text(), answer_to("p"));
}
