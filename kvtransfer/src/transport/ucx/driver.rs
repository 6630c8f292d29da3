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
    Dialled, Status,
    frame::Frame,
    is_host_memory,
    mailbox::{Command, Mailbox},
    reads::{Order, Reads},
    serving::Serving,
    unpack,
};
use crate::{
    Ledger, PeerId, PeerResource, Reply, Service, TransportError, TransportKind, kernel,
    ledger::PeerGuard,
    transport::{
        MESSAGE_BYTES_MAX, Setup,
        calls::{Calls, Done},
        pulse::{BEAT, Pulse},
    },
};

/// A peer has a key for each of its pools.
const KEYS_PER_PEER_MAX: usize = 256;
const STOP_TIMEOUT: Duration = Duration::from_secs(1);

struct Peer {
    name: String,
    listed: PeerGuard,
    status: Arc<Status>,
    /// Until its first message comes.
    dialler: Option<Done<Dialled>>,
    calls: Calls,
    pulse: Pulse,
    keys: HashMap<u128, (Rc<RemoteKey>, PeerGuard)>,
}

pub(super) struct Driver {
    mailbox: Arc<Mailbox>,
    service: Option<Arc<dyn Service>>,
    ledger: Ledger,
    peers: HashMap<EndpointId, Peer>,
    /// Before the reads, which must outlive whatever it may still do as it is dropped.
    worker: Worker,
    reads: Reads,
    serving: Serving,
}

impl Driver {
    pub(super) fn new(
        context: &Arc<Context>,
        mailbox: Arc<Mailbox>,
        setup: Setup,
    ) -> Result<(Self, Option<SocketAddr>), kvgate_ucx::Error> {
        let mut worker = Worker::new(context)?;
        let (at, service) = setup.listen.unzip();
        let socket = at.map(|at| worker.listen(at)).transpose()?;
        let (peers, reads, serving) = Default::default();
        Ok((Self { mailbox, service, ledger: setup.ledger, peers, worker, reads, serving }, socket))
    }

    pub(super) fn run(mut self) {
        let mut commands = VecDeque::new();
        let (mut running, mut next_beat) = (true, Instant::now() + BEAT);
        while running {
            let now = Instant::now();
            if now >= next_beat {
                self.beat();
                next_beat = now + BEAT;
            }
            self.mailbox.take(&mut commands);
            for command in commands.drain(..) {
                running &= self.obey(command);
            }
            if self.progress() || !running {
                continue;
            }
            match self.worker.arm() {
                Ok(Some(events)) => self.mailbox.sleep(events, next_beat - now),
                Ok(None) => {}
                Err(error) => {
                    tracing::error!(%error, "the UCX transport has stopped");
                    running = false;
                }
            }
        }
        self.stop();
    }

    /// UCX's own checks pass for a peer whose process is stopped or hung.
    fn beat(&mut self) {
        let pulses = self.peers.iter_mut().map(|(&endpoint, peer)| (endpoint, peer.pulse.beat()));
        for (endpoint, pulse) in pulses.collect::<Vec<_>>() {
            match pulse {
                Ok(()) => self.send(endpoint, Frame::Ping, Bytes::new()),
                Err(silent) => self.close(endpoint, &silent),
            }
        }
    }

    fn stop(&mut self) {
        self.mailbox.close();
        for endpoint in self.peers.keys().copied().collect::<Vec<_>>() {
            self.close(endpoint, &TransportError::closed());
        }
        let deadline = Instant::now() + STOP_TIMEOUT;
        while !(self.reads.is_empty() && self.serving.is_empty()) && Instant::now() < deadline {
            self.progress();
        }
    }

    /// Returns whether to go on.
    fn obey(&mut self, command: Command) -> bool {
        match command {
            Command::Connect { to, done } => self.connect(to, done),
            Command::Call { to, request, done } => self.call(to, request, done),
            Command::Read(order) => self.read(order),
            Command::Reply { to, call, reply } => self.send(to, Frame::Reply(call), reply),
            Command::Cancel(read) => self.reads.cancel(&mut self.worker, read),
            Command::Close(endpoint) => self.close(endpoint, &TransportError::closed()),
            Command::Stop => return false,
        }
        true
    }

