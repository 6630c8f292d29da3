//! One order whatever a request waits for, and quotas that count only what was done.

use http::Request;

use super::{
    tenants::{Line, PRIORITY, TENANT},
    *,
};

const KEY: [(&str, &str); 1] = [("x-api-key", "k")];

#[tokio::test]
async fn interactive_goes_next_when_lower_bodies_that_wait_for_a_slot_fill_the_buffer() {
    // `bulk` leaves room for one more body. For a larger one, or after `default`, some are shed.
    let cases = [("bulk", 180_000, 0..1), ("bulk", 480_000, 1..4), ("default", 180_000, 1..4)];
    for (class, size, shed) in cases {
        let limits = "--max-payload-size 1MiB --max-buffered-size 1MiB --queue-size 12";
        let line = Line::new(&format!("--decode-slots 1 {limits}")).await;
        let gate = line.hold(&[]).await;
        let mut replies = Vec::new();
        for _ in 0..11 {
            replies.push(line.enqueue(&"x".repeat(200_000), &[(PRIORITY, class)]).await);
        }
        let prompt = "y".repeat(size);
        replies.push(line.send(&prompt, &[(PRIORITY, "interactive")]));
        // This gauge counts the prompts that wait for workers, and each of the others adds 50,000.
        let tokens = async || line.gateway.metric("kvgate_pool_tokens_waiting", "smol").await;
        until(size as u64 / 4000 % 50, async || tokens().await / 1000 % 50).await;
        assert!(line.gateway.metric("kvgate_buffered_bytes", "").await <= 1 << 20);
        gate.cancel();
        let statuses = join_all(replies).await.into_iter().map(|reply| reply.unwrap().status);
        assert!(shed.contains(&statuses.filter(|&status| status != 200).count()));
        assert_eq!(line.turns_of(&prompt), [1]);
    }
}

#[tokio::test]
async fn bulk_gets_its_turn_for_an_adapter_that_one_of_two_workers_has() {
    let fabric = Fabric::new("nixl");
    let [plain, tuned] = [(); 2].map(|()| Mock::start(&fabric, "regular", "smol"));
    tuned.load_adapter("sql");
    plain.always(|_| Act::Hang);
    let gate = Gate::new();
    tuned.once(Act::After(gate.clone()));
    let (gateway, _file) =
        fleets::gateway_of(&[(&plain, ""), (&tuned, "")], "--decode-slots 1").await;
    let line = Line { gateway, worker: tuned };
    until(json!(2), async || line.gateway.get("/readiness").await.json()["regular"].take()).await;
    (0..60).for_each(|_| _ = line.send("p", &[]));
    let queued = async || line.gateway.metric("kvgate_requests_queued", "").await;
    until(58, queued).await;
    let head = Request::post("/v1/completions").header(PRIORITY, "bulk");
    let bulk = line.gateway.send(head, json!({"model": "sql", "prompt": "bulk"}));
    tokio::join!(bulk, async {
        until(59, queued).await;
        gate.cancel();
    });
    assert_eq!(line.turns_of("bulk"), [16]);
}

#[tokio::test]
async fn samples_pay_for_one_prompt_and_count_as_one_open_request() {
    let flags = "--trust-tenant-header --client-token-limit 4000/h --client-open-limit 2";
    let rig = Rig::start("sglang", [1, 1], false, flags).await;
    let prompt = "word".repeat(1000);
    let gate = Gate::new();
    (0..8).for_each(|_| rig.decode[0].once(Act::After(gate.clone())));
    let (reply, ()) =
        tokio::join!(rig.gateway.complete(json!({"prompt": prompt, "n": 8})), async {
            until(8, async || rig.decode[0].open()).await;
            assert_eq!(rig.gateway.complete(ask(&prompt)).await.status, 200);
            gate.cancel();
        });
    assert_eq!(reply.choice(7), answer_to(&prompt));
}

#[tokio::test]
async fn a_prompt_that_no_worker_has_served_is_not_charged() {
    let flags = "--decode-slots 1 --trust-tenant-header --client-token-limit 500/h";
    let line = Line::new(flags).await;
    let prompt = "word".repeat(1000);
    let gate = line.hold(&[(TENANT, "other")]).await;
    let timed_out = line.send(&prompt, &[("x-llm-d-slo-ttft-ms", "30")]).await.unwrap();
    assert_eq!(timed_out.error(), "429 no_slot decode");
    line.enqueue(&prompt, &[]).await.abort();
    until(0, async || line.gateway.metric("kvgate_requests_queued", "").await).await;
    gate.cancel();
    line.worker.once(Act::status(400));
    for status in [400, 200, 429] {
        assert_eq!(line.send(&prompt, &[]).await.unwrap().status, status);
    }
}

#[tokio::test]
async fn a_limit_that_a_reload_adds_or_lowers_counts_what_came_before() {
    for (before, after, cause) in [
        ("'k'", "'k', 'open=2'", "too_many_open"),
        ("'k', '100/h'", "'k', '5/h'", "rate_limited"),
        ("'k', 'tokens=9000/h'", "'k', 'tokens=400/h'", "token_limited"),
    ] {
        let file = tempfile::NamedTempFile::new().unwrap();
        let save =
            |key| std::fs::write(&file, format!("version = 1\nclient_key = [{key}]")).unwrap();
        save(before);
        let line = Line::new(&format!("--config {}", file.path().display())).await;
        for open in 1..=5 {
            line.worker.once(Act::Hang);
            line.send(&"word".repeat(100), &KEY);
            until(open, async || line.worker.open()).await;
        }
        save(after);
        until(1, async || line.gateway.metric("kvgate_reloads_total", "ok").await).await;
        assert_eq!(line.send("p", &KEY).await.unwrap().error(), format!("429 {cause} front"));
    }
}
