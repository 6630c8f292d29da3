//! Streams whose decode is killed.

use rustix::process::Signal;

use super::*;
use crate::support::{Reply, Stream};

const SLOW: &str = "--sim --sim-step-time 10ms";
const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

fn request(more: Value) -> Value {
    let request = json!({
        "prompt": "a river", "max_tokens": 150, "temperature": 0, "stream": true,
        "stream_options": {"include_usage": true},
    });
    with(request, more)
}

/// Reads a few events, kills the engine that sends them, and returns those events.
async fn kill_its_engine(stream: &mut Stream, engines: &mut Vec<Process>) -> String {
    let mut events = String::new();
    for _ in 0..3 {
        events += &stream.next().await.unwrap();
    }
    loop {
        for index in 0..engines.len() {
            if engines[index].metric("kvgate_engine_sequences", "").await > 0 {
                engines.remove(index).signal(Signal::KILL);
                return events;
            }
        }
        events += &stream.next().await.unwrap();
    }
}

async fn with_kills(
    gateway: &Process,
    engines: &mut Vec<Process>,
    kills: usize,
    path: &str,
    request: &Value,
) -> Reply {
    let mut stream = gateway.open(path, request).await;
    let mut events = String::new();
    for _ in 0..kills {
        events += &kill_its_engine(&mut stream, engines).await;
    }
    let rest = stream.rest().await;
    Reply { body: events + &rest.body, ..rest }
}

fn assert_is_one_stream(reply: &Reply, unbroken: &Reply) {
    assert_eq!(reply.text(), unbroken.text());
    let chunks = reply.chunks();
    assert!(chunks.iter().all(|chunk| chunk["id"] == chunks[0]["id"]));
    assert_eq!(chunks.last().unwrap()["usage"], unbroken.chunks().last().unwrap()["usage"]);
    for once in ["[DONE]", "assistant", r#""finish_reason":""#, r#"token_ids":["#] {
        assert_eq!(reply.body.matches(once).count(), unbroken.body.matches(once).count(), "{once}");
    }
}

#[tokio::test]
async fn a_chat_outlives_two_decodes() {
    assert!(bytes_transferred_for_a_resumed_chat("--resume-max 2").await > 0);
}

#[tokio::test]
async fn a_chat_is_resumed_through_a_shim_without_a_prefill() {
    assert_eq!(
        bytes_transferred_for_a_resumed_chat("--resume-max 2 --prefill-min-tokens 9999").await,
        0
    );
}

async fn bytes_transferred_for_a_resumed_chat(flags: &str) -> u64 {
    let mut cluster = Cluster::start("quic", 3, ["--sim", SLOW, "", flags]).await;
    let mut chat = request(json!({"messages": [{"role": "user", "content": "a river"}]}));
    chat.as_object_mut().unwrap().remove("prompt");
    let unbroken = cluster.prefill[0].post(CHAT, &chat).await;
    let reply = with_kills(&cluster.gateway, &mut cluster.decode, 2, CHAT, &chat).await;
    assert_is_one_stream(&reply, &unbroken);
    assert_eq!(cluster.gateway.metric("kvgate_resumes_total", "resumed").await, 2);

    cluster.until_idle().await;
    cluster.gateway.until_logged("resumes=2").await;
    ledger_value(&cluster.decode[0], "kv_bytes_read").await
}

async fn regular_workers(flags: &str) -> (Process, Vec<Process>) {
    let engines = join_all([(); 3].map(|()| engine("both", "quic", SLOW))).await;
    let urls = Vec::from_iter(engines.iter().map(|engine| engine.url())).join(" ");
    let gateway = Process::serve(&format!("--worker-urls {urls} {flags}")).await;
    until(3, async || gateway.metric("kvgate_worker_healthy", "").await).await;
    (gateway, engines)
}

#[tokio::test]
async fn a_completion_outlives_a_regular_worker_and_keeps_its_stop_string() {
    let (gateway, mut engines) = regular_workers("--resume-max 1").await;
    let text = engines[0].complete(request(json!({}))).await.text();
    // The stop string starts between two tokens, so that the stream can resume wherever it is killed.
    let stop_start = text[..text.len() - 60].rfind(' ').unwrap();
    let request = request(json!({"stop": &text[stop_start..stop_start + 20]}));
    let unbroken = engines[0].complete(&request).await;
    assert_eq!(unbroken.text(), text[..stop_start]);
    let reply = with_kills(&gateway, &mut engines, 1, COMPLETIONS, &request).await;
    assert_is_one_stream(&reply, &unbroken);
}

#[tokio::test]
async fn a_resumed_completion_keeps_the_ids_that_its_client_asked_for() {
    let (gateway, mut engines) = regular_workers("--resume-max 1").await;
    let request = request(json!({"return_token_ids": true}));
    let unbroken = engines[0].complete(&request).await;
    let reply = with_kills(&gateway, &mut engines, 1, COMPLETIONS, &request).await;
    assert_is_one_stream(&reply, &unbroken);
}

#[tokio::test]
async fn a_stream_that_is_not_resumed_ends_in_an_error_and_a_metric_says_why() {
    let cases = [
        ("--resume-max 1", json!({"temperature": 1, "seed": 7}), 1, "seed"),
        ("--resume-max 1", json!({}), 2, "limit"),
        ("--resume-max 1 --max-buffered-size 4KiB --max-payload-size 4KiB", json!({}), 1, "budget"),
    ];
    let case = async |(flags, more, kills, why)| {
        let (gateway, mut engines) = regular_workers(flags).await;
        let reply = with_kills(&gateway, &mut engines, kills, COMPLETIONS, &request(more)).await;
        assert_eq!(reply.error(), "200 stream_broken decode");
        assert!(!reply.body.contains(r#"token_ids":["#));
        assert_eq!(gateway.metric("kvgate_resumes_total", why).await, 1);
        until(0, async || gateway.metric("kvgate_buffered_bytes", "").await).await;
    };
    join_all(cases.map(case)).await;
}

#[tokio::test]
async fn every_stream_outlives_six_of_eight_workers() {
    let engines = join_all([(); 8].map(|()| engine("both", "quic", SLOW))).await;
    let urls = Vec::from_iter(engines.iter().map(|engine| engine.url())).join(" ");
    let flags = format!("--worker-urls {urls} --resume-max 1 --policy least_load");
    let gateway = Process::serve(&flags).await;
    until(8, async || gateway.metric("kvgate_worker_healthy", "").await).await;
    let request = request(json!({"max_tokens": 300}));
    let unbroken = engines[0].complete(&request).await;
    let streams = join_all([(); 24].map(|()| gateway.open(COMPLETIONS, &request))).await;
    engines[2..].iter().for_each(|engine| engine.signal(Signal::KILL));
    for reply in join_all(streams.into_iter().map(Stream::rest)).await {
        assert_is_one_stream(&reply, &unbroken);
    }
    assert!(gateway.metric("kvgate_resumes_total", "resumed").await > 0);
}
