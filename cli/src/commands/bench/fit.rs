//! `kvgate bench fit`.

use std::time::Duration;

use kvgate_benches::replay::fit;
use kvgate_http::Origin;
use serde_json::json;

use crate::{flags, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// An idle worker that serves whole requests, without /v1
    #[arg(long)]
    url: Origin,

    /// The model [default: the first that the worker lists]
    #[arg(long)]
    model: Option<String>,

    /// A bearer token for the worker
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,

    /// The longest prompt to send. Make it as long as your traffic's long prompts
    #[arg(long, default_value_t = 8192, value_name = "N", value_parser = clap::value_parser!(u64).range(16..=1 << 22))]
    prompt_tokens: u64,

    /// How long one request may take
    #[arg(long, default_value = "600s", value_name = "TIME", value_parser = flags::time)]
    timeout: Duration,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    let key = flags::key("--api-key", args.api_key.as_deref())?;
    let fit = fit(&args.url, args.model.as_deref(), key.as_ref(), args.prompt_tokens, args.timeout)
        .await?;
    let micros = |time: Duration| format!("{}us", time.as_micros());
    let figures = [
        ("prefill-rate", Some(format!("{:.0}", fit.prefill_tokens_per_s.max(1.0)))),
        ("prefill-overhead", Some(micros(fit.prefill_overhead))),
        ("attention-tokens", fit.attention_tokens.map(|tokens| tokens.to_string())),
        ("step-time", Some(micros(fit.step))),
        ("step-time-per-million", Some(micros(fit.step_per_million_tokens))),
    ];
    let flags = Vec::from_iter(
        figures.into_iter().filter_map(|(name, value)| Some(format!("--{name} {}", value?))),
    )
    .join(" ");
    output::line(if args.json { json!({"version": 1, "flags": flags}).to_string() } else { flags });
    Ok(())
}
