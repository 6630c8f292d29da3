//! SGLang 1.0.1, under `sglang/srt/`. Rooms and ranks follow `disaggregation/common/conn.py` and
//! `managers/tokenizer_manager.py`, and the pages follow `entrypoints/http_server.py`.

use serde_json::{Value, json};

use super::{
    engine::Engine,
    exchange::{Act, Seen, reply, sequences},
    fabric::Fabric,
};

const MODEL_INFO: &str = include_str!("../../captures/sglang/model_info.json");

pub(super) fn page(engine: &Engine, path: &str) -> Option<String> {
    match path {
        "/ready" => Some(String::new()),
        "/model_info" | "/get_model_info" => {
            let mut info: Value = serde_json::from_str(MODEL_INFO).ok()?;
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
        self.0.state.lock().held.remove(self.1);
    }
}

pub(super) async fn serve(fabric: &Fabric, engine: &Engine, seen: &Seen) -> Act {
    let body = &seen.json;
    if seen.path == "/abort_request" || seen.path.ends_with("tokenize") {
        return Act::Reply(200, "{}".into());
    }
    let rank = body["routed_dp_rank"].as_u64();
    let room = body["bootstrap_room"].as_u64().filter(|_| body["bootstrap_host"] == "127.0.0.1");
    let Some(room) = room.filter(|_| !engine.lacks_rank(rank)) else { return Act::status(400) };
    if body["n"].as_u64() > Some(1) {
        fabric.state.lock().casualties.push("several samples shared one room");
    }
    let named_rank = &body["disagg_prefill_dp_rank"];
    if engine.role == "decode" {
        let room = format!("{room}@{}-{named_rank}", body["bootstrap_port"]);
        until_held(fabric, &room, true).await;
        let prompt = fabric.state.lock().held.remove(&room);
        return reply(seen, prompt.filter(|_| sequences(body).len() == 1));
    }
    let rank_of_room = engine.ranks.filter(|&ranks| ranks > 1).map(|ranks| room % ranks);
    if named_rank.is_null() && rank.zip(rank_of_room).is_some_and(|(rank, due)| rank != due) {
        return Act::status(500);
    }
    let room = format!("{room}@{}-{}", engine.port, body["routed_dp_rank"]);
    if !fabric.state.lock().rooms_used.insert(room.clone()) {
        fabric.state.lock().casualties.push("a room was used twice");
    }
    let prompt = sequences(body).into_iter().next().unwrap_or_default();
    fabric.state.lock().held.insert(room.clone(), prompt);
    let _held = HeldRoom(fabric, &room);
    until_held(fabric, &room, false).await;
    Act::Reply(200, json!({"choices": [{"finish_reason": "length"}]}).to_string())
}

async fn until_held(fabric: &Fabric, room: &str, held: bool) {
    while fabric.state.lock().held.contains_key(room) != held {
        tokio::time::sleep(std::time::Duration::from_millis(2)).await;
    }
}
