//! The thread that owns the UCX worker.

use std::{
    collections::{HashMap, VecDeque},
    net::SocketAddr,
    rc::Rc,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::{Duration, Instant},
};

use bytes::Bytes;
use kvgate_ucx::{Context, EndpointId, Event, Message, Payload, RemoteKey, Worker};

use super::{
    Client, Status,
    cma::CmaReader,
    command_queue::{Command, CommandQueue},
    frame::Frame,
    is_host_memory,
    reads::Reads,
    served_reads::ServedReads,
    unpack,
    wakeup::{CallSpin, Wakeup},
};
use crate::{
    Ledger, PeerId, PeerResource, Reply, Service, TransportError, TransportKind, kernel,
    ledger::PeerGuard,
    transport::{
        MESSAGE_BYTES_MAX, ReadRequest, Setup,
        calls::{PendingCalls, Responder},
        heartbeat::{HEARTBEAT_INTERVAL, Heartbeat},
    },
};

/// The most imported keys that are cached for a peer, which has one for each of its pools.
const KEYS_PER_PEER_MAX: usize = 256;
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

struct Peer {
    name: String,
    ledger_entry: PeerGuard,
    status: Arc<Status>,
    /// The caller of `connect`, who waits until the peer's first message arrives.
    pending_connect: Option<Responder<Client>>,
    is_refused: bool,
    calls: PendingCalls,
    heartbeat: Heartbeat,
    keys: HashMap<u128, (Rc<RemoteKey>, PeerGuard)>,
}

pub(super) struct Driver {
    command_queue: Arc<CommandQueue>,
    cma: CmaReader,
    service: Option<Arc<dyn Service>>,
    ledger: Ledger,
    peers: HashMap<EndpointId, Peer>,
    /// Declared before `reads`, so that it drops first: it may still write to their blocks as it
    /// closes.
    worker: Worker,
    reads: Reads,
    served_reads: ServedReads,
    /// Only on a link that moves blocks. A gateway's calls are too far apart to poll for.
    call_spin: Option<CallSpin>,
}

impl Driver {
    pub(super) fn new(
        context: &Arc<Context>,
        command_queue: Arc<CommandQueue>,
        cma: CmaReader,
        setup: Setup,
    ) -> Result<(Self, Option<SocketAddr>), kvgate_ucx::Error> {
        let mut worker = Worker::new(context)?;
        let queue = Arc::clone(&command_queue);
        worker.on_exit(move || queue.post(Command::Stop));
        let (at, service) = setup.listen.unzip();
        let socket = at.map(|at| worker.listen(at)).transpose()?;
        let driver = Self {
            command_queue,
            cma,
            service,
            ledger: setup.ledger,
            peers: HashMap::new(),
            worker,
            reads: Reads::default(),
            served_reads: ServedReads::default(),
            call_spin: setup.moves_blocks.then(|| CallSpin::new(Instant::now())),
        };
        Ok((driver, socket))
    }

    pub(super) fn run(mut self, wakeup: Wakeup) {
        let mut last_activity = Instant::now();
        let mut commands = VecDeque::new();
        let mut running = true;
        let mut next_heartbeat = Instant::now() + HEARTBEAT_INTERVAL;
        while running {
            let now = Instant::now();
            if now >= next_heartbeat {
                self.send_heartbeats();
                next_heartbeat = now + HEARTBEAT_INTERVAL;
            }
            self.command_queue.take(&mut commands);
            let had_commands = !commands.is_empty();
            for command in commands.drain(..) {
                running &= self.handle_command(command);
            }
            if self.progress() || had_commands {
                last_activity = Instant::now();
                continue;
            }
            let idle_for = now.saturating_duration_since(last_activity);
            if Wakeup::should_spin(idle_for, self.reads.has_gets_in_flight()) {
                std::thread::yield_now();
                continue;
            }
            if let Some(spin) = self.call_spin.as_mut().filter(|spin| spin.is_due(now)) {
                std::thread::yield_now();
                spin.on_yielded(now, Instant::now());
                continue;
            }
            match self.worker.arm() {
                Ok(Some(events)) => {
                    let time = wakeup.longest_sleep(idle_for).min(next_heartbeat - now);
                    self.command_queue.sleep(wakeup.descriptor(events), time);
                }
                Ok(None) => {}
                Err(error) => {
                    tracing::error!(%error, "the UCX transport has stopped");
                    running = false;
                }
            }
        }
        self.stop();
    }

