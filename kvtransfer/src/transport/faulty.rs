//! Wrappers that inject a plan's faults into a transport, its connections and its service.

use std::{
    collections::HashMap,
    sync::{Arc, Weak},
    time::{Duration, Instant},
};

use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use tokio::{
    runtime::Handle,
    time::{sleep, timeout},
};

use super::faulty_reads as reads;
use crate::{
    Address, Ledger, PeerId, Reply, Service, TransportError, TransportKind,
    extents::Extents,
    faults::{Fault, FaultKind, Faults, Operation},
    ledger::RegionKey,
    memory::Memory,
    transport::{self, Cancel, Connection, Destination, Registrar, Registration, Setup, Transport},
};

/// Starts a transport with `faults` injected. `call_timeout` is how long peers wait for a reply.
pub(crate) fn start(
    kind: TransportKind,
    mut setup: Setup,
    faults: &Faults,
    call_timeout: Duration,
) -> Result<Box<dyn Transport>, TransportError> {
    let injector = Injector { faults: faults.clone(), runtime: Handle::current(), call_timeout };
    if let Some((_, service)) = &mut setup.listen {
        *service =
            Arc::new(FaultyService { inner: Arc::clone(service), injector: injector.clone() });
    }
    let ledger = setup.ledger.clone();
    let inner = transport::start(kind, setup)?.into();
    Ok(Box::new(FaultyTransport { inner, injector, ledger, lost_peers: Arc::default() }))
}

#[derive(Clone)]
struct Injector {
    faults: Faults,
    runtime: Handle,
    call_timeout: Duration,
}

/// Until when each lost peer stays out of reach.
type LostPeers = Arc<Mutex<HashMap<Address, Instant>>>;

struct FaultyTransport {
    inner: Arc<dyn Transport>,
    injector: Injector,
    ledger: Ledger,
    lost_peers: LostPeers,
}

impl Registrar for FaultyTransport {
    fn kind(&self) -> TransportKind {
        self.inner.kind()
    }

    fn devices_max(&self) -> u64 {
        self.inner.devices_max()
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        match self.injector.faults.draw(Operation::Register) {
            Some(_) => Err(TransportError::registration("an injected fault")),
            None => self.inner.register(memory),
        }
    }
}

impl Transport for FaultyTransport {
    fn address(&self) -> Option<Address> {
        self.inner.address()
    }

    fn connect<'a>(
        &'a self,
        peer: &'a Address,
    ) -> BoxFuture<'a, Result<Arc<dyn Connection>, TransportError>> {
        Box::pin(async move {
            self.lost_peers.lock().retain(|_, until| *until > Instant::now());
            if self.lost_peers.lock().contains_key(peer) {
                return Err(lost_peer());
            }
            Ok(Arc::new(FaultyConnection {
                inner: self.inner.connect(peer).await?,
                peer: peer.clone(),
                injector: self.injector.clone(),
                transport: Arc::downgrade(&self.inner),
                ledger: self.ledger.clone(),
                lost_peers: Arc::clone(&self.lost_peers),
            }) as Arc<dyn Connection>)
        })
    }
}

struct FaultyConnection {
    inner: Arc<dyn Connection>,
    peer: Address,
    injector: Injector,
    transport: Weak<dyn Transport>,
    ledger: Ledger,
    lost_peers: LostPeers,
}

impl FaultyConnection {
    fn leak(&self, size: u64) {
        let Some(transport) = self.transport.upgrade() else { return };
        match self.ledger.register_for_peer(&*transport, size as usize, "injected-leak") {
            Ok(region) => region.leak(),
            Err(error) => tracing::warn!(%error, "could not leak a region"),
        }
    }
}

impl Connection for FaultyConnection {
    fn call(&self, request: Bytes) -> BoxFuture<'_, Result<Bytes, TransportError>> {
        Box::pin(async move {
            let Injector { faults, runtime, call_timeout } = self.injector.clone();
            match faults.draw(Operation::Call) {
                Some(Fault { kind: FaultKind::DropMessage, .. }) => std::future::pending().await,
                Some(Fault { kind: FaultKind::LostPeer, time, .. }) => {
                    self.lost_peers.lock().insert(self.peer.clone(), Instant::now() + time);
                    self.inner.close();
                    return Err(lost_peer());
                }
                Some(Fault { kind: FaultKind::RepeatMessage, time, .. }) => {
                    let inner = Arc::clone(&self.inner);
                    let request = request.clone();
                    runtime.spawn(async move {
                        sleep(time).await;
                        drop(timeout(call_timeout, inner.call(request)).await);
                    });
                }
                Some(Fault { time, .. }) => sleep(time).await,
                None => {}
            }
            self.inner.call(request).await
        })
    }

    fn read(&self, key: RegionKey, source: Extents, destination: Destination) -> Cancel {
        let Injector { faults, runtime, .. } = &self.injector;
        let Some(fault) = faults.draw(Operation::Read) else {
            return self.inner.read(key, source, destination);
        };
        if fault.kind == FaultKind::LeakRegion {
            self.leak(fault.size);
        }
        reads::Read { connection: Arc::clone(&self.inner), key, source, destination }
            .start_with_fault(fault, runtime)
    }

    fn lane(&self, source: &RegionKey, destination: &RegionKey) -> String {
        self.inner.lane(source, destination)
    }

    fn close(&self) {
        self.inner.close();
    }

    fn is_closed(&self) -> bool {
        self.inner.is_closed()
    }
}

fn lost_peer() -> TransportError {
    TransportError::connection("the peer is lost, by an injected fault")
}

struct FaultyService {
    inner: Arc<dyn Service>,
    injector: Injector,
}

impl Service for FaultyService {
    fn call(&self, peer: PeerId, request: Bytes, reply: Reply) {
        let Some(fault) = self.injector.faults.draw(Operation::Reply) else {
            return self.inner.call(peer, request, reply);
        };
        let Injector { runtime, call_timeout, .. } = self.injector.clone();
        let delay_reply = move |bytes| {
            runtime.spawn(async move {
                // Keep a dropped reply's handle until the caller has timed out. Dropping the handle
                // sooner would fail the call at once, unlike a real loss.
                let is_lost = fault.kind == FaultKind::DropMessage;
                sleep(if is_lost { call_timeout * 2 } else { fault.time }).await;
                if !is_lost {
                    reply.send(bytes);
                }
            });
        };
        self.inner.call(peer, request, Reply(Box::new(delay_reply)));
    }

    fn peer_gone(&self, peer: PeerId) {
        self.inner.peer_gone(peer);
    }
}
