//! Plain TCP, or mutual TLS if the link has credentials.
//!
//! A session is one control socket, for calls and pings, and a few data sockets. On a data socket
//! the reader asks for a piece of a read, and the lender sends it straight from its pool. A lender
//! with several addresses gets one session on each, as its [rails](super::rails).

mod client;
mod control;
mod server;
mod stream;

use std::{net::SocketAddr, sync::Arc};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio_util::sync::{CancellationToken, DropGuard};

use self::{client::Dialer, server::Server};
use super::{
    Address, Connection, Connector, Failure, Setup, Transport, TransportError, TransportKind,
    listener,
    rails::{RAILS_MAX, Rails},
};
use crate::registrar::Unpinned;

/// Opens every socket. A listener of another version answers with its own, in place of a [`Welcome`].
const GREETING: &[u8; 16] = b"kvtransfer/tcp/1";
/// The byte after the greeting says what the socket is for. The session's id follows.
const CONTROL_SOCKET: u8 = 0;
const DATA_SOCKET: u8 = 1;
/// The lender's first byte for each piece. After `ACCEPTED`, the piece's bytes follow.
const ACCEPTED: u8 = 0;
const REFUSED: u8 = 1;
/// The most sockets that each listening address keeps open.
const INCOMING_MAX: usize = 16_384;

/// The listener's answer to the greeting on a control socket.
#[derive(Serialize, Deserialize)]
pub(super) struct Welcome {
    /// The listener's further addresses.
    rails: Vec<SocketAddr>,
}

struct Tcp {
    dialer: Dialer,
    moves_blocks: bool,
    loopback_only: bool,
    _stop_on_drop: DropGuard,
}

pub(super) fn start(setup: &Setup) -> Result<Transport, Failure> {
    let stop = CancellationToken::new();
    let address = listen(setup, &stop)?.map(|socket| Address::new(TransportKind::Tcp, socket));
    let credentials = setup.config.credentials.clone();
    let dialer = Dialer { credentials, ledger: setup.ledger.clone(), stop: stop.clone() };
    let Setup { moves_blocks, loopback_only, .. } = *setup;
    let connector =
        Box::new(Tcp { dialer, moves_blocks, loopback_only, _stop_on_drop: stop.drop_guard() });
    Ok(Transport { connector, registrar: Arc::new(Unpinned(TransportKind::Tcp)), address })
}

/// Listens on the link's address, and on the same port of each further host. Returns the first.
fn listen(setup: &Setup, stop: &CancellationToken) -> Result<Option<SocketAddr>, String> {
    let Some((address, service)) = &setup.listen else { return Ok(None) };
    let (main_listener, address) = listener::bind(*address)?;
    let mut listeners = vec![main_listener];
    let mut rails = Vec::new();
    for &host in setup.config.rail_hosts.iter().filter(|_| setup.moves_blocks) {
        let rail = SocketAddr::new(host, address.port());
        if rail != address && !rails.contains(&rail) {
            listeners.push(listener::bind(rail)?.0);
            rails.push(rail);
        }
    }
    if listeners.len() > RAILS_MAX {
        return Err(format!("a link can have {RAILS_MAX} addresses at most"));
    }
    let server = Arc::new(Server {
        credentials: setup.config.credentials.clone(),
        service: Arc::clone(service),
        serves_reads: setup.moves_blocks,
        welcome: Welcome { rails },
        sessions: Default::default(),
        ledger: setup.ledger.clone(),
        stop: stop.clone(),
    });
    for listener in listeners {
        let server = Arc::clone(&server);
        let serve = move |socket, from| Arc::clone(&server).serve(socket, from);
        let accepting = listener::accept_forever(listener, INCOMING_MAX, serve);
        tokio::spawn(stop.clone().run_until_cancelled_owned(accepting));
    }
    Ok(Some(address))
}

#[async_trait]
impl Connector for Tcp {
    async fn connect(&self, peer: &Address) -> Result<Arc<dyn Connection>, TransportError> {
        let (first, Welcome { rails }) = self.dialer.clone().open_session(peer.socket).await?;
        if !self.moves_blocks {
            return Ok(first);
        }
        let is_allowed = |rail: &SocketAddr| !self.loopback_only || rail.ip().is_loopback();
        let addresses = [peer.socket].into_iter().chain(rails.into_iter().filter(is_allowed));
        let addresses: Vec<_> = addresses.take(RAILS_MAX).collect();
        let count = addresses.len();
        let dialer = self.dialer.clone();
        let connect = move |index: usize| {
            let opening = dialer.clone().open_session(addresses[index]);
            async { Ok(opening.await?.0) }
        };
        Ok(Arc::new(Rails::start(first, 0, count, connect).await))
    }
}
