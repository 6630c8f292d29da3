//! vLLM, and what the dialects that speak through its `kv_transfer_params` have in common.

use std::collections::BTreeSet;

use bytes::Bytes;
use kvgate_protocol::{
    ApiError, ClientRequest, Pieces, Route,
    json::{self, Edit, Object},
    prometheus::{Sample, Scrape},
};
use kvgate_scheduler::{EngineProgress, Role};

use super::{
    build::field,
    dialect::Release,
    engine::{AdminCall, BuildPage, Counter, Engine, Page, Plan},
    load::{EngineMetrics, LoadGauges, progress_from},
    transfer_counts::{EngineCounts, TransferCounters, TransferCounts, total},
};

pub(super) const PARAMS: &str = "kv_transfer_params";
pub(super) const COMPLETIONS: &str = "/v1/completions";
pub(super) const WAITING: &str = "vllm:num_requests_waiting";
const RUNNING: &str = "vllm:num_requests_running";
const KV_USAGE: &str = "vllm:kv_cache_usage_perc";
const CACHE_CONFIG: &str = "vllm:cache_config_info";
/// The built-in engine gives the size of its cache here.
const POOL_TOKENS: &str = "kvgate_engine_pool_tokens";

const LOAD_GAUGES: LoadGauges = LoadGauges {
    running: &[RUNNING],
    waiting: &[WAITING],
    kv_usage: KV_USAGE,
    rank_label: "engine",
    is_counted: |_| true,
};

/// The built-in engine presents itself as vLLM too.
pub(super) static VLLM: Engine = Engine {
    owner: "vllm",
    plan: |request| Ok(plan(request)),
    health_paths: &["/health"],
    build_pages: &[
        BuildPage {
            paths: &["/version"],
            is_missing: |_| false,
            read: |page, models, build| {
                build.version = field(page, "version");
                let base = models.iter().find(|model| model.parent.is_none());
                build.model_path = base.and_then(|model| model.root.clone());
            },
        },
        // Only its development mode has this. Otherwise it would log a 404 at every check.
        BuildPage {
            paths: &["/weight_info"],
            is_missing: |build| build.weight_version.as_deref() == Some(""),
            read: |page, _, build| build.weight_version = field(page, "weight_version"),
        },
    ],
    ranks: (Page::Metrics, |page| {
        let scrape = Scrape::of(page, &[RUNNING]);
        let labels = scrape.samples(RUNNING).map(|sample| sample.label("engine"));
        let ranks = BTreeSet::from_iter(labels.map(|label| label?.parse::<u32>().ok()));
        let first = ranks.first().copied().flatten().unwrap_or(0);
        first..first.saturating_add(ranks.len() as u32)
    }),
    read_metrics,
    admin_path: |call| match call {
        AdminCall::ResetCache => "/reset_prefix_cache",
        AdminCall::LoadAdapter => "/v1/load_lora_adapter",
        AdminCall::UnloadAdapter => "/v1/unload_lora_adapter",
        AdminCall::StartProfile => "/start_profile",
        AdminCall::StopProfile => "/stop_profile",
    },
    adapter_alias: |_, _| None,
    ignores_model_name: false,
    // `CohereEmbedRequest` has no `cache_salt`. The other pooling requests have one.
    ignores_salt: |path| path == "/v2/embed",
    token_id_routes: &[Route::Completions, Route::Chat],
    // vLLM counts the requests that it has aborted by itself, but not those whose client left.
    hidden_aborts: Some(&Counter {
        name: "vllm:request_success",
        label: Some(("finished_reason", "abort")),
        others: &[],
        short_page: "/metrics/?name[]=vllm:request_success_total&name[]=vllm:request_success_created",
    }),
    // vLLM stops its core, closes its port, and then waits for open requests that nothing will
    // finish.
    hangs_when_closed: true,
};

