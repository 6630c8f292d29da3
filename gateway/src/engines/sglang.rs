//! SGLang. Both workers get the same request and meet in a room that the gateway numbers.

use std::collections::BTreeMap;

use kvgate_protocol::{
    ApiError, ClientRequest, Route, Samples,
    json::{Edit, Object},
};
use kvgate_scheduler::{EngineProgress, Role};
use kvtransfer::Address;
use serde::{Deserialize, de::IgnoredAny};
use serde_json::json;

use super::{
    build::field,
    dialect::{Capabilities, Dialect, Legs, Orphan, Pair, Release, Taps, object_of},
    engine::{AdminCall, BuildPage, Counter, Engine, Page, Plan},
    load::{EngineMetrics, LoadGauges, progress_from},
    transfer_counts::{EngineCounts, TransferCounters, TransferCounts, total},
};

static SGLANG: Engine = Engine {
    owner: "sglang",
    plan,
    // `/health` generates a token, and takes a second or more. Older releases have nothing else.
    health_paths: &["/ready", "/health"],
    // Only `/model_info` follows an update of the weights. Older releases have the second paths.
    build_pages: &[
        BuildPage {
            paths: &["/model_info", "/get_model_info"],
            is_missing: |_| false,
            read: |page, _, build| {
                build.weight_version = field(page, "weight_version");
                build.model_path = field(page, "model_path");
            },
        },
        BuildPage {
            paths: &["/server_info", "/get_server_info"],
            is_missing: |_| false,
            read: |page, _, build| {
                build.version = field(page, "version");
                build.model_revision = field(page, "revision");
            },
        },
    ],
    ranks: (Page::At("/server_info"), |page| {
        #[derive(Default, Deserialize)]
        #[serde(default)]
        struct ServerInfo {
            internal_states: Vec<IgnoredAny>,
            dp_size: u32,
        }
        let info: ServerInfo = serde_json::from_slice(page).unwrap_or_default();
        0..info.dp_size.max(info.internal_states.len() as u32)
    }),
    read_metrics,
    admin_path: |call| match call {
        AdminCall::ResetCache => "/flush_cache",
        AdminCall::LoadAdapter => "/load_lora_adapter",
        AdminCall::UnloadAdapter => "/unload_lora_adapter",
        AdminCall::StartProfile => "/start_profile",
        AdminCall::StopProfile => "/stop_profile",
    },
    adapter_alias: |base, adapter| Some(format!("{base}:{adapter}")),
    ignores_model_name: true,
    // SGLang salts only requests that generate: its `EmbeddingReqInput` and its scores have no
    // salt.
    ignores_salt: |_| true,
    token_id_routes: &[Route::Completions],
    hidden_aborts: None,
    hangs_when_closed: false,
};

const LOAD_GAUGES: LoadGauges = LoadGauges {
    // A request whose KV is on its way holds memory, as a running one does.
    running: &[
        "sglang:num_running_reqs",
        "sglang:num_decode_transfer_queue_reqs",
        "sglang:num_prefill_inflight_queue_reqs",
    ],
    // A decode's requests wait for memory in the second queue. Prefill's bootstrap queue is left
    // out, since its requests wait for decode.
    waiting: &["sglang:num_queue_reqs", "sglang:num_decode_prealloc_queue_reqs"],
    kv_usage: "sglang:token_usage",
    rank_label: "dp_rank",
    // SGLang can repeat a figure for each pipeline rank, and split it by priority.
    is_counted: |sample| {
        sample.label("priority").is_none_or(str::is_empty)
            && sample.label("pp_rank").is_none_or(|rank| rank == "0")
    },
};

fn read_metrics(page: &[u8]) -> EngineMetrics {
    let [finished, gaps] = ["sglang:num_requests_total", "sglang:inter_token_latency_seconds"];
    let page = LOAD_GAUGES.parse(page, &[finished, gaps, USED_TOKENS, CAPACITY]);
    let by_rank = page.samples(USED_TOKENS).map(|it| (it.label("dp_rank"), it.value as u64));
    let kv_tokens = BTreeMap::from_iter(by_rank).into_values().reduce(u64::saturating_add);
    EngineMetrics {
        load: LOAD_GAUGES.read(&page),
        rank_cache_tokens: page.samples(CAPACITY).map(|sample| sample.value as u64).max(),
        progress: EngineProgress { kv_tokens, ..progress_from(&page, finished, gaps) },
    }
}

