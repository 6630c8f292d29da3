//! Streams of a model engine, cut at every byte.
//!
//! The engine streams as vLLM's and SGLang's sources do. It holds back an unfinished character, and as
//! much text as its longest stop string has less one character. Like vLLM, it answers a prompt that
//! ends inside a character with the whole prompt, and spells out in `/detokenize` the special tokens that
//! its streams hide.

use bytes::Bytes;
use futures_util::FutureExt;
use kvgate_protocol::{ClientRequest, Route, sse};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::{Value, json};

use super::*;

const PROMPT: &str = "SECRET ";
const ANSWER: &str = "Añ 日本語 ☃🙂 ST STO, né… STOP never";
const STOP: &str = "STOP";
const SPECIAL_TOKENS: [&str; 2] = ["<|tool|>", "<s>"];

struct Engine {
    /// The prompt's tokens and then the answer's. A token's id is its place here.
    tokens: Vec<Vec<u8>>,
    tokens_per_event: usize,
    is_cumulative: bool,
}

impl Engine {
    fn new(seed: u64) -> Self {
        let mut rng = StdRng::seed_from_u64(seed);
        let mut tokens = Vec::from_iter(PROMPT.bytes().map(|byte| vec![byte]));
        let mut rest = ANSWER.as_bytes();
        while let Some(token) = rest.split_off(..rng.random_range(1..=3).min(rest.len().max(1))) {
            tokens.push(token.to_vec());
        }
        Self { tokens, tokens_per_event: rng.random_range(1..=3), is_cumulative: rng.random() }
    }

    /// The answer has these tokens.
    fn of(answer: &[&str], tokens_per_event: usize) -> Self {
        let prompt = PROMPT.bytes().map(|byte| vec![byte]);
        let tokens = prompt.chain(answer.iter().map(|token| token.as_bytes().to_vec())).collect();
        Self { tokens, tokens_per_event, is_cumulative: false }
    }

    fn text(&self, ids: impl Iterator<Item = usize>) -> String {
        let is_special =
            |&id: &usize| SPECIAL_TOKENS.iter().any(|token| self.tokens[id] == token.as_bytes());
        self.spelling(ids.filter(|id| !is_special(id)))
    }

    fn spelling(&self, ids: impl Iterator<Item = usize>) -> String {
        String::from_utf8_lossy(&ids.flat_map(|id| self.tokens[id].clone()).collect::<Vec<_>>())
            .into()
    }

    fn ask(&self, path: &str, body: &Value) -> Value {
        match path {
            "/tokenize" => json!({"tokens": Vec::from_iter(0..PROMPT.len())}),
            _ => {
                let ids = body["tokens"].as_array().unwrap().iter();
                json!({"prompt": self.spelling(ids.map(|id| id.as_u64().unwrap() as usize))})
            }
        }
    }

    fn stream(&self, request: &ClientRequest, id: &str) -> Vec<u8> {
        let body: Value = serde_json::from_slice(&request.body.to_bytes()).unwrap();
        let given =
            [&body["prompt"], &body["input_ids"], &body["kv_transfer_params"]["prompt_token_ids"]];
        let start = given.into_iter().find_map(Value::as_array).map_or(PROMPT.len(), Vec::len);
        let sampling = body.get("sampling_params").unwrap_or(&body);
        let limit = sampling.get("max_tokens").or(sampling.get("max_new_tokens")).unwrap();
        let limit = self.tokens.len().min(start + limit.as_u64().unwrap() as usize);
        let held_chars = if sampling["stop"].is_string() { STOP.len() - 1 } else { 0 };
        let first_decoded = if self.text(0..start).ends_with('\u{fffd}') { 0 } else { start };

        let prompt = json!(Vec::from_iter(0..start));
        let mut events = Vec::new();
        if request.route == Route::Chat {
            let delta = json!({"role": "assistant", "content": ""});
            events
                .push(json!({"id": id, "choices": [{"delta": delta}], "prompt_token_ids": prompt}));
        }
        let mut whole = String::new();
        let mut sent = 0;
        let mut end = start;
        let mut finish = Value::Null;
        while finish.is_null() {
            let first = end;
            while end < first + self.tokens_per_event && finish.is_null() {
                end += 1;
                let decoded = self.text(first_decoded..end);
                if !decoded.ends_with('\u{fffd}') {
                    whole = decoded;
                }
                if let Some(at) = whole.find(STOP).filter(|_| held_chars > 0) {
                    whole.truncate(at);
                    finish = "stop".into();
                } else if end == limit {
                    finish = "length".into();
                }
            }
            let visible =
                whole.chars().count().saturating_sub(if finish.is_null() { held_chars } else { 0 });
            let is_cumulative = self.is_cumulative && request.route == Route::SglangGenerate;
            let text: String =
                whole.chars().take(visible).skip(if is_cumulative { 0 } else { sent }).collect();
            let ids = Vec::from_iter(if is_cumulative { start..end } else { first..end });
            sent = visible;
            let prompt = if first == start { &prompt } else { &Value::Null };
            events.push(match request.route {
                Route::Chat => json!({"id": id, "choices": [{"delta": {"content": text}, "token_ids": ids, "finish_reason": finish}]}),
                Route::Completions => json!({"id": id, "choices": [{"text": text, "token_ids": ids, "prompt_token_ids": prompt, "finish_reason": finish}]}),
                _ => json!({"text": text, "output_ids": ids, "meta_info": {"id": id, "prompt_tokens": start, "completion_tokens": end - start, "finish_reason": finish}}),
            });
        }
        if request.route != Route::SglangGenerate {
            let usage = json!({"prompt_tokens": start, "completion_tokens": end - start, "total_tokens": end});
            events.push(json!({"id": id, "choices": [], "usage": usage}));
        }
        let events = events.iter().flat_map(|event| format!("data: {event}\n\n").into_bytes());
        events.chain(sse::DONE.iter().copied()).collect()
    }