fn read_metrics(page: &[u8]) -> EngineMetrics {
    let [finished, gaps] = ["vllm:request_success_total", "vllm:inter_token_latency_seconds"];
    let page = LOAD_GAUGES.parse(page, &[finished, gaps, CACHE_CONFIG, POOL_TOKENS]);
    let config = page.samples(CACHE_CONFIG).next();
    let gpu_tokens = config.and_then(|it| rank_gpu_tokens(it, page.samples(KV_USAGE).count()));
    let in_use = page.sum(KV_USAGE).zip(gpu_tokens).map(|(usage, tokens)| usage * tokens as f64);
    let kv_tokens = in_use.filter(|tokens| tokens.is_finite()).map(|tokens| tokens as u64);
    let rank_cache_tokens = match config.map(|config| config.label("kv_offloading_size")) {
        None => page.sum(POOL_TOKENS).map(|tokens| tokens as u64),
        Some(None | Some("None")) => gpu_tokens,
        // A cache that is offloaded holds an unknown amount more than the GPU does.
        Some(Some(_)) => None,
    };
    EngineMetrics {
        load: LOAD_GAUGES.read(&page),
        rank_cache_tokens,
        progress: EngineProgress { kv_tokens, ..progress_from(&page, finished, gaps) },
    }
}

/// The tokens of KV that fit on the GPUs of one data-parallel rank. `kv_cache_size_tokens` is just
/// that. Older versions have only `num_gpu_blocks`, which is the sum over all ranks.
fn rank_gpu_tokens(config: &Sample, ranks: usize) -> Option<u64> {
    let number = |label| config.label(label)?.parse::<u64>().ok();
    number("kv_cache_size_tokens").or_else(|| {
        Some(number("num_gpu_blocks")?.checked_mul(number("block_size")?)? / ranks.max(1) as u64)
    })
}

const PROMPT_TOKENS: &str = "vllm:prompt_tokens_by_source_total";
const FIRST_TOKENS: &str = "vllm:time_to_first_token_seconds_count";
const NIXL_TRANSFERS: &str = "vllm:nixl_bytes_transferred_count";
const NIXL_BYTES: &str = "vllm:nixl_bytes_transferred_sum";
const NIXL_SECONDS: &str = "vllm:nixl_xfer_time_seconds_sum";
/// This count includes failed handshakes and notifications.
const NIXL_FAILURES: &str = "vllm:nixl_num_failed_transfers_total";

/// Mooncake writes its figures only to the log, so with it there is only decode's count of tokens.
pub(super) const COUNTED_BY_DECODE: TransferCounters = TransferCounters {
    role: Role::Decode,
    counter: Counter {
        name: "vllm:prompt_tokens_by_source",
        label: None,
        others: &[FIRST_TOKENS, NIXL_TRANSFERS, NIXL_BYTES, NIXL_SECONDS, NIXL_FAILURES],
        short_page: "/metrics/?name[]=vllm:prompt_tokens_by_source_total\
            &name[]=vllm:time_to_first_token_seconds_count\
            &name[]=vllm:nixl_bytes_transferred_count&name[]=vllm:nixl_bytes_transferred_sum\
            &name[]=vllm:nixl_xfer_time_seconds_sum&name[]=vllm:nixl_num_failed_transfers_total",
    },
    read: engine_counts,
};

pub(super) const COUNTED_BY_PREFILL: TransferCounters = TransferCounters {
    role: Role::Prefill,
    read: |page| Some(EngineCounts { received_tokens: None, ..engine_counts(page)? }),
    ..COUNTED_BY_DECODE
};

fn engine_counts(page: &Scrape) -> Option<EngineCounts> {
    let transfers = page.sum(NIXL_TRANSFERS).map(|count| TransferCounts {
        ok: count as u64,
        failed: total(page, NIXL_FAILURES) as u64,
        bytes: total(page, NIXL_BYTES) as u64,
        seconds: total(page, NIXL_SECONDS),
    });
    let sources = page.samples(PROMPT_TOKENS);
    let received = sources.filter(|sample| sample.label("source") == Some("external_kv_transfer"));
    let received_tokens = received.map(|sample| sample.value as u64).reduce(u64::saturating_add);
    Some(EngineCounts { transfers, received_tokens, requests: page.sum(FIRST_TOKENS)? as u64 })
}

/// The tools that vLLM runs itself (`entrypoints/openai/responses/serving.py`). `mcp` can name any
/// of the others.
const BUILT_IN_TOOLS: [&str; 4] = ["web_search_preview", "code_interpreter", "container", "mcp"];

