//! The process that lends.

use std::io;

use kvtransfer::Blocks;

use super::{BenchError, Config, Host, Lent, Order, Pipe, Side, WORD, cpu_time, digest};

/// Does as the reader at the other end says, until that ends.
pub async fn hold(host: &Host, mut pipe: Pipe) -> Result<(), BenchError> {
    let mut run = None;
    while let Some(order) = pipe.receive().await? {
        match (order, &mut run) {
            (Order::Start(config), _) => {
                // The last pool goes first, or both would be in memory.
                drop(run.take());
                run = Some(Holder::start(config, host)?);
            }
            (Order::Draw, Some(holder)) => pipe.send(&holder.draw()?).await?,
            (Order::Lend, Some(holder)) => pipe.send(&holder.lend().await).await?,
            (Order::Clock, _) => pipe.send(&cpu_time()).await?,
            (Order::Holdings, Some(holder)) => {
                let ledger = holder.side.ledger.snapshot();
                pipe.send(&(ledger.leases_open + ledger.peers.len() as u64)).await?;
            }
            (_, None) => return Err(io::Error::other("an order came before the start").into()),
        }
    }
    Ok(())
}

struct Holder {
    config: Config,
    side: Side,
    /// All blocks stay allocated, so that any can be drawn. A lent one goes back to the pool.
    held: Vec<Blocks>,
    drawn: Vec<Blocks>,
}

impl Holder {
    fn start(config: Config, host: &Host) -> Result<Self, BenchError> {
        let capacity = config.pool_bytes.checked_div(config.block_size).ok_or(BenchError::Shape)?;
        let side = config.start(host, capacity)?;
        let mut held: Vec<_> = std::iter::from_fn(|| side.pool.try_allocate(1)).collect();
        for (number, block) in held.iter_mut().enumerate() {
            let (words, _) = block.block_mut(0).as_chunks_mut::<WORD>();
            words.iter_mut().zip(config.words_of(number)).for_each(|(word, value)| *word = value);
        }
        Ok(Self { config, side, held, drawn: Vec::new() })
    }

    fn draw(&mut self) -> Result<Vec<Vec<usize>>, BenchError> {
        let Self { config, side, held, drawn } = self;
        drawn.clear();
        held.extend(std::iter::from_fn(|| side.pool.try_allocate(1)));
        for count in config.transfers() {
            let mut blocks = side.pool.try_allocate(0).ok_or(BenchError::Shape)?;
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

    async fn lend(&mut self) -> Lent {
        let mut lent = Lent { cpu_before: cpu_time(), tickets: Vec::new() };
        for blocks in self.drawn.drain(..) {
            lent.tickets.push(self.side.node.lend(blocks, 0, digest()).await);
        }
        lent
    }
}
