//! The process that lends.

use std::io;

use kvtransfer::Blocks;
use tokio::io::{AsyncRead, AsyncWrite, BufReader};

use super::{BenchError, Config, Lent, Order, Pipe, WORD, cpu_time, digest};

/// Does as the reader at the other end says, until that ends.
pub async fn hold(
    input: impl AsyncRead + Unpin,
    output: impl AsyncWrite + Unpin,
) -> Result<(), BenchError> {
    let mut pipe = Pipe(BufReader::new(input), output);
    let config: Config = pipe.receive().await?;
    let capacity = config.pool_bytes.checked_div(config.block_size).ok_or(BenchError::Shape)?;
    let (node, pool) = config.start(capacity)?;
    let take =
        |count| pool.try_allocate(count).ok_or_else(|| io::Error::other("blocks are still lent"));

    // All blocks stay allocated, so that any can be drawn. A lent one goes back to the pool.
    let mut held: Vec<Blocks> = Vec::with_capacity(capacity);
    for number in 0..capacity {
        let mut block = take(1)?;
        let (words, _) = block.block_mut(0).as_chunks_mut::<WORD>();
        words.iter_mut().zip(config.words_of(number)).for_each(|(word, value)| *word = value);
        held.push(block);
    }
    let mut drawn = take(0)?;
    while let Ok(order) = pipe.receive().await {
        match order {
            Order::Draw => {
                held.extend(std::iter::from_fn(|| pool.try_allocate(1)));
                for _ in 0..config.blocks.min(held.len()) {
                    drawn.append(held.swap_remove(rand::random_range(0..held.len())));
                }
                let number = |index| {
                    let first_word = drawn.block(index).first_chunk().copied().unwrap_or_default();
                    u64::from_ne_bytes(first_word) as usize / (config.block_size / WORD)
                };
                pipe.send(&(0..drawn.len()).map(number).collect::<Vec<_>>()).await?;
            }
            Order::Lend => {
                let cpu_before = cpu_time();
                let ticket = node.lend(std::mem::replace(&mut drawn, take(0)?), 0, digest()).await;
                pipe.send(&Lent { cpu_before, ticket }).await?;
            }
            Order::Clock => pipe.send(&cpu_time()).await?,
        }
    }
    Ok(())
}