fn plan(request: &ClientRequest) -> Plan {
    if !request.route.generates() {
        return Plan::DecodeAlone;
    }
    let body = &request.body;
    let sampling = body.child("sampling_params").ok().flatten();
    // These need the prompt's logits, which do not come with its KV.
    let scores_prompt = body.get("prompt_logprobs").is_some()
        || sampling.is_some_and(|sampling| sampling.get("prompt_logprobs").is_some())
        || request.echoes_logprobs();
    let is_one_sequence =
        !request.may_fork() && !request.is_batch() && body.get("prompt_embeds").is_none();
    let suits_route = match request.route {
        Route::Responses => is_one_turn(request) && !is_stored_under_own_id(request),
        Route::SglangGenerate => false,
        _ => true,
    };
    if is_one_sequence && suits_route && !scores_prompt { Plan::HandOff } else { Plan::DecodeAlone }
}

/// Stored responses live on one worker, and after a built-in tool the engine generates again with
/// the same hand-off, whose blocks are gone by then.
fn is_one_turn(request: &ClientRequest) -> bool {
    let is_clients = |tool| {
        let kind = json::get(tool, &["type"]).and_then(json::string);
        kind.is_some_and(|kind| !BUILT_IN_TOOLS.contains(&&*kind))
    };
    let client_runs_tools =
        request.body.get("tools").into_iter().flat_map(json::each).all(is_clients);
    client_runs_tools
        && !request.may_be_true("background")
        && request.body.get("previous_response_id").is_none()
}

/// Decode stores even an answer that the gateway drops, and a client that chose its id could fetch it.
fn is_stored_under_own_id(request: &ClientRequest) -> bool {
    request.body.get("request_id").is_some() && request.body.get("store") != Some(b"false")
}

pub(super) fn prefill_body(request: &ClientRequest, params: Bytes) -> Result<Pieces, ApiError> {
    capped(request, vec![Edit::Set(PARAMS, with_own_params(request, params)?)])
}

/// A chat that continues a stream has its token ids among these parameters, and both legs need them.
fn with_own_params(request: &ClientRequest, params: Bytes) -> Result<Bytes, ApiError> {
    Ok(match request.body.child(PARAMS)? {
        Some(own) => Object::parse(params)?.splice(&own.as_edits()).into_bytes(),
        None => params,
    })
}

/// The members of a hand-off, changed so that they do not replace the request's own parameters.
pub(super) fn handoff_for(request: &ClientRequest, members: Object) -> Option<Object> {
    let Some(params) = members.get(PARAMS).filter(|_| request.body.has(PARAMS)) else {
        return Some(members);
    };
    let params = with_own_params(request, Bytes::copy_from_slice(params)).ok()?;
    Some(members.edited(&[Edit::Set(PARAMS, params)]))
}

