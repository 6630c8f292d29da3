//! How fast one process fetches scattered blocks from another's pool.
//!
//! Each round draws fresh random blocks, and lands them side by side. The timed window is the whole
//! protocol: lend, claim, read, commit, and both checksums if they are on. Every byte is checked
//! outside it. CPU time is that of both processes.

mod holder;
mod reader;

use std::{io, time::Duration};

use kvtransfer::{Digest, Ledger, Node, NodeConfig, Pool, Ticket, TransportKind, Verify};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};

pub use self::{
    holder::hold,
    reader::{Report, measure},
};

const WORD: usize = size_of::<u64>();

/// What to measure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// The transport.
    pub transport: TransportKind,
    /// The size of a block, in whole 8-byte words.
    pub block_size: usize,
    /// The blocks in one transfer.
    pub blocks: usize,
    /// The size of the pool that they are drawn from.
    pub pool_bytes: usize,
    /// Whether checksums are taken, besides the lease's confirmation.
    pub checksums: bool,
    /// The timed transfers. One more goes before them, as a warm-up.
    pub rounds: usize,
}

/// Why there are no figures.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    /// The settings do not fit together.
    #[error("blocks must be whole 8-byte words, and one transfer must fit the pool")]
    Shape,
    /// The transport would not start.
    #[error(transparent)]
    Transport(#[from] kvtransfer::TransportError),
    /// The memory was refused.
    #[error(transparent)]
    Register(#[from] kvtransfer::RegisterError),
    /// A transfer failed.
    #[error("a transfer failed")]
    Transfer(#[from] kvtransfer::TransferError),
    /// The other process ended, or answered out of turn.
    #[error("lost the other process")]
    Peer(#[from] io::Error),
}

/// From the reader to the holder.
#[derive(Serialize, Deserialize)]
enum Order {
    /// Answered with the numbers of the blocks that were drawn.
    Draw,
    /// Answered with a [`Lent`].
    Lend,
    /// Answered with the holder's CPU time.
    Clock,
}

#[derive(Serialize, Deserialize)]
struct Lent {
    cpu_before: Duration,
    ticket: Ticket,
}

impl Config {
    /// A node, with a pool of `blocks` blocks on small pages, which is how the peers are measured.
    fn start(&self, blocks: usize) -> Result<(Node, Pool), BenchError> {
        let fits = self
            .block_size
            .checked_mul(self.blocks)
            .is_some_and(|len| (1..=self.pool_bytes).contains(&len));
        if !fits || !self.block_size.is_multiple_of(WORD) {
            return Err(BenchError::Shape);
        }
        rustix::thread::disable_transparent_huge_pages(true).map_err(io::Error::from)?;
        let mut config = NodeConfig::default();
        config.link.transport = Some(self.transport);
        config.verify = if self.checksums { Verify::Checksum } else { Verify::Lease };
        let node = Node::start(config, &Ledger::new(self.pool_bytes as u64))?;
        let pool = node.pool("bench", self.block_size, blocks)?;
        Ok((node, pool))
    }

    /// What a block of the pool holds: word `i` of the pool is `i`.
    fn words_of(&self, block: usize) -> impl Iterator<Item = [u8; WORD]> + use<> {
        (block * self.block_size / WORD..).map(|word| (word as u64).to_ne_bytes())
    }
}

fn digest() -> Digest {
    Digest::of([])
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Lines of JSON, to and from the other process.
struct Pipe<R, W>(BufReader<R>, W);

impl<R: AsyncRead + Unpin, W: AsyncWrite + Unpin> Pipe<R, W> {
    async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.1.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?;
        self.1.flush().await
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<T> {
        let mut line = String::new();
        if self.0.read_line(&mut line).await? == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        Ok(serde_json::from_str(&line)?)
    }
}
