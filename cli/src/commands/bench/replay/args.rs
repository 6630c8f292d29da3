//! The flags of `kvgate bench replay`.

use std::{path::PathBuf, time::Duration};

use kvgate_http::Origin;
use kvgate_scheduler::PolicyKind;

use crate::flags;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// JSON lines in Mooncake's format: timestamp, input_length, output_length and hash_ids
    #[arg(long, value_name = "FILE")]
    pub(super) trace: PathBuf,

    /// Play only the first so many requests
    #[arg(long, value_name = "N", value_parser = flags::count)]
    pub(super) requests: Option<usize>,

    /// Requests arrive this many times as fast as in the trace. Give several to compare
    #[arg(long, default_value = "1", value_name = "FACTOR", value_delimiter = ',', value_parser = flags::number(0.01, 1e4))]
    pub(super) load: Vec<f64>,

    /// The target for the time to the first token. Goodput is the share of requests that meet both targets
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    pub(super) ttft_slo: Option<Duration>,

    /// The target for a request's mean time for each later token
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    pub(super) tpot_slo: Option<Duration>,

    /// Find the highest load at which goodput is 90%
    #[arg(long, conflicts_with = "url")]
    pub(super) capacity: bool,

    /// Find the fewest workers with which goodput is 90%: as prefill and decode, and as regular workers
    #[arg(long, conflicts_with_all = ["url", "prefill_workers", "decode_workers", "regular_workers"])]
    pub(super) smallest: bool,

    /// Give the targets to the gateways too, as `serve --ttft-slo --tpot-slo` does
    #[arg(long, conflicts_with = "url")]
    pub(super) route_by_slo: bool,

    /// The policy for prefill and regular workers, or several to compare
    #[arg(long, default_value = "cache_aware", value_delimiter = ',', value_parser = flags::policies(), conflicts_with = "url")]
    pub(super) policy: Vec<PolicyKind>,

    /// The policy for decode workers
    #[arg(long, default_value = "least_load", value_name = "POLICY", value_parser = flags::policies(), hide_possible_values = true, conflicts_with = "url")]
    pub(super) decode_policy: PolicyKind,

    /// How many, or several counts to compare [default: 8, or 0 if only regular workers are given]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = workers())]
    pub(super) prefill_workers: Vec<u16>,

    /// How many: one count, or one for each of prefill's [default: 8, or 0 if only regular workers are given]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = workers())]
    pub(super) decode_workers: Vec<u16>,

    /// The same for workers that serve whole requests
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = workers(), conflicts_with = "url")]
    pub(super) regular_workers: Vec<u16>,

    /// Play every combination of those counts
    #[arg(long, conflicts_with = "url")]
    pub(super) grid: bool,

    /// Gateways that share nothing, of which each request takes one by chance
    #[arg(long, default_value = "1", value_name = "N", value_parser = clap::value_parser!(u8).range(1..), conflicts_with = "url")]
    pub(super) replicas: u8,

    /// How often each reads the workers' loads; 0 is never
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = flags::time_or_zero, conflicts_with = "url")]
    pub(super) engine_load_interval: Duration,

    /// The most memory that each spends on remembering prompts
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = flags::size, conflicts_with = "url")]
    pub(super) prefix_index_size: usize,

    /// The most requests that each gives one decode worker at once
    #[arg(long, default_value = "4096", value_name = "N", value_parser = flags::count, conflicts_with = "url")]
    pub(super) decode_slots: usize,

    /// The most requests that wait in each one's queue [default: no limit]
    #[arg(long, value_name = "N", value_parser = flags::count_or_zero, conflicts_with = "url")]
    pub(super) queue_size: Option<usize>,

    /// How long a request may wait there [default: no limit]
    #[arg(long, value_name = "TIME", value_parser = flags::time, conflicts_with = "url")]
    pub(super) queue_timeout_secs: Option<Duration>,

    /// The same seed gives the same figures
    #[arg(long, default_value_t = 1, value_name = "N", conflicts_with = "url")]
    pub(super) seed: u64,

    /// Also draw the runs, as SVG
    #[arg(long, value_name = "FILE")]
    pub(super) plot: Option<PathBuf>,

    /// Print one JSON object: the run, or several as "runs"
    #[arg(long)]
    pub(super) json: bool,

    #[command(flatten)]
    pub(super) workers: ModelFlags,

    #[command(flatten)]
    pub(super) live: LiveFlags,
}

