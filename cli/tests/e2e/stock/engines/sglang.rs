//! SGLang 1.0.1, under `sglang/srt/`. Rooms and ranks follow `disaggregation/common/conn.py` and
//! `managers/tokenizer_manager.py`, and the pages follow `entrypoints/http_server.py`.

use serde_json::json;

use super::{Act, Engine, Fabric, Seen, reply, sequences};
use crate::support::{capture, json};

pub(super) fn page(engine: &Engine, path: &str) -> Option<String> {
    match path {
        "/ready" => Some(String::new()),
        "/model_info" | "/get_model_info" => {
            let mut info = json(&capture("sglang/model_info.json"));
            info["served_model_name"] = engine.model.into();
            info["model_path"] = engine.path.unwrap_or(engine.model).into();
            info["weight_version"] = engine.weight_version.unwrap_or("default").into();
            Some(info.to_string())
        }
        "/server_info" | "/get_server_info" => {
            let flags = json!({"dp_size": engine.ranks.unwrap_or(0), "max_total_tokens": 4096,
                "host": "127.0.0.1", "port": engine.port, "api_key": "secret",
                "version": engine.version.unwrap_or("1.0.1"),
                "dist_init_addr": "127.0.0.1:5000", "otlp_traces_endpoint": "localhost:4317"});
            Some(flags.to_string())
        }
        _ => None,
    }
}

/// Prefill holds its blocks until decode joins its room, or its caller leaves.
struct HeldRoom<'a>(&'a Fabric, &'a str);

impl Drop for HeldRoom<'_> {
    fn drop(&mut self) {
        self.0.state().held.remove(self.1);
    }
}

impl Fabric {
    pub(super) async fn serve_sglang(&self, engine: &Engine, seen: &Seen) -> Act {
        let body = &seen.json;
        if seen.path == "/abort_request" || seen.path.ends_with("tokenize") {
            return Act::Reply(200, "{}".into());
        }
        let rank = body["routed_dp_rank"].as_u64();
        let room =
            body["bootstrap_room"].as_u64().filter(|_| body["bootstrap_host"] == "127.0.0.1");
        let Some(room) = room.filter(|_| !engine.lacks_rank(rank)) else { return Act::status(400) };
        if body["n"].as_u64() > Some(1) {
            self.state().casualties.push("several samples shared one room");
        }
        let named_rank = &body["disagg_prefill_dp_rank"];
        if engine.role == "decode" {
            let room = format!("{room}@{}-{named_rank}", body["bootstrap_port"]);
            self.until_held(&room, true).await;
            let prompt = self.state().held.remove(&room);
            return reply(seen, prompt.filter(|_| sequences(body).len() == 1));
        }
        let rank_of_room = engine.ranks.filter(|&ranks| ranks > 1).map(|ranks| room % ranks);
        if named_rank.is_null() && rank.zip(rank_of_room).is_some_and(|(rank, due)| rank != due) {
            return Act::status(500);
        }
        let room = format!("{room}@{}-{}", engine.port, body["routed_dp_rank"]);
        if !self.state().rooms_used.insert(room.clone()) {
            self.state().casualties.push("a room was used twice");
        }
        self.state().held.insert(room.clone(), sequences(body).swap_remove(0));
        let _held = HeldRoom(self, &room);
        self.until_held(&room, false).await;
        Act::Reply(200, json!({"choices": [{"finish_reason": "length"}]}).to_string())
    }

    async fn until_held(&self, room: &str, held: bool) {
        while self.state().held.contains_key(room) != held {
            tokio::time::sleep(std::time::Duration::from_millis(2)).await;
        }
    }
}
