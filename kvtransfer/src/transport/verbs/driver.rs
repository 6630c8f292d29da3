//! The task that owns the queue pairs of one connection.

use std::{
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::Arc,
};

use bytes::Bytes;
use kvgate_rdma::Event;
use tokio::{
    io::{AsyncReadExt, Interest, unix::AsyncFd},
    sync::mpsc,
};

use super::{Client, Shared, handshake::Established, reads::Reads};
use crate::{
    PeerId, PeerResource, Service, TransportError, TransportKind,
    ledger::PeerGuard,
    transport::{
        ReadRequest,
        channel::Channel,
        frame::{Frame, FrameDecoder},
        heartbeat::{self, Heartbeat},
    },
};

const QUEUED_READS_MAX: usize = 16_384;

pub(super) struct Driver {
    established: Established,
    channel: Arc<Channel>,
    new_reads: mpsc::Receiver<Box<ReadRequest>>,
    service: Option<Arc<dyn Service>>,
    reads: Reads,
    /// The chain that the peer's device refused, if that is what ended the connection.
    refused_chain: Option<u64>,
    decoder: FrameDecoder,
    heartbeat: Heartbeat,
    ledger_entry: PeerGuard,
}

impl Driver {
    pub(super) fn new(
        established: Established,
        peer: SocketAddr,
        shared: &Shared,
        service: Option<Arc<dyn Service>>,
    ) -> (Self, Client) {
        let peer = peer.to_string();
        let (reads, new_reads) = mpsc::channel(QUEUED_READS_MAX);
        let channel = Channel::new(shared.stop.child_token());
        let driver = Self {
            reads: Reads::new(established.rail),
            refused_chain: None,
            established,
            channel: Arc::clone(&channel),
            new_reads,
            service,
            decoder: FrameDecoder::default(),
            heartbeat: Heartbeat::default(),
            ledger_entry: shared.ledger.track_peer(
                PeerResource::Endpoint,
                TransportKind::Verbs,
                peer,
            ),
        };
        (driver, Client { channel, reads })
    }

    pub(super) async fn run(mut self) {
        let Err(error) = self.serve().await;
        tracing::debug!(%error, "a verbs connection has ended");
        self.channel.closed.cancel();
        let Established { pairs, messages, socket, .. } = self.established;
        let error = match error {
            TransportError::Connection(_) => error,
            other => TransportError::connection(other),
        };
        match pairs.close() {
            Ok(()) => self.reads.fail(&error, self.refused_chain),
            Err(error) => tracing::error!(%error, "quarantined the reads of a queue pair"),
        }
        drop((messages, socket));
        self.channel.fail_calls(&error);
        if let Some(service) = &self.service {
            service.peer_gone(PeerId(self.ledger_entry.id()));
        }
    }

    async fn serve(&mut self) -> Result<std::convert::Infallible, TransportError> {
        let completions = watch(self.established.pairs.as_fd())?;
        let mut ticks = heartbeat::ticks();
        loop {
            let is_drained = self.take_completions()?;
            self.send_frames().map_err(TransportError::connection)?;
            self.reads.post(&mut self.established.pairs)?;
            tokio::select! {
                () = self.channel.closed.cancelled() => return Err(TransportError::closed()),
                _ = self.established.socket.read_u8() => return Err(TransportError::connection("the peer left")),
                () = tokio::task::yield_now(), if !is_drained => {}
                ready = completions.readable() => ready?.clear_ready(),
                () = self.channel.has_frames.notified() => {}
                Some(request) = self.new_reads.recv() => self.reads.start(request),
                _ = ticks.tick() => {
                    self.heartbeat.on_tick()?;
                    self.channel.send(Frame::Ping, Bytes::new())?;
                }
            }
        }
    }

    /// Sends until the queue is empty, or every send buffer is in use.
    fn send_frames(&mut self) -> Result<(), kvgate_rdma::Error> {
        let mut queue = self.channel.send_queue.lock();
        while let sent @ 1.. = self.established.pairs.send(queue.parts())? {
            queue.advance(sent);
        }
        Ok(())
    }

    /// Handles completions. Returns whether the completion queue is now empty.
    fn take_completions(&mut self) -> Result<bool, TransportError> {
        let polled = self.established.pairs.poll(|event| {
            self.heartbeat.on_message();
            match event {
                Event::Received(bytes) => self.decoder.push(bytes),
                Event::ChainDone(token) => self.reads.on_chain_done(token),
            }
        });
        let peer = PeerId(self.ledger_entry.id());
        self.channel.receive(&mut self.decoder, self.service.as_deref().zip(Some(peer)))?;
        if let Err(kvgate_rdma::Error::RemoteAccess { chain }) = polled {
            self.refused_chain = Some(chain);
        }
        polled.map_err(TransportError::connection)
    }
}

#[allow(unsafe_code, reason = "Tokio has no safe way to watch a descriptor")]
fn watch(descriptor: BorrowedFd<'_>) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    Ok(unsafe {
        AsyncFd::register_with_interest(descriptor.try_clone_to_owned()?, Interest::READABLE)
    }?)
}
