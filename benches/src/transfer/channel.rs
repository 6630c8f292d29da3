//! What the reader and the lender tell each other.

use std::{io, time::Duration};

use kvtransfer::Ticket;
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader};

use super::config::Config;

const LINE_BYTES_MAX: u64 = 256 << 20;

/// A command from the reader to the lender.
#[derive(Serialize, Deserialize)]
pub(super) enum Command {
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
pub(super) struct LendResponse {
    pub(super) cpu_before: Duration,
    pub(super) tickets: Vec<Ticket>,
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

    pub(super) async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        self.output.write_all((serde_json::to_string(message)? + "\n").as_bytes()).await?;
        self.output.flush().await
    }

    /// `None` once the other process has closed its end.
    pub(super) async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        let mut line = String::new();
        if (&mut self.input).take(LINE_BYTES_MAX).read_line(&mut line).await? == 0 {
            return Ok(None);
        }
        Ok(Some(serde_json::from_str(&line)?))
    }

    pub(super) async fn ask<T: DeserializeOwned>(&mut self, command: Command) -> io::Result<T> {
        self.send(&command).await?;
        self.receive().await?.ok_or(io::ErrorKind::UnexpectedEof.into())
    }
}
