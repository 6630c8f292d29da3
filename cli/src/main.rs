//! The `kvgate` binary: arguments, wiring and terminal output.

mod allocator;
mod child;
mod commands;
mod flags;
mod output;
mod service;
mod telemetry;
mod threads;

use std::{ffi::OsString, process::ExitCode};

use clap::{Parser, Subcommand};
use tracing::level_filters::LevelFilter;

use crate::commands::{audit, bench, chaos, demo, engine, serve, shim, vllm_router};

/// The front door of LLM clusters that run prefill and decode on separate engines.
#[derive(Parser)]
#[command(name = "kvgate", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// What to log to stderr: off, error, warn, info or debug
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL", value_parser = flags::log_level)]
    log_level: LevelFilter,
}

#[derive(Subcommand)]
enum Command {
    /// Start a whole small cluster on this machine, and ask it a question
    Demo(demo::Args),
    /// Run the gateway before prefill and decode workers
    Serve(Box<serve::Args>),
    /// Stand before a decode engine: slots, hand-offs and memory figures
    Shim(shim::Args),
    /// Run the built-in worker: a small model on CPU, or a simulated one
    Engine(engine::Args),
    /// Find out whether a process tree's memory grows, and which code is to blame
    Audit(audit::Args),
    /// Measure transfers, or put load on an endpoint
    #[command(subcommand)]
    Bench(bench::Command),
    /// Drive a simulated cluster through faults, and check every answer and ledger
    Chaos(chaos::Args),
    /// Become COMMAND, which is killed when process PARENT ends
    #[command(hide = true)]
    Tethered {
        parent: i32,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let cli = Cli::try_parse().unwrap_or_else(|error| vllm_router::explain(error).exit());
    match run(cli) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("kvgate: {error:#}"));
            if error.is::<audit::Growing>() { ExitCode::from(3) } else { ExitCode::FAILURE }
        }
    }
}

fn run(Cli { command, log_level }: Cli) -> anyhow::Result<()> {
    if let Command::Tethered { parent, command } = command {
        return child::become_tethered(parent, &command);
    }
    output::reserve_stdout()?;
    telemetry::start_log(log_level);
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Demo(args) => demo::run(args).await,
            Command::Serve(args) => serve::run(*args).await,
            Command::Shim(args) => shim::run(args).await,
            Command::Engine(args) => engine::run(args).await,
            Command::Audit(args) => audit::run(args).await,
            Command::Bench(command) => bench::run(command).await,
            Command::Chaos(args) => chaos::run(args).await,
            Command::Tethered { .. } => Ok(()),
        }
    });
    // A download that was interrupted must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