const USED_TOKENS: &str = "sglang:num_used_tokens";
const CAPACITY: &str = "sglang:max_total_num_tokens";
const TRANSFERS: &str = "sglang:kv_transfer_total_mb_count";
const MEBIBYTES: &str = "sglang:kv_transfer_total_mb_sum";
const MILLIS: &str = "sglang:kv_transfer_latency_ms_sum";
const FAILURES: &str = "sglang:num_transfer_failed_reqs_total";

/// A series appears with its first event, so only the capacity shows that the metrics are on.
const TRANSFER_COUNTERS: TransferCounters = TransferCounters {
    role: Role::Prefill,
    counter: Counter {
        name: "sglang:num_requests",
        label: None,
        others: &[CAPACITY, TRANSFERS, MEBIBYTES, MILLIS, FAILURES],
        short_page: "/metrics",
    },
    read: |page| {
        page.sum(CAPACITY)?;
        let transfers = TransferCounts {
            ok: total(page, TRANSFERS) as u64,
            failed: total(page, FAILURES) as u64,
            bytes: (total(page, MEBIBYTES) * f64::from(1 << 20)).round() as u64,
            seconds: total(page, MILLIS) / 1e3,
        };
        let requests = total(page, "sglang:num_requests_total") as u64;
        Some(EngineCounts { transfers: Some(transfers), received_tokens: None, requests })
    },
};

/// A decode of SGLang cannot compute a prompt, so what two legs cannot serve is refused.
fn plan(request: &ClientRequest) -> Result<Plan, ApiError> {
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
        _ => Ok(Samples::of(request)?.map_or(Plan::HandOff, Plan::Split)),
    }
}

/// Prefill stops after one token by itself, once decode has joined its room.
pub(super) struct Sglang;

impl Dialect for Sglang {
    fn capabilities(&self) -> &'static Capabilities {
        &const {
            Capabilities {
                runs_legs_together: true,
                transfer_counters: Some(&TRANSFER_COUNTERS),
                has_collector: true,
                ..Capabilities::plain("sglang", &SGLANG)
            }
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

    fn handoff(&self, _: &ClientRequest, planned: Option<Object>, _: &Object) -> Option<Object> {
        planned
    }

    fn release(&self, orphan: &Orphan<'_>) -> Option<Release> {
        Some(Release::Abort("/abort_request", orphan.abort?.clone()))
    }

    fn taps(&self, handoff: &Object, collector: Option<&Address>) -> Option<Taps> {
        Taps::at_collector(collector?, handoff.get("bootstrap_room")?)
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

#[cfg(test)]
mod tests {
    use kvgate_scheduler::EngineLoad;

    use super::*;

    #[test]
    fn a_decodes_own_queues_count() {
        let page = br#"
sglang:num_running_reqs{dp_rank="0"} 4
sglang:num_queue_reqs{dp_rank="0"} 1
sglang:num_decode_prealloc_queue_reqs{dp_rank="0",tp_rank="0"} 500
sglang:num_decode_prealloc_queue_reqs{dp_rank="0",tp_rank="1"} 500
sglang:num_decode_transfer_queue_reqs{dp_rank="0"} 3
"#;
        let load = EngineLoad { running: 7, waiting: 501, kv_usage: 0.0, ranks: 1 };
        assert_eq!(read_metrics(page).load, Some(load));
    }

    #[test]
    fn each_data_parallel_rank_counts_once() {
        let page = br#"
sglang:num_queue_reqs{dp_rank="0",tp_rank="0",pp_rank="0",priority="3"} 1
sglang:num_queue_reqs{dp_rank="0",tp_rank="0",pp_rank="0",priority=""} 5
sglang:num_queue_reqs{dp_rank="0",tp_rank="1",pp_rank="0",priority=""} 5
sglang:num_queue_reqs{dp_rank="1",tp_rank="0",pp_rank="0",priority=""} 2
sglang:token_usage{dp_rank="0"} 0.9
sglang:token_usage{dp_rank="1"} 0.5
sglang:max_total_num_tokens{dp_rank="0"} 1000
sglang:max_total_num_tokens{dp_rank="1"} 1000
"#;
        let sizes = [true, false].map(|picks_ranks| read_metrics(page).cache_tokens(picks_ranks));
        assert_eq!(sizes, [Some(1000), Some(2000)]);
        assert_eq!(
            read_metrics(page).load,
            Some(EngineLoad { running: 0, waiting: 7, kv_usage: 0.5, ranks: 2 })
        );
        assert_eq!(read_metrics(b"vllm:num_requests_waiting 1\n").load, None);
    }
}
