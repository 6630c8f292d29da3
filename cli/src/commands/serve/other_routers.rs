//! The flags of vllm-router and SMG that kvgate lacks, and what to do instead.

/// The flags of vllm-router 0.1.17 that `serve` lacks, by prefix, each group with its advice.
const LACKING: [(&[&str], &str); 10] = [
    (
        &["--mini-lb", "--enable-igw"],
        "leave it out; one gateway serves any mix of models and workers",
    ),
    (&["--vllm-discovery-address"], "workers do not register themselves; see Discovery in --help"),
    (
        &["--worker-startup-check-"],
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
    (&["--enable-program-", "--program-scheduling-", "--wasm-"], "leave it out"),
];

/// The same for those flags of SMG 1.13.0 that protect something.
const LACKING_OF_SMG: [(&[&str], &str); 6] = [
    (&["--tenant-api-key"], "give each tenant a --client-key KEY name=NAME"),
    (&["--jwt-", "--control-plane-"], "the admin routes take one key; see --admin-key"),
    (&["--tls-cert-path", "--tls-key-path"], "see --tls-cert and --tls-key"),
    (
        &["--client-cert-path", "--client-key-path", "--ca-cert-paths"],
        "see --cluster-cert, --cluster-key and --cluster-ca",
    ),
    (&["--tenant-rate-limit-"], "see --client-rate-limit and --client-token-limit"),
    (&["--mm-allowed-media-domains"], "the engines fetch media, so restrict the domains there"),
];

/// Flags of SMG that kvgate has under another name.
pub(super) const RENAMED: [(&str, &str); 2] =
    [("--tls-cert-path", "--tls-cert"), ("--tls-key-path", "--tls-key")];

/// Whether a gateway without this flag would let in requests that the other router refuses.
pub(super) fn protects(flag: &str) -> bool {
    let of_smg = LACKING_OF_SMG.iter().flat_map(|(starts, _)| *starts);
    of_smg.chain(&["--api-key-validation-", "--wasm-"]).any(|start| flag.starts_with(start))
}

/// The router that has this flag, and what to do instead.
pub(super) fn lacking(flag: &str) -> Option<(&'static str, &'static str)> {
    let routers = [("vllm-router", &LACKING[..]), ("SMG", &LACKING_OF_SMG[..])];
    routers.into_iter().find_map(|(router, flags)| {
        let found =
            flags.iter().find(|(starts, _)| starts.iter().any(|start| flag.starts_with(start)));
        found.map(|&(_, advice)| (router, advice))
    })
}
