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
    time::{Instant, MissedTickBehavior, interval_at},
};

use super::{
    Client, Shared,
    handshake::Established,
    reads::{ReadRequest, Reads},
};
use crate::{
    PeerId, PeerResource, Reply, Service, TransportError, TransportKind,
    ledger::PeerGuard,
    transport::{
        calls::{PendingCalls, Responder},
        frame::{Frame, FrameDecoder, SendQueue},
        heartbeat::{HEARTBEAT_INTERVAL, Heartbeat},
    },
};

const COMMANDS_MAX: usize = 16_384;

pub(super) enum Command {
    Call { request: Bytes, responder: Responder<Bytes> },
    Reply { call: u64, reply: Bytes },
    Read(Box<ReadRequest>),
}

impl Command {
    pub(super) fn refuse(self, error: TransportError) {
        match self {
            Self::Call { responder, .. } => drop(responder.send(Err(error))),
            Self::Read(request) => request.destination.finish(Err(error)),
            // A dropped reply makes the caller time out.
            Self::Reply { .. } => {}
        }
    }
}

pub(super) struct Driver {
    established: Established,
    commands: mpsc::Receiver<Command>,
    /// A handle to this driver's own queue, through which replies are sent from any thread.
    handle: Arc<Client>,
    service: Option<Arc<dyn Service>>,
    calls: PendingCalls,
    reads: Reads,
    /// The chain that the peer's device refused, if that is what ended the connection.
    refused_chain: Option<u64>,
    decoder: FrameDecoder,
    send_queue: SendQueue,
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
        let ledger_entry = shared.ledger.track_peer(
            PeerResource::Endpoint,
            TransportKind::Verbs,
            peer.to_string(),
        );
        let (sender, commands) = mpsc::channel(COMMANDS_MAX);
        let closed = shared.stop.child_token();
        let handle = Arc::new(Client { commands: sender.clone(), closed: closed.clone() });
        let driver = Self {
            reads: Reads::new(established.rail),
            refused_chain: None,
            established,
            commands,
            handle,
            service,
            calls: PendingCalls::default(),

            decoder: FrameDecoder::default(),
            send_queue: SendQueue::default(),
            heartbeat: Heartbeat::default(),
            ledger_entry,
        };
        (driver, Client { commands: sender, closed })
    }

    pub(super) async fn run(mut self) {
        let Err(error) = self.serve().await;
        tracing::debug!(%error, "a verbs connection has ended");
        self.handle.closed.cancel();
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
        self.calls.fail(&error);
        if let Some(service) = &self.service {
            service.peer_gone(PeerId(self.ledger_entry.id()));
        }
    }

    async fn serve(&mut self) -> Result<std::convert::Infallible, TransportError> {
        let completions =
            watch(self.established.pairs.as_fd()).map_err(TransportError::connection)?;
        let mut heartbeats = interval_at(Instant::now() + HEARTBEAT_INTERVAL, HEARTBEAT_INTERVAL);
        heartbeats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_drained = self.take_completions()?;
            self.post()?;
            tokio::select! {
                () = self.handle.closed.cancelled() => return Err(TransportError::closed()),
                _ = self.established.socket.read_u8() => return Err(TransportError::connection("the peer left")),
                () = tokio::task::yield_now(), if !is_drained => {}
                ready = completions.readable() => ready.map_err(TransportError::connection)?.clear_ready(),
                Some(command) = self.commands.recv() => self.handle_command(command),
                _ = heartbeats.tick() => {
                    self.heartbeat.on_tick()?;
                    self.send_queue.push(Frame::Ping, Bytes::new())?;
                }
            }
        }
    }

    fn handle_command(&mut self, command: Command) {
        match command {
            Command::Read(request) => self.reads.start(request),
            // If the send queue is full, the reply is dropped and the caller times out.
            Command::Reply { call, reply } => drop(self.send_queue.push(Frame::Reply(call), reply)),
            Command::Call { request, responder } => {
                if let Some(call) = self.calls.open(responder)
                    && let Err(error) = self.send_queue.push(Frame::Call(call), request)
                {
                    self.calls.answer(call, Err(error));
                }
            }
        }
    }

    fn post(&mut self) -> Result<(), TransportError> {
        loop {
            let sent = self
                .established
                .pairs
                .send(self.send_queue.parts())
                .map_err(TransportError::connection)?;
            if sent == 0 {
                return self.reads.post(&mut self.established.pairs);
            }
            self.send_queue.advance(sent);
        }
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
        while let Some((frame, payload)) = self.decoder.next_frame()? {
            match (frame, &self.service) {
                (Frame::Ping, _) => {}
                (Frame::Reply(call), _) => self.calls.answer(call, Ok(payload)),
                (Frame::Call(call), Some(service)) => {
                    let handle = Arc::clone(&self.handle);
                    let reply = move |reply| handle.post(Command::Reply { call, reply });
                    service.call(PeerId(self.ledger_entry.id()), payload, Reply(Box::new(reply)));
                }
                (Frame::Call(_), None) => return Err(TransportError::Malformed),
            }
        }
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
