//! Tells someone who comes from vllm-router which of their flags kvgate lacks.

use clap::error::{ContextKind, Error, ErrorKind};

/// The flags of vllm-router 0.1.17 that `serve` does not take, or their beginnings.
const LACKING: [(&[&str], &str); 11] = [
    (
        &["--mini-lb", "--enable-igw"],
        "leave it out; one gateway serves any mix of models and workers",
    ),
    (&["--vllm-discovery-address"], "workers do not register themselves; see Discovery in --help"),
    (
        &["--worker-startup-"],
        "leave it out; workers are taken in whenever they come up, and /readiness tells when",
    ),
    (
        &[
            "--cache-threshold",
            "--balance-",
            "--eviction-interval",
            "--max-tree-size",
            "--router-temperature",
            "--kv-penalty-",
            "--kv-aware-",
            "--kv-event-",
            "--pd-kv-events",
        ],
        "the cache-aware policies need no tuning; see Routing in --help",
    ),
    (
        &["--retry-initial-", "--retry-max-backoff", "--retry-backoff-", "--retry-jitter-"],
        "a retry goes to another worker at once; see --retry-max-retries",
    ),
    (
        &[
            "--cb-",
            "--disable-circuit-breaker",
            "--health-failure-",
            "--health-success-",
            "--health-check-endpoint",
        ],
        "checks and breakers have two settings, --health-check-interval-secs and --health-check-timeout-secs",
    ),
    (&["--api-key-validation-"], "clients' keys are checked here; see --client-key"),
    (&["--rate-limit-"], "each client's key has its own rate; see --client-rate-limit"),
    (&["--log-dir"], "the log goes to stderr"),
    (
        &["--request-id-headers"],
        "a request's id is its x-request-id header, and other headers reach the workers unchanged",
    ),
    (&["--enable-program-", "--program-scheduling-", "--wasm-"], "leave it out"),
];

/// Replaces clap's "unexpected argument" if the argument is one of those.
pub(crate) fn explain(error: Error) -> Error {
    if error
        .get(ContextKind::InvalidValue)
        .is_some_and(|value| value.to_string() == "sticky_least_loaded")
    {
        let message = "sticky_least_loaded is a policy of vllm-router that kvgate does not have: consistent_hash also keeps a session on one worker\n";
        return Error::raw(ErrorKind::InvalidValue, message);
    }
    let flag =
        error.get(ContextKind::InvalidArg).filter(|_| error.kind() == ErrorKind::UnknownArgument);
    let Some(flag) = flag.map(ToString::to_string) else { return error };
    match LACKING.iter().find(|(starts, _)| starts.iter().any(|start| flag.starts_with(start))) {
        Some((_, advice)) => Error::raw(
            ErrorKind::UnknownArgument,
            format!("{flag} is a flag of vllm-router that kvgate does not have: {advice}\n"),
        ),
        None => error,
    }
}
