//! Reads on the `cma` lane, where UCX has found that this process may read the peer's memory.
//!
//! A get there is one `process_vm_readv` on the worker's thread. Here the same call takes hundreds
//! of blocks at once, and a large read is shared among a few threads.
#![allow(unsafe_code, reason = "the kernel writes to the destination's raw memory")]

use std::{
    io,
    ops::Range,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use tokio::{
    runtime::Handle,
    sync::{OwnedSemaphorePermit, Semaphore},
};

use crate::{TransportError, threads, transport::ReadRequest};

/// More threads would only contend for the memory bus.
const THREADS_MAX: usize = 4;
/// How much a thread copies at a time. Its cache still holds the chunk when it is hashed.
const CHUNK_BYTES: usize = 256 << 10;
/// Threads take turns by stripes. One lock covers the page tables of 2 MiB, so in shorter stripes
/// they would wait for each other.
const STRIPE_BYTES_MAX: usize = 2 << 20;
const STRIPE_BYTES_MIN: usize = 128 << 10;
/// With this many stripes in a read, the threads finish at about the same time.
const STRIPES_MIN: usize = 16;
/// Up to this size the caller copies too, which is quicker than waiting for another thread.
const CALLER_BYTES_MAX: usize = 1 << 20;
/// A read gets one thread for each part of this size.
const BYTES_PER_THREAD: usize = 384 << 10;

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
        let len = read.source.len();
        let stripe_bytes =
            (len / STRIPES_MIN).next_power_of_two().clamp(STRIPE_BYTES_MIN, STRIPE_BYTES_MAX);
        let job =
            Arc::new(CopyJob { pid, read, stripe_bytes, next: 0.into(), failure: OnceLock::new() });
        if len <= CALLER_BYTES_MAX {
            self.add_helpers(&job);
            return job.copy_stripes();
        }
        let reader = self.clone();
        self.runtime.spawn(async move {
            let first = Arc::clone(&reader.threads).acquire_owned();
            let Some(Ok(first)) = job.read.cancelled.run_until_cancelled(first).await else {
                // The read is cancelled, so this copies nothing and completes it.
                return job.copy_stripes();
            };
            reader.add_helpers(&job);
            reader.start_thread(job, first);
        });
    }

    /// Starts the threads that the read should have besides its first, as far as any are free.
    fn add_helpers(&self, job: &Arc<CopyJob>) {
        let wanted = (job.read.source.len() / BYTES_PER_THREAD).min(threads::cores());
        for permit in (1..wanted).map_while(|_| Arc::clone(&self.threads).try_acquire_owned().ok())
        {
            self.start_thread(Arc::clone(job), permit);
        }
    }

    fn start_thread(&self, job: Arc<CopyJob>, permit: OwnedSemaphorePermit) {
        self.runtime.spawn_blocking(move || {
            job.copy_stripes();
            drop(permit);
        });
    }
}

struct CopyJob {
    pid: i32,
    read: ReadRequest,
    stripe_bytes: usize,
    /// The stream position of the next stripe that no thread has taken.
    next: AtomicUsize,
    failure: OnceLock<TransportError>,
}

impl CopyJob {
    /// The last thread to stop completes the read.
    fn copy_stripes(self: Arc<Self>) {
        if let Err(error) = self.copy_until_done() {
            let _ = self.failure.set(error);
        }
        if let Some(Self { read, failure, .. }) = Arc::into_inner(self) {
            read.destination.finish(failure.into_inner().map_or(Ok(()), Err));
        }
    }

    fn copy_until_done(&self) -> Result<(), TransportError> {
        let len = self.read.source.len();
        while let start = self.next.fetch_add(self.stripe_bytes, Relaxed)
            && start < len
        {
            let end = len.min(start + self.stripe_bytes);
            for chunk in (start..end).step_by(CHUNK_BYTES) {
                if self.read.cancelled.is_cancelled() {
                    return Err(TransportError::Cancelled);
                }
                self.copy(chunk..end.min(chunk + CHUNK_BYTES))?;
            }
        }
        Ok(())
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
