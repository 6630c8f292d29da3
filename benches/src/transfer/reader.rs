//! The process that fetches, and measures.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use kvtransfer::{Blocks, Fetch, PeerResource, Ticket, TransferError, TransportKind};
use serde::Serialize;
use tokio::time::sleep;

use super::{
    channel::{Command, ControlChannel, LendResponse},
    config::{BenchError, BenchNode, Config, ProcessConfig, WORD, cpu_time, digest},
};
use crate::Percentiles;

const IDLE_WINDOW: Duration = Duration::from_millis(500);
/// Longer than a transport takes to drop a silent peer.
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
    /// The leases and endpoints that the lender still had at the end, without the reader's own
    /// endpoint.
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

/// Runs the rounds against a process that runs [`run_lender`](super::run_lender).
pub async fn measure(
    config: &Config,
    process: &ProcessConfig,
    channel: &mut ControlChannel,
    on_round: impl Fn(),
) -> Result<Report, BenchError> {
    let bench_node = config.start(process, config.blocks.saturating_mul(config.concurrency))?;
    channel.send(&Command::Start(config.clone())).await?;
    let mut reader = Reader { config, process, bench_node, channel };
    let warm_up = reader.round().await?;

    let before = reader.cpu_of_both().await?;
    let start = Instant::now();
    sleep(IDLE_WINDOW).await;
    let idle_cores =
        reader.cpu_of_both().await?.saturating_sub(before).div_duration_f64(start.elapsed());

    let mut walls = Vec::new();
    let mut latencies = Vec::new();
    let mut cpu = Duration::ZERO;
    let mut verified = warm_up.is_right;
    for _ in 0..config.rounds {
        let round = reader.round().await?;
        walls.extend(round.latencies.iter().max());
        latencies.extend(round.latencies);
        cpu = cpu.saturating_add(round.cpu);
        verified = verified && round.is_right;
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
    process: &'a ProcessConfig,
    bench_node: BenchNode,
    channel: &'a mut ControlChannel,
}

impl Reader<'_> {
    async fn cpu_of_both(&mut self) -> Result<Duration, BenchError> {
        Ok(self.channel.ask::<Duration>(Command::CpuTime).await?.saturating_add(cpu_time()))
    }

    async fn leaked(&mut self) -> Result<u64, BenchError> {
        let start = Instant::now();
        loop {
            // The reader has one endpoint for each rail.
            let peers = self.bench_node.ledger.snapshot().peers;
            let own = peers.iter().filter(|peer| peer.resource == PeerResource::Endpoint).count();
            let leaked =
                self.channel.ask::<u64>(Command::OpenResources).await?.saturating_sub(own as u64);
            if leaked == 0 || start.elapsed() > DRAIN_TIMEOUT {
                return Ok(leaked);
            }
            sleep(Duration::from_millis(20)).await;
        }
    }

    async fn round(&mut self) -> Result<Round, BenchError> {
        let Self { config, process, .. } = *self;
        let drawn: Vec<Vec<usize>> = self.channel.ask(Command::Draw).await?;
        let destinations =
            (0..config.concurrency).map(|_| self.bench_node.destination(config.blocks));
        let destinations = destinations.collect::<Result<Vec<_>, _>>()?;
        let churn_peers =
            (0..config.churn).map(|_| config.start(process, 1)).collect::<Result<Vec<_>, _>>()?;

        let own_cpu_before = cpu_time();
        let start = Instant::now();
        let LendResponse { cpu_before, tickets } = self.channel.ask(Command::Lend).await?;
        let (timed_tickets, churn_tickets) =
            tickets.split_at_checked(config.concurrency).ok_or(BenchError::Shape)?;
        let fetch = async |(ticket, destination)| {
            Ok((self.bench_node.fetch(ticket, destination).await?, start.elapsed()))
        };
        let fetch_and_leave =
            async |(ticket, peer): (_, BenchNode)| peer.fetch(ticket, peer.destination(1)?).await;
        let (timed, churn_results) = tokio::try_join!(
            try_join_all(timed_tickets.iter().zip(destinations).map(fetch)),
            try_join_all(churn_tickets.iter().zip(churn_peers).map(fetch_and_leave)),
        )?;
        let cpu =
            self.cpu_of_both().await?.saturating_sub(own_cpu_before.saturating_add(cpu_before));

        let (mut fetched, latencies): (Vec<_>, _) = timed.into_iter().unzip();
        fetched.extend(churn_results);
        let holds = |((received, _), numbers): (&(Blocks, _), &Vec<usize>)| {
            numbers.iter().enumerate().all(|(index, &number)| {
                let (words, _) = received.block(index).as_chunks::<WORD>();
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

impl BenchNode {
    fn destination(&self, count: usize) -> Result<Blocks, TransferError> {
        let mut destination = self.pool.try_allocate(count).ok_or(TransferError::NoRoom)?;
        (0..count).for_each(|index| destination.block_mut(index).fill(0xff));
        Ok(destination)
    }

    /// The blocks, and the lane that carried them.
    async fn fetch(
        &self,
        ticket: &Ticket,
        destination: Blocks,
    ) -> Result<(Blocks, String), TransferError> {
        let blocks = 0..destination.len() as u32;
        let fetch = Fetch { request_id: "bench", ticket, digest: digest(), blocks };
        let (received, record) = self.node.fetch(fetch, async { Some(destination) }).await;
        Ok((received?, record.lane))
    }
}
