//! SGLang. Both workers get the same request and meet in a room that the gateway numbers.

use kvgate_protocol::{
    ApiError, ClientRequest, Route, Samples,
    json::{Edit, Object},
};
use serde_json::json;

use super::{Dialect, Engine, Legs, Pair, Plan, Release, Traits, object_of};

/// Prefill stops after one token by itself, once decode has joined its room.
pub struct Sglang;

impl Dialect for Sglang {
    fn traits(&self) -> Traits {
        Traits {
            name: "sglang",
            engine: Engine::Sglang,
            release: Release::Abort,
            needs_unique_id: false,
            needs_engine_id: false,
            may_read_late: false,
        }
    }

    /// A decode of SGLang cannot compute a prompt, so what two legs cannot serve is refused.
    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError> {
        let refused = |what| {
            Err(ApiError::invalid(format!(
                "SGLang cannot serve {what} when prefill and decode are split"
            )))
        };
        // Neither leg's reply has these for the prompt's tokens.
        let wants_hidden_states = request.may_be_true("return_hidden_states")
            && request.body.get("return_hidden_states") != Some(br#""last""#);
        match request.route {
            Route::Tokenizer => Ok(Plan::DecodeAlone),
            Route::Pooling | Route::VllmGenerate => refused("this route"),
            Route::SglangGenerate if wants_hidden_states => refused("return_hidden_states"),
            _ if request.may_be_true("return_indexer_topk") => refused("return_indexer_topk"),
            _ => Ok(Samples::of(request)?.map_or(Plan::Together, Plan::Split)),
        }
    }

    fn legs(&self, request: &ClientRequest, pair: &Pair<'_>) -> Result<Legs, ApiError> {
        // Never 0, which health probes use. A batch takes the rooms that follow, so 62 bits.
        let room = (pair.nonce as u64 >> 2).max(1);
        let mut shared = json!({
            "bootstrap_host": pair.prefill_host,
            "bootstrap_port": pair.bootstrap_port,
            "bootstrap_room": room,
        });
        // An abort matches ids by prefix, so only ours, of a fixed width, is safe to abort by.
        let rid = id_member(request.route).filter(|(name, _)| request.body.get(name).is_none());
        let rid = rid.map(|(name, prefix)| {
            let rid = format!("{prefix}{:032x}", pair.nonce);
            shared[name] = json!(rid);
            rid
        });
        // Without this member, prefill demands that its rank be the room modulo its number of ranks.
        if let Some(rank) = pair.prefill_rank {
            shared["disagg_prefill_dp_rank"] = rank.into();
        }
        let mut prefill = shared.clone();
        let mut decode = shared;
        if let Some(rank) = pair.prefill_rank {
            prefill["routed_dp_rank"] = rank.into();
        }
        if let Some(rank) = pair.decode_rank {
            decode["routed_dp_rank"] = rank.into();
        }

        // Not streamed, so that prefill's status tells how it went.
        let mut edits = vec![Edit::set("stream", "false"), Edit::Remove("stream_options")];
        let members = prefill.as_object().into_iter().flatten();
        edits.extend(members.map(|(name, value)| Edit::Set(name, value.to_string().into())));
        Ok(Legs {
            prefill: request.body.splice(&edits),
            handoff: Some(object_of(&decode)?),
            abort: rid.map(|rid| json!({"rid": rid}).to_string().into()),
        })
    }

    fn handoff(&self, planned: Option<Object>, _: &Object) -> Option<Object> {
        planned
    }
}

/// The member from which a route takes its request's id, and how such ids begin. Messages has none,
/// so SGLang ends such a request only when it sees that the connection has closed.
fn id_member(route: Route) -> Option<(&'static str, &'static str)> {
    match route {
        Route::Messages => None,
        Route::Responses => Some(("request_id", "resp_")),
        _ => Some(("rid", "")),
    }
}