/// The request for one token, with further `edits`. It is not streamed: on prefill, a stream would
/// hold the blocks and name them nowhere.
pub(super) fn capped(
    request: &ClientRequest,
    mut edits: Vec<Edit<'_>>,
) -> Result<Pieces, ApiError> {
    let body = &request.body;
    edits.extend([
        Edit::set("stream", "false"),
        Edit::Remove("stream_options"),
        Edit::Remove("min_tokens"),
    ]);
    match request.route {
        Route::Responses => {
            edits.extend([Edit::set("max_output_tokens", "1"), Edit::set("store", "false")])
        }
        Route::VllmGenerate => {
            let caps = [Edit::set("max_tokens", "1"), Edit::Remove("min_tokens")];
            edits.push(match body.child("sampling_params")? {
                Some(sampling) => Edit::Send("sampling_params", sampling.splice(&caps)),
                None => Edit::set("sampling_params", r#"{"max_tokens":1}"#),
            });
        }
        _ => edits.push(Edit::set("max_tokens", "1")),
    }
    if body.has("max_completion_tokens") {
        edits.push(Edit::set("max_completion_tokens", "1"));
    }
    Ok(body.splice(&edits))
}

/// A hand-off of prefill's `kv_transfer_params`, unread.
pub(super) fn relayed_params(request: &ClientRequest, prefill_reply: &Object) -> Option<Object> {
    handoff_for(request, prefill_reply.only(PARAMS)?)
}

/// The body for [`COMPLETIONS`] with one token in and one out, for the model of `request`.
pub(super) fn tiny_request(request: &ClientRequest) -> Option<Object> {
    let model = request.body.get("model").map(|model| [br#","model":"#, model].concat());
    let model = model.unwrap_or_default();
    Object::parse([br#"{"prompt":[1],"max_tokens":1"#, &model[..], b"}"].concat().into()).ok()
}

/// Stock vLLM has no call that frees a hand-off. This is the least that makes a decode fetch it.
pub(super) fn tiny_fetch(request: &ClientRequest, may_repeat: bool) -> Option<Release> {
    Some(Release::Fetch { path: Some(COMPLETIONS), body: tiny_request(request)?, may_repeat })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_real_decodes_counters_are_read_and_its_short_page_has_them_all() {
        let page = include_bytes!("../../../benches/captures/prefill_killed/decode_metrics.txt");
        let names = Vec::from_iter(COUNTED_BY_DECODE.counter.short_page.split("name[]=").skip(1));
        let names = Vec::from_iter(names.iter().map(|name| name.trim_end_matches('&')));
        let transfers =
            TransferCounts { ok: 24, failed: 4, bytes: 171_048_960, seconds: 1.535_511 };
        let counts =
            EngineCounts { transfers: Some(transfers), received_tokens: Some(1570), requests: 33 };
        assert_eq!(engine_counts(&Scrape::of(page, &names)), Some(counts));
        assert_eq!(engine_counts(&Scrape::default()), None);
    }

    #[test]
    fn the_kv_in_use_is_added_up_over_ranks() {
        let page = br#"vllm:cache_config_info{block_size="10",num_gpu_blocks="200"} 1
vllm:kv_cache_usage_perc{engine="0"} 0.5
vllm:kv_cache_usage_perc{engine="1"} 0.25
vllm:request_success_total{finished_reason="stop"} 2
vllm:request_success_total{finished_reason="length"} 3
vllm:inter_token_latency_seconds_sum 1.5
vllm:inter_token_latency_seconds_count 30
"#;
        let all = EngineProgress {
            kv_tokens: Some(750),
            finished: Some(5),
            token_gaps: Some((1.5, 30.0)),
        };
        assert_eq!(read_metrics(page).progress, all);
        assert_eq!(read_metrics(b""), EngineMetrics::default());
    }

    #[test]
    fn a_worker_has_the_caches_of_all_its_ranks_unless_a_rank_is_picked() {
        // A hybrid model's blocks do not add up to its capacity, which vLLM then states.
        for (stated, of_rank) in [("None", 1000), ("800", 800)] {
            let rank = |rank| {
                format!(
                    r#"vllm:cache_config_info{{engine="{rank}",block_size="10",num_gpu_blocks="200",kv_cache_size_tokens="{stated}"}} 1
vllm:kv_cache_usage_perc{{engine="{rank}"}} 0.25
vllm:num_requests_waiting{{engine="{rank}"}} 0
"#
                )
            };
            let metrics = read_metrics([rank(0), rank(1)].concat().as_bytes());
            assert_eq!(metrics.cache_tokens(true), Some(of_rank));
            assert_eq!(metrics.cache_tokens(false), Some(2 * of_rank));
            assert_eq!(metrics.progress.kv_tokens, Some(of_rank / 2));
        }
    }

    #[test]
    fn the_size_of_the_cache_is_read() {
        let cache_tokens = |page: &[u8]| read_metrics(page).cache_tokens(false);
        let of = |labels: &str| {
            let page = format!("vllm:cache_config_info{{block_size=\"128\",{labels}}} 1.0\n");
            cache_tokens(page.as_bytes())
        };
        assert_eq!(of(r#"kv_offloading_size="None",num_gpu_blocks="91""#), Some(11_648));
        assert_eq!(of(r#"kv_cache_size_tokens="20000",num_gpu_blocks="91""#), Some(20_000));
        assert_eq!(of(r#"kv_offloading_size="8.0",num_gpu_blocks="91""#), None);
        assert_eq!(of(r#"num_gpu_blocks="None""#), None);
        assert_eq!(cache_tokens(b"kvgate_engine_pool_tokens 65536\n"), Some(65_536));
    }
}
