//! Shared by the gateway, the shim and the engine: binding, the ready line, and graceful shutdown.

use std::{fmt::Display, io, net::SocketAddr, pin::pin, time::Duration};

use anyhow::Context;
use kvgate_http::{Listener, Origin};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio_util::sync::CancellationToken;

use crate::output;

/// Raises the soft limit on open files to the hard limit, if it can. Each stream takes one or two
/// descriptors, and the usual soft limit is only 1024.
pub(crate) fn raise_descriptor_limit() {
    let limit = getrlimit(Resource::Nofile);
    let _ = setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit });
}

/// Binds a listener. An error names `flag`, the flag that sets the port.
pub(crate) fn bind(address: SocketAddr, flag: &str) -> anyhow::Result<Listener> {
    raise_descriptor_limit();
    Listener::bind(address).with_context(|| format!("cannot listen on {address} (see {flag})"))
}

pub(crate) fn announce(what: impl Display, origin: &Origin) {
    output::line(format_args!("{what} is ready on {origin}"));
}

/// Handlers for SIGINT and SIGTERM. Once they are installed, neither signal ends the process.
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

    /// Runs `serving` until a signal comes. Then it cancels `stop`, and waits for `serving` to
    /// finish, for `grace` to pass, or for a second signal.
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