    /// Returns whether anything happened.
    fn progress(&mut self) -> bool {
        let (reads, mut arrived) = (&mut self.reads, Vec::new());
        let mut busy =
            self.worker.progress(
                &mut |Message { from, header, data }| match Frame::decode(header) {
                    Some(Frame::Data(read, position)) => reads.on_data(from, read, position, data),
                    Some(frame) if data.len() <= MESSAGE_BYTES_MAX => {
                        arrived.push((from, Some(frame), Bytes::copy_from_slice(data)));
                    }
                    _ => arrived.push((from, None, Bytes::new())),
                },
            );
        for (from, frame, payload) in arrived {
            self.on_message(from, frame, payload);
        }
        // Only those that are there now: a send may complete at once, and so bring the next.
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
                let (succeeded, outcome) =
                    (outcome.is_ok(), outcome.map_err(TransportError::connection));
                if !self.reads.on_completed(&mut self.worker, token, outcome) {
                    self.serving.on_completed(&mut self.worker, token, succeeded);
                }
            }
        }
    }

    fn on_message(&mut self, from: EndpointId, frame: Option<Frame>, payload: Bytes) {
        let Some(peer) = self.peers.get_mut(&from) else { return };
        peer.pulse.heard();
        if let Some(dialler) = peer.dialler.take() {
            let lane = self.worker.lane(from).ok();
            if lane.as_ref().is_some_and(|lane| lane.name == "tcp") && kernel::rdma_devices() > 0 {
                tracing::warn!(peer = peer.name, "UCX uses TCP, though this host has RDMA");
            }
            let _ = lane.map(|lane| peer.status.lane.set(lane));
            let (status, mailbox) = (Arc::clone(&peer.status), Arc::clone(&self.mailbox));
            let _ = dialler.send(Ok(Dialled { id: from, status, mailbox }));
        }
        match (frame, &self.service) {
            (Some(Frame::Ping), _) => {}
            (Some(Frame::Hello), _) => self.send(from, Frame::Ping, Bytes::new()),
            (Some(Frame::Call(call)), Some(service)) => {
                let mailbox = Arc::clone(&self.mailbox);
                let reply = move |reply| mailbox.post(Command::Reply { to: from, call, reply });
                service.call(PeerId(peer.listed.id()), payload, Reply(Box::new(reply)));
            }
            (Some(Frame::Reply(call)), _) => peer.calls.answer(call, Ok(payload)),
            (Some(Frame::Read(read)), _) => {
                self.serving.start(&mut self.worker, &self.ledger, (from, read), &payload);
            }
            (Some(Frame::Cancel(read)), _) => self.serving.cancel(from, read),
            (Some(Frame::Refused(read)), _) => self.reads.on_refused(from, read),
            _ => self.close(from, &TransportError::Malformed),
        }
    }

    /// Nothing else is sent until the peer has answered. Before that UCX does not know the lane, and
    /// 1.13 then takes any message for a short one, which `rc_verbs` drops if it is not.
    fn connect(&mut self, to: SocketAddr, done: Done<Dialled>) {
        match self.worker.connect(to) {
            Ok(endpoint) => {
                self.add_peer(endpoint, to.to_string(), Some(done));
                self.send(endpoint, Frame::Hello, Bytes::new());
            }
            Err(error) => drop(done.send(Err(TransportError::connection(error)))),
        }
    }

    fn add_peer(&mut self, endpoint: EndpointId, name: String, dialler: Option<Done<Dialled>>) {
        let listed =
            self.ledger.list_peer(PeerResource::Endpoint, TransportKind::Ucx, name.clone());
        let (status, calls, pulse, keys) = Default::default();
        self.peers.insert(endpoint, Peer { name, listed, status, dialler, calls, pulse, keys });
    }

    fn call(&mut self, to: EndpointId, request: Bytes, done: Done<Bytes>) {
        if let Some(call) = self.peers.get_mut(&to).and_then(|peer| peer.calls.open(done)) {
            self.send(to, Frame::Call(call), request);
        }
    }

    fn send(&mut self, to: EndpointId, frame: Frame, payload: Bytes) {
        if let Err(error) =
            self.worker.send(to, frame.encode(), Payload::Owned(payload.into()), None)
        {
            self.close(to, &TransportError::connection(error));
        }
    }

    fn read(&mut self, order: Box<Order>) {
        match self.import(&order) {
            Ok(imported) => self.reads.start(&mut self.worker, order, imported),
            Err(error) => order.landing.finish(Err(error)),
        }
    }

    /// The unpacked key, if the lane can use one.
    fn import(&mut self, order: &Order) -> Result<Option<Rc<RemoteKey>>, TransportError> {
        let Order { from, ref key, ref landing, .. } = *order;
        let peer = self.peers.get_mut(&from).ok_or_else(TransportError::closed)?;
        if !peer.status.lane.get().is_some_and(|lane| lane.has_rma) && is_host_memory(key, landing)
        {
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
        let listed =
            self.ledger.list_peer(PeerResource::RemoteKey, TransportKind::Ucx, peer.name.clone());
        peer.keys.insert(key.secret, (Rc::clone(&imported), listed));
        Ok(Some(imported))
    }

    fn close(&mut self, endpoint: EndpointId, why: &TransportError) {
        let Some(Peer { listed, status, dialler, calls, keys, .. }) = self.peers.remove(&endpoint)
        else {
            return;
        };
        status.closed.store(true, Relaxed);
        drop(keys);
        self.worker.close(endpoint);
        self.reads.on_closed(endpoint, why);
        calls.fail(why);
        let _ = dialler.map(|dialler| dialler.send(Err(why.clone())));
        if let Some(service) = &self.service {
            service.peer_gone(PeerId(listed.id()));
        }
    }
}
