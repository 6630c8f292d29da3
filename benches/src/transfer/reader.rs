//! The process that fetches, and measures.

use std::time::{Duration, Instant};

use kvtransfer::{Fetch, Node, Pool, TransferError, TransportKind};
use serde::Serialize;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};

use super::{BenchError, Config, Lent, Order, Pipe, WORD, cpu_time, digest};
use crate::Percentiles;

const IDLE_WINDOW: Duration = Duration::from_millis(500);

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
    /// `lease` or `checksum`.
    pub verify: &'static str,
    /// The median round's speed, in 10^9 bytes a second.
    pub gb_per_s: f64,
    /// The mean CPU time of both processes.
    pub cpu_s_per_gb: f64,
    /// The CPU that both processes use while they are connected and idle.
    pub idle_cores: f64,
    /// Whether every byte of every round was right.
    pub verified: bool,
}

struct Round {
    wall: Duration,
    cpu: Duration,
    is_right: bool,
    lane: String,
}

/// Runs the rounds against a process that runs [`hold`](super::hold) at the other end.
pub async fn measure(
    config: &Config,
    input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Unpin,
    on_round: impl Fn(),
) -> Result<Report, BenchError> {
    let (node, pool) = config.start(config.blocks)?;
    let mut reader = Reader { config, node, pool, pipe: Pipe(BufReader::new(input), output) };
    reader.pipe.send(config).await?;
    let warm_up = reader.round().await?;

    let (before, start) = (reader.cpu_of_both().await?, Instant::now());
    tokio::time::sleep(IDLE_WINDOW).await;
    let idle_cores = (reader.cpu_of_both().await? - before).div_duration_f64(start.elapsed());

    let (mut walls, mut cpu, mut verified) = (Vec::new(), Duration::ZERO, warm_up.is_right);
    for _ in 0..config.rounds {
        let round = reader.round().await?;
        walls.push(round.wall);
        (cpu, verified) = (cpu + round.cpu, verified && round.is_right);
        on_round();
    }
    let gigabytes = (config.block_size * config.blocks) as f64 / 1e9;
    Ok(Report {
        version: 1,
        transport: config.transport,
        lane: warm_up.lane,
        block_size: config.block_size,
        blocks: config.blocks,
        verify: if config.checksums { "checksum" } else { "lease" },
        gb_per_s: gigabytes / (Percentiles::of(walls).ok_or(BenchError::Shape)?.p50 / 1e3),
        cpu_s_per_gb: cpu.as_secs_f64() / config.rounds as f64 / gigabytes,
        idle_cores,
        verified,
    })
}

struct Reader<'a, R, W> {
    config: &'a Config,
    node: Node,
    pool: Pool,
    pipe: Pipe<R, W>,
}

impl<R: AsyncRead + Unpin, W: AsyncWrite + Unpin> Reader<'_, R, W> {
    async fn order<T: serde::de::DeserializeOwned>(
        &mut self,
        order: Order,
    ) -> Result<T, BenchError> {
        self.pipe.send(&order).await?;
        Ok(self.pipe.receive().await?)
    }

    async fn cpu_of_both(&mut self) -> Result<Duration, BenchError> {
        Ok(self.order::<Duration>(Order::Clock).await? + cpu_time())
    }

    async fn round(&mut self) -> Result<Round, BenchError> {
        let drawn: Vec<usize> = self.order(Order::Draw).await?;
        let mut landing = self.pool.try_allocate(drawn.len()).ok_or(TransferError::NoRoom)?;
        (0..drawn.len()).for_each(|index| landing.block_mut(index).fill(0xff));

        let (own_cpu_before, start) = (cpu_time(), Instant::now());
        let Lent { cpu_before, ticket } = self.order(Order::Lend).await?;
        let blocks = 0..drawn.len() as u32;
        let fetch = Fetch { request_id: "bench", ticket: &ticket, digest: digest(), blocks };
        let (landed, record) = self.node.fetch(fetch, async { Some(landing) }).await;
        let (wall, landed) = (start.elapsed(), landed?);
        let cpu = self.cpu_of_both().await?.saturating_sub(own_cpu_before + cpu_before);

        let is_right = drawn.len() == self.config.blocks
            && drawn.iter().enumerate().all(|(index, &number)| {
                let (words, _) = landed.block(index).as_chunks::<WORD>();
                words.iter().zip(self.config.words_of(number)).all(|(word, right)| *word == right)
            });
        Ok(Round { wall, cpu, is_right, lane: record.lane })
    }
}
