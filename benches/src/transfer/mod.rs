//! How fast one process fetches scattered blocks from another's pool.
//!
//! Each round draws new random blocks, and reads them into adjacent blocks. The timed window is the
//! whole protocol: lend, claim, read, commit, and both checksums if they are on. Every byte is
//! checked outside that window. CPU time is that of both processes.

mod lender;
mod plot;
mod reader;

use std::{io, net::SocketAddr, time::Duration};

use kvtransfer::{
    Digest, Ledger, LinkConfig, Node, NodeConfig, Pool, Ticket, TransportKind, Verify,
};
use rustix::time::{ClockId, clock_gettime};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

pub use self::{
    lender::run_lender,
    plot::plot,
    reader::{Report, measure},
};

const WORD: usize = size_of::<u64>();
const LINE_BYTES_MAX: u64 = 256 << 20;
/// The limit on concurrent transfers, and on short-lived peers.
const CONCURRENCY_MAX: usize = 1024;

/// What to measure.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Config {
    /// The transport.
    pub transport: TransportKind,
    /// The size of a block, in whole 8-byte words.
    pub block_size: usize,
    /// The blocks in one transfer.
    pub blocks: usize,
    /// The transfers in one round, which run at once.
    pub concurrency: usize,
    /// The new peers that connect, fetch one block and leave, during each round.
    pub churn: usize,
    /// The size of the pool that the blocks are drawn from.
    pub pool_bytes: usize,
    /// Whether checksums are taken, besides the lease's confirmation.
    pub checksums: bool,
    /// The timed rounds. One more goes before them, as a warm-up.
    pub rounds: usize,
}

/// The settings that each of the two processes takes from its own flags.
#[derive(Clone, Debug)]
pub struct ProcessConfig {
    /// The link's settings. The run overrides its transport.
    pub link: LinkConfig,
    /// Where its transport listens.
    pub listen: SocketAddr,
    /// The most that it registers.
    pub budget_bytes: u64,
}

/// Why there are no figures.
#[derive(Debug, thiserror::Error)]
pub enum BenchError {
    /// The settings do not fit together.
    #[error(
        "blocks must be whole 8-byte words, and a round's transfers, at most 1024, must fit the pool"
    )]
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

/// A command from the reader to the lender.
#[derive(Serialize, Deserialize)]
enum Command {
    /// Begins a run, in place of the last. It has no answer.
    Start(Config),
    /// Answered, for each transfer of a round, with the numbers of the blocks that were drawn.
    Draw,
    /// Answered with a [`LendResponse`].
    Lend,
    /// Answered with the lender's CPU time.
    CpuTime,
    /// Answered with the total of the lender's open leases and endpoints.
    OpenResources,
}

#[derive(Serialize, Deserialize)]
struct LendResponse {
    cpu_before: Duration,
    tickets: Vec<Ticket>,
}

impl Config {
    /// Fails if it cannot be run.
    pub fn check(&self) -> Result<(), BenchError> {
        let blocks = self.blocks.saturating_mul(self.concurrency).saturating_add(self.churn);
        let fits = (1..=self.pool_bytes).contains(&self.block_size.saturating_mul(blocks))
            && self.concurrency.max(self.churn) <= CONCURRENCY_MAX
            && self.block_size.is_multiple_of(WORD);
        if fits { Ok(()) } else { Err(BenchError::Shape) }
    }

    /// The number of blocks in each transfer of a round. The transfers of short-lived peers come
    /// last.
    fn transfers(&self) -> impl Iterator<Item = usize> + use<> {
        std::iter::repeat_n(self.blocks, self.concurrency).chain(std::iter::repeat_n(1, self.churn))
    }

    /// Starts a node with a pool of `blocks` blocks. Huge pages are off, as they are when NIXL and
    /// Mooncake are measured.
    fn start(&self, process: &ProcessConfig, blocks: usize) -> Result<BenchNode, BenchError> {
        self.check()?;
        rustix::thread::disable_transparent_huge_pages(true).map_err(io::Error::from)?;
        let mut config = NodeConfig::default();
        let ledger = Ledger::new(process.budget_bytes);
        config.link = process.link.clone();
        config.listen = process.listen;
        config.link.transport = Some(self.transport);
        config.verify = if self.checksums { Verify::Checksum } else { Verify::Lease };
        let node = Node::start(config, &ledger)?;
        Ok(BenchNode { pool: node.pool("bench", self.block_size, blocks)?, node, ledger })
    }

    /// What a block of the pool holds: word `i` of the pool is `i`.
    fn words_of(&self, block: usize) -> impl Iterator<Item = [u8; WORD]> + use<> {
        let first = block.wrapping_mul(self.block_size / WORD) as u64;
        (0..).map(move |word| first.wrapping_add(word).to_le_bytes())
    }
}

struct BenchNode {
    node: Node,
    pool: Pool,
    ledger: Ledger,
}

fn digest() -> Digest {
    Digest::of([])
}

fn cpu_time() -> Duration {
    clock_gettime(ClockId::ProcessCPUTime).try_into().unwrap_or_default()
}

/// Lines of JSON, to and from the other process.
pub struct ControlChannel {
    input: BufReader<Box<dyn AsyncRead + Unpin>>,
    output: Box<dyn AsyncWrite + Unpin>,
}

impl ControlChannel {
    /// A channel over a child process's pipes, or over the two halves of a socket.
    pub fn new(
        input: impl AsyncRead + Unpin + 'static,
        output: impl AsyncWrite + Unpin + 'static,
    ) -> Self {
        Self { input: BufReader::new(Box::new(input)), output: Box::new(output) }
    }

    async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.output.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?;
        self.output.flush().await
    }

    /// `None` once the other process has closed its end.
    async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut line = String::new();
        if (&mut self.input).take(LINE_BYTES_MAX).read_line(&mut line).await? == 0 {
            return Ok(None);
        }
        Ok(Some(serde_json::from_str(&line)?))
    }

    async fn ask<T: DeserializeOwned>(&mut self, command: Command) -> io::Result<T> {
        self.send(&command).await?;
        self.receive().await?.ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}
