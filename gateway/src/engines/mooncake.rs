//! vLLM's `MooncakeConnector`. The gateway names the transfer, and prefill's reply adds nothing.

use std::collections::BTreeMap;

use bytes::Bytes;
use kvgate_protocol::{
    ApiError, ClientRequest, Pieces,
    json::{self, Edit, Object},
    prometheus::Scrape,
};
use kvtransfer::Address;
use serde::Deserialize;
use serde_json::json;

use super::{
    dialect::{
        Capabilities, DecodeQueue, Dialect, EngineIds, LateClose, Legs, Orphan, Pair, Release,
        Taps, object_of,
    },
    engine::Counter,
    vllm::{self, VLLM, WAITING},
};

const FETCHING: &str = "vllm:num_requests_kv_fetch_by_stage";

/// Prefill no longer has the blocks that decode asks for again, so one of its 20 senders would wait
/// 480 s for them. A prefill of one token under the same transfer id ends that wait.
const LATE_CLOSE: LateClose = LateClose {
    counter: Counter {
        name: "vllm:generation_tokens",
        label: None,
        others: &[WAITING, FETCHING],
        short_page: "/metrics/?name[]=vllm:generation_tokens_total&name[]=vllm:num_requests_waiting\
            &name[]=vllm:num_requests_kv_fetch_by_stage",
    },
    queue: decode_queue,
    refill: tiny_prefill,
};

fn decode_queue(page: &Scrape, rank: Option<u32>) -> Option<DecodeQueue> {
    let rank = rank.map(|rank| rank.to_string());
    let values = |name| {
        let samples = page.samples(name).filter(|sample| {
            (rank.is_none() || sample.label("engine") == rank.as_deref())
                && sample.label("stage").is_none_or(|stage| stage == "in_progress")
        });
        samples.map(|sample| sample.value)
    };
    Some(DecodeQueue {
        waiting: values(WAITING).reduce(|sum, value| sum + value)? as usize,
        fetching: values(FETCHING).sum::<f64>() as usize,
        generated: values("vllm:generation_tokens_total").sum::<f64>() as u64,
        is_one_queue: values(WAITING).count() == 1,
    })
}

fn tiny_prefill(request: &ClientRequest, handoff: &Object) -> Option<(&'static str, Pieces)> {
    let id = json::get(handoff.get(vllm::PARAMS)?, &["transfer_id"])?;
    let params = prefill_params(serde_json::from_slice(id).ok()?);
    let edits = [Edit::Set(vllm::PARAMS, params), Edit::set("ignore_eos", "true")];
    Some((vllm::COMPLETIONS, vllm::tiny_request(request)?.splice(&edits)))
}

fn prefill_params(id: &str) -> Bytes {
    json!({"do_remote_decode": true, "do_remote_prefill": false, "transfer_id": id})
        .to_string()
        .into()
}

/// Prefill writes to decode's blocks when decode asks for them by the transfer's id.
pub(super) struct Mooncake;

impl Dialect for Mooncake {
    fn capabilities(&self) -> &'static Capabilities {
        &const {
            Capabilities {
                engine_ids: Some(("/query", engine_ids)),
                has_collector: true,
                late_close: Some(&LATE_CLOSE),
                transfer_counters: Some(&vllm::COUNTED_BY_DECODE),
                ..Capabilities::plain("mooncake", &VLLM)
            }
        }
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
    fn handoff(
        &self,
        request: &ClientRequest,
        planned: Option<Object>,
        reply: &Object,
    ) -> Option<Object> {
        let by_choice = reply.get("choices").is_some_and(|choices| {
            json::get(choices, &["0", "finish_reason"]) == Some(br#""length""#)
        });
        let has_kept_blocks = by_choice
            || reply.get("stop_reason") == Some(br#""max_tokens""#)
            || reply.get("status") == Some(br#""incomplete""#);
        vllm::handoff_for(request, planned.filter(|_| has_kept_blocks)?)
    }

    /// Prefill mistakes a second fetch of the same blocks for a transfer that is yet to come, and
    /// waits minutes for it. A decode that has seen the hand-off frees the blocks by itself.
    fn release(&self, orphan: &Orphan<'_>) -> Option<Release> {
        vllm::tiny_fetch(orphan.request, false).filter(|_| !orphan.was_sent)
    }

    fn taps(&self, handoff: &Object, collector: Option<&Address>) -> Option<Taps> {
        Taps::at_collector(collector?, json::get(handoff.get(vllm::PARAMS)?, &["transfer_id"])?)
    }
}

fn engine_ids(reply: &[u8]) -> Option<EngineIds> {
    #[derive(Deserialize)]
    struct Rank {
        engine_id: String,
    }
    let ranks: BTreeMap<u32, Rank> = serde_json::from_slice(reply).ok()?;
    Some(ranks.into_iter().map(|(rank, entry)| (rank, entry.engine_id)).collect())
}
