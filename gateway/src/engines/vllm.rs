//! What the dialects that speak through `kv_transfer_params` have in common.

use bytes::Bytes;
use kvgate_protocol::{
    ApiError, ClientRequest, Pieces, Route,
    json::{Edit, Object},
};

use super::Plan;

pub(super) const PARAMS: &str = "kv_transfer_params";

/// One of vLLM's counters.
pub struct Counter {
    /// Without `_total`, which has its value, and `_created`, which tells one start from another.
    pub name: &'static str,
    /// The label and the value of the series that count, if not all do.
    pub label: Option<(&'static str, &'static str)>,
    /// The metrics that are read with it.
    pub others: &'static [&'static str],
    /// A page with only those. vLLM takes far longer to write all of `/metrics`.
    pub short_page: &'static str,
}

/// Counts the requests that the engine has aborted by itself, but not those whose client left.
pub const ABORTED_REQUESTS: Counter = Counter {
    name: "vllm:request_success",
    label: Some(("finished_reason", "abort")),
    others: &[],
    short_page: "/metrics/?name[]=vllm:request_success_total&name[]=vllm:request_success_created",
};

/// The tools that vLLM runs itself (`entrypoints/openai/responses/serving.py`). `mcp` can name any
/// of the others.
const BUILT_IN_TOOLS: [&str; 4] = ["web_search_preview", "code_interpreter", "container", "mcp"];

pub(super) fn plan(request: &ClientRequest) -> Plan {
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
    if is_one_sequence && suits_route && !scores_prompt { Plan::InTurn } else { Plan::DecodeAlone }
}

/// Stored responses live on one worker, and after a built-in tool the engine generates again with
/// the same hand-off, whose blocks are gone by then.
fn is_one_turn(request: &ClientRequest) -> bool {
    #[derive(serde::Deserialize)]
    struct Tool {
        r#type: String,
    }
    let client_runs_tools = request.body.get("tools").is_none_or(|tools| {
        serde_json::from_slice::<Vec<Tool>>(tools)
            .is_ok_and(|tools| tools.iter().all(|tool| !BUILT_IN_TOOLS.contains(&&*tool.r#type)))
    });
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
        Some(own) => Object::parse(params)?.merge(&own).into_bytes(),
        None => params,
    })
}

/// The members of a hand-off, changed so that they do not replace the request's own parameters.
pub fn handoff_for(request: &ClientRequest, members: Object) -> Result<Object, ApiError> {
    let Some(params) = members.get(PARAMS).filter(|_| request.body.has(PARAMS)) else {
        return Ok(members);
    };
    let params = with_own_params(request, members.bytes().slice_ref(params))?;
    Ok(Object::parse(members.splice(&[Edit::Set(PARAMS, params)]).into_bytes())?)
}

/// The request for one token, with further `edits`. It is not streamed: on prefill, a stream would
/// hold the blocks and name them nowhere.
pub fn capped(request: &ClientRequest, mut edits: Vec<Edit<'_>>) -> Result<Pieces, ApiError> {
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
                Some(sampling) => Edit::Set("sampling_params", sampling.splice(&caps).into_bytes()),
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

/// Prefill's `kv_transfer_params`, unread and unchanged.
pub(super) fn relayed_params(prefill_reply: &Object) -> Option<Object> {
    prefill_reply.only(PARAMS)
}

/// The least that makes a decode fetch, and so free, a hand-off's blocks: one token in, one out.
/// It goes to `/v1/completions`. `model` is a JSON string.
pub fn tiny_request(model: Option<&[u8]>) -> Result<Object, ApiError> {
    let model = model.map(|model| [br#","model":"#, model].concat()).unwrap_or_default();
    Ok(Object::parse([br#"{"prompt":[1],"max_tokens":1"#, &model[..], b"}"].concat().into())?)
}
