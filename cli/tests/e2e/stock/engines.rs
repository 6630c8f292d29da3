//! What stock engines do with a hand-off, traps included: vLLM as it was recorded, and Mooncake
//! and SGLang as their source reads.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use super::{
    DONE, event,
    mock::{Act, Seen},
};
use crate::support::{capture, json};

pub(super) fn answer_to(prompt: &str) -> String {
    format!("the answer to {}", json!(prompt))
}

/// What the engines of one cluster share: the blocks that prefill holds and decode reads.
pub(super) struct Fabric {
    pub(super) dialect: &'static str,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    /// The prompt in each set of blocks, by the name that decode asks for.
    held: HashMap<String, Value>,
    rooms_used: HashSet<String>,
    serial: u64,
    late_reads: u64,
    /// What would have killed a real engine.
    casualties: Vec<&'static str>,
}

impl Fabric {
    pub(super) fn new(dialect: &'static str) -> Arc<Self> {
        Arc::new(Self { dialect, state: Mutex::default() })
    }

    fn state(&self) -> std::sync::MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub(super) fn held(&self) -> usize {
        self.state().held.len()
    }

    pub(super) fn casualties(&self) -> Vec<&'static str> {
        self.state().casualties.clone()
    }

    /// Ends every lease, as if their time were up.
    pub(super) fn expire(&self) {
        self.state().held.clear();
    }

    pub(super) fn page(&self, path: &str, model: &str, adapters: &[&str], port: u16) -> String {
        match path {
            "/v1/models" => {
                let mut models = vec![json!({"id": model, "max_model_len": 2048})];
                models.extend(adapters.iter().map(|name| json!({"id": name, "parent": model})));
                json!({"object": "list", "data": models}).to_string()
            }
            "/query" => json!({"0": {"engine_id": format!("{port}-0")}, "1": {"engine_id": format!("{port}-1")}}).to_string(),
            "/metrics" => {
                let count = self.state().late_reads;
                format!("vllm:nixl_num_notifications_after_expiry_total{{engine=\"0\",model_name=\"{model}\"}} {count}.0\n")
            }
            _ => String::new(),
        }
    }

    pub(super) async fn serve(&self, role: &str, port: u16, seen: &Seen) -> Act {
        let params = seen
            .json
            .get("kv_transfer_params")
            .unwrap_or(&seen.json["vllm_xargs"]["kv_transfer_params"]);
        match role {
            _ if seen.path == "/abort_request" => Act::Reply(200, String::new()),
            _ if self.dialect == "sglang" => self.meet(role, port, seen).await,
            "prefill" => self.prefill(port, seen, params),
            _ if params["do_remote_prefill"] == true => self.pull(seen, params).await,
            _ => reply(seen, None),
        }
    }

    fn prefill(&self, port: u16, seen: &Seen, params: &Value) -> Act {
        let body = &seen.json;
        let sampling = body.get("sampling_params").unwrap_or(body);
        let limit = ["max_completion_tokens", "max_output_tokens", "max_tokens"]
            .iter()
            .find_map(|name| sampling.get(name));
        if body.get("stream_options").is_some() || sampling.get("min_tokens").is_some() {
            return Act::status(400);
        }
        let mut state = self.state();
        if limit != Some(&json!(1)) || params["do_remote_decode"] != true {
            state.casualties.push("prefill was asked for a whole answer");
        }
        let mut reply = json(&capture(match &*seen.path {
            "/v1/messages" => "messages_prefill_only/prefill.response.body",
            "/v1/responses" => "responses_prefill_only/prefill.response.body",
            "/v1/chat/completions" => "chat_plain/prefill.response.body",
            _ => "completions_plain/prefill.response.body",
        }));
        state.serial += 1;
        let name = match self.dialect {
            "nixl-push" => engine_request_id(seen),
            "mooncake" => {
                format!("{}@{port}-{}", params["transfer_id"], seen.header("x-data-parallel-rank"))
            }
            _ => state.serial.to_string(),
        };
        // Each sequence holds blocks, and the reply names the first one's alone.
        for (index, prompt) in sequences(body).into_iter().enumerate() {
            state
                .held
                .insert(if index == 0 { name.clone() } else { format!("{name}/{index}") }, prompt);
        }
        reply["kv_transfer_params"]["remote_request_id"] = name.into();
        if self.dialect == "mooncake" || body["stream"] == true {
            reply["kv_transfer_params"] = Value::Null;
        }
        Act::Reply(200, reply.to_string())
    }

    async fn pull(&self, seen: &Seen, params: &Value) -> Act {
        let name = match self.dialect {
            "mooncake" => params["remote_engine_id"]
                .as_str()
                .map(|id| format!("{}@{id}", params["transfer_id"])),
            "nixl-push" => params["remote_request_id"].as_str().map(|_| engine_request_id(seen)),
            _ => params["remote_request_id"].as_str().map(str::to_owned),
        };
        let Some(name) = name else {
            self.state().casualties.push("decode got incomplete params");
            return Act::Reset;
        };
        let blocks = self.state().held.remove(&name);
        match blocks {
            Some(prompt) => reply(seen, Some(prompt)),
            None if self.dialect == "nixl" => {
                self.state().late_reads += 1;
                reply(seen, Some(json!("another request")))
            }
            None => Act::Hang,
        }
    }

    async fn until_held(&self, room: &str, held: bool) {
        while self.state().held.contains_key(room) != held {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    }

    /// Prefill holds its blocks until decode joins its room, or its caller leaves.
    async fn meet(&self, role: &str, port: u16, seen: &Seen) -> Act {
        struct Leave<'a>(&'a Fabric, &'a str);
        impl Drop for Leave<'_> {
            fn drop(&mut self) {
                self.0.state().held.remove(self.1);
            }
        }
        let body = &seen.json;
        let Some(room) =
            body["bootstrap_room"].as_i64().filter(|_| body["bootstrap_host"] == "127.0.0.1")
        else {
            return Act::status(400);
        };
        if role == "decode" {
            let room =
                format!("{room}@{}-{}", body["bootstrap_port"], body["disagg_prefill_dp_rank"]);
            self.until_held(&room, true).await;
            let prompt = self.state().held.remove(&room);
            return reply(seen, prompt.filter(|_| sequences(body).len() == 1));
        }
        let room = format!("{room}@{port}-{}", body["routed_dp_rank"]);
        if !self.state().rooms_used.insert(room.clone()) {
            self.state().casualties.push("a room was used twice");
        }
        self.state().held.insert(room.clone(), sequences(body).swap_remove(0));
        let _leave = Leave(self, &room);
        self.until_held(&room, false).await;
        Act::Reply(200, json!({"choices": [{"finish_reason": "length"}]}).to_string())
    }
}