#[derive(clap::Args)]
#[command(next_help_heading = "The modelled workers")]
pub(super) struct ModelFlags {
    /// The uncached tokens that a prefill worker computes in a second
    #[arg(long, default_value = "10000", value_name = "N", value_parser = flags::count)]
    pub(super) prefill_rate: usize,

    /// What a prompt takes besides that, however short it is
    #[arg(long, default_value = "0s", value_name = "TIME", value_parser = flags::time_or_zero)]
    pub(super) prefill_overhead: Duration,

    /// The context at which attention makes a prompt's token cost twice as much [default: never]
    #[arg(long, value_name = "N", value_parser = flags::count)]
    pub(super) attention_tokens: Option<usize>,

    /// The most prompt tokens in one step of a worker that also generates [default: a whole prompt]
    #[arg(long, value_name = "N", value_parser = flags::count, conflicts_with = "url")]
    pub(super) chunk_tokens: Option<usize>,

    /// The tokens in a prefill or regular worker's prefix cache [default: no limit]
    #[arg(long, value_name = "N")]
    pub(super) cache_tokens: Option<u64>,

    /// The tokens in a decode worker's prefix cache
    #[arg(long, default_value_t = 0, value_name = "N", conflicts_with = "url")]
    pub(super) decode_cache_tokens: u64,

    /// The most KV tokens that the running requests of a decode or regular worker hold [default: no limit]
    #[arg(long, value_name = "N", value_parser = flags::count, conflicts_with = "url")]
    pub(super) kv_tokens: Option<usize>,

    /// The tokens whose KV goes to decode in a second
    #[arg(long, default_value = "100000", value_name = "N", value_parser = flags::count)]
    pub(super) transfer_rate: usize,

    /// One step of decode, with no KV
    #[arg(long, default_value = "10ms", value_name = "TIME", value_parser = flags::time)]
    pub(super) step_time: Duration,

    /// What each million prompt tokens in the batch add to a step
    #[arg(long, default_value = "50ms", value_name = "TIME", value_parser = flags::time_or_zero)]
    pub(super) step_time_per_million: Duration,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Live")]
pub(super) struct LiveFlags {
    /// Play in real time against this gateway, without /v1. With several, each request takes one by chance
    #[arg(long, value_delimiter = ',')]
    pub(super) url: Vec<Origin>,

    /// The model [default: the first that the gateway lists]
    #[arg(long, requires = "url")]
    pub(super) model: Option<String>,

    /// A bearer token for the gateway
    #[arg(long, requires = "url", value_name = "KEY")]
    pub(super) api_key: Option<String>,

    /// How long one request may take
    #[arg(long, requires = "url", default_value = "600s", value_name = "TIME", value_parser = flags::time)]
    pub(super) timeout: Duration,

    /// Run the modelled workers for it, on loopback from this port on: prefill's, and then decode's
    #[arg(long, requires = "url", value_name = "PORT", value_parser = clap::value_parser!(u16).range(1..))]
    pub(super) workers_from_port: Option<u16>,

    /// Run them and the trace this many times faster. Times are reported as if it were 1
    #[arg(long, requires = "workers_from_port", default_value = "1", value_name = "FACTOR", value_parser = flags::number(0.01, 1e4))]
    pub(super) speed: f64,
}

fn workers() -> impl clap::builder::TypedValueParser<Value = u16> {
    clap::value_parser!(u16).range(..=8192)
}