    /// What the client gets if each worker's stream breaks after the next of these numbers of bytes.
    fn relay(&self, request: &ClientRequest, cuts: &[usize]) -> (Vec<u8>, Option<Obstacle>) {
        let mut transcript = Transcript::new(request).unwrap();
        let mut stream = self.stream(request, "first");
        let mut received = Vec::new();
        for &cut in cuts.iter().chain([&usize::MAX]) {
            let arrived = Bytes::copy_from_slice(&stream[..cut.min(stream.len())]);
            let events = sse::Framer::default().push(arrived).unwrap();
            // The gateway sends the same request again until a stream has its first event.
            if events.is_empty() {
                continue;
            }
            received.extend(transcript.pass(events).unwrap());
            if !received.ends_with(sse::DONE) {
                received.extend(transcript.ending().unwrap_or_default());
            }
            if received.ends_with(sse::DONE) {
                break;
            }
            let seam =
                transcript.find_seam(|path, body| std::future::ready(Some(self.ask(path, &body))));
            match seam.now_or_never().unwrap() {
                Ok((request, seam)) => {
                    stream = self.stream(&request, "later");
                    transcript.continue_from(seam);
                }
                Err(obstacle) => return (received, Some(obstacle)),
            }
        }
        (received, None)
    }

    /// The text, the counts of tokens, and how many events name a role.
    fn answer(&self, stream: &[u8]) -> (String, [Value; 2], usize) {
        let mut text = String::new();
        let mut counts = [Value::Null, Value::Null];
        let mut roles = 0;
        for event in sse::data(stream).filter_map(|data| serde_json::from_slice::<Value>(data).ok())
        {
            let choice = &event["choices"][0];
            assert!(
                [&event["id"], &event["meta_info"]["id"]].contains(&&json!("first")),
                "{event}"
            );
            assert!(
                [&event["prompt_token_ids"], &choice["prompt_token_ids"], &choice["token_ids"]]
                    .iter()
                    .all(|ids| ids.is_null())
            );
            if self.is_cumulative && event["text"].is_string() {
                text.clear();
            }
            text.extend(
                [&event["text"], &choice["text"], &choice["delta"]["content"]]
                    .into_iter()
                    .find_map(Value::as_str),
            );
            roles += usize::from(choice["delta"]["role"].is_string());
            if let Some(usage) = event.get("usage").or(event.get("meta_info")) {
                counts = [usage["prompt_tokens"].clone(), usage["completion_tokens"].clone()];
            }
        }
        (text, counts, roles)
    }
}

fn request(route: Route, sampling: &Value) -> ClientRequest {
    let mut body = sampling.clone();
    match route {
        Route::Chat => body["messages"] = json!([{"role": "user", "content": PROMPT}]),
        Route::Completions => body["prompt"] = PROMPT.into(),
        _ => {
            body = json!({"text": PROMPT, "sampling_params": {"max_new_tokens": body["max_tokens"], "stop": body["stop"]}})
        }
    }
    body["stream_options"] = json!({"include_usage": true});
    ClientRequest::parse(route, body.to_string().into()).unwrap()
}

