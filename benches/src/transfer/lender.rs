//! The process that lends.

use std::io;

use kvtransfer::Blocks;

use super::{
    channel::{Command, ControlChannel, LendResponse},
    config::{BenchError, BenchNode, Config, ProcessConfig, WORD, cpu_time, digest},
};

/// Runs the lender's side: executes the reader's commands until the reader closes the channel.
pub async fn run_lender(
    process: &ProcessConfig,
    mut channel: ControlChannel,
) -> Result<(), BenchError> {
    let mut run = None;
    while let Some(command) = channel.receive().await? {
        match (command, &mut run) {
            (Command::Start(config), _) => {
                // Drop the previous pool first, or both pools would be in memory.
                drop(run.take());
                run = Some(Lender::start(config, process)?);
            }
            (Command::Draw, Some(lender)) => channel.send(&lender.draw()?).await?,
            (Command::Lend, Some(lender)) => channel.send(&lender.lend().await).await?,
            (Command::CpuTime, _) => channel.send(&cpu_time()).await?,
            (Command::OpenResources, Some(lender)) => {
                let ledger = lender.bench_node.ledger.snapshot();
                channel.send(&(ledger.leases_open + ledger.peers.len() as u64)).await?;
            }
            (_, None) => return Err(io::Error::other("a command came before the start").into()),
        }
    }
    Ok(())
}

struct Lender {
    config: Config,
    bench_node: BenchNode,
    /// All blocks stay allocated, so that any can be drawn. A lent one goes back to the pool.
    held: Vec<Blocks>,
    drawn: Vec<Blocks>,
}

impl Lender {
    fn start(config: Config, process: &ProcessConfig) -> Result<Self, BenchError> {
        let capacity = config.pool_bytes.checked_div(config.block_size).ok_or(BenchError::Shape)?;
        let bench_node = config.start(process, capacity)?;
        let mut held: Vec<_> = std::iter::from_fn(|| bench_node.pool.try_allocate(1)).collect();
        for (number, block) in held.iter_mut().enumerate() {
            let (words, _) = block.block_mut(0).as_chunks_mut::<WORD>();
            words.iter_mut().zip(config.words_of(number)).for_each(|(word, value)| *word = value);
        }
        Ok(Self { config, bench_node, held, drawn: Vec::new() })
    }

    fn draw(&mut self) -> Result<Vec<Vec<usize>>, BenchError> {
        let Self { config, bench_node, held, drawn } = self;
        drawn.clear();
        held.extend(std::iter::from_fn(|| bench_node.pool.try_allocate(1)));
        for count in config.transfers() {
            let mut blocks = bench_node.pool.try_allocate(0).ok_or(BenchError::Shape)?;
            for _ in 0..count.min(held.len()) {
                blocks.append(held.swap_remove(rand::random_range(0..held.len())));
            }
            drawn.push(blocks);
        }
        let number = |block: &[u8]| {
            let first_word = block.first_chunk().copied().unwrap_or_default();
            u64::from_le_bytes(first_word) as usize / (config.block_size / WORD)
        };
        let numbers =
            |blocks: &Blocks| (0..blocks.len()).map(|at| number(blocks.block(at))).collect();
        Ok(drawn.iter().map(numbers).collect())
    }

    async fn lend(&mut self) -> LendResponse {
        let mut lent = LendResponse { cpu_before: cpu_time(), tickets: Vec::new() };
        for blocks in self.drawn.drain(..) {
            lent.tickets.push(self.bench_node.node.lend(blocks, 0, digest()).await);
        }
        lent
    }
}
