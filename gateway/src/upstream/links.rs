//! The gateway's `kvtransfer` links, to shims and to lenders.

use std::collections::{HashMap, hash_map::Entry};

use kvtransfer::{Address, Ledger, Link, LinkConfig, TransportError, TransportKind};
use parking_lot::Mutex;

/// One link for each transport, started when a peer first turns out to use it.
pub(crate) struct Links {
    config: LinkConfig,
    started: Mutex<HashMap<TransportKind, Link>>,
}

impl Links {
    pub(crate) fn new(config: LinkConfig) -> Self {
        Self { config, started: Mutex::default() }
    }

    pub(crate) fn to(&self, peer: &Address) -> Result<Link, TransportError> {
        match self.started.lock().entry(peer.transport()) {
            Entry::Occupied(link) => Ok(link.get().clone()),
            Entry::Vacant(place) => {
                let mut config = self.config.clone();
                config.transport = Some(peer.transport());
                Ok(place.insert(Link::dial_only(&config, &Ledger::new(0))?).clone())
            }
        }
    }
}
