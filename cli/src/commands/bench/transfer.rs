//! `kvgate bench transfer`.

use std::process::Stdio;

use anyhow::{Context, ensure};
use bytesize::ByteSize;
use kvgate_benches::transfer;
use tokio::net::unix::pipe;

use crate::{
    child,
    flags::{self, Transport, Verification},
    output,
};

#[derive(clap::Args)]
pub(crate) struct Args {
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

    /// Be the lending process
    #[arg(long, hide = true)]
    hold: bool,
}

pub(super) async fn run(args: Args) -> anyhow::Result<()> {
    if args.hold {
        let orders = pipe::Receiver::from_owned_fd(rustix::io::dup(std::io::stdin())?)?;
        return Ok(transfer::hold(orders, pipe::Sender::from_file(output::results()?)?).await?);
    }
    let config = transfer::Config {
        transport: args.transport.resolve(),
        block_size: args.block_size,
        blocks: args.blocks,
        pool_bytes: args.pool,
        checksums: args.verify == Verification::Checksum,
        rounds: args.rounds,
    };
    let mut holder = child::tethered(std::env::current_exe()?)?;
    holder.args(["bench", "transfer", "--hold"]).stdin(Stdio::piped()).stdout(Stdio::piped());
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
