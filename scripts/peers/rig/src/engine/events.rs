//! The events of a streamed answer, in the order and the form that vLLM gives them.

use serde_json::{Value, json};

use super::completion::{Completion, output_message};
use crate::contract::{self, ARGUMENTS, MODEL, Route};

const CALL_ID: &str = "fc_8a5b1bc9ecef598c";

/// What the engine sends in one step. The steps below `completion.tokens` each have a token, and
/// the step after them ends the stream. `sent` counts the named events so far.
pub fn step(completion: &Completion, index: u64, sent: &mut u64) -> String {
    let events = match completion.route {
        Route::Messages => message_events(completion, index),
        Route::Responses => response_events(completion, index),
        _ if index == completion.tokens => return "data: [DONE]\n\n".into(),
        _ => return chunk(completion, index),
    };
    let mut text = String::new();
    for (name, mut event) in events {
        event["type"] = name.into();
        if completion.route == Route::Responses {
            event["sequence_number"] = (*sent).into();
        }
        *sent += 1;
        text += &format!("event: {name}\ndata: {event}\n\n");
    }
    text
}

/// A chunk of chat. It is formatted by hand, as this is the hot path.
fn chunk(completion: &Completion, index: u64) -> String {
    let token = contract::text(index..index + 1);
    let finish = if index + 1 == completion.tokens { r#""length""# } else { "null" };
    let (mut ids, mut prompt_ids) = (String::new(), String::new());
    if completion.has_token_ids {
        ids = format!(r#","token_ids":[{}]"#, 10_000 + index);
        if index == 0 {
            prompt_ids =
                format!(r#","prompt_token_ids":{}"#, json!(vec![10_000; completion.prompt_tokens]));
        }
    }
    let id = &completion.id;
    format!(
        "data: {{\"id\":\"{id}\",\"object\":\"chat.completion.chunk\",\"created\":1,\"model\":\"{MODEL}\",\
         \"system_fingerprint\":\"vllm\",\"choices\":[{{\"index\":0,\"delta\":{{\"content\":\"{token}\"}},\
         \"logprobs\":null,\"finish_reason\":{finish}{ids}}}]{prompt_ids}}}\n\n"
    )
}

fn message_events(completion: &Completion, index: u64) -> Vec<(&'static str, Value)> {
    let (half, token) = (completion.tokens / 2, contract::text(index..index + 1));
    let start =
        |index, block| ("content_block_start", json!({"content_block": block, "index": index}));
    let delta = |index, delta| ("content_block_delta", json!({"delta": delta, "index": index}));
    let stop = |index| ("content_block_stop", json!({"index": index}));
    let text = |text| delta(0, json!({"type": "text_delta", "text": text}));
    let arguments = |text| delta(1, json!({"type": "input_json_delta", "partial_json": text}));
    match index {
        0 => vec![
            ("message_start", json!({"message": completion.message(json!([]), 0)})),
            start(0, json!({"type": "text", "text": ""})),
            text(&token),
        ],
        _ if index < half => vec![text(&token)],
        _ if index == half => vec![
            stop(0),
            start(1, json!({"type": "tool_use", "id": CALL_ID, "name": "tool_0", "input": {}})),
            arguments(ARGUMENTS.0),
            arguments(&token),
        ],
        _ if index < completion.tokens => vec![arguments(&token)],
        _ => {
            let usage = completion.message(Value::Null, index)["usage"].take();
            let reason = json!({"stop_reason": "tool_use", "stop_sequence": null});
            let last = ("message_delta", json!({"delta": reason, "usage": usage}));
            vec![arguments(ARGUMENTS.1), stop(1), last, ("message_stop", json!({}))]
        }
    }
}

fn response_events(completion: &Completion, index: u64) -> Vec<(&'static str, Value)> {
    let (half, token) = (completion.tokens / 2, contract::text(index..index + 1));
    let whole =
        |name, status, output| (name, json!({"response": completion.response(status, output)}));
    let item = |name, index, item| (name, json!({"item": item, "output_index": index}));
    let of_text = |name, key: &str, value: Value| {
        (
            name,
            json!({"content_index": 0, key: value, "item_id": "msg_a5d019a5c482079e", "logprobs": [], "output_index": 0}),
        )
    };
    let of_call = |name, key: &str, text: &str| {
        (name, json!({key: text, "item_id": CALL_ID, "output_index": 1}))
    };
    let part = |name, text: &str| of_text(name, "part", output_message(text)["content"][0].take());
    let call = |arguments: &str| json!({"arguments": arguments, "call_id": CALL_ID, "name": "tool_0", "type": "function_call", "id": CALL_ID});
    let text = |text: &str| of_text("response.output_text.delta", "delta", text.into());
    let arguments = |text| of_call("response.function_call_arguments.delta", "delta", text);
    let all_text = || contract::text(0..half);
    match index {
        0 => vec![
            whole("response.created", "in_progress", json!([])),
            whole("response.in_progress", "in_progress", json!([])),
            item("response.output_item.added", 0, output_message("")),
            part("response.content_part.added", ""),
            text(&token),
        ],
        _ if index < half => vec![text(&token)],
        _ if index == half => vec![
            of_text("response.output_text.done", "text", all_text().into()),
            part("response.content_part.done", &all_text()),
            item("response.output_item.done", 0, output_message(&all_text())),
            item("response.output_item.added", 1, call("")),
            arguments(ARGUMENTS.0),
            arguments(&token),
        ],
        _ if index < completion.tokens => vec![arguments(&token)],
        _ => {
            let all = [ARGUMENTS.0, &contract::text(half..index), ARGUMENTS.1].concat();
            vec![
                arguments(ARGUMENTS.1),
                of_call("response.function_call_arguments.done", "arguments", &all),
                item("response.output_item.done", 1, call(&all)),
                whole(
                    "response.completed",
                    "completed",
                    json!([output_message(&all_text()), call(&all)]),
                ),
            ]
        }
    }
}
