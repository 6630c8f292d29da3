//! Reads on the `cma` lane, where UCX has found that this process may read the peer's memory.
//!
//! A get there is one `process_vm_readv` on the worker's thread. Here the same call takes hundreds
//! of blocks at once, and a large read is shared among a few threads.
#![allow(unsafe_code, reason = "the kernel writes to the destination's raw memory")]

use std::{
    io,
    num::NonZero,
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
    transport::{Cancel, Destination},
};

/// More threads would only contend for the memory bus.
const THREADS_MAX: usize = 4;
/// How much a thread copies before it checks for a cancel.
const CHUNK_BYTES: usize = 1 << 20;
/// The kernel's `UIO_MAXIOV`.
const RANGES_MAX: usize = 1024;

#[derive(Clone)]
pub(super) struct CmaReader {
    threads: Arc<Semaphore>,
    runtime: Handle,
}

impl CmaReader {
    pub(super) fn new() -> Self {
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(THREADS_MAX);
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
            let more = (1..source.len() / (2 * CHUNK_BYTES))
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
            self.copy(start..start + CHUNK_BYTES)?;
        }
        Err(TransportError::Cancelled)
    }

    fn copy(&self, part: Range<usize>) -> Result<(), TransportError> {
        let base = self.destination.region().memory().address();
        let element = |address: usize, iov_len| libc::iovec { iov_base: address as _, iov_len };
        let (remote, local): (Vec<_>, Vec<_>) = (self.source)
            .copies_to(self.destination.extents(), part)
            .map(|(from, to)| {
                (element(self.key.at(from) as usize, to.len()), element(base + to.start, to.len()))
            })
            .unzip();
        for (remote, local) in remote.chunks(RANGES_MAX).zip(local.chunks(RANGES_MAX)) {
            let count = local.len() as _;
            // SAFETY: the destination owns the local ranges, and no two chunks overlap.
            let copied = unsafe {
                libc::process_vm_readv(self.pid, local.as_ptr(), count, remote.as_ptr(), count, 0)
            };
            match (usize::try_from(copied), io::Error::last_os_error()) {
                (Ok(len), _) if len == local.iter().map(|range| range.iov_len).sum::<usize>() => {}
                (Err(_), error) if error.raw_os_error() != Some(libc::EFAULT) => {
                    return Err(TransportError::connection(error));
                }
                _ => return Err(TransportError::Access),
            }
        }
        Ok(())
    }
}
