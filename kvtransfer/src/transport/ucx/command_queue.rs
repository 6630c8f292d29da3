//! The queue through which other threads send commands to the driver's thread.

use std::{
    collections::VecDeque,
    io,
    net::SocketAddr,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    time::Duration,
};

use bytes::Bytes;
use kvgate_ucx::EndpointId;
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags, eventfd, poll};

use super::Client;
use crate::{
    TransportError,
    transport::{ReadRequest, calls::Responder},
};

/// Past this length, commands that start work are refused. Commands that end work are always
/// queued, since each accepted call, read or connection causes one at most.
const QUEUED_MAX: usize = 16_384;

pub(super) enum Command {
    Connect { to: SocketAddr, responder: Responder<Client> },
    Call { to: EndpointId, request: Bytes, responder: Responder<Bytes> },
    Read { from: EndpointId, request: Box<ReadRequest> },
    Reply { to: EndpointId, call: u64, reply: Bytes },
    StopCancelledReads,
    Close(EndpointId),
    Stop,
}

impl Command {
    fn starts_work(&self) -> bool {
        matches!(self, Self::Connect { .. } | Self::Call { .. } | Self::Read { .. })
    }

    fn refuse(self, error: TransportError) {
        match self {
            Self::Connect { responder, .. } => drop(responder.send(Err(error))),
            Self::Call { responder, .. } => drop(responder.send(Err(error))),
            Self::Read { request, .. } => request.destination.finish(Err(error)),
            Self::Reply { .. } | Self::StopCancelledReads | Self::Close(_) | Self::Stop => {}
        }
    }
}

#[derive(Default)]
struct State {
    commands: VecDeque<Command>,
    asleep: bool,
    closed: bool,
}

pub(super) struct CommandQueue {
    state: Mutex<State>,
    wakeup: OwnedFd,
}

impl CommandQueue {
    pub(super) fn new() -> io::Result<Self> {
        let wakeup = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        Ok(Self { state: Mutex::default(), wakeup })
    }

    pub(super) fn post(&self, command: Command) {
        let mut state = self.state.lock();
        if state.closed || (command.starts_work() && state.commands.len() >= QUEUED_MAX) {
            let error = if state.closed { TransportError::closed() } else { TransportError::Busy };
            drop(state);
            return command.refuse(error);
        }
        state.commands.push_back(command);
        if std::mem::take(&mut state.asleep) {
            drop(state);
            // It fails only when the counter is full, and then the driver wakes anyway.
            let _ = rustix::io::write(&self.wakeup, &1u64.to_ne_bytes());
        }
    }

    /// Swaps the waiting commands into `empty`.
    pub(super) fn take(&self, empty: &mut VecDeque<Command>) {
        std::mem::swap(&mut self.state.lock().commands, empty);
    }

    /// Returns when there is a command, `worker` is readable, or `time` is up.
    pub(super) fn sleep(&self, worker: Option<BorrowedFd<'_>>, time: Duration) {
        {
            let mut state = self.state.lock();
            if !state.commands.is_empty() {
                return;
            }
            state.asleep = true;
        }
        let descriptors = [self.wakeup.as_fd()].into_iter().chain(worker);
        let mut watched: Vec<_> =
            descriptors.map(|fd| PollFd::from_borrowed_fd(fd, PollFlags::IN)).collect();
        // A signal only ends the sleep early.
        let _ = poll(&mut watched, time.try_into().ok().as_ref());
        if !watched[0].revents().is_empty() {
            let _ = rustix::io::read(&self.wakeup, &mut [0; 8]);
        }
        self.state.lock().asleep = false;
    }

    /// Fails the queued commands, and every command that is posted later.
    pub(super) fn close(&self) {
        let waiting = {
            let mut state = self.state.lock();
            state.closed = true;
            std::mem::take(&mut state.commands)
        };
        waiting.into_iter().for_each(|command| command.refuse(TransportError::closed()));
    }
}