#[test]
fn a_stream_that_is_cut_at_any_byte_gives_the_same_answer_or_says_that_it_cannot() {
    let mut resumed_with_stops = 0;
    let mut refused_with_stops = 0;
    for seed in 0..6 {
        let engine = Engine::new(seed);
        let sampling = [
            json!({"max_tokens": 99}),
            json!({"max_tokens": 99, "stop": STOP}),
            json!({"max_tokens": 14}),
        ];
        for (index, route) in
            [Route::Chat, Route::Completions, Route::SglangGenerate].into_iter().enumerate()
        {
            let sampling = &sampling[(seed as usize + index) % 3];
            let request = request(route, sampling);
            let right = engine.answer(&engine.relay(&request, &[]).0);
            assert!(
                right.0.len() > 10 && ANSWER.starts_with(&right.0) && right.1[0] == PROMPT.len()
            );
            let stream = engine.stream(&request, "first");
            // The framer drops a part of an event, so only the seam of each whole one is searched for.
            let mut last_whole = None;
            for cut in 0..stream.len() {
                let whole =
                    sse::Framer::default().push(Bytes::copy_from_slice(&stream[..cut])).unwrap();
                if last_whole.replace(whole.clone()) == Some(whole) {
                    continue;
                }
                for cuts in [&[cut][..], &[cut, 500], &[cut, 300, 700]] {
                    let (received, obstacle) = engine.relay(&request, cuts);
                    let answer = engine.answer(&received);
                    let has_stop = sampling["stop"].is_string();
                    match obstacle {
                        None => assert_eq!(answer, right, "seed {seed}, {route:?}, {cuts:?}"),
                        Some(_) => assert!(
                            right.0.starts_with(&answer.0)
                                && (has_stop || route == Route::SglangGenerate),
                            "seed {seed}, {route:?}, {cuts:?}"
                        ),
                    }
                    // `/generate` may show each token, and then none can be taken back.
                    if has_stop && route != Route::SglangGenerate {
                        resumed_with_stops += usize::from(obstacle.is_none());
                        refused_with_stops += usize::from(obstacle.is_some());
                    }
                }
            }
        }
    }
    assert!(
        resumed_with_stops > 2 * refused_with_stops,
        "{resumed_with_stops}, {refused_with_stops}"
    );
}

/// Breaks the stream after each of its events. Returns how often it was not resumed.
fn refusals(engine: &Engine, route: Route, sampling: &Value) -> usize {
    let request = request(route, sampling);
    let text = |stream: &[u8]| {
        let events = sse::data(stream).filter_map(|data| serde_json::from_slice(data).ok());
        String::from_iter(events.filter_map(|event: Value| {
            let choice = &event["choices"][0];
            Some(choice["text"].as_str().or(choice["delta"]["content"].as_str())?.to_owned())
        }))
    };
    let right = text(&engine.relay(&request, &[]).0);
    let stream = engine.stream(&request, "first");
    let mut refusals = 0;
    for cut in (2..stream.len()).filter(|&cut| stream[..cut].ends_with(b"\n\n")) {
        for cuts in [&[cut][..], &[cut, 400]] {
            let (received, obstacle) = engine.relay(&request, cuts);
            let received = text(&received);
            let is_right =
                received == right || (obstacle.is_some() && right.starts_with(&received));
            assert!(is_right, "{route:?}, {sampling}, {cuts:?}: {received:?}, not {right:?}");
            refusals += usize::from(obstacle.is_some() && cuts.len() == 1);
        }
    }
    refusals
}

#[test]
fn a_hidden_special_token_is_not_spelled_out_and_does_not_end_the_stream() {
    let answer =
        ["<s>", "one", " two", "<|tool|>", " three", "<s>", "<s>", " a", "<|tool|>", " end"];
    for tokens_per_event in 1..=3 {
        let engine = Engine::of(&answer, tokens_per_event);
        for stop in [json!(STOP), Value::Null] {
            let sampling = json!({"max_tokens": 99, "stop": stop});
            assert_eq!(refusals(&engine, Route::Completions, &sampling), 0, "{tokens_per_event}");
            refusals(&engine, Route::Chat, &sampling);
        }
    }
    let engine = Engine::of(&["one", " two", "<|tool|>", " three"], 1);
    let with_ids = json!({"max_tokens": 99, "stop": STOP, "return_token_ids": true});
    // After the first token nothing has been sent, and that token cannot be taken back.
    assert!(refusals(&engine, Route::Completions, &with_ids) <= 1);
}