fn engine_request_id(seen: &Seen) -> String {
    match &*seen.path {
        "/v1/responses" => seen
            .json
            .get("request_id")
            .map_or_else(|| rand::random::<u64>().to_string(), Value::to_string),
        path => format!("{path}-{}", seen.header("x-request-id")),
    }
}

/// The prompt of each sequence.
fn sequences(body: &Value) -> Vec<Value> {
    let prompt =
        ["prompt", "messages", "input", "text", "token_ids"].iter().find_map(|name| body.get(name));
    let prompts = match prompt.cloned().unwrap_or_default() {
        Value::Array(list) if list.first().is_some_and(Value::is_string) => list,
        prompt => vec![prompt],
    };
    let samples = body["n"].as_u64().unwrap_or(1) as usize;
    prompts.into_iter().flat_map(|prompt| vec![prompt; samples]).collect()
}

/// Every choice is computed from the `transferred` KV, whichever prompt that is of.
fn reply(seen: &Seen, transferred: Option<Value>) -> Act {
    let texts = sequences(&seen.json)
        .into_iter()
        .map(|own| format!("the answer to {}", transferred.as_ref().unwrap_or(&own)));
    if seen.json["stream"] == true {
        let end = match &*seen.path {
            "/v1/messages" => "event: message_stop\ndata: {\"type\":\"message_stop\"}\n\n",
            "/v1/responses" => {
                "event: response.completed\ndata: {\"type\":\"response.completed\"}\n\n"
            }
            _ => DONE,
        };
        return Act::Events(texts.map(|text| event(&text)).chain([end.to_owned()]).collect());
    }
    let choices: Vec<_> =
        texts.enumerate().map(|(index, text)| json!({"index": index, "text": text})).collect();
    let source = if transferred.is_some() { "transferred" } else { "local" };
    Act::Reply(200, json!({"choices": choices, "system_fingerprint": source}).to_string())
}
