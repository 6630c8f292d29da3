//! `kvgate bench load`.

use std::time::Duration;

use anyhow::ensure;
use kvgate_benches::load;
use kvgate_http::Origin;

use crate::{flags, output};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// How many requests are open at once
    #[arg(long, default_value = "16", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    users: u16,

    /// How many requests are sent in all
    #[arg(long, default_value = "200", value_name = "N", value_parser = flags::count)]
    requests: usize,

    #[command(flatten)]
    request: RequestFlags,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

/// The endpoint, and the content of each request.
#[derive(clap::Args)]
pub(super) struct RequestFlags {
    /// The endpoint, without /v1
    #[arg(long, default_value = "http://127.0.0.1:30000")]
    url: Origin,

    /// The model [default: the first that the endpoint lists]
    #[arg(long)]
    model: Option<String>,

    /// A bearer token for the endpoint
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,

    /// The random words in each prompt
    #[arg(long, default_value = "128", value_name = "N", value_parser = flags::count)]
    prompt_words: usize,

    /// Each request's max_tokens
    #[arg(long, default_value = "64", value_name = "N", value_parser = flags::count)]
    max_tokens: usize,

    /// Ask for whole answers instead of streams
    #[arg(long)]
    no_stream: bool,

    /// How long one request may take
    #[arg(long, default_value = "300s", value_name = "TIME", value_parser = flags::time)]
    timeout: Duration,
}

impl RequestFlags {
    pub(super) fn config(self, users: u16, requests: usize) -> anyhow::Result<load::Config> {
        Ok(load::Config {
            url: self.url,
            model: self.model,
            api_key: flags::key("--api-key", self.api_key.as_deref())?,
            users: users.into(),
            requests: requests as u64,
            prompt_words: self.prompt_words,
            max_tokens: self.max_tokens as u64,
            stream: !self.no_stream,
            timeout: self.timeout,
        })
    }
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    crate::service::raise_descriptor_limit();
    let config = args.request.config(args.users, args.requests)?;
    let bar = output::progress(config.requests, "{pos} of {len} requests");
    let report = load::run(&config, move || bar.inc(1)).await?;
    if args.json {
        output::line(serde_json::to_string(&report)?);
    } else {
        print_load(&report, config.requests);
    }
    ensure!(report.failed.is_empty(), "{} requests failed", config.requests - report.succeeded);
    Ok(())
}

fn print_load(report: &load::Report, requests: u64) {
    let load::Report { succeeded, seconds, requests_per_s, tokens_per_s, .. } = report;
    output::line(format_args!(
        "{succeeded} of {requests} requests succeeded in {seconds:.1} s: \
         {requests_per_s:.1} requests/s, {tokens_per_s:.0} tokens/s"
    ));
    output::line(format_args!("{:<16}{:>10}{:>10}{:>10}{:>10}", "ms", "p50", "p90", "p99", "max"));
    let rows = [
        ("first token", report.ttft_ms),
        ("between tokens", report.inter_token_ms),
        ("whole answer", report.total_ms),
    ];
    for (name, row) in rows {
        if let Some(kvgate_benches::Percentiles { p50, p90, p99, max }) = row {
            output::line(format_args!("{name:<16}{p50:>10.1}{p90:>10.1}{p99:>10.1}{max:>10.1}"));
        }
    }
    for (cause, count) in &report.failed {
        output::line(format_args!("{count} failed: {cause}"));
    }
}
