//! vLLM's `MooncakeConnector`. The gateway names the transfer, and prefill's reply adds nothing.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::json;

use super::{Dialect, Engine, Legs, Pair, Plan, Release, Traits, object_of, vllm};
use crate::{ApiError, ClientRequest, json::Object, reply::Choice};

/// Prefill writes to decode's blocks when decode asks for them by the transfer's id.
pub struct Mooncake;

impl Dialect for Mooncake {
    fn traits(&self) -> Traits {
        Traits {
            name: "mooncake",
            engine: Engine::Vllm,
            release: Release::TinyDecodeOnce,
            needs_unique_id: false,
            needs_engine_id: true,
            counts_late_reads: false,
        }
    }

    fn plan(&self, request: &ClientRequest) -> Result<Plan, ApiError> {
        Ok(vllm::plan(request))
    }

    fn legs(&self, request: &ClientRequest, pair: &Pair<'_>) -> Result<Legs, ApiError> {
        let id = format!("xfer-{:032x}", pair.nonce);
        let prefill =
            json!({"do_remote_decode": true, "do_remote_prefill": false, "transfer_id": id});
        let handoff = json!({vllm::PARAMS: {
            "do_remote_decode": false,
            "do_remote_prefill": true,
            "transfer_id": id,
            "remote_engine_id": pair.engine_id,
            "remote_bootstrap_addr": format!("http://{}:{}", pair.prefill_host, pair.bootstrap_port),
        }});
        let prefill = vllm::prefill_body(request, prefill.to_string().into())?;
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
