//! vLLM's `MooncakeConnector`. The gateway names the transfer, and prefill's reply adds nothing.

use std::collections::BTreeMap;

use bytes::Bytes;
use serde::Deserialize;
use serde_json::json;

use super::{Dialect, Engine, Legs, Pair, Plan, Release, Traits, object_of, vllm};
use crate::{
    ApiError, ClientRequest,
    http::Pieces,
    json::{self, Edit, Object},
    reply::Choice,
};

/// Prefill writes to decode's blocks when decode asks for them by the transfer's id.
pub struct Mooncake;

impl Mooncake {
    /// The members of a hand-off between the same two ranks as `members`, for a new transfer.
    pub fn for_another_transfer(members: &Object, nonce: u128) -> Option<Object> {
        let id = Edit::Set("transfer_id", json!(transfer_id(nonce)).to_string().into());
        let params = members.child(vllm::PARAMS).ok()??.splice(&[id]).into_bytes();
        Object::parse(members.splice(&[Edit::Set(vllm::PARAMS, params)]).into_bytes()).ok()
    }

    /// The body for `/v1/completions` that makes prefill hold one token for the transfer that
    /// `members` name. `model` is a JSON string.
    pub fn tiny_prefill(model: Option<&[u8]>, members: &Object) -> Option<Pieces> {
        let id = json::get(members.bytes(), &[vllm::PARAMS, "transfer_id"])?;
        let params = prefill_params(serde_json::from_slice(id).ok()?);
        let edits = [Edit::Set(vllm::PARAMS, params), Edit::set("ignore_eos", "true")];
        Some(vllm::tiny_request(model).ok()?.splice(&edits))
    }
}

fn transfer_id(nonce: u128) -> String {
    format!("xfer-{nonce:032x}")
}

fn prefill_params(id: &str) -> Bytes {
    json!({"do_remote_decode": true, "do_remote_prefill": false, "transfer_id": id})
        .to_string()
        .into()
}

impl Dialect for Mooncake {
    fn traits(&self) -> Traits {
        Traits {
            name: "mooncake",
            engine: Engine::Vllm,
            release: Release::TinyDecodeOnce,
            needs_unique_id: false,
            needs_engine_id: true,
            may_read_late: false,
        }
    }

    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError> {
        Ok(vllm::plan(request))
    }

    fn legs(&self, request: &ClientRequest, pair: &Pair<'_>) -> Result<Legs, ApiError> {
        let id = transfer_id(pair.nonce);
        let handoff = json!({vllm::PARAMS: {
            "do_remote_decode": false,
            "do_remote_prefill": true,
            "transfer_id": id,
            "remote_engine_id": pair.engine_id,
            "remote_bootstrap_addr": format!("http://{}:{}", pair.prefill_host, pair.bootstrap_port),
        }});
        let prefill = vllm::prefill_body(request, prefill_params(&id))?;
        Ok(Legs { prefill, handoff: Some(object_of(&handoff)?), abort: None })
    }

    /// Prefill keeps its blocks only if it stopped at its length. After any other end, such as a
    /// first token that is a stop token, decode would wait for them in vain.
    fn handoff(&self, planned: Option<Object>, reply: &Object) -> Option<Object> {
        let by_choice = reply.get("choices").is_some_and(|choices| {
            serde_json::from_slice::<[Choice; 1]>(choices)
                .is_ok_and(|[choice]| choice.finish_reason.as_deref() == Some("length"))
        });
        planned.filter(|_| {
            by_choice
                || reply.get("stop_reason") == Some(br#""max_tokens""#)
                || reply.get("status") == Some(br#""incomplete""#)
        })
    }
}

/// Each data-parallel rank's engine id, from the reply to `GET /query` on the bootstrap port.
pub fn engine_ids(reply: &[u8]) -> Option<BTreeMap<u32, String>> {
    #[derive(Deserialize)]
    struct Rank {
        engine_id: String,
    }
    let ranks: BTreeMap<u32, Rank> = serde_json::from_slice(reply).ok()?;
    Some(ranks.into_iter().map(|(rank, entry)| (rank, entry.engine_id)).collect())
}
