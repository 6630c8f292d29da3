//! What we do not own passes through unchanged, in both directions.

use http_body_util::BodyExt;

use super::*;
use crate::support::{capture, json};

#[tokio::test]
async fn recorded_exchanges_with_vllm_are_reproduced() {
    let rig = Rig::new("").await;
    for case in [
        "chat_plain",
        "chat_stream",
        "chat_min_tokens",
        "chat_max_completion_tokens",
        "completions_plain",
        "completions_stream_usage",
        "completions_logprobs_stream",
    ] {
        let file = |name: &str| capture(&format!("{case}/{name}"));
        let mut request = json(&file("decode.request.json"));
        request.as_object_mut().unwrap().remove("kv_transfer_params");
        let answer = file("decode.response.body");
        rig.prefill[0].once(Act::Reply(200, file("prefill.response.body")));
        rig.decode[0].once(match request["stream"] == true {
            true => Act::Events(vec![answer.clone()]),
            false => Act::Reply(200, answer.clone()),
        });
        let path =
            if case.starts_with("chat") { "/v1/chat/completions" } else { "/v1/completions" };
        assert_eq!(rig.gateway.post(path, request).await.body, answer, "{case}");
        assert_eq!(rig.prefill[0].last().json, json(&file("prefill.request.json")), "{case}");
        let mut decode = rig.decode[0].last().json;
        assert!(decode.as_object_mut().unwrap().remove("cache_salt").is_some());
        assert_eq!(decode, json(&file("decode.request.json")), "{case}");
    }
}

#[tokio::test]
async fn both_legs_get_the_clients_bytes_and_headers() {
    let members = r#""model":"an-alias", "temperature":0.7,"seed":123456789012345678901234567890,"top_p":1.0E0,
        "messages":[{"role":"latest_reminder","content":"\u00e9\/é","extra":{"deep":[9223372036854775807]}}],
        "chat_template_kwargs":{"thinking":false},"tools":[{"z":1,"a":2,"m":3}],"unknown":null"#;
    for shimmed in [false, true] {
        let rig = Rig::start("nixl", [1, 1], shimmed, "").await;
        let headers = [
            ("x-request-id", "mine"),
            ("traceparent", "00-ab-cd-01"),
            ("authorization", "Bearer k"),
        ];
        let head =
            http::Request::post("/v1/chat/completions?x=1").header("accept-encoding", "gzip");
        let head = headers.iter().fold(head, |head, (name, value)| head.header(*name, *value));
        let reply = rig.gateway.send(head, format!("{{{members}}}")).await.rest().await;
        assert_eq!((reply.status, reply.header("x-request-id")), (200, "mine"));
        for seen in [rig.prefill[0].last(), rig.decode[0].last()] {
            assert!(seen.text.starts_with(&format!("{{{members},")), "{}", seen.text);
            assert!(
                headers.iter().all(|(name, value)| seen.header(name) == *value),
                "{:?}",
                seen.headers
            );
            assert_eq!(
                (&*seen.path, seen.header("accept-encoding")),
                ("/v1/chat/completions?x=1", "")
            );
        }
        let tokens = rig.gateway.complete(r#"{"prompt":[ 5,6 ]}"#).await;
        assert_eq!(tokens.json()["system_fingerprint"], "transferred");
        assert!(!rig.gateway.log().contains("Bearer"));
    }
}

#[tokio::test]
async fn each_event_arrives_before_the_next_is_made() {
    let rig = Rig::new("").await;
    let chunks = rig.decode[0].stream(event("first"));
    let mut stream = rig.gateway.open("/v1/completions", ask_stream("p")).await;
    assert_eq!(stream.next().await.unwrap(), event("first"));
    for cut in 1..event("x").len() {
        let event = event("x");
        for part in [&event[..cut], &event[cut..]] {
            chunks.send(part.into()).await.unwrap();
        }
        assert_eq!(stream.next().await.unwrap(), event);
    }
    chunks.send(DONE.into()).await.unwrap();
    drop(chunks);
    assert_eq!(stream.rest().await.body, DONE);
}

#[tokio::test]
async fn a_client_that_does_not_read_holds_the_engine_back() {
    let rig = Rig::new("").await;
    let chunks = rig.decode[0].stream(event("first"));
    let _unread = rig.gateway.open("/v1/completions", ask_stream("p")).await;
    // The sockets' buffers take some tens of megabytes at most.
    let large = event(&"x".repeat(1 << 18));
    for _ in 0..1024 {
        if chunks.send_timeout(large.clone(), Duration::from_secs(1)).await.is_err() {
            return assert!(!chunks.is_closed());
        }
    }
    panic!("the gateway took 256 MiB that its client never read");
}

#[tokio::test]
async fn cached_tokens_are_prefills() {
    let rig = Rig::new("").await;
    let usage =
        |cached| json!({"prompt_tokens": 100, "prompt_tokens_details": {"cached_tokens": cached}});
    rig.prefill[0].always(move |_| {
        Act::Reply(200, json!({"usage": usage(32), "kv_transfer_params": {}}).to_string())
    });
    let decodes = json!({"choices": [], "usage": usage(100)});
    rig.decode[0].once(Act::Reply(200, decodes.to_string()));
    rig.decode[0].once(Act::Events(vec![event("a"), format!("data: {decodes}\n\n{DONE}")]));
    for request in [ask("p"), ask_stream("p")] {
        assert_eq!(
            rig.gateway.complete(request).await.chunks().last().unwrap()["usage"],
            usage(32)
        );
    }
}

#[tokio::test]
async fn http2_is_served() {
    let rig = Rig::new("").await;
    let io = hyper_util::rt::TokioIo::new(rig.gateway.connect().await.unwrap());
    let handshake = hyper::client::conn::http2::handshake(hyper_util::rt::TokioExecutor::new(), io);
    let (mut sender, connection) = handshake.await.unwrap();
    tokio::spawn(connection);
    let mut send = |body: Value| {
        let head = http::Request::post(format!("{}/v1/completions", rig.gateway.url()));
        sender.send_request(head.body(body.to_string()).unwrap())
    };
    let body = send(ask_stream("p")).await.unwrap().into_body().collect().await.unwrap().to_bytes();
    assert_eq!(body, event(&answer_to("p")) + DONE);

    rig.decode[0].once(Act::Hang);
    let reset_on_drop = send(ask("q"));
    until(1, async || rig.decode[0].open()).await;
    drop(reset_on_drop);
    rig.until_idle().await;
}