    /// Pings each peer and drops the silent ones. UCX's own keepalive does not notice a peer whose
    /// process is stopped or hung.
    fn send_heartbeats(&mut self) {
        let heartbeats =
            self.peers.iter_mut().map(|(&endpoint, peer)| (endpoint, peer.heartbeat.on_tick()));
        for (endpoint, heartbeat) in heartbeats.collect::<Vec<_>>() {
            match heartbeat {
                Ok(()) => self.send(endpoint, Frame::Ping, Bytes::new()),
                Err(silent) => self.close(endpoint, &silent),
            }
        }
    }

    fn stop(&mut self) {
        self.command_queue.close();
        for endpoint in self.peers.keys().copied().collect::<Vec<_>>() {
            self.close(endpoint, &TransportError::closed());
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        while !(self.reads.is_empty() && self.served_reads.is_empty()) && Instant::now() < deadline
        {
            self.progress();
        }
    }

    /// Returns false if the driver must stop.
    fn handle_command(&mut self, command: Command) -> bool {
        match command {
            Command::Connect { to, responder } => self.connect(to, responder),
            Command::Call { to, request, responder } => self.call(to, request, responder),
            Command::Read { from, request } => self.read(from, request),
            Command::Reply { to, call, reply } => self.send(to, Frame::Reply(call), reply),
            Command::StopCancelledReads => self.reads.stop_cancelled(&mut self.worker),
            Command::Close(endpoint) => self.close(endpoint, &TransportError::closed()),
            Command::Stop => return false,
        }
        true
    }

    /// Returns whether anything happened.
    fn progress(&mut self) -> bool {
        let reads = &mut self.reads;
        let mut arrived = Vec::new();
        let mut receive = |Message { from, header, data }: Message<'_>| match Frame::decode(header)
        {
            Ok(Frame::Data(read, position)) => reads.on_data(from, read, position, data),
            Ok(_) if data.len() > MESSAGE_BYTES_MAX => {
                arrived.push((from, Err(TransportError::Malformed)))
            }
            frame => arrived.push((from, frame.map(|frame| (frame, Bytes::copy_from_slice(data))))),
        };
        let mut busy = self.worker.progress(&mut receive);
        for (from, message) in arrived {
            match message {
                Ok((frame, payload)) => self.on_message(from, frame, payload),
                Err(error) => self.refuse(from, &error),
            }
        }
        // Handle only the events queued so far. Each may start a send that completes at once, which
        // would keep this loop from ending.
        for event in self.worker.take_events() {
            busy = true;
            self.on_event(event);
        }
        busy
    }

    fn on_event(&mut self, event: Event) {
        match event {
            Event::Accepted(endpoint) => self.add_peer(endpoint, "incoming".into(), None),
            Event::Failed(endpoint, error) => {
                self.close(endpoint, &TransportError::connection(error))
            }
            Event::Completed(token, outcome) => {
                let succeeded = outcome.is_ok();
                let outcome = outcome.map_err(TransportError::connection);
                if !self.reads.on_completed(&mut self.worker, token, outcome) {
                    self.served_reads.on_completed(&mut self.worker, token, succeeded);
                }
            }
        }
    }

    /// A dialer of another version gets one ping, whose header tells it ours. Closing now could lose
    /// that ping, so the endpoint stays until the dialer leaves, sends more, or counts as silent.
    fn refuse(&mut self, from: EndpointId, error: &TransportError) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        if matches!(error, TransportError::Version(_))
            && peer.pending_connect.is_none()
            && !peer.is_refused
        {
            peer.is_refused = true;
            error.log_refusal("a peer on UCX");
            self.send(from, Frame::Ping, Bytes::new());
        } else {
            self.close(from, error);
        }
    }

