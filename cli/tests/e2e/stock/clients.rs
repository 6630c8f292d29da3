//! What today's clients send, and the proxies that workers stand behind.

use super::*;

#[tokio::test]
async fn a_silent_stream_lives_while_its_engine_may_be_working_unseen() {
    let rig = Rig::new("--token-gap-timeout 300ms --health-check-interval-secs 50ms").await;
    let open = async |more: Value| {
        let chunks = rig.decode[0].stream(event("a"));
        let mut request = ask_stream("p");
        request.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        (rig.gateway.open("/v1/completions", request).await, chunks)
    };
    let reasoning = open(json!({"include_reasoning": false})).await;
    let calling = open(json!({"tools": [{"type": "function"}], "stream": 1})).await;
    let (on_sick_engine, _chunks) = open(json!({"stream_reasoning": false})).await;
    // Two later streams that time out show that the gap has passed.
    for _ in 0..2 {
        let (plain, _chunks) = open(json!({})).await;
        assert_eq!(plain.rest().await.error(), "200 token_gap_timeout decode");
    }
    for (stream, chunks) in [reasoning, calling] {
        chunks.send(event("b") + DONE).await.unwrap();
        drop(chunks);
        assert_eq!(stream.rest().await.text(), "ab");
    }
    rig.decode[0].on_page(|_| Act::status(500));
    assert!(on_sick_engine.rest().await.error().ends_with(" decode"));
}

#[tokio::test]
async fn no_steering_field_or_header_reaches_an_engine_on_any_route() {
    let extra = json!({"ec_transfer_params": "forged", "kv_cache_report_mode": "forged"});
    let request = json!({"prompt": "p", "ec_transfer_params": "forged", "kv_hints": "forged",
        "vllm_xargs": extra, "sampling_params": {"extra_args": extra}});
    for (dialect, shimmed) in [("nixl", false), ("nixl", true), ("sglang", false)] {
        let rig = Rig::start(dialect, [1, 1], shimmed, "").await;
        for path in ["/v1/chat/completions", "/v1/responses", "/generate", "/tokenize"] {
            let head = http::Request::post(path).header("X-Override-Rid", "forged");
            assert_eq!(rig.gateway.send(head, &request).await.rest().await.status, 200, "{path}");
        }
        for seen in rig.prefill[0].seen().into_iter().chain(rig.decode[0].seen()) {
            let all = format!("{} {:?}", seen.text, seen.headers);
            assert!(!all.contains("forged"), "{all}");
        }
    }
}

#[tokio::test]
async fn a_coding_agents_changing_first_block_keeps_its_prefill_worker() {
    let rig = Rig::start("nixl", [4, 1], false, "--prefill-policy cache_aware").await;
    for turn in 1..=12 {
        let billing =
            format!("x-anthropic-billing-header: cc_version=2.1; cch={};", 7919 * turn * turn);
        let system =
            json!([{"type": "text", "text": billing}, {"type": "text", "text": "Be brief."}]);
        let messages = json!([{"role": "user", "content": "and so on ".repeat(200 * turn)}]);
        let request = json!({"system": system, "messages": messages, "max_tokens": 8});
        assert_eq!(rig.gateway.post("/v1/messages", request).await.status, 200);
    }
    assert!(rig.prefill.iter().any(|mock| mock.seen().len() == 12));
}

#[tokio::test]
async fn an_image_counts_as_its_patches_and_not_as_its_bytes() {
    let with_image = |url: &str| {
        let content = json!([{"type": "image_url", "image_url": {"url": url}}]);
        json!({"messages": [{"role": "user", "content": content}]})
    };
    for (least_tokens, url, source) in [
        (500, "https://example.com/a.png".to_owned(), "transferred"),
        (5000, "A".repeat(100_000), "local"),
    ] {
        let rig = Rig::new(&format!("--prefill-min-tokens {least_tokens}")).await;
        let reply = rig.gateway.post("/v1/chat/completions", with_image(&url)).await;
        assert_eq!(reply.json()["system_fingerprint"], source);
    }
}

async fn behind_a_proxy(key: Option<&'static str>, prefix: &'static str, flags: &str) {
    for (dialect, shimmed) in [("nixl", false), ("nixl", true), ("sglang", false)] {
        let fabric = Fabric::new(dialect);
        let mock =
            |role| vec![Mock::of(&fabric, Engine { key, prefix, ..Engine::new(role, "smol") })];
        let rig =
            Rig::of(Arc::clone(&fabric), mock("prefill"), mock("decode"), shimmed, flags).await;
        assert_eq!(rig.gateway.get("/readiness").await.status, 200);
        assert_eq!(rig.gateway.get("/v1/models").await.json()["data"][0]["id"], "smol");
        rig.assert_serves("p").await;
    }
}

#[tokio::test]
async fn workers_may_want_the_key_on_every_route() {
    behind_a_proxy(Some("sesame"), "", "--api-key sesame").await;
}

#[tokio::test]
async fn workers_may_be_served_under_a_path() {
    behind_a_proxy(None, "/pool/east", "").await;
}
