//! One simulated engine, as an OpenAI server.

use super::*;

#[tokio::test]
async fn a_stream_says_what_a_whole_reply_does() {
    let engine = engine("both", "quic", "--sim").await;
    let chat = json!({"messages": [{"role": "user", "content": [{"type": "text", "text": "é"}]}], "max_completion_tokens": 9, "seed": 1});
    for (path, request) in [("/v1/completions", greedy("hello", 9)), ("/v1/chat/completions", chat)]
    {
        let whole = engine.post(path, &request).await;
        let streamed =
            with(request, json!({"stream": true, "stream_options": {"include_usage": true}}));
        let streamed = engine.post(path, streamed).await;
        assert_eq!((streamed.text(), whole.text().split_whitespace().count()), (whole.text(), 9));
        assert_eq!(streamed.chunks().last().unwrap()["usage"], whole.json()["usage"]);
        assert!(streamed.body.ends_with("data: [DONE]\n\n"));
    }
}

#[tokio::test]
async fn seeds_stops_and_choices() {
    let engine = engine("both", "quic", "--sim").await;
    let sampled = |seed| json!({"prompt": "hello", "top_p": 0.9, "seed": seed});
    let text = engine.complete(sampled(1)).await.text();
    assert_eq!(engine.complete(sampled(1)).await.text(), text);
    assert_ne!(engine.complete(sampled(2)).await.text(), text);

    let stop = &text[20..32];
    let stopped = engine.complete(with(sampled(1), json!({"stop": [stop]}))).await;
    assert_eq!(
        (stopped.text(), &stopped.json()["choices"][0]["finish_reason"]),
        (text[..20].into(), &json!("stop"))
    );

    let four = engine.complete(with(greedy(json!(["a", "b"]), 4), json!({"n": 2}))).await;
    let a = engine.complete(greedy("a", 4)).await.text();
    let b = engine.complete(greedy("b", 4)).await.text();
    assert_eq!([0, 1, 2, 3].map(|index| four.choice(index)), [a.clone(), a, b.clone(), b]);
}

#[tokio::test]
async fn bad_requests_are_refused_by_name() {
    let engine = engine("decode", "quic", "--sim --pool 64KiB").await;
    for (members, status, words) in [
        (json!({"model": "other"}), 404, "no such model"),
        (json!({"prompt": ""}), 400, "empty"),
        (json!({"prompt": [9999]}), 400, "out of range"),
        (json!({"prompt": "x".repeat(64)}), 400, "fewer than 64"),
        (json!({"prompt": {"a": 1}}), 400, "prompt: "),
        (json!({"max_tokens": -1}), 400, "max_tokens: "),
        (json!({"n": u64::MAX}), 400, "choices"),
        (json!({"temperature": 1e300}), 400, "temperature: "),
        (json!({"stop": ""}), 400, "stop: "),
        (json!({"logprobs": 0}), 400, "logprobs: "),
        (json!({"kv_transfer_params": {"do_remote_prefill": true}}), 400, "ticket"),
        (json!({"kv_transfer_params": {"do_remote_decode": true}}), 400, "prefill leg"),
    ] {
        let reply = engine.complete(with(greedy("x", 1), members)).await;
        assert!(reply.status == status && reply.body.contains(words), "{reply:?}");
    }
    let clamped = engine.complete(greedy("x".repeat(60), u64::MAX)).await;
    assert_eq!(clamped.json()["usage"]["completion_tokens"], 4);
}

#[tokio::test]
async fn answers_that_outgrow_the_pool_together_are_still_right() {
    let roomy = engine("both", "quic", "--sim --sim-step-time 0").await;
    let tight = engine("both", "quic", "--sim --pool 512KiB").await;
    let requests = ["a", "b", "c"].map(|prompt| greedy(prompt, 400));
    for (request, reply) in
        requests.iter().zip(join_all(requests.iter().map(|request| tight.complete(request))).await)
    {
        assert_eq!(reply.text(), roomy.complete(request).await.text());
    }
    assert!(tight.metric("kvgate_engine_preemptions_total", "").await > 0);
    assert_eq!(ledger_value(&tight, "blocks_in_use").await, 0);
}

#[tokio::test]
async fn a_full_pool_makes_requests_wait_and_then_refuses_them() {
    let prefill =
        engine("prefill", "quic", &format!("--sim --pool 64KiB --queue-timeout 200ms {NO_EXPIRY}"))
            .await;
    let decode = engine("decode", "quic", "--sim").await;
    let request = greedy("x".repeat(60), 1);
    let lent = prefill
        .complete(with(request.clone(), json!({"kv_transfer_params": {"do_remote_decode": true}})))
        .await;
    for stream in [false, true] {
        let refused = prefill.complete(with(greedy("y", 1), json!({"stream": stream}))).await;
        assert_eq!(
            (refused.error(), refused.header("retry-after")),
            ("503 pool_full front".into(), "1")
        );
    }
    let handoff = json!({"kv_transfer_params": lent.json()["kv_transfer_params"]});
    assert_eq!(decode.complete(with(request, handoff)).await.text(), lent.text());
    assert_eq!(prefill.complete(greedy("y", 1)).await.status, 200);
}

#[tokio::test]
async fn another_prompts_ticket_is_never_used() {
    let prefill = engine("prefill", "quic", &format!("--sim {NO_EXPIRY}")).await;
    let lend = async || {
        let request =
            with(greedy("one", 1), json!({"kv_transfer_params": {"do_remote_decode": true}}));
        json!({"kv_transfer_params": prefill.complete(request).await.json()["kv_transfer_params"]})
    };
    let recomputing = engine("decode", "quic", "--sim").await;
    for other in [greedy("two", 8), with(greedy("one", 8), json!({"cache_salt": "s"}))] {
        let reply = recomputing.complete(with(other.clone(), lend().await)).await;
        assert_eq!(reply.text(), prefill.complete(other).await.text());
        assert!(reply.header("x-kv-transfer").starts_with("outcome=mismatch"), "{reply:?}");
    }
    let failing = engine("decode", "quic", "--sim --on-transfer-failure fail").await;
    assert_eq!(
        failing.complete(with(greedy("two", 8), lend().await)).await.error(),
        "500 transfer_failed front"
    );
    crate::support::until(0, async || ledger_value(&prefill, "leases_open").await).await;
}
