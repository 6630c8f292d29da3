//! Reads on the `cma` lane, where UCX has found that this process may read the peer's memory.
//!
//! A get there is one `process_vm_readv` on the worker's thread. Here the same call takes hundreds
//! of blocks at once, and a large read is shared among a few threads.
#![allow(unsafe_code, reason = "the kernel writes to the destination's raw memory")]

use std::{
    io,
    ops::Range,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    thread,
};

use tokio::{runtime::Handle, sync::Semaphore, task::spawn_blocking};
use tokio_util::sync::CancellationToken;

use crate::{
    TransportError,
    extents::Extents,
    ledger::RegionKey,
    threads,
    transport::{Cancel, Destination},
};

/// More threads would only contend for the memory bus.
const THREADS_MAX: usize = 4;
/// How much a thread copies at a time. Its cache still holds the chunk when it is hashed.
const CHUNK_BYTES: usize = 256 << 10;
/// A read gets one thread for each part of this size.
const BYTES_PER_THREAD: usize = 2 << 20;

#[derive(Clone)]
pub(super) struct CmaReader {
    threads: Arc<Semaphore>,
    runtime: Handle,
}

impl CmaReader {
    pub(super) fn new() -> Self {
        let threads = threads::cores().min(THREADS_MAX);
        Self { threads: Arc::new(Semaphore::new(threads)), runtime: Handle::current() }
    }

    pub(super) fn read(
        &self,
        pid: i32,
        key: RegionKey,
        source: Extents,
        destination: Destination,
    ) -> Cancel {
        let threads = Arc::clone(&self.threads);
        let token = CancellationToken::new();
        let cancelled = token.clone();
        self.runtime.spawn(async move {
            let first = cancelled.run_until_cancelled(Arc::clone(&threads).acquire_owned()).await;
            let Some(Ok(first)) = first else {
                return destination.finish(Err(TransportError::Cancelled));
            };
            let more = (1..source.len() / BYTES_PER_THREAD)
                .map_while(|_| Arc::clone(&threads).try_acquire_owned().ok());
            let permits: Vec<_> = more.chain([first]).collect();
            spawn_blocking(move || {
                let next = AtomicUsize::new(0);
                let copy = CopyJob { pid, key, source, destination: &destination, cancelled, next };
                let outcome = copy.on_threads(permits.len());
                drop(permits);
                destination.finish(outcome);
            });
        });
        Box::new(move || token.cancel())
    }
}

struct CopyJob<'a> {
    pid: i32,
    key: RegionKey,
    source: Extents,
    destination: &'a Destination,
    cancelled: CancellationToken,
    /// The stream position of the next chunk that no thread has taken.
    next: AtomicUsize,
}

impl CopyJob<'_> {
    fn on_threads(&self, count: usize) -> Result<(), TransportError> {
        thread::scope(|scope| {
            // If a thread cannot start, the other threads copy its share.
            let helpers: Vec<_> = (1..count)
                .flat_map(|_| thread::Builder::new().spawn_scoped(scope, || self.copy_chunks()))
                .collect();
            let joined = helpers.into_iter().map(|helper| helper.join());
            let own = self.copy_chunks();
            joined.fold(own, |all, one| all.and(one.unwrap_or(Err(TransportError::Cancelled))))
        })
    }

    fn copy_chunks(&self) -> Result<(), TransportError> {
        while !self.cancelled.is_cancelled() {
            let start = self.next.fetch_add(CHUNK_BYTES, Relaxed);
            if start >= self.source.len() {
                return Ok(());
            }
            self.copy(start..self.source.len().min(start + CHUNK_BYTES))?;
        }
        Err(TransportError::Cancelled)
    }

    fn copy(&self, mut part: Range<usize>) -> Result<(), TransportError> {
        let base = self.destination.region().memory().address();
        while !part.is_empty() {
            let remote = self.source.iovecs(self.key.address as usize, part.clone());
            let local = self.destination.extents().iovecs(base, part.clone());
            // SAFETY: the destination owns the local ranges, and no two chunks overlap.
            let copied = unsafe {
                libc::process_vm_readv(
                    self.pid,
                    local.as_ptr(),
                    local.len() as _,
                    remote.as_ptr(),
                    remote.len() as _,
                    0,
                )
            };
            // The copy stops where the shorter list ends, or before a page that cannot be read.
            let copied = match (usize::try_from(copied), io::Error::last_os_error()) {
                (Ok(len @ 1..), _) => len,
                (Err(_), error) if error.raw_os_error() != Some(libc::EFAULT) => {
                    return Err(TransportError::connection(error));
                }
                _ => return Err(TransportError::Access),
            };
            // SAFETY: the next copy starts after these bytes.
            unsafe { self.destination.on_received(part.start..part.start + copied) };
            part.start += copied;
        }
        Ok(())
    }
}
