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

pub(super) struct Server {
    pub(super) credentials: Option<Credentials>,
    pub(super) service: Arc<dyn Service>,
    pub(super) ledger: Ledger,
}

impl Server {
    /// Serves until the endpoint is closed.
    pub(super) async fn accept(self: Arc<Self>, endpoint: Endpoint) {
        while let Some(incoming) = endpoint.accept().await {
            if endpoint.open_connections() >= CONNECTIONS_MAX {
                incoming.refuse();
            } else {
                tokio::spawn(Arc::clone(&self).serve(incoming));
            }
        }
    }

    /// Credentials may have been renewed since the endpoint was made, so this reads them anew.
    async fn handshake(&self, incoming: Incoming) -> Result<quinn::Connection, TransportError> {
        let current = self.credentials.as_ref().map(Credentials::server).map(config::server);
        let connecting = match current.transpose().map_err(TransportError::connection)? {
            Some(current) => incoming.accept_with(current.into()),
            None => incoming.accept(),
        };
        connecting.map_err(tls::quic_error)?.await.map_err(tls::quic_error)
    }

    async fn serve(self: Arc<Self>, incoming: Incoming) {
        let from = incoming.remote_address().to_string();
        let connection = match self.handshake(incoming).await {
            Ok(connection) => connection,
            Err(error) => return error.log_refusal(from),
        };
        let ledger_entry =
            self.ledger.track_peer(PeerResource::Endpoint, TransportKind::Quic, from);
        let peer = PeerId(ledger_entry.id());
        // QUIC's limit on concurrent streams bounds this set.
        let mut streams = JoinSet::new();
        while let Ok((mut send, receive)) = connection.accept_bi().await {
            let server = Arc::clone(&self);
            streams.spawn(async move {
                if server.answer(&mut send, receive, peer).await.is_none() {
                    let _ = send.reset(REFUSED);
                }
            });
            while streams.try_join_next().is_some() {}
        }
        streams.shutdown().await;
        self.service.peer_gone(peer);
    }

    async fn answer(
        &self,
        send: &mut SendStream,
        mut receive: RecvStream,
        peer: PeerId,
    ) -> Option<()> {
        let request = timeout(REQUEST_TIMEOUT, receive.read_to_end(1 + MESSAGE_BYTES_MAX)).await;
        let request = Bytes::from(request.ok()?.ok()?);
        match *request.first()? {
            CALL => {
                let (sender, reply) = oneshot::channel();
                let responder = Reply(Box::new(move |bytes| drop(sender.send(bytes))));
                self.service.call(peer, request.slice(1..), responder);
                send.set_priority(CALL_PRIORITY).ok()?;
                send.write_chunk(reply.await.ok()?).await.ok()
            }
            READ => {
                let (region, source) = ServedRead::admit(&request[1..], &self.ledger)?;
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
}
