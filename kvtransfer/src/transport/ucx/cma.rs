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

use crate::{TransportError, threads, transport::ReadRequest};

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

    pub(super) fn read(&self, pid: i32, read: ReadRequest) {
        let threads = Arc::clone(&self.threads);
        self.runtime.spawn(async move {
            let first = Arc::clone(&threads).acquire_owned();
            let Some(Ok(first)) = read.cancelled.run_until_cancelled(first).await else {
                return read.destination.finish(Err(TransportError::Cancelled));
            };
            let more = (1..read.source.len() / BYTES_PER_THREAD)
                .map_while(|_| Arc::clone(&threads).try_acquire_owned().ok());
            let permits: Vec<_> = more.chain([first]).collect();
            spawn_blocking(move || {
                let copy = CopyJob { pid, read, next: AtomicUsize::new(0) };
                let outcome = copy.on_threads(permits.len());
                drop(permits);
                copy.read.destination.finish(outcome);
            });
        });
    }
}

struct CopyJob {
    pid: i32,
    read: ReadRequest,
    /// The stream position of the next chunk that no thread has taken.
    next: AtomicUsize,
}

impl CopyJob {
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
        while !self.read.cancelled.is_cancelled() {
            let start = self.next.fetch_add(CHUNK_BYTES, Relaxed);
            if start >= self.read.source.len() {
                return Ok(());
            }
            self.copy(start..self.read.source.len().min(start + CHUNK_BYTES))?;
        }
        Err(TransportError::Cancelled)
    }

    fn copy(&self, mut part: Range<usize>) -> Result<(), TransportError> {
        let ReadRequest { key, source, destination, .. } = &self.read;
        let base = destination.region().memory().address();
        while !part.is_empty() {
            let remote = source.iovecs(key.address as usize, part.clone());
            let local = destination.extents().iovecs(base, part.clone());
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
            unsafe { destination.on_received(part.start..part.start + copied) };
            part.start += copied;
        }
        Ok(())
    }
}
