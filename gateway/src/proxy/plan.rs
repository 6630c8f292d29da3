//! How to serve a request, given the kinds of worker that its model has.

use kvgate_protocol::{ApiError, ClientRequest};
use kvgate_scheduler::WorkerKinds;

use crate::engines::{Dialect, NixlPull, Plan, Sglang};

/// All of vLLM's dialects plan alike. [`Plan::InTurn`] and [`Plan::Together`] both mean that a
/// prefill is wanted: the dialect of the workers that are then chosen decides how the legs run.
pub(super) fn plan(
    request: &ClientRequest,
    kinds: WorkerKinds,
    usual: &dyn Dialect,
) -> Result<Plan, ApiError> {
    let WorkerKinds { regular, decode: vllm, decode_needing_prefill: sglang, .. } = kinds;
    match (vllm, sglang) {
        (false, false) if regular => Ok(Plan::DecodeAlone),
        (false, false) => usual.plan(request),
        (true, false) => NixlPull.plan(request),
        (false, true) if !regular => Sglang.plan(request),
        (_, true) => match Sglang.plan(request) {
            Ok(Plan::Together) if vllm => NixlPull.plan(request),
            Ok(Plan::Together) => Ok(Plan::Together),
            // Another worker can serve what SGLang's pairs cannot.
            _ => Ok(Plan::DecodeAlone),
        },
    }
}
