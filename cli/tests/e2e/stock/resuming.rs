//! Where a broken stream goes on.

use std::sync::Mutex;

use tokio::sync::mpsc;

use super::{fleets::gateway_of, *};

type Streams = Arc<Mutex<Vec<mpsc::Sender<String>>>>;

fn token(text: &str, prompt: &Value, finish_reason: Option<&str>) -> String {
    let choice = json!({"index": 0, "text": text, "token_ids": [7], "prompt_token_ids": prompt,
        "finish_reason": finish_reason});
    format!("data: {}\n\n", json!({"id": "c", "choices": [choice]}))
}

/// A new stream gets one token and stays open. One that is resumed ends with the worker's `name`.
fn script(mock: &Mock, name: &'static str) -> Streams {
    let streams = Streams::default();
    let open = Arc::clone(&streams);
    let is_prefill = mock.role() == "prefill";
    mock.always(move |seen| {
        let prompt = &seen.json["prompt"];
        if let Some(tokens) = seen.json["tokens"].as_array() {
            return Act::Reply(200, json!({"prompt": "x".repeat(tokens.len())}).to_string());
        } else if is_prefill {
            return Act::Usual;
        } else if prompt.is_array() {
            return Act::Events(vec![token(name, prompt, Some("stop")), DONE.into()]);
        }
        let (sender, receiver) = mpsc::channel(4);
        sender.try_send(token("x", &json!([2, 3]), None)).unwrap();
        open.lock().unwrap().push(sender);
        Act::Live(receiver)
    });
    streams
}

fn break_off(streams: &Streams) {
    streams.lock().unwrap().drain(..).for_each(|stream| stream.try_send(String::new()).unwrap());
}

/// Kills the worker of a stream that has begun, and returns the whole stream.
async fn after_a_kill(
    own: &[&Mock],
    revisions: [&str; 2],
    gone: &[&Mock],
) -> crate::support::Reply {
    let fabric = Fabric::new("nixl");
    let others = [(); 6].map(|()| Mock::start(&fabric, "regular", "smol"));
    for mock in &others {
        mock.change(|engine| engine.weight_version = Some("other"));
        script(mock, " other");
    }
    let streams = Vec::from_iter(own.iter().map(|mock| script(mock, " own")));
    let mut workers = Vec::from_iter(own.iter().map(|&mock| (mock, revisions[0])));
    let (gateway, file) = gateway_of(&workers, "--resume-max 1").await;
    let stream = gateway.open("/v1/completions", ask_stream("p")).await;

    workers.extend(others.iter().map(|mock| (mock, revisions[1])));
    fleets::save(&file, &workers);
    let healthy = async || gateway.metric("kvgate_worker_healthy", "").await;
    until(workers.len() as u64, healthy).await;
    let serving = streams.iter().position(|open| !open.lock().unwrap().is_empty()).unwrap();
    join_all(gone.iter().chain([&own[serving]]).map(|mock| mock.shut())).await;
    break_off(&streams[serving]);
    stream.rest().await
}

#[tokio::test]
async fn a_stream_is_finished_by_its_own_revision_or_not_at_all() {
    for revisions in [["revision = 'a'", "revision = 'b'"], ["", ""]] {
        let fabric = Fabric::new("nixl");
        let mock = |role| Mock::start(&fabric, role, "smol");
        for _ in 0..3 {
            let own = [&mock("regular"), &mock("regular")];
            assert_eq!(after_a_kill(&own, revisions, &[]).await.text(), "x own");
        }
        // The revision's last prefill has gone too, so its idle decode computes the prompt.
        let own = [&mock("prefill"), &mock("decode"), &mock("decode")];
        assert_eq!(after_a_kill(&own, revisions, &own[..1]).await.text(), "x own");
        let alone = after_a_kill(&[&mock("regular")], revisions, &[]).await;
        assert_eq!(alone.error(), "200 stream_broken decode");
    }
}

#[tokio::test]
async fn every_stream_goes_on_when_most_workers_die_at_once() {
    for (prefills, decodes, shimmed) in [(1, 8, false), (8, 24, false), (1, 8, true)] {
        let flags = "--resume-max 1 --health-check-interval-secs 1h --policy random";
        let rig = Rig::start("nixl", [prefills, decodes], shimmed, flags).await;
        rig.prefill.iter().for_each(|mock| drop(script(mock, "")));
        let open = Vec::from_iter(rig.decode.iter().map(|mock| script(mock, " goes on")));
        let streams = [(); 12].map(|()| rig.gateway.open("/v1/completions", ask_stream("p")));
        let streams = join_all(streams).await;
        join_all(rig.prefill[1..].iter().chain(&rig.decode[2..]).map(Mock::shut)).await;
        open.iter().for_each(break_off);
        for stream in streams {
            assert_eq!(stream.rest().await.text(), "x goes on");
        }
    }
}

#[tokio::test]
async fn a_new_request_finds_the_last_worker_that_lives() {
    let flags = "--health-check-interval-secs 1h --policy round_robin";
    let rig = Rig::start("nixl", [1, 8], false, flags).await;
    join_all(rig.decode[..7].iter().map(Mock::shut)).await;
    rig.assert_serves("p").await;
}
