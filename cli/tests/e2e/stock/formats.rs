//! What a body costs the gateway in memory, what it costs its tenant in tokens, and whose its media are.

use super::*;

const CHAT: &str = "/v1/chat/completions";
const BODY_KIB: usize = 4096;

/// `json` with megabytes of copies of the item that stands between its `<` and `>`.
fn filled(json: &str) -> String {
    let Some((before, (item, after))) =
        json.split_once('<').and_then(|(before, rest)| Some((before, rest.split_once('>')?)))
    else {
        return json.into();
    };
    format!(
        "{before}{}{item}{after}",
        format!("{item},").repeat((BODY_KIB << 10) / (item.len() + 1))
    )
}

#[tokio::test]
async fn many_small_items_take_about_the_memory_of_their_bytes() {
    let mut too_large = Vec::new();
    for (dialect, path, request, reply) in [
        ("sglang", "/generate", r#"{"sampling_params":{"n":4,"stop_token_ids":[<0>]}}"#, "{}"),
        ("sglang", "/generate", r#"{"sampling_params":[<{}>]}"#, "{}"),
        ("sglang", "/generate", r#"{"image_data":[<0>]}"#, "{}"),
        ("nixl", CHAT, r#"{"stream":true,"stop":[<"a">]}"#, "{}"),
        ("nixl", CHAT, r#"{"stream":true,"messages":[{"content":[<"">]}]}"#, "{}"),
        ("nixl", CHAT, r#"{"messages":[{"content":[<{"type":"file","file":0}>]}]}"#, "{}"),
        ("nixl", "/v1/responses", r#"{"tools":[<{"type":"a"}>]}"#, "{}"),
        (
            "nixl",
            CHAT,
            "{}",
            r#"{"error":null,"choices":[<{}>],"usage":{"prompt_tokens_details":{"cached_tokens":1}}}"#,
        ),
        ("nixl", CHAT, r#"{"stream":true}"#, "data: {\"choices\":[<{}>]}\n\ndata: [DONE]\n\n"),
    ] {
        let rig = Rig::start(dialect, [1, 1], false, "--resume-max 1 --client-key k").await;
        rig.prefill[0].always(|_| Act::Reply(200, "{}".into()));
        rig.decode[0].once(Act::Reply(200, "{}".into()));
        // The first request of a process also brings its code into memory.
        rig.gateway.status(&format!("POST {CHAT}"), "k", "{}").await;
        rig.decode[0].always(move |_| match reply.starts_with("data") {
            true => Act::Events(vec![filled(reply)]),
            false => Act::Reply(200, filled(reply)),
        });
        let before = rig.gateway.peak_kib();
        let head = http::Request::post(path).header("x-api-key", "k");
        assert_eq!(
            rig.gateway.send(head, filled(request)).await.rest().await.status,
            200,
            "{request}"
        );
        // A stream's event is gathered in a buffer that grows.
        let (growth, copies) =
            (rig.gateway.peak_kib() - before, if reply.starts_with("data") { 5 } else { 2 });
        too_large.extend((growth > copies * BODY_KIB).then_some((request, reply, growth)));
    }
    assert_eq!(too_large, []);
}

#[tokio::test]
async fn bodies_that_are_split_into_samples_stay_within_the_budget() {
    let flags = "--max-buffered-size 8MiB --max-payload-size 4MiB --decode-slots 2";
    let rig = Rig::start("sglang", [1, 1], false, flags).await;
    let gate = Gate::new();
    let held = gate.clone();
    rig.decode[0].always(move |_| Act::After(held.clone()));
    let allocated = async || rig.gateway.metric("kvgate_allocator_allocated_bytes", "").await;
    let (allocated_before, peak_before) = (allocated().await, rig.gateway.peak_kib());
    let body = json!({"n": 2, "prompt": "p", "user": "x".repeat(2 << 20)}).to_string();
    let queued = async |count| {
        until(true, async || rig.gateway.metric("kvgate_requests_queued", "").await >= count).await
    };
    // In turn, so that a gateway which would read them all has the time to.
    let send = async |number: u64| {
        queued(number.saturating_sub(1)).await;
        rig.gateway.complete(&body).await
    };
    let (replies, held) = tokio::join!(join_all((0..48).map(send)), async {
        queued(48).await;
        let held = allocated().await - allocated_before;
        gate.cancel();
        held
    });
    // The bodies have 96 MiB in all. Beside the budget, each connection has its buffers.
    let growth = rig.gateway.peak_kib() - peak_before;
    assert!(held < 24 << 20, "{held} bytes while the bodies wait");
    assert!(growth < 32 << 10, "{growth} KiB over the whole run");
    assert!(replies.iter().all(|reply| reply.status == 200), "{replies:?}");

    let large = json!({"choices": [{"index": 0, "text": "x".repeat(1 << 20)}]});
    rig.decode[0].always(move |_| Act::answers(&large));
    let refused = rig.gateway.complete(json!({"n": 16, "prompt": "p"})).await;
    assert_eq!(refused.error(), "429 queue_full front");
}

#[tokio::test]
async fn all_that_an_engine_makes_a_prompt_of_is_charged() {
    let worker = Mock::start(&Fabric::new("nixl"), "regular", "smol");
    worker.always(|_| Act::Reply(200, "{}".into()));
    let flags = "--trust-tenant-header --client-token-limit 1500/h --tenant-cache best_effort";
    let gateway = Process::serve(&format!("--worker-urls {} {flags}", worker.url())).await;
    let text = "word ".repeat(2000);
    let parts = |part: Value| json!({"messages": [{"content": [part, part]}]});
    let mut free = Vec::new();
    for (tenant, (path, body)) in [
        ("/v1/completions", json!({"prompt": format!("x-anthropic-billing-header {text}")})),
        ("/v1/completions", json!({"prompt_embeds": ["a", "b"]})),
        (CHAT, json!({"messages": [{"type": "image", "content": text}]})),
        (CHAT, json!({"tools": [{"type": "file", "function": {"description": text}}]})),
        (CHAT, json!({"chat_template_kwargs": {"persona": text}})),
        (CHAT, parts(json!({"image_url": "link"}))),
        ("/v1/rerank", json!({"query": "q", "documents": [text]})),
        ("/v1/score", json!({"text_1": "q", "text_2": text})),
        ("/generate", json!({"image_data": [["a", "b"]]})),
    ]
    .into_iter()
    .enumerate()
    {
        let head = || http::Request::post(path).header("x-llm-d-inference-fairness-id", tenant);
        gateway.send(head(), &body).await.rest().await;
        free.extend((gateway.send(head(), &body).await.status != 429).then_some(tenant));
    }
    assert_eq!(free, [0; 0]);
}

#[tokio::test]
async fn media_in_a_request_get_an_id_of_their_tenant_and_content() {
    let rig = Rig::new("--client-key a --client-key b").await;
    let id = async |key, url: &str| {
        let mut part = json!({"type": "image_url", "image_url": {"url": url}});
        let body = json!({"messages": [{"role": "user", "content": [part]}]});
        assert_eq!(rig.gateway.status(&format!("POST {CHAT}"), key, body).await, Some(200));
        let [prefill, decode] = [&rig.prefill[0], &rig.decode[0]]
            .map(|mock| mock.last().json["messages"][0]["content"][0].take());
        let id = prefill.get("uuid").cloned();
        id.iter().for_each(|id| part["uuid"] = id.clone());
        assert!(prefill == part && decode == part, "{prefill} {decode}");
        id
    };
    let first = id("a", "data:image/png;base64,AAAA").await;
    assert_eq!(id("a", "data:image/png;base64,AAAA").await, first);
    assert_ne!(id("a", "data:image/png;base64,AAAB").await, first);
    assert_ne!(id("b", "data:image/png;base64,AAAA").await, first);
    let link = id("a", "http://127.0.0.1/camera.png").await.unwrap();
    assert_ne!(id("a", "http://127.0.0.1/camera.png").await.unwrap(), link);
}
