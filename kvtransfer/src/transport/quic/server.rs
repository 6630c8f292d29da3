//! The side of a QUIC connection that answers.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use quinn::{Endpoint, Incoming, RecvStream, SendStream};
use tokio::{sync::oneshot, task::JoinSet, time::timeout};

use super::{CALL, READ, REFUSED, client::CALL_PRIORITY, config};
use crate::{
    Credentials, Ledger, PeerId, PeerResource, Reply, Service, TransportError, TransportKind,
    transport::{MESSAGE_BYTES_MAX, ServedRead, tls},
};

const CONNECTIONS_MAX: usize = 4096;
const REQUEST_TIMEOUT: Duration = Duration::from_secs(10);
/// Small enough to be still in the CPU's cache when it is encrypted.
const CHUNK_BYTES: usize = 128 << 10;

/// Serves until the endpoint is closed.
pub(super) async fn accept(
    endpoint: Endpoint,
    credentials: Option<Credentials>,
    service: Arc<dyn Service>,
    ledger: Ledger,
) {
    while let Some(incoming) = endpoint.accept().await {
        if endpoint.open_connections() >= CONNECTIONS_MAX {
            incoming.refuse();
        } else {
            tokio::spawn(serve(
                incoming,
                credentials.clone(),
                Arc::clone(&service),
                ledger.clone(),
            ));
        }
    }
}

/// Credentials may have been renewed since the endpoint was made, so each handshake reads them anew.
async fn handshake(
    incoming: Incoming,
    credentials: Option<Credentials>,
) -> Result<quinn::Connection, TransportError> {
    let current = credentials.map(|credentials| config::server(credentials.server()));
    let connecting = match current.transpose().map_err(TransportError::connection)? {
        Some(current) => incoming.accept_with(current.into()),
        None => incoming.accept(),
    };
    connecting.map_err(tls::quic_error)?.await.map_err(tls::quic_error)
}

async fn serve(
    incoming: Incoming,
    credentials: Option<Credentials>,
    service: Arc<dyn Service>,
    ledger: Ledger,
) {
    let address = incoming.remote_address().to_string();
    let connection = match handshake(incoming, credentials).await {
        Ok(connection) => connection,
        Err(error) => return error.log_refusal(address),
    };
    let ledger_entry = ledger.track_peer(PeerResource::Endpoint, TransportKind::Quic, address);
    let peer = PeerId(ledger_entry.id());
    // QUIC's limit on concurrent streams bounds this set.
    let mut streams = JoinSet::new();
    while let Ok((mut send, receive)) = connection.accept_bi().await {
        let service = Arc::clone(&service);
        let ledger = ledger.clone();
        streams.spawn(async move {
            if answer(&mut send, receive, peer, &*service, &ledger).await.is_none() {
                let _ = send.reset(REFUSED);
            }
        });
        while streams.try_join_next().is_some() {}
    }
    streams.shutdown().await;
    service.peer_gone(peer);
}

async fn answer(
    send: &mut SendStream,
    mut receive: RecvStream,
    peer: PeerId,
    service: &dyn Service,
    ledger: &Ledger,
) -> Option<()> {
    let request = timeout(REQUEST_TIMEOUT, receive.read_to_end(1 + MESSAGE_BYTES_MAX)).await;
    let request = Bytes::from(request.ok()?.ok()?);
    match *request.first()? {
        CALL => {
            let (sender, reply) = oneshot::channel();
            let responder = Reply(Box::new(move |bytes| drop(sender.send(bytes))));
            service.call(peer, request.slice(1..), responder);
            send.set_priority(CALL_PRIORITY).ok()?;
            send.write_chunk(reply.await.ok()?).await.ok()
        }
        READ => {
            let (region, source) = ServedRead::admit(&request[1..], ledger)?;
            for start in (0..source.len()).step_by(CHUNK_BYTES) {
                let mut chunk = Vec::with_capacity(CHUNK_BYTES.min(source.len() - start));
                for (_, range) in source.slice(start..start.saturating_add(CHUNK_BYTES)) {
                    region.memory().copy_to(range, &mut chunk);
                }
                send.write_chunk(chunk.into()).await.ok()?;
            }
            Some(())
        }
        _ => None,
    }
}
