//! What is particular to SGLang: ranks, samples, aborts, checks and the prompt's data.

use std::collections::BTreeMap;

use super::*;
use crate::support::{capture, json};

async fn rig(flags: &str) -> Rig {
    Rig::start("sglang", [1, 1], false, flags).await
}

async fn with_ranks(dialect: &'static str, prefill: u64, decode: u64) -> Rig {
    let fabric = Fabric::new(dialect);
    let mock = |role, ranks| {
        vec![Mock::of(&fabric, Engine { ranks: Some(ranks), ..Engine::new(role, "smol") })]
    };
    let flags = "--intra-node-data-parallel-size 2 --disable-retries";
    Rig::of(Arc::clone(&fabric), mock("prefill", prefill), mock("decode", decode), false, flags)
        .await
}

#[tokio::test]
async fn every_rank_of_prefill_takes_the_room_that_it_is_given() {
    let rig = with_ranks("sglang", 2, 2).await;
    for _ in 0..24 {
        rig.assert_serves("p").await;
    }
}

#[tokio::test]
async fn each_worker_has_its_own_number_of_ranks() {
    for dialect in ["sglang", "nixl"] {
        let rig = with_ranks(dialect, 3, 1).await;
        for _ in 0..3 {
            rig.assert_serves("p").await;
        }
        let seen = rig.prefill[0].seen();
        let ranks = seen.iter().map(|seen| seen.header("x-data-parallel-rank"));
        assert_eq!(Vec::from_iter(ranks), ["0", "1", "2"]);
    }
}

#[tokio::test]
async fn an_abort_names_the_id_that_the_route_goes_by() {
    let rig = rig("").await;
    rig.decode[0].always(|_| Act::Hang);
    for (count, (path, member)) in
        (1..).zip([("/v1/responses", "request_id"), ("/v1/chat/completions", "rid")])
    {
        tokio::select! {
            reply = rig.gateway.post(path, json!({"input": "p"})) => panic!("{reply:?}"),
            () = until((1, 1), async || (rig.fabric.held(), rig.decode[0].open())) => {}
        }
        for mock in [&rig.prefill[0], &rig.decode[0]] {
            until(count, async || mock.cleanups().len()).await;
            let aborted = mock.cleanups().pop().unwrap().json["rid"].take();
            assert!(aborted.is_string() && aborted == mock.last().json[member], "{path}");
        }
        rig.until_idle().await;
    }
}

#[tokio::test]
async fn a_health_check_generates_nothing_unless_the_engine_has_no_other() {
    let rig = rig("--health-check-interval-secs 20ms").await;
    let decode = &rig.decode[0];
    until(true, async || decode.asked_for("/v1/models") > 2).await;
    assert_eq!(decode.asked_for("/health"), 0);
    decode.on_one_page("/ready", || Act::status(404));
    until(true, async || decode.asked_for("/health") > 4).await;
    rig.assert_serves("p").await;
}

#[tokio::test]
async fn what_two_legs_cannot_serve_is_refused_with_the_reason() {
    let rig = rig("").await;
    for (path, request) in [
        ("/v1/score", json!({"query": "p", "items": ["a"]})),
        ("/v1/embeddings", json!({"input": "p"})),
        ("/generate", json!({"text": "p", "return_hidden_states": true})),
    ] {
        let reply = rig.gateway.post(path, request).await;
        assert_eq!(reply.error(), "400 invalid_request front");
        assert!(reply.body.contains("SGLang cannot serve"), "{reply:?}");
    }
    assert!(rig.decode[0].seen().is_empty());
    assert_eq!(rig.gateway.post("/tokenize", json!({"prompt": "p"})).await.status, 200);
}

#[tokio::test]
async fn samples_are_split_and_merged_and_one_that_fails_fails_all() {
    let rig = rig("--decode-slots 2 --disable-retries").await;
    for stream in [false, true] {
        let request = json!({"prompt": "p", "n": 3, "seed": 7, "stream": stream});
        let reply = rig.gateway.complete(request).await;
        assert_eq!([0, 1, 2].map(|index| reply.choice(index)), ["p"; 3].map(answer_to));
        assert_eq!(reply.body.matches("[DONE]").count(), usize::from(stream));
    }
    let mut seeds =
        Vec::from_iter(rig.decode[0].seen().iter().map(|seen| seen.json["seed"].as_u64()));
    seeds.sort_unstable();
    assert_eq!(seeds, [7, 7, 8, 8, 9, 9].map(Some));

    rig.decode[0].always(|seen| if seen.json["seed"] == 8 { Act::status(500) } else { Act::Usual });
    let reply = rig.gateway.complete(json!({"prompt": "p", "n": 3, "seed": 7})).await;
    assert_eq!(reply.error(), "502 engine_failed decode");
    rig.until_idle().await;
}

