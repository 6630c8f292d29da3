//! The task that owns one queue pair.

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
    Client, Host,
    frame::{Frame, Inbox, Outbox},
    meeting::Wire,
    reads::{Order, Reads},
};
use crate::{
    PeerId, PeerResource, Reply, Service, TransportError, TransportKind,
    ledger::PeerGuard,
    transport::{
        calls::{Calls, Done},
        pulse::{BEAT, Pulse},
    },
};

const COMMANDS_MAX: usize = 16_384;

pub(super) enum Command {
    Call { request: Bytes, done: Done<Bytes> },
    Reply { call: u64, reply: Bytes },
    Read(Box<Order>),
}

impl Command {
    pub(super) fn refuse(self, error: TransportError) {
        match self {
            Self::Call { done, .. } => drop(done.send(Err(error))),
            Self::Read(order) => order.landing.finish(Err(error)),
            // The caller times out.
            Self::Reply { .. } => {}
        }
    }
}

pub(super) struct Driver {
    wire: Wire,
    commands: mpsc::Receiver<Command>,
    /// For replies, which may be sent from any thread.
    own: Arc<Client>,
    service: Option<Arc<dyn Service>>,
    calls: Calls,
    reads: Reads,
    inbox: Inbox,
    outbox: Outbox,
    pulse: Pulse,
    listed: PeerGuard,
}

impl Driver {
    pub(super) fn new(
        wire: Wire,
        peer: SocketAddr,
        host: &Host,
        service: Option<Arc<dyn Service>>,
    ) -> (Self, Client) {
        let listed =
            host.ledger.list_peer(PeerResource::Endpoint, TransportKind::Verbs, peer.to_string());
        let ((sender, commands), closed) = (mpsc::channel(COMMANDS_MAX), host.stop.child_token());
        let own = Arc::new(Client { commands: sender.clone(), closed: closed.clone() });
        let (calls, reads, inbox, outbox, pulse) = Default::default();
        let driver =
            Self { wire, commands, own, service, calls, reads, inbox, outbox, pulse, listed };
        (driver, Client { commands: sender, closed })
    }

    pub(super) async fn run(mut self) {
        let Err(why) = self.serve().await;
        tracing::debug!(%why, "a verbs connection has ended");
        self.own.closed.cancel();
        let Wire { pair, messages, socket } = self.wire;
        match pair.close() {
            Ok(()) => self.reads.fail(&why),
            Err(error) => tracing::error!(%error, "quarantined the reads of a queue pair"),
        }
        drop((messages, socket));
        self.calls.fail(&TransportError::connection(why));
        if let Some(service) = &self.service {
            service.peer_gone(PeerId(self.listed.id()));
        }
    }

    async fn serve(&mut self) -> Result<std::convert::Infallible, TransportError> {
        let completions = watch(self.wire.pair.as_fd()).map_err(TransportError::connection)?;
        let mut beats = interval_at(Instant::now() + BEAT, BEAT);
        beats.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            let is_drained = self.take_completions()?;
            self.post()?;
            tokio::select! {
                () = self.own.closed.cancelled() => return Err(TransportError::closed()),
                _ = self.wire.socket.read_u8() => return Err(TransportError::connection("the peer left")),
                () = tokio::task::yield_now(), if !is_drained => {}
                ready = completions.readable() => ready.map_err(TransportError::connection)?.clear_ready(),
                Some(command) = self.commands.recv() => self.obey(command),
                _ = beats.tick() => {
                    self.pulse.beat()?;
                    self.outbox.push(Frame::Ping, Bytes::new())?;
                }
            }
        }
    }

    fn obey(&mut self, command: Command) {
        match command {
            Command::Read(order) => self.reads.start(order),
            // If there is no room for it, the caller times out.
            Command::Reply { call, reply } => drop(self.outbox.push(Frame::Reply(call), reply)),
            Command::Call { request, done } => {
                if let Some(call) = self.calls.open(done)
                    && let Err(error) = self.outbox.push(Frame::Call(call), request)
                {
                    self.calls.answer(call, Err(error));
                }
            }
        }
    }

    fn post(&mut self) -> Result<(), TransportError> {
        loop {
            let sent =
                self.wire.pair.send(self.outbox.parts()).map_err(TransportError::connection)?;
            if sent == 0 {
                return self.reads.post(&mut self.wire.pair);
            }
            self.outbox.advance(sent);
        }
    }

    /// Returns whether that was all of them.
    fn take_completions(&mut self) -> Result<bool, TransportError> {
        let polled = self.wire.pair.poll(|event| {
            self.pulse.heard();
            match event {
                Event::Received(bytes) => self.inbox.push(bytes),
                Event::ChainDone => self.reads.on_chain_done(),
            }
        });
        while let Some((frame, payload)) = self.inbox.next_frame()? {
            match (frame, &self.service) {
                (Frame::Ping, _) => {}
                (Frame::Reply(call), _) => self.calls.answer(call, Ok(payload)),
                (Frame::Call(call), Some(service)) => {
                    let own = Arc::clone(&self.own);
                    let reply = move |reply| own.post(Command::Reply { call, reply });
                    service.call(PeerId(self.listed.id()), payload, Reply(Box::new(reply)));
                }
                (Frame::Call(_), None) => return Err(TransportError::Malformed),
            }
        }
        polled.map_err(|error| match error {
            kvgate_rdma::Error::RemoteAccess => TransportError::Access,
            error => TransportError::connection(error),
        })
    }
}

#[allow(unsafe_code, reason = "Tokio has no safe way to watch a descriptor")]
fn watch(descriptor: BorrowedFd<'_>) -> io::Result<AsyncFd<OwnedFd>> {
    // SAFETY: an `OwnedFd` stays open, and the same, for as long as it lives.
    Ok(unsafe {
        AsyncFd::register_with_interest(descriptor.try_clone_to_owned()?, Interest::READABLE)
    }?)
}
