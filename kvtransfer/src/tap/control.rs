//! A process's tap, and the service at its control address.

use std::{collections::BTreeMap, net::IpAddr, sync::Arc, time::Instant};

use bytes::Bytes;
use parking_lot::Mutex;

use super::{
    calls::{Call, call, dial, link_config},
    holds::Holds,
    injector::Injector,
    records::Records,
    status::{Status, holdings},
};
use crate::{Address, Ledger, Link, PeerId, Record, Reply, Service, TransportError, lease::wire};

/// The service at the control address. It answers even while the engine's own threads are busy.
struct Lender {
    ledger: Ledger,
    holds: Mutex<Holds>,
    records: Mutex<Records>,
    injector: Mutex<Option<Arc<Injector>>>,
    versions: Mutex<BTreeMap<String, String>>,
}

impl Lender {
    fn status(&self) -> Option<Status> {
        let injector = self.injector.lock().clone()?;
        let (injected, challenge) = injector.progress()?;
        let (peers, holdings) = holdings(&self.ledger.snapshot());
        let (abilities, versions) = (injector.abilities.clone(), self.versions.lock().clone());
        Some(Status { abilities, versions, injected, peers, holdings, challenge })
    }
}

impl Service for Lender {
    fn call(&self, _: PeerId, request: Bytes, reply: Reply) {
        let Ok(call) = wire::decode(&request) else { return };
        reply.send(match call {
            Call::IsHeld { request } => wire::encode(&self.holds.lock().is_held(request)),
            Call::Report { request, record } => {
                if let Some(record) = Record::parse(record.as_bytes()) {
                    self.records.lock().add(request, record, Instant::now());
                }
                wire::encode(&())
            }
            Call::GetRecord { request } => {
                wire::encode(&self.records.lock().get(request).map(|record| record.to_string()))
            }
            Call::GetStatus => wire::encode(&self.status()),
            Call::SetPlan { order, signature } => wire::encode(&match &*self.injector.lock() {
                Some(injector) => injector.obey(order, signature),
                None => Err("it injects no faults".into()),
            }),
        });
    }

    fn peer_gone(&self, _: PeerId) {}
}

/// The tap of one process. Clones share it.
#[derive(Clone)]
pub struct Tap(Arc<Shared>);

struct Shared {
    link: Link,
    lender: Arc<Lender>,
    listener: Mutex<Option<(Link, Address)>>,
    collector: Mutex<Option<Address>>,
}

impl Tap {
    /// Starts a tap that reports to `ledger`. It must be called inside a Tokio runtime.
    pub fn new(ledger: &Ledger) -> Result<Self, TransportError> {
        Ok(Self(Arc::new(Shared {
            link: dial()?,
            lender: Arc::new(Lender {
                ledger: ledger.clone(),
                holds: Mutex::default(),
                records: Records::new().into(),
                injector: Mutex::default(),
                versions: Mutex::default(),
            }),
            listener: Mutex::default(),
            collector: Mutex::default(),
        })))
    }

    /// Opens the control address on a free port of `host`, unless it is open already, and returns
    /// the address.
    pub fn listen(&self, host: IpAddr) -> Result<Address, TransportError> {
        let _inside = self.0.link.runtime().enter();
        let mut listener = self.0.listener.lock();
        if let Some((_, address)) = &*listener {
            return Ok(address.clone());
        }
        let lender = Arc::clone(&self.0.lender);
        let started = Link::listen(&link_config(), (host, 0).into(), lender, &Ledger::new(0))?;
        Ok(listener.insert(started).1.clone())
    }

    /// Sends the records of this process's writes to `collector`, the one tap that keeps the
    /// records of all the engine's ranks.
    pub fn report_to(&self, collector: Address) {
        *self.0.collector.lock() = Some(collector);
    }

    /// Passes the fault plans that arrive at the control address to `injector`. Until this is
    /// called, they are refused.
    pub fn allow_faults(&self, injector: Arc<Injector>) {
        *self.0.lender.injector.lock() = Some(injector);
    }

    /// Notes the versions of the engine and its libraries, for a drill's report.
    pub fn set_versions(&self, versions: BTreeMap<String, String>) {
        *self.0.lender.versions.lock() = versions;
    }

    /// Records that the engine holds these requests' blocks for a peer.
    pub fn hold(&self, requests: Vec<String>) {
        let mut holds = self.0.lender.holds.lock();
        requests.into_iter().for_each(|request| holds.begin(request));
        self.0.lender.ledger.observe_leases(holds.len());
    }

    /// Call this before the engine frees these requests' blocks. Returns the requests whose blocks
    /// may be freed now. A request that has a [`WriteGuard`] is returned by a later call.
    pub fn release(&self, requests: Vec<String>) -> Vec<String> {
        let mut holds = self.0.lender.holds.lock();
        let freed = holds.end(requests);
        self.0.lender.ledger.observe_leases(holds.len());
        freed
    }

    /// Keeps a request's blocks held while they are written to a peer. `None` if they are gone.
    pub fn begin_write(&self, request: &str) -> Option<WriteGuard> {
        let is_held = self.0.lender.holds.lock().begin_write(request);
        is_held.then(|| WriteGuard { tap: self.clone(), request: request.to_owned() })
    }

    pub(super) fn ledger(&self) -> &Ledger {
        &self.0.lender.ledger
    }

    pub(super) fn link(&self) -> &Link {
        &self.0.link
    }

    /// Stores a record where the gateway will ask for it: at the `lender` of a read, or for a write
    /// in this engine.
    pub(super) fn leave(&self, request: &str, record: Record, lender: Option<&Address>) {
        let Some(keeper) = lender.cloned().or_else(|| self.0.collector.lock().clone()) else {
            return self.0.lender.records.lock().add(request, record, Instant::now());
        };
        let (link, request) = (self.0.link.clone(), request.to_owned());
        self.0.link.runtime().spawn(async move {
            let report = Call::Report { request: &request, record: &record.to_string() };
            // A lost record fails no transfer.
            let _ = call::<()>(&link, &keeper, &report).await;
        });
    }
}

/// Keeps a request's blocks held until it is dropped.
pub struct WriteGuard {
    tap: Tap,
    request: String,
}

impl Drop for WriteGuard {
    fn drop(&mut self) {
        self.tap.0.lender.holds.lock().end_write(&self.request);
    }
}
