//! SGLang. Both workers get the same request and meet in a room that the gateway numbers.

use serde_json::json;

use super::{Dialect, Legs, Pair, Plan, Release, Traits, object_of};
use crate::{
    ApiError, ClientRequest, Route,
    json::{Edit, Object},
};

/// Prefill stops after one token by itself, once decode has joined its room.
pub struct Sglang;

impl Dialect for Sglang {
    fn traits(&self) -> Traits {
        Traits {
            name: "sglang",
            release: Release::Abort,
            needs_unique_id: false,
            needs_engine_id: false,
            counts_late_reads: false,
        }
    }

    /// A decode of SGLang cannot compute a prompt, so what two legs cannot serve is refused.
    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError> {
        if matches!(request.route, Route::Messages | Route::VllmGenerate) {
            return Err(ApiError::invalid("SGLang cannot split prefill and decode on this route"));
        }
        if request.may_fork() {
            return Err(ApiError::invalid(
                "SGLang cannot give several samples when prefill and decode are split: \
                 send one request for each, with n = 1",
            ));
        }
        Ok(Plan::Together)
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
        let rid = request.body.get("rid").is_none().then(|| format!("{:032x}", pair.nonce));
        if let Some(rid) = &rid {
            shared["rid"] = json!(rid);
        }
        let mut prefill = shared.clone();
        let mut decode = shared;
        if let Some(rank) = pair.prefill_rank {
            prefill["routed_dp_rank"] = rank.into();
            decode["disagg_prefill_dp_rank"] = rank.into();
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
