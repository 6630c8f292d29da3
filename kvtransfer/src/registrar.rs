//! The part of a transport that registers memory.

use std::{any::Any, sync::Arc};

use bytes::Bytes;

use crate::{Memory, TransportError, TransportKind};

/// Registers memory with a transport. Only the ledger calls it.
pub(crate) trait Registrar: Send + Sync {
    fn kind(&self) -> TransportKind;

    /// The most RDMA devices for which one region may be pinned.
    fn devices_max(&self) -> u64 {
        0
    }

    fn register(&self, memory: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError>;
}

/// A transport's registration of one region.
pub(crate) trait Registration: Any + Send + Sync {
    /// The key with which peers read the region directly, for each rail.
    fn keys(&self) -> Vec<Bytes> {
        Vec::new()
    }

    /// The number of RDMA devices for which the memory is pinned.
    fn devices(&self) -> u64 {
        0
    }

    /// Called once, when no operation is left.
    fn deregister(&mut self) -> Result<(), TransportError>;
}

/// QUIC and TCP pin nothing: the ledger's own entry is all that a served read needs.
#[derive(Clone, Copy)]
pub(crate) struct Unpinned(pub(crate) TransportKind);

impl Registrar for Unpinned {
    fn kind(&self) -> TransportKind {
        self.0
    }

    fn register(&self, _: Arc<Memory>) -> Result<Box<dyn Registration>, TransportError> {
        Ok(Box::new(*self))
    }
}

impl Registration for Unpinned {
    fn deregister(&mut self) -> Result<(), TransportError> {
        Ok(())
    }
}
