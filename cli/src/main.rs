//! The `kvgate` binary: arguments, wiring and terminal output.

mod allocator;
mod commands;
mod engine_process;
mod flags;
mod help;
mod leak;
mod log;
mod metric_help;
mod output;
mod report_file;
mod service;
mod slow_pairs;
mod telemetry;
mod threads;
mod tls;
mod workers;

use std::{ffi::OsString, process::ExitCode};

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use kvgate_gateway::Mode;
use tracing::level_filters::LevelFilter;

use crate::{
    commands::{
        audit, bench, chaos, demo, doctor, engine,
        serve::{self, Layers, StartupLayers, moving_in},
        shim, top,
    },
    log::LogFormat,
};

/// The front door of LLM clusters that run prefill and decode on separate engines.
#[derive(Parser)]
#[command(name = "kvgate", version, after_help = help::KVGATE)]
struct Cli {
    #[command(subcommand)]
    command: Command,

    /// What to log to stderr: off, error, warn, info or debug
    #[arg(long, global = true, default_value = "info", value_name = "LEVEL", value_parser = flags::log_level, help_heading = "Log")]
    log_level: LevelFilter,

    /// How to write each line of the log
    #[arg(
        long,
        global = true,
        default_value = "text",
        value_name = "FORMAT",
        help_heading = "Log"
    )]
    log_format: LogFormat,
}

#[derive(Subcommand)]
enum Command {
    /// Start a whole small cluster on this machine, and ask it a question
    #[command(after_help = help::DEMO)]
    Demo(demo::Args),
    /// Run the gateway in front of prefill and decode workers
    #[command(after_help = help::SERVE)]
    Serve(Box<serve::Args>),
    /// Pick workers for Envoy, as an endpoint picker of the Gateway API Inference Extension
    #[command(after_help = help::PICKER)]
    Picker(Box<serve::Args>),
    /// Run the sidecar of a decode engine, which limits its requests and watches its memory
    #[command(after_help = help::SHIM)]
    Shim(shim::Args),
    /// Run the built-in worker: a small model on CPU, or a simulated one
    #[command(after_help = help::ENGINE)]
    Engine(engine::Args),
    /// Watch a gateway live: workers, requests, transfers and decode's memory
    #[command(after_help = help::TOP)]
    Top(top::Args),
    /// Check this host, and each pair of workers with a real hand-off
    #[command(after_help = help::DOCTOR)]
    Doctor(Box<doctor::Args>),
    /// Find out whether a process tree's memory grows, and which code is to blame
    #[command(after_help = help::AUDIT)]
    Audit(audit::Args),
    /// Measure transfers, put load on an endpoint, or replay a trace
    #[command(subcommand, after_help = help::BENCH)]
    Bench(bench::Command),
    /// Drive a simulated cluster or your own through faults, and check every answer and ledger
    #[command(after_help = help::CHAOS)]
    Chaos(Box<chaos::Args>),
    /// Print the script that completes commands and flags in a shell
    #[command(after_help = help::COMPLETIONS)]
    Completions { shell: clap_complete::Shell },
    /// Inspect pages of an audit's target, for the auditor that started this process
    #[command(hide = true, name = kvgate_audit::INSPECTION_HELPER_COMMAND)]
    InspectionHelper,
    /// Become COMMAND, which is killed when process PARENT ends
    #[command(hide = true)]
    Tethered {
        parent: i32,
        #[arg(last = true, required = true)]
        command: Vec<OsString>,
    },
}

fn main() -> ExitCode {
    let outcome = parse().and_then(|(cli, layers)| run(cli, layers));
    log::flush();
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            output::note(format_args!("kvgate: {error:#}"));
            if error.is::<audit::Growing>() { ExitCode::from(3) } else { ExitCode::FAILURE }
        }
    }
}

/// Parses the command line. The layers are empty for a command that takes none of `serve`'s flags.
fn parse() -> anyhow::Result<(Cli, StartupLayers)> {
    // A flag of `serve` may require a setting that is in the config file, so requirements are
    // checked only after the merge.
    let relax = |command: clap::Command| {
        command.mut_args(|arg| arg.requires(clap::builder::Resettable::Reset))
    };
    let lenient = || Cli::command().mut_subcommand("serve", relax).mut_subcommand("picker", relax);
    let arguments = Vec::from_iter(std::env::args_os());
    let matches = lenient().try_get_matches_from(&arguments);
    let matches =
        matches.unwrap_or_else(|error| moving_in::explain(&lenient(), &arguments, error).exit());
    if let Some(("chaos", flags)) = matches.subcommand() {
        // `chaos` merges the variables and the file itself, and only for real workers.
        let layers = StartupLayers { given: Layers::given(flags), merged: Layers::default() };
        return Ok((Cli::from_arg_matches(&matches)?, layers));
    }
    let Some((name @ ("serve" | "picker" | "doctor"), flags)) = matches.subcommand() else {
        return Ok((Cli::from_arg_matches(&matches)?, StartupLayers::default()));
    };
    let given = Layers::given(flags);
    let merged = given.completed()?;
    let cli =
        if name == "doctor" { Cli::from_arg_matches(&matches)? } else { merged.parse(name)? };
    Ok((cli, StartupLayers { given, merged }))
}

fn run(Cli { command, log_level, log_format }: Cli, layers: StartupLayers) -> anyhow::Result<()> {
    if let Command::Tethered { parent, command } = command {
        return Ok(kvgate_benches::child::exec_tethered(parent, &command)?);
    }
    if matches!(command, Command::InspectionHelper) {
        return Ok(kvgate_audit::run_inspection_helper()?);
    }
    output::reserve_stdout()?;
    // `doctor` runs a gateway of its own, whose log would only repeat the findings.
    let is_quiet = matches!(command, Command::Doctor(_)) && log_level <= LevelFilter::INFO;
    // A drill keeps the log of its gateway in a file.
    if !matches!(command, Command::Chaos(_)) {
        log::start(if is_quiet { LevelFilter::OFF } else { log_level }, log_format)?;
    }
    let runtime = tokio::runtime::Runtime::new()?;
    let outcome = runtime.block_on(async {
        match command {
            Command::Demo(args) => demo::run(args).await,
            Command::Serve(args) => serve::run(*args, Mode::Proxy, layers).await,
            Command::Picker(args) => serve::run(*args, Mode::Picker, layers).await,
            Command::Shim(args) => shim::run(args).await,
            Command::Engine(args) => engine::run(args).await,
            Command::Top(args) => top::run(args).await,
            Command::Doctor(args) => doctor::run(*args, &layers.merged).await,
            Command::Audit(args) => audit::run(args).await,
            Command::Bench(command) => bench::run(command).await,
            Command::Chaos(args) => chaos::run(*args, layers.given).await,
            Command::Completions { shell } => {
                let mut script = Vec::new();
                clap_complete::generate(shell, &mut Cli::command(), "kvgate", &mut script);
                output::text(String::from_utf8_lossy(&script));
                Ok(())
            }
            Command::Tethered { .. } | Command::InspectionHelper => Ok(()),
        }
    });
    // A download that was interrupted must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

#[cfg(test)]
mod tests;
