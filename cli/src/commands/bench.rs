//! `kvgate bench`.

use std::{process::Stdio, time::Duration};

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use kvgate_benches::{load, transfer};
use kvgate_protocol::http::Origin;
use tokio::net::unix::pipe;

use crate::{
    child,
    flags::{self, Transport, Verification},
    output,
};

#[derive(clap::Subcommand)]
pub(crate) enum Command {
    /// Measure how fast one process fetches scattered KV blocks from another
    Transfer(TransferArgs),
    /// Put a bounded load on any OpenAI endpoint, and report percentiles
    Load(LoadArgs),
    /// The lending process of `bench transfer`
    #[command(hide = true)]
    TransferHolder,
}

#[derive(clap::Args)]
pub(crate) struct TransferArgs {
    /// What carries the blocks
    #[arg(long, default_value = "auto")]
    transport: Transport,

    /// The size of a block
    #[arg(long, default_value = "32KiB", value_name = "SIZE", value_parser = flags::size)]
    block_size: usize,

    /// The blocks in one transfer
    #[arg(long, default_value = "2048", value_name = "N", value_parser = flags::count)]
    blocks: usize,

    /// The size of the pool that they are drawn from
    #[arg(long, default_value = "1GiB", value_name = "SIZE", value_parser = flags::size)]
    pool: usize,

    /// What each transfer must pass
    #[arg(long, default_value = "checksum")]
    verify: Verification,

    /// The timed transfers
    #[arg(long, default_value = "15", value_name = "N", value_parser = flags::count)]
    rounds: usize,

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct LoadArgs {
    /// The endpoint, without /v1
    #[arg(long, default_value = "http://127.0.0.1:30000")]
    url: Origin,

    /// The model [default: the first that the endpoint lists]
    #[arg(long)]
    model: Option<String>,

    /// A bearer token for the endpoint
    #[arg(long, value_name = "KEY")]
    api_key: Option<String>,

    /// How many requests are open at once
    #[arg(long, default_value = "16", value_name = "N", value_parser = clap::value_parser!(u16).range(1..))]
    users: u16,

    /// How many requests are sent in all
    #[arg(long, default_value = "200", value_name = "N", value_parser = flags::count)]
    requests: usize,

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

    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub(crate) async fn run(command: Command) -> anyhow::Result<()> {
    match command {
        Command::Transfer(args) => run_transfer(args).await,
        Command::Load(args) => run_load(args).await,
        Command::TransferHolder => {
            let orders = pipe::Receiver::from_owned_fd(rustix::io::dup(std::io::stdin())?)?;
            Ok(transfer::hold(orders, pipe::Sender::from_file(output::results()?)?).await?)
        }
    }
}

async fn run_transfer(args: TransferArgs) -> anyhow::Result<()> {
    let config = transfer::Config {
        transport: args.transport.resolve(),
        block_size: args.block_size,
        blocks: args.blocks,
        pool_bytes: args.pool,
        checksums: args.verify == Verification::Checksum,
        rounds: args.rounds,
    };
    let mut holder = child::tethered(std::env::current_exe()?)?;
    holder.args(["bench", "transfer-holder"]).stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut holder = holder.spawn()?;
    let (answers, orders) =
        holder.stdout.as_mut().zip(holder.stdin.as_mut()).context("no pipes")?;
    let bar = output::progress(args.rounds as u64, "{pos} of {len} rounds");
    let report = transfer::measure(&config, answers, orders, move || bar.inc(1)).await;
    holder.kill().await?;

    let report = report?;
    if args.json {
        output::line(serde_json::to_string(&report)?);
    } else {
        let transfer::Report { transport, lane, blocks, verify, .. } = &report;
        let size = ByteSize(report.block_size as u64);
        output::line(format_args!(
            "{blocks} blocks of {size} over {transport}, lane {lane}, verified by {verify}"
        ));
        output::line(format_args!(
            "  speed  {:.2} GB/s in the median of {} rounds",
            report.gb_per_s, args.rounds
        ));
        output::line(format_args!(
            "  CPU    {:.2} s per GB, in both processes",
            report.cpu_s_per_gb
        ));
        output::line(format_args!("  idle   {:.1}% of a core", report.idle_cores * 100.0));
        output::line(format_args!(
            "  bytes  {}",
            if report.verified { "all right" } else { "WRONG" }
        ));
    }
    ensure!(report.verified, "some bytes arrived wrong");
    Ok(())
}

async fn run_load(args: LoadArgs) -> anyhow::Result<()> {
    crate::service::raise_descriptor_limit();
    let config = load::Config {
        url: args.url,
        model: args.model,
        api_key: args.api_key,
        users: args.users.into(),
        requests: args.requests as u64,
        prompt_words: args.prompt_words,
        max_tokens: args.max_tokens as u64,
        stream: !args.no_stream,
        timeout: args.timeout,
    };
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
