//! vLLM's `MooncakeConnector`. The gateway names the transfer, and prefill's reply adds nothing.

use std::collections::BTreeMap;

use bytes::Bytes;
use kvgate_protocol::{
    ApiError, ClientRequest, Pieces,
    json::{self, Edit, Object},
    prometheus::Scrape,
    reply::Choice,
};
use serde::Deserialize;
use serde_json::json;

use super::{Counter, Dialect, Engine, Legs, Pair, Plan, Release, Traits, object_of, vllm};

const WAITING: &str = "vllm:num_requests_waiting";
const FETCHING: &str = "vllm:num_requests_kv_fetch_by_stage";

/// Counts the tokens that a decode has generated. Its page has all that a [`DecodeQueue`] needs.
pub const GENERATED_TOKENS: Counter = Counter {
    name: "vllm:generation_tokens",
    label: None,
    others: &[WAITING, FETCHING],
    short_page: "/metrics/?name[]=vllm:generation_tokens_total&name[]=vllm:num_requests_waiting\
        &name[]=vllm:num_requests_kv_fetch_by_stage",
};

/// The requests at a decode that do not have their blocks yet.
pub struct DecodeQueue {
    /// All of them.
    pub waiting: usize,
    /// Those whose transfer is under way.
    pub fetching: usize,
    /// The tokens generated so far, which show that the other figures are being updated.
    pub generated: u64,
    /// False if the figures are sums over several data-parallel ranks.
    pub is_one_queue: bool,
}

impl DecodeQueue {
    /// Of one rank, or without `rank`, of all.
    pub fn of(page: &Scrape, rank: Option<u32>) -> Option<Self> {
        let rank = rank.map(|rank| rank.to_string());
        let values = |name| {
            let samples = page.samples(name).filter(|sample| {
                (rank.is_none() || sample.label("engine") == rank.as_deref())
                    && sample.label("stage").is_none_or(|stage| stage == "in_progress")
            });
            samples.map(|sample| sample.value)
        };
        Some(Self {
            waiting: values(WAITING).reduce(|sum, value| sum + value)? as usize,
            fetching: values(FETCHING).sum::<f64>() as usize,
            generated: values("vllm:generation_tokens_total").sum::<f64>() as u64,
            is_one_queue: values(WAITING).count() == 1,
        })
    }
}

/// Prefill writes to decode's blocks when decode asks for them by the transfer's id.
pub struct Mooncake;

impl Mooncake {
    /// The body for `/v1/completions` that makes prefill hold one token for the transfer that
    /// `members` name. `model` is a JSON string.
    pub fn tiny_prefill(model: Option<&[u8]>, members: &Object) -> Option<Pieces> {
        let id = json::get(members.bytes(), &[vllm::PARAMS, "transfer_id"])?;
        let params = prefill_params(serde_json::from_slice(id).ok()?);
        let edits = [Edit::Set(vllm::PARAMS, params), Edit::set("ignore_eos", "true")];
        Some(vllm::tiny_request(model).ok()?.splice(&edits))
    }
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
        let id = format!("xfer-{:032x}", pair.nonce);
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