    fn on_message(&mut self, from: EndpointId, frame: Frame, payload: Bytes) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        peer.heartbeat.on_message();
        if let Some(pending_connect) = peer.pending_connect.take() {
            let lanes =
                peer.status.lanes.get_or_init(|| self.worker.lanes(from).unwrap_or_default());
            if lanes.for_host_memory() == "tcp" && kernel::rdma_devices() > 0 {
                tracing::warn!(peer = peer.name, "UCX uses TCP, though this host has RDMA");
            }
            let status = Arc::clone(&peer.status);
            let command_queue = Arc::clone(&self.command_queue);
            let client = Client { id: from, status, command_queue, cma: self.cma.clone() };
            let _ = pending_connect.send(Ok(client));
        }
        match (frame, &self.service) {
            (Frame::Ping, _) => {}
            (Frame::Hello, _) => self.send(from, Frame::Ping, Bytes::new()),
            (Frame::Call(call), Some(service)) => {
                let command_queue = Arc::clone(&self.command_queue);
                let reply =
                    move |reply| command_queue.post(Command::Reply { to: from, call, reply });
                service.call(PeerId(peer.ledger_entry.id()), payload, Reply(Box::new(reply)));
            }
            (Frame::Reply(call), _) => peer.calls.answer(call, payload),
            (Frame::Read(read), _) => {
                self.served_reads.start(&mut self.worker, &self.ledger, (from, read), &payload);
            }
            (Frame::Cancel(read), _) => self.served_reads.cancel(from, read),
            (Frame::Refused(read), _) => self.reads.on_refused(from, read),
            _ => self.close(from, &TransportError::Malformed),
        }
    }

    /// Sends only a hello until the peer has answered. Before that, UCX does not know the lane, and
    /// 1.13 treats every message as short, so `rc_verbs` drops the long ones.
    fn connect(&mut self, to: SocketAddr, responder: Responder<Client>) {
        match self.worker.connect(to) {
            Ok(endpoint) => {
                self.add_peer(endpoint, to.to_string(), Some(responder));
                self.send(endpoint, Frame::Hello, Bytes::new());
            }
            Err(error) => drop(responder.send(Err(TransportError::connection(error)))),
        }
    }

    fn add_peer(
        &mut self,
        endpoint: EndpointId,
        name: String,
        pending_connect: Option<Responder<Client>>,
    ) {
        let ledger_entry =
            self.ledger.track_peer(PeerResource::Endpoint, TransportKind::Ucx, name.clone());
        let peer = Peer {
            name,
            ledger_entry,
            status: Arc::default(),
            pending_connect,
            is_refused: false,
            calls: PendingCalls::default(),
            heartbeat: Heartbeat::default(),
            keys: HashMap::new(),
        };
        self.peers.insert(endpoint, peer);
    }

    fn call(&mut self, to: EndpointId, request: Bytes, responder: Responder<Bytes>) {
        if let Some(call) = self.peers.get_mut(&to).and_then(|peer| peer.calls.open(responder)) {
            self.send(to, Frame::Call(call), request);
        }
    }

    fn send(&mut self, to: EndpointId, frame: Frame, payload: Bytes) {
        if let (Some(spin), Frame::Call(_) | Frame::Reply(_)) = (&mut self.call_spin, &frame) {
            spin.on_call(Instant::now());
        }
        if let Err(error) =
            self.worker.send(to, frame.encode(), Payload::Owned(payload.into()), None)
        {
            self.close(to, &TransportError::connection(error));
        }
    }

    fn read(&mut self, from: EndpointId, request: Box<ReadRequest>) {
        let imported = match self.import(from, &request) {
            Ok(imported) => imported,
            Err(error) => return request.destination.finish(Err(error)),
        };
        let peer = self.peers.get(&from);
        let source_kind = request.key.kind;
        let destination_kind = request.destination.region().memory().kind();
        self.reads.start(&mut self.worker, from, request, imported.clone());
        if let (Some(peer), Some(key)) = (peer, imported) {
            peer.status.emulated(source_kind, destination_kind).store(key.is_emulated(), Relaxed);
        }
    }

    /// Returns the peer's unpacked key, or `None` if the peer has to serve the read.
    fn import(
        &mut self,
        from: EndpointId,
        request: &ReadRequest,
    ) -> Result<Option<Rc<RemoteKey>>, TransportError> {
        let key = &request.key;
        let peer = self.peers.get_mut(&from).ok_or_else(TransportError::closed)?;
        if peer.status.direct_host_lane().is_none() && is_host_memory(request) {
            return Ok(None);
        }
        if let Some((imported, _)) = peer.keys.get(&key.secret) {
            return Ok(Some(Rc::clone(imported)));
        }
        if peer.keys.len() >= KEYS_PER_PEER_MAX {
            peer.keys.clear();
        }
        let (packed, _) = unpack(key).ok_or(TransportError::Access)?;
        let imported = self.worker.import_key(from, packed).map_err(TransportError::connection)?;
        imported.keep_mapped(key.at(0));
        let ledger_entry =
            self.ledger.track_peer(PeerResource::RemoteKey, TransportKind::Ucx, peer.name.clone());
        peer.keys.insert(key.secret, (Rc::clone(&imported), ledger_entry));
        Ok(Some(imported))
    }

    fn close(&mut self, endpoint: EndpointId, error: &TransportError) {
        let Some(Peer { ledger_entry, status, pending_connect, calls, keys, .. }) =
            self.peers.remove(&endpoint)
        else {
            return;
        };
        status.closed.store(true, Relaxed);
        drop(keys);
        self.worker.close(endpoint);
        self.reads.on_closed(endpoint, error);
        calls.fail(error);
        let _ = pending_connect.map(|pending_connect| pending_connect.send(Err(error.clone())));
        if let Some(service) = &self.service {
            service.peer_gone(PeerId(ledger_entry.id()));
        }
    }
}