#[tokio::test]
async fn the_first_token_does_not_wait_for_prefills_reply_and_the_end_does() {
    let rig = rig("").await;
    for status in [200, 500] {
        let gate = Gate::new();
        let late = Act::Held(gate.clone(), Box::new(Act::Reply(status, "{}".into())));
        rig.prefill[0].once(Act::UsualThen(Box::new(late)));
        let mut stream = rig.gateway.open("/v1/completions", ask_stream("p")).await;
        assert_eq!(stream.next().await.unwrap(), event(&answer_to("p")));
        gate.cancel();
        let rest = stream.rest().await;
        match status {
            200 => assert_eq!(rest.body, DONE),
            _ => assert_eq!(rest.error(), "200 engine_failed prefill"),
        }
    }
}

#[tokio::test]
async fn prefills_rows_of_routed_experts_replace_decodes_zeros() {
    let rig = rig("").await;
    // In base64: 1 1 1 for the prompt's rows; 0 0 0 2 2 2; and 1 1 1 2 2 2.
    let [prefills, decodes, merged] = ["AQEB", "AAAAAgIC", "AQEBAgIC"];
    let on_generate = |rows| json!({"text": "a", "meta_info": {"routed_experts": rows}});
    let on_chat = |rows| json!({"choices": [{"index": 0}], "sglext": {"routed_experts": rows}});
    let routes: [(_, &dyn Fn(_) -> Value); 2] =
        [("/generate", &on_generate), ("/v1/chat/completions", &on_chat)];
    for (path, reply_with) in routes {
        rig.prefill[0].once(Act::answers(reply_with(prefills)));
        rig.decode[0].once(Act::answers(reply_with(decodes)));
        let request = json!({"text": "p", "return_routed_experts": true});
        assert_eq!(rig.gateway.post(path, request).await.json(), reply_with(merged));
    }
}

#[tokio::test]
async fn a_workers_pages_are_served_without_addresses_and_secrets() {
    let rig = rig("").await;
    for path in ["/model_info", "/get_model_info"] {
        assert_eq!(rig.gateway.get(path).await.json()["is_generation"], true);
    }
    let flags = rig.gateway.get("/get_server_info").await.json();
    assert_eq!(flags, json!({"dp_size": 0, "max_total_tokens": 4096, "version": "1.0.1"}));
    assert_eq!(rig.gateway.get("/v1/models/sm%6fl").await.json()["max_model_len"], 2048);
}

/// All that a client reads of a reply, without what differs between two runs.
/// Values are joined by their path, since streams differ in how many tokens an event holds.
fn content(value: &Value, path: &str, found: &mut BTreeMap<String, String>) {
    const COMPARED: [&str; 6] = ["text", "content", "delta", "tokens", "logprob", "text_offset"];
    match value {
        Value::Object(members) => {
            members
                .iter()
                .for_each(|(name, value)| content(value, &format!("{path}/{name}"), found));
        }
        Value::Array(items) => items.iter().for_each(|item| content(item, path, found)),
        _ if path.contains("cache")
            || path.ends_with("/index")
            || !COMPARED.iter().any(|name| path.contains(name)) => {}
        _ if path.ends_with("/type")
            || (value.is_null() && !path.contains("logprobs/") && !path.contains("meta_info")) => {}
        _ => found.entry(path.into()).or_default().push_str(&match value {
            Value::String(text) => text.clone(),
            // Log probabilities differ in their last digits.
            Value::Number(number) if number.is_f64() => format!("{:.1},", number.as_f64().unwrap()),
            _ => format!("{value},"),
        }),
    }
}

#[tokio::test]
async fn recorded_legs_add_up_to_what_a_single_server_replied() {
    let rig = rig("").await;
    let cases = json(&capture("sglang/exchanges.json"));
    assert!(cases.as_array().unwrap().len() >= 8);
    for case in cases.as_array().unwrap() {
        let body = |leg: &str| case[leg].as_str().unwrap().to_owned();
        let is_stream = case["request"]["stream"] == true;
        rig.prefill[0].once(Act::Reply(200, body("prefill")));
        rig.decode[0].once(match is_stream {
            true => Act::Events(vec![body("decode")]),
            false => Act::Reply(200, body("decode")),
        });
        let reply = rig.gateway.post(&body("path"), &case["request"]).await;
        let [ours, singles] = [reply.body, body("single")].map(|text| {
            let events = text.lines().filter_map(|line| line.strip_prefix("data: "));
            let chunks = if is_stream { events.collect() } else { vec![&*text] };
            let mut found = BTreeMap::new();
            for chunk in chunks.into_iter().filter(|&chunk| chunk != "[DONE]") {
                content(&json(chunk), "", &mut found);
            }
            found
        });
        assert!(!singles.is_empty());
        assert_eq!(ours, singles, "{} {}", case["path"], case["request"]);
    }
}
