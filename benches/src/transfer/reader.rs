//! The process that fetches, and measures.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use kvtransfer::{Blocks, Fetch, Ticket, TransferError, TransportKind};
use serde::Serialize;
use tokio::time::sleep;

use super::{BenchError, Config, Host, Lent, Order, Pipe, Side, WORD, cpu_time, digest};
use crate::Percentiles;

const IDLE_WINDOW: Duration = Duration::from_millis(500);
/// More than a transport takes to give up a silent peer.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(14);

/// The figures of one run.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// The transport.
    pub transport: TransportKind,
    /// What carried the bytes.
    pub lane: String,
    /// The size of a block.
    pub block_size: usize,
    /// The blocks in one transfer.
    pub blocks: usize,
    /// The transfers that ran at once.
    pub concurrency: usize,
    /// `lease` or `checksum`.
    pub verify: &'static str,
    /// The median round's speed, in 10^9 bytes a second.
    pub gb_per_s: f64,
    /// The mean CPU time of both processes.
    pub cpu_s_per_gb: f64,
    /// From the start of its round to the end of each transfer.
    pub latency_ms: Percentiles,
    /// The CPU that both processes use while they are connected and idle.
    pub idle_cores: f64,
    /// The peers that came and went.
    pub peers_churned: usize,
    /// The leases and endpoints that the holder still had at the end, but for the reader's own.
    pub leaked: u64,
    /// Whether every byte of every round was right.
    pub verified: bool,
}

struct Round {
    latencies: Vec<Duration>,
    cpu: Duration,
    is_right: bool,
    lane: String,
}

/// Runs the rounds against a process that runs [`hold`](super::hold) at the other end.
pub async fn measure(
    config: &Config,
    host: &Host,
    pipe: &mut Pipe,
    on_round: impl Fn(),
) -> Result<Report, BenchError> {
    let side = config.start(host, config.blocks.saturating_mul(config.concurrency))?;
    pipe.send(&Order::Start(config.clone())).await?;
    let mut reader = Reader { config, host, side, pipe };
    let warm_up = reader.round().await?;

    let (before, start) = (reader.cpu_of_both().await?, Instant::now());
    sleep(IDLE_WINDOW).await;
    let idle_cores =
        reader.cpu_of_both().await?.saturating_sub(before).div_duration_f64(start.elapsed());

    let (mut walls, mut latencies) = (Vec::new(), Vec::new());
    let (mut cpu, mut verified) = (Duration::ZERO, warm_up.is_right);
    for _ in 0..config.rounds {
        let round = reader.round().await?;
        walls.extend(round.latencies.iter().max());
        latencies.extend(round.latencies);
        (cpu, verified) = (cpu.saturating_add(round.cpu), verified && round.is_right);
        on_round();
    }
    let gigabytes = (config.block_size * config.blocks * config.concurrency) as f64 / 1e9;
    Ok(Report {
        version: 1,
        transport: config.transport,
        lane: warm_up.lane,
        block_size: config.block_size,
        blocks: config.blocks,
        concurrency: config.concurrency,
        verify: if config.checksums { "checksum" } else { "lease" },
        gb_per_s: gigabytes / (Percentiles::of(walls).ok_or(BenchError::Shape)?.p50 / 1e3),
        cpu_s_per_gb: cpu.as_secs_f64() / config.rounds as f64 / gigabytes,
        latency_ms: Percentiles::of(latencies).ok_or(BenchError::Shape)?,
        idle_cores,
        peers_churned: config.churn * (config.rounds + 1),
        leaked: reader.leaked().await?,
        verified,
    })
}

struct Reader<'a> {
    config: &'a Config,
    host: &'a Host,
    side: Side,
    pipe: &'a mut Pipe,
}

impl Reader<'_> {
    async fn cpu_of_both(&mut self) -> Result<Duration, BenchError> {
        Ok(self.pipe.ask::<Duration>(Order::Clock).await?.saturating_add(cpu_time()))
    }

    async fn leaked(&mut self) -> Result<u64, BenchError> {
        let start = Instant::now();
        loop {
            let leaked = self.pipe.ask::<u64>(Order::Holdings).await?.saturating_sub(1);
            if leaked == 0 || start.elapsed() > DRAIN_TIMEOUT {
                return Ok(leaked);
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn round(&mut self) -> Result<Round, BenchError> {
        let Self { config, host, .. } = *self;
        let drawn: Vec<Vec<usize>> = self.pipe.ask(Order::Draw).await?;
        let landings = (0..config.concurrency).map(|_| self.side.landing(config.blocks));
        let landings = landings.collect::<Result<Vec<_>, _>>()?;
        let passers =
            (0..config.churn).map(|_| config.start(host, 1)).collect::<Result<Vec<_>, _>>()?;

        let (own_cpu_before, start) = (cpu_time(), Instant::now());
        let Lent { cpu_before, tickets } = self.pipe.ask(Order::Lend).await?;
        let (own, theirs) =
            tickets.split_at_checked(config.concurrency).ok_or(BenchError::Shape)?;
        let fetch = async |(ticket, landing)| {
            Ok((self.side.fetch(ticket, landing).await?, start.elapsed()))
        };
        let pass_by =
            async |(ticket, passer): (_, Side)| passer.fetch(ticket, passer.landing(1)?).await;
        let (timed, passed) = tokio::try_join!(
            try_join_all(own.iter().zip(landings).map(fetch)),
            try_join_all(theirs.iter().zip(passers).map(pass_by)),
        )?;
        let cpu =
            self.cpu_of_both().await?.saturating_sub(own_cpu_before.saturating_add(cpu_before));

        let (mut fetched, latencies): (Vec<_>, _) = timed.into_iter().unzip();
        fetched.extend(passed);
        let holds = |((landed, _), numbers): (&(Blocks, _), &Vec<usize>)| {
            numbers.iter().enumerate().all(|(index, &number)| {
                let (words, _) = landed.block(index).as_chunks::<WORD>();
                words.iter().zip(config.words_of(number)).all(|(word, right)| *word == right)
            })
        };
        let is_right = drawn.iter().map(Vec::len).eq(config.transfers())
            && fetched.len() == drawn.len()
            && fetched.iter().zip(&drawn).all(holds);
        let lane = fetched.into_iter().next().map(|(_, lane)| lane).unwrap_or_default();
        Ok(Round { latencies, cpu, is_right, lane })
    }
}

impl Side {
    fn landing(&self, count: usize) -> Result<Blocks, TransferError> {
        let mut landing = self.pool.try_allocate(count).ok_or(TransferError::NoRoom)?;
        (0..count).for_each(|index| landing.block_mut(index).fill(0xff));
        Ok(landing)
    }

    /// The blocks, and the lane that carried them.
    async fn fetch(
        &self,
        ticket: &Ticket,
        landing: Blocks,
    ) -> Result<(Blocks, String), TransferError> {
        let blocks = 0..landing.len() as u32;
        let fetch = Fetch { request_id: "bench", ticket, digest: digest(), blocks };
        let (landed, record) = self.node.fetch(fetch, async { Some(landing) }).await;
        Ok((landed?, record.lane))
    }
}
