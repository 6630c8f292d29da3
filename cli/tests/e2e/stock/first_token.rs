//! A stream's answer begins with its first token, and ends in its route's own protocol.

use super::*;
use crate::support::Reply;

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

fn chunk(choice: Value) -> String {
    format!("data: {}\n\n", json!({"choices": [choice]}))
}

fn named(name: &str, mut event: Value) -> String {
    event["type"] = name.into();
    format!("event: {name}\ndata: {event}\n\n")
}

/// What vLLM sends on each route before it has a token, and then for one.
fn opening_and_token(path: &str) -> (String, String) {
    let response = json!({"response": {"id": "resp_1", "model": "smol", "status": "in_progress"}});
    match path {
        CHAT => (
            chunk(json!({"index": 0, "delta": {"role": "assistant", "content": ""}})),
            chunk(json!({"index": 0, "delta": {"content": "a"}})),
        ),
        MESSAGES => (
            named("message_start", json!({"message": {"type": "message", "stop_reason": null}})),
            named("content_block_delta", json!({"delta": {"text": "a"}})),
        ),
        RESPONSES => (
            named("response.created", response.clone()) + &named("response.in_progress", response),
            named("response.output_text.delta", json!({"delta": "a"})),
        ),
        _ => (event(""), event("a")),
    }
}

#[tokio::test]
async fn a_stream_that_fails_before_its_first_token_is_retried() {
    let rig = Rig::new("--first-token-timeout 2s").await;
    let error = format!("data: {}\n\n", json!({"error": {"code": 500}}));
    for path in ["/v1/completions", CHAT, MESSAGES, RESPONSES] {
        let (opening, _) = opening_and_token(path);
        // The stream fails, breaks, or falls silent.
        for last in [error.clone(), String::new(), ": ping\n\n".into()] {
            let (live, chunks) = Act::live();
            rig.decode[0].once(live);
            let (reply, ()) = tokio::join!(rig.gateway.post(path, ask_stream("p")), async {
                chunks.send(opening.clone()).await.unwrap();
                chunks.send(last).await.unwrap();
            });
            let body = reply.body.replace(": ping\n\n", "");
            assert!(body.starts_with(&event(&answer_to("p"))), "{path}: {body}");
        }
    }
    rig.until_idle().await;
}

#[tokio::test]
async fn the_time_to_the_first_token_is_measured_to_that_token() {
    let rig = Rig::new("--health-check-interval-secs 100ms").await;
    let first_tokens = async || rig.gateway.metric("kvgate_ttft_seconds_count", "").await;
    for (before, path) in (0..).zip([CHAT, MESSAGES, RESPONSES]) {
        let (opening, token) = opening_and_token(path);
        let (live, chunks) = Act::live();
        rig.decode[0].once(live);
        let (mut stream, ()) = tokio::join!(rig.gateway.open(path, ask_stream("p")), async {
            chunks.send(opening.clone()).await.unwrap();
            until(1, async || rig.decode[0].open()).await;
            let checks = rig.decode[0].asked_for("/health");
            until(true, async || rig.decode[0].asked_for("/health") > checks + 1).await;
            assert_eq!(first_tokens().await, before, "{path}");
            chunks.send(token.clone()).await.unwrap();
        });
        assert_eq!(stream.next().await.unwrap(), opening + &token);
        assert_eq!(first_tokens().await, before + 1);
        drop(stream);
        rig.until_idle().await;
    }
}

/// A stream that gets `last` after its first token.
async fn broken_by(rig: &Rig, path: &str, last: Option<String>, meanwhile: impl FnOnce()) -> Reply {
    let (opening, token) = opening_and_token(path);
    let chunks = rig.decode[0].stream(opening + &token);
    let stream = rig.gateway.open(path, ask_stream("p")).await;
    meanwhile();
    if let Some(last) = last {
        chunks.send(last).await.unwrap();
    }
    stream.rest().await
}

#[tokio::test]
async fn a_response_that_fails_later_ends_with_response_failed() {
    let rig = Rig::new("--token-gap-timeout 500ms").await;
    let error = named("error", json!({"error": {"code": 500}}));
    for (last, cause) in [
        (Some(String::new()), "stream_broken"),
        (Some(error), "engine_failed"),
        (None, "token_gap_timeout"),
    ] {
        let reply = broken_by(&rig, RESPONSES, last, || ()).await;
        assert!(reply.body.contains("\n\nevent: response.failed\ndata: "), "{reply:?}");
        let events = reply.chunks();
        let [_, _, _, last] = &events[..] else { panic!("{reply:?}") };
        let response = &last["response"];
        assert_eq!(
            (&last["type"], &last["sequence_number"]),
            (&json!("response.failed"), &json!(3))
        );
        assert_eq!([&response["id"], &response["status"]], ["resp_1", "failed"]);
        assert_eq!(
            [&response["error"]["code"], &response["error"]["cause"]],
            ["server_error", cause]
        );
    }
}

#[tokio::test]
async fn a_stream_that_the_engine_aborts_ends_with_an_error() {
    let rig = Rig::new("").await;
    let by_choice = chunk(json!({"index": 0, "finish_reason": "abort"})) + DONE;
    let no_reason = named("message_delta", json!({"delta": {"stop_reason": null}}));
    for (path, last, error) in [
        ("/v1/completions", by_choice.clone(), r#""type":"server_error""#),
        (CHAT, by_choice, r#""type":"server_error""#),
        (MESSAGES, no_reason + &named("message_stop", json!({})), r#""type":"api_error""#),
        (RESPONSES, named("response.completed", json!({})), "event: response.failed"),
    ] {
        let body = broken_by(&rig, path, Some(last), || rig.fabric.count_abort()).await.body;
        let endings = ["[DONE]", "message_stop", "response.completed"];
        assert!(body.contains(error) && !endings.iter().any(|end| body.contains(end)), "{body}");
        rig.until_idle().await;
    }
    assert_eq!(rig.gateway.metric("kvgate_requests_total", "ok").await, 0);
}

#[tokio::test]
async fn a_stream_whose_client_has_had_only_keep_alive_comments_is_still_retried() {
    for (flags, is_retried) in [("", true), ("--disable-retries", false)] {
        let rig = Rig::new(flags).await;
        let chunks = rig.decode[0].stream(": ping\n\n".into());
        let mut stream = rig.gateway.open("/v1/completions", ask_stream("p")).await;
        assert_eq!(stream.next().await.unwrap(), ": ping\n\n");
        rig.fabric.lose_a_lease();
        chunks.send(event("from a late read")).await.unwrap();
        let reply = stream.rest().await;
        match is_retried {
            true => assert_eq!(reply.text(), answer_to("p")),
            false => assert_eq!(reply.error(), "200 unconfirmed_read decode"),
        }
        assert!(!reply.body.contains("from a late read"));
    }
}
