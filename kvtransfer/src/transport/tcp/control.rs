//! The control socket of a session: calls, replies and pings.

use std::{convert::Infallible, sync::Arc};

use bytes::Bytes;
use tokio::io::{AsyncReadExt, AsyncWriteExt, ReadHalf, WriteHalf};

use super::stream::Stream;
use crate::{
    TransportError,
    transport::{
        channel::{Answerer, Channel},
        frame::{Frame, FrameDecoder},
        heartbeat::{self, Heartbeat},
    },
};

const BUFFER_BYTES: usize = 16 << 10;

/// Runs the socket until it closes. The session ends with it.
pub(super) async fn run(channel: &Arc<Channel>, stream: Stream, answerer: Answerer<'_>) {
    let (input, output) = tokio::io::split(stream);
    let Err(error) = tokio::select! {
        () = channel.closed.cancelled() => Err(TransportError::closed()),
        result = receive(channel, input, answerer) => result,
        result = send(channel, output) => result,
    };
    tracing::debug!(%error, "a TCP session has ended");
    channel.closed.cancel();
    channel.fail_calls(&error);
}

async fn send(
    channel: &Channel,
    mut output: WriteHalf<Stream>,
) -> Result<Infallible, TransportError> {
    loop {
        channel.has_frames.notified().await;
        let queued = std::mem::take(&mut *channel.send_queue.lock());
        let bytes = queued.parts().collect::<Vec<_>>().concat();
        output.write_all(&bytes).await?;
        output.flush().await?;
    }
}

async fn receive(
    channel: &Arc<Channel>,
    mut input: ReadHalf<Stream>,
    answerer: Answerer<'_>,
) -> Result<Infallible, TransportError> {
    let mut buffer = vec![0; BUFFER_BYTES];
    let mut decoder = FrameDecoder::default();
    let mut heartbeat = Heartbeat::default();
    let mut ticks = heartbeat::ticks();
    loop {
        tokio::select! {
            read = input.read(&mut buffer) => match read? {
                0 => return Err(TransportError::connection("the peer left")),
                len => {
                    heartbeat.on_message();
                    decoder.push(&buffer[..len]);
                    channel.receive(&mut decoder, answerer)?;
                }
            },
            _ = ticks.tick() => {
                heartbeat.on_tick()?;
                channel.send(Frame::Ping, Bytes::new())?;
            }
        }
    }
}
