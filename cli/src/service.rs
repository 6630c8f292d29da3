//! What the three services do alike: bind, say that they are ready, and drain on a signal.

use std::{fmt::Display, io, net::SocketAddr, pin::pin, time::Duration};

use anyhow::Context;
use kvgate_protocol::http::{Listener, Origin};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::output;

/// Comes before the URL, in a service's one line on stdout.
pub(crate) const READY: &str = " is ready on ";

/// Each stream takes a descriptor or two, and the usual soft limit is 1024. Failing that, it stays.
pub(crate) fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// `flag` is the one that picks the port.
pub(crate) fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<Listener> {
    raise_descriptor_limit();
    Listener::bind(address).with_context(|| format!("cannot listen on {address} (see {flag})"))
}

pub(crate) fn announce(what: impl Display, origin: &Origin) {
    output::line(format_args!("{what}{READY}{origin}"));
}

/// SIGINT and SIGTERM, which no longer end the process once this exists.
pub(crate) struct Signals([Signal; 2]);

impl Signals {
    pub(crate) fn catch() -> io::Result<Self> {
        Ok(Self([signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?]))
    }

    pub(crate) async fn next(&mut self) {
        let [interrupt, terminate] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    }

    /// Runs `serving`. At a signal it is told to `stop`, and has `grace`, or until the next signal.
    pub(crate) async fn drain(
        mut self,
        serving: impl Future<Output = ()>,
        stop: CancellationToken,
        grace: Duration,
    ) {
        let mut serving = pin!(serving);
        tokio::select! {
            () = &mut serving => return,
            () = self.next() => stop.cancel(),
        }
        tracing::info!("draining: open requests may finish");
        tokio::select! {
            () = serving => {}
            () = self.next() => {}
            () = tokio::time::sleep(grace) => tracing::warn!("the grace period is over: cutting open requests"),
        }
    }
}