#[test]
fn special_tokens_anywhere_never_change_the_text() {
    let pieces = ["<s>", "<|tool|>", "<", "s>", "<b>", "ST", "OP", "S", "abc", " ", " river", "é"];
    for seed in 0..200 {
        let mut rng = StdRng::seed_from_u64(seed);
        let answer = [(); 10].map(|()| pieces[rng.random_range(0..pieces.len())]);
        let engine = Engine::of(&answer, rng.random_range(1..=3));
        println!("{answer:?}");
        for route in [Route::Completions, Route::Chat] {
            let sampling =
                json!({"max_tokens": 99, "stop": STOP, "return_token_ids": seed % 4 == 0});
            refusals(&engine, route, &sampling);
        }
    }
}

#[test]
fn text_that_spells_a_special_token_is_not_taken_for_that_token() {
    let sampling = json!({"max_tokens": 99, "stop": STOP});
    for tokens_per_event in 1..=3 {
        for answer in [
            &["s>", "<s>", "<", "s>", "<b>", " ", "OP", "s>", "<b>", "ST"],
            &[" river", "ST", "<", "<s>", "<", "s>", "s>", "OP", " river", " "],
        ] {
            refusals(&Engine::of(answer, tokens_per_event), Route::Completions, &sampling);
        }
    }
}

#[test]
fn requests_whose_continuation_could_differ_are_known_at_once() {
    let obstacle = |route, more| Transcript::new(&request(route, &more)).err().map(Obstacle::name);
    let cases = [
        (json!({"n": 2}), "samples"),
        (json!({"response_format": {"type": "json_object"}}), "grammar"),
        (json!({"tool_choice": "required"}), "grammar"),
        (json!({"frequency_penalty": 0.5}), "penalty"),
        (json!({"seed": 1}), "seed"),
        (json!({"echo": true}), "option"),
        (json!({"a_future_option": 1}), "option"),
    ];
    for (more, name) in cases {
        assert_eq!(obstacle(Route::Chat, more), Some(name));
    }
    let neutral = json!({"n": 1, "seed": 1, "temperature": 0, "frequency_penalty": 0.0, "echo": false, "stop": null});
    assert_eq!(obstacle(Route::Completions, neutral), None);
    assert_eq!(obstacle(Route::Responses, json!({})), Some("route"));
    let picture = json!({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]});
    let picture = ClientRequest::parse(Route::Chat, picture.to_string().into()).unwrap();
    assert_eq!(Transcript::new(&picture).err(), Some(Obstacle::Media));
}

/// A chat of which the client has had the answer's first token, and then `delta` for the second.
fn chat_after(
    delta: &Value,
    more: &Value,
) -> (Transcript, Result<(ClientRequest, Seam), Obstacle>) {
    let mut engine = Engine::new(0);
    engine.tokens.splice(PROMPT.len().., [b"a".to_vec(), b"<tool_call>".to_vec()]);
    let mut transcript = Transcript::new(&request(Route::Chat, more)).unwrap();
    let events = [
        json!({"choices": [{"delta": {"content": "a"}, "token_ids": [7]}], "prompt_token_ids": [0, 1, 2, 3, 4, 5, 6]}),
        json!({"choices": [{"delta": delta, "token_ids": [8]}]}),
    ];
    transcript.pass(events.map(|event| format!("data: {event}\n\n")).concat().into()).unwrap();
    let seam = transcript.find_seam(|path, body| std::future::ready(Some(engine.ask(path, &body))));
    let seam = seam.now_or_never().unwrap();
    (transcript, seam)
}

#[test]
fn a_parser_that_has_taken_text_ends_the_stream_even_before_it_shows() {
    for delta in
        [json!({}), json!({"tool_calls": [{"index": 0}]}), json!({"reasoning": "<tool_call>"})]
    {
        assert_eq!(chat_after(&delta, &json!({})).1.err(), Some(Obstacle::Parser));
    }
}

#[test]
fn the_limits_are_lowered_and_an_engine_that_ignores_our_ids_is_not_passed_on() {
    let limits = json!({"max_completion_tokens": 10, "max_tokens": 50, "min_tokens": 5});
    let (mut transcript, seam) = chat_after(&json!({"content": "<tool_call>"}), &limits);
    let (request, seam) = seam.unwrap();
    let limits =
        ["max_completion_tokens", "max_tokens", "min_tokens"].map(|name| request.body.get(name));
    assert_eq!(limits, [None, Some(&b"8"[..]), Some(b"3")]);
    transcript.continue_from(seam);
    let other_answer = r#"data: {"choices":[{"delta":{"content":"Hi"}}],"prompt_token_ids":[1]}"#;
    assert_eq!(transcript.pass(format!("{other_answer}\n\n").into()), Err(Obstacle::NoTokenIds));
}
