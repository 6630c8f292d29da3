//! Rounds of load and idle, to tell a server that warms up from one that leaks.

mod figures;
mod page;

use std::{
    collections::BTreeMap,
    ops::Range,
    time::{Duration, Instant},
};

use kvgate_audit::{Accounts, Audit, AuditError, Kinds, Mode, Point, Trend, Verdict};
use serde::Serialize;
use tokio::time::sleep;

pub use self::figures::MetricsPage;
use crate::load::{self, LoadError};

/// From one burst to the next, what an allocator keeps wanders by a megabyte or two.
const NEGLIGIBLE_BYTES: f64 = (4 << 20) as f64;
/// Growth is the idle time's if it goes on there at this share of its overall rate.
const IDLE_SHARE_MIN: f64 = 0.5;

/// What to do.
#[derive(Clone, Debug)]
pub struct Config {
    /// The load of each round.
    pub load: load::Config,
    /// The process to watch, with its descendants.
    pub pid: u32,
    /// How many rounds there are.
    pub rounds: usize,
    /// The rest after each load.
    pub idle: Duration,
    /// Where the target's own figures are read, after each rest.
    pub metrics: Option<MetricsPage>,
}

/// What was seen.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// The trend of what is held at the end of each rest.
    #[serde(flatten)]
    pub trend: Trend,
    /// When it grows, if it does.
    pub grows: Option<Grows>,
    /// What was held before the first round.
    pub held_bytes_before: u64,
    /// The rounds.
    pub rounds: Vec<Round>,
    /// The audit that ran meanwhile.
    pub audit: kvgate_audit::Report,
}

/// When memory grows.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Grows {
    /// Each load leaves more behind.
    EachRound,
    /// It needs no load.
    WhileIdle,
}

/// One load, and the rest after it. Sizes are at the end of the rest, unless they say otherwise.
#[derive(Debug, Serialize)]
pub struct Round {
    /// When the load ran, since the start.
    pub load_seconds: Range<f64>,
    /// When the rest ended.
    pub end_seconds: f64,
    /// Requests that were answered whole.
    pub succeeded: u64,
    /// The others, by cause.
    pub failed: BTreeMap<String, u64>,
    /// The most that was seen held under load.
    pub peak_held_bytes: u64,
    /// What the kernel cannot take back: anonymous, shared and swapped memory.
    pub held_bytes: u64,
    /// The slope in the second half of the rest, when allocators have given back what they will.
    pub idle_growth_bytes_per_min: f64,
    /// The sum of the processes' RSS.
    pub rss_bytes: u64,
    /// PSS by kind.
    pub kinds: Kinds,
    /// What is registered for transfers.
    pub registered_bytes: u64,
    /// What the target's allocator has handed out, if it exports that.
    pub allocated_bytes: Option<u64>,
    /// What the target's allocator keeps resident, if it exports that.
    pub allocator_resident_bytes: Option<u64>,
    /// The target's tasks or goroutines, if it exports them.
    pub tasks: Option<u64>,
}

/// Why there is no verdict.
#[derive(Debug, thiserror::Error)]
pub enum SoakError {
    /// The load could not begin.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The process could not be watched.
    #[error(transparent)]
    Audit(#[from] AuditError),
    /// A round put no load on the target.
    #[error("no request of round {0} succeeded: {1:?}")]
    NoAnswer(usize, BTreeMap<String, u64>),
    /// The process has gone, perhaps for want of memory.
    #[error("the process ended in round {0}, when it held {1} bytes")]
    Ended(usize, u64),
}

/// Runs the rounds, and calls `on_done` after each request.
pub async fn run(config: &Config, on_done: impl Fn()) -> Result<Report, SoakError> {
    let audit = Audit::start(config.pid, Mode::Thorough, None).await?;
    let before = audit.fresh_accounts().await?;
    let mut rounds = Vec::new();
    for number in 1..=config.rounds {
        rounds.push(round(config, &audit, number, &on_done).await?);
    }
    let (trend, grows) = judge(&before, &rounds);
    let audit = audit.report().await?.judged_as(trend);
    Ok(Report { version: 1, trend, grows, held_bytes_before: before.held_bytes, rounds, audit })
}

async fn round(
    config: &Config,
    audit: &Audit,
    number: usize,
    on_done: impl Fn(),
) -> Result<Round, SoakError> {
    let (mut accounts, began, mut peak_held_bytes) = (audit.accounts(), Instant::now(), 0);
    let watch_peak = async {
        while accounts.changed().await.is_ok() {
            peak_held_bytes = accounts.borrow().held_bytes.max(peak_held_bytes);
        }
    };
    let load = tokio::select! {
        load = load::run(&config.load, on_done) => load?,
        () = watch_peak => return Err(AuditError::Silent.into()),
    };
    let (load_seconds, loaded) = (began.elapsed().as_secs_f64(), audit.fresh_accounts().await?);
    sleep(config.idle / 2).await;
    let resting = audit.fresh_accounts().await?;
    sleep(config.idle / 2).await;
    let rested = audit.fresh_accounts().await?;
    if rested.has_ended {
        return Err(SoakError::Ended(number, rested.held_bytes));
    }
    if load.succeeded == 0 {
        return Err(SoakError::NoAnswer(number, load.failed));
    }
    let figures = match &config.metrics {
        Some(page) => page.read().await,
        None => figures::Figures::default(),
    };
    let idle_growth = rested.held_bytes as f64 - resting.held_bytes as f64;
    Ok(Round {
        load_seconds: loaded.seconds - load_seconds..loaded.seconds,
        end_seconds: rested.seconds,
        succeeded: load.succeeded,
        failed: load.failed,
        peak_held_bytes: peak_held_bytes.max(loaded.held_bytes),
        held_bytes: rested.held_bytes,
        idle_growth_bytes_per_min: 60.0 * idle_growth / (rested.seconds - resting.seconds),
        rss_bytes: rested.processes.iter().map(|process| process.rss_bytes).sum(),
        kinds: rested.kinds,
        registered_bytes: rested.registered.bytes,
        allocated_bytes: figures.allocated_bytes,
        allocator_resident_bytes: figures.resident_bytes,
        tasks: figures.tasks,
    })
}

fn judge(before: &Accounts, rounds: &[Round]) -> (Trend, Option<Grows>) {
    let rested = rounds.iter().map(|round| (round.end_seconds, round.held_bytes));
    let levels = [(before.seconds, before.held_bytes)].into_iter().chain(rested);
    let points: Vec<_> =
        levels.map(|(seconds, bytes)| Point { seconds, bytes: bytes as f64 }).collect();
    let trend = Trend::of(&points, NEGLIGIBLE_BYTES);
    let least = IDLE_SHARE_MIN * trend.growth_bytes_per_min;
    let restless = rounds.iter().filter(|round| round.idle_growth_bytes_per_min > least).count();
    let grows = if 2 * restless > rounds.len() { Grows::WhileIdle } else { Grows::EachRound };
    (trend, (trend.verdict == Verdict::Growing).then_some(grows))
}
