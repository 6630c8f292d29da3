//! What stock engines do with a hand-off, traps included.

mod sglang;
mod vllm;

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, Mutex},
};

use serde_json::{Value, json};

use super::{
    DONE, event,
    mock::{Act, Seen},
};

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
    /// Each stored response's id, with the port of the engine that has it.
    stored: HashSet<(String, u16)>,
    serial: u64,
    late_reads: u64,
    expired_leases: u64,
    /// The port, the cache salt and the prompt of each late read, which decode has cached.
    poisoned: HashSet<(u16, String, String)>,
    /// The transfers that a sender of Mooncake's prefill is waiting for.
    awaited: HashSet<String>,
    aborted_requests: u64,
    restarts: u64,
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
        let state = self.state();
        state.held.len() + state.awaited.len()
    }

    pub(super) fn casualties(&self) -> Vec<&'static str> {
        self.state().casualties.clone()
    }

    /// Ends every lease, as if their time were up.
    pub(super) fn expire(&self) {
        let mut state = self.state();
        state.expired_leases += state.held.drain().count() as u64;
    }

    /// Counts one more expired lease, whose blocks decode has read or is about to.
    pub(super) fn lose_a_lease(&self) {
        self.state().expired_leases += 1;
    }

    /// Prefill's counters start again.
    pub(super) fn restart_prefill(&self) {
        let mut state = self.state();
        (state.expired_leases, state.late_reads) = (0, 0);
        state.restarts += 1;
    }

    /// An engine's core has aborted a request.
    pub(super) fn count_abort(&self) {
        self.state().aborted_requests += 1;
    }

    /// The answer to a GET.
    pub(super) fn page(&self, engine: &Engine, path: &str) -> Act {
        let page = match path {
            "/health" => Some(String::new()),
            "/v1/models" => {
                let names = [&engine.model].into_iter().chain(&engine.other_names);
                let mut models =
                    Vec::from_iter(names.map(|name| json!({"id": name, "max_model_len": 2048})));
                if let Some(path) = engine.path.filter(|_| self.dialect != "sglang") {
                    models.iter_mut().for_each(|model| model["root"] = path.into());
                }
                let adapters = engine.adapters.iter();
                models.extend(adapters.map(|name| json!({"id": name, "parent": engine.model})));
                Some(json!({"object": "list", "data": models}).to_string())
            }
            _ if self.dialect == "sglang" => sglang::page(engine, path),
            "/version" if let Some(version) = engine.version => {
                Some(json!({"version": version}).to_string())
            }
            "/weight_info" => {
                engine.weight_version.map(|version| json!({"weight_version": version}).to_string())
            }
            _ => self.vllm_page(engine, path),
        };
        page.map_or_else(|| Act::status(404), |page| Act::Reply(200, page))
    }

    pub(super) async fn serve(&self, engine: &Engine, seen: &Seen) -> Act {
        match self.dialect {
            "sglang" => self.serve_sglang(engine, seen).await,
            _ => self.serve_vllm(engine, seen),
        }
    }
}

/// What sets one engine apart from the others.
#[derive(Clone)]
pub(super) struct Engine {
    pub(super) role: &'static str,
    pub(super) model: &'static str,
    /// The further names of its model, which only vLLM can have.
    pub(super) other_names: Vec<&'static str>,
    /// Where it has loaded its weights from.
    pub(super) path: Option<&'static str>,
    /// Its release, if that is not the one that the mock follows.
    pub(super) version: Option<&'static str>,
    /// vLLM reports one only in its development mode.
    pub(super) weight_version: Option<&'static str>,
    /// The engine's own `--api-key`, which leaves its health checks open.
    pub(super) api_key: Option<&'static str>,
    /// The LoRA adapters that it lists after its model.
    pub(super) adapters: Vec<&'static str>,
    /// Its data-parallel ranks. With `None` it reports no number, and takes any rank.
    pub(super) ranks: Option<u64>,
    /// With a key, it stands behind a proxy that wants it on every route.
    pub(super) key: Option<&'static str>,
    /// The path under which such a proxy serves it.
    pub(super) prefix: &'static str,
    pub(super) port: u16,
}

impl Engine {
    pub(super) fn new(role: &'static str, model: &'static str) -> Self {
        Self {
            role,
            model,
            other_names: Vec::new(),
            path: None,
            version: None,
            weight_version: None,
            api_key: None,
            adapters: Vec::new(),
            ranks: None,
            key: None,
            prefix: "",
            port: 0,
        }
    }

    /// The key that a call needs. See vLLM's `GUARDED_PREFIX`, and SGLang's `utils/auth.py`.
    pub(super) fn key_for(&self, dialect: &str, path: &str) -> Option<&'static str> {
        let is_guarded = match dialect {
            "sglang" => !matches!(path, "/health" | "/ready" | "/metrics"),
            _ => path.starts_with("/v1") || path.starts_with("/inference"),
        };
        self.key.or(self.api_key.filter(|_| is_guarded))
    }

    /// Whether vLLM would serve a request that names this model.
    pub(super) fn lists(&self, name: &str) -> bool {
        name == self.model || self.other_names.contains(&name) || self.adapters.contains(&name)
    }

    fn lacks_rank(&self, rank: Option<u64>) -> bool {
        rank.zip(self.ranks).is_some_and(|(rank, ranks)| rank >= ranks)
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
