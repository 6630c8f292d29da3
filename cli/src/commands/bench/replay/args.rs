//! The flags of `kvgate bench replay`.

use std::{path::PathBuf, time::Duration};

use kvgate_benches::replay::{Model, TraceOptions, live};
use kvgate_scheduler::PolicyKind;

use crate::flags;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// JSON lines in Mooncake's format, or Azure's or BurstGPT's CSV
    #[arg(long, value_name = "FILE")]
    pub(super) trace: PathBuf,

    #[command(flatten)]
    pub(super) reading: TraceOptions,

    /// Send a session's next turn only after the previous turn's answer and the recorded pause
    #[arg(long)]
    pub(super) closed_loop: bool,

    /// Requests arrive this many times as fast as in the trace. Give several to compare
    #[arg(long, default_value = "1", value_name = "FACTOR", value_delimiter = ',', value_parser = flags::number(0.01, 1e4))]
    pub(super) load: Vec<f64>,

    /// The target for the time to the first token. Goodput is the share of requests that meet both targets
    #[arg(long, value_name = "TIME", value_parser = flags::time)]
    pub(super) ttft_slo: Option<Duration>,

    /// The target for a request's mean time per token after the first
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
    #[arg(long, default_value = "cache_aware", value_name = "POLICY", value_parser = flags::policies(), hide_possible_values = true, conflicts_with = "url")]
    pub(super) decode_policy: PolicyKind,

    /// How many prefill workers, or several counts to compare [default: 8, or 0 if only regular workers are given]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = workers())]
    pub(super) prefill_workers: Vec<u16>,

    /// How many decode workers: one count, or one for each count of prefill workers [default: 8, or 0 if only regular workers are given]
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = workers())]
    pub(super) decode_workers: Vec<u16>,

    /// How many regular workers, which serve whole requests, or several counts to compare
    #[arg(long, value_name = "N", value_delimiter = ',', value_parser = workers(), conflicts_with = "url")]
    pub(super) regular_workers: Vec<u16>,

    /// Play every combination of the counts of workers
    #[arg(long, conflicts_with = "url")]
    pub(super) grid: bool,

    /// How many gateways there are. They share nothing, and each request goes to a random one
    #[arg(long, default_value = "1", value_name = "N", value_parser = clap::value_parser!(u8).range(1..), conflicts_with = "url")]
    pub(super) replicas: u8,

    /// How often each gateway reads the workers' loads; 0 is never
    #[arg(long, default_value = "1s", value_name = "TIME", value_parser = flags::time_or_zero, conflicts_with = "url")]
    pub(super) engine_load_interval: Duration,

    /// The most memory that each gateway spends on remembering prompts
    #[arg(long, default_value = "64MiB", value_name = "SIZE", value_parser = flags::size, conflicts_with = "url")]
    pub(super) prefix_index_size: usize,

    /// The most requests that each gateway gives one decode worker at once
    #[arg(long, default_value = "4096", value_name = "N", value_parser = flags::count, conflicts_with = "url")]
    pub(super) decode_slots: usize,

    /// The most requests that wait in each gateway's queue [default: no limit]
    #[arg(long, value_name = "N", value_parser = flags::count_or_zero, conflicts_with = "url")]
    pub(super) queue_size: Option<usize>,

    /// How long a request may wait in the queue [default: no limit]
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
    pub(super) workers: Model,

    #[command(flatten)]
    pub(super) live: live::Config,
}

fn workers() -> impl clap::builder::TypedValueParser<Value = u16> {
    clap::value_parser!(u16).range(..=8192)
}
