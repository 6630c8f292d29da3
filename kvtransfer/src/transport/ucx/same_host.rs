//! Reads on the `cma` lane, where UCX has found that this process may read the peer's memory.
//!
//! A get there is one `process_vm_readv` on the worker's thread. Here the same call takes hundreds
//! of blocks at once, and a large read is shared among a few threads.
#![allow(unsafe_code, reason = "the kernel writes to the landing's raw memory")]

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
    transport::{Cancel, Landing},
};

/// More would only contend for the memory bus.
const THREADS_MAX: usize = 4;
/// What a thread copies before it looks for a cancel.
const TURN_BYTES: usize = 1 << 20;
/// The kernel's `UIO_MAXIOV`.
const RANGES_MAX: usize = 1024;

#[derive(Clone)]
pub(super) struct SameHost {
    threads: Arc<Semaphore>,
    runtime: Handle,
}

impl SameHost {
    pub(super) fn new() -> Self {
        let threads = thread::available_parallelism().map_or(1, NonZero::get).min(THREADS_MAX);
        Self { threads: Arc::new(Semaphore::new(threads)), runtime: Handle::current() }
    }

    pub(super) fn read(
        &self,
        pid: i32,
        key: RegionKey,
        source: Extents,
        landing: Landing,
    ) -> Cancel {
        let (threads, token) = (Arc::clone(&self.threads), CancellationToken::new());
        let cancelled = token.clone();
        self.runtime.spawn(async move {
            let first = cancelled.run_until_cancelled(Arc::clone(&threads).acquire_owned()).await;
            let Some(Ok(first)) = first else {
                return landing.finish(Err(TransportError::Cancelled));
            };
            let more = (1..source.len() / (2 * TURN_BYTES))
                .map_while(|_| Arc::clone(&threads).try_acquire_owned().ok());
            let permits: Vec<_> = more.chain([first]).collect();
            spawn_blocking(move || {
                let next = AtomicUsize::new(0);
                let copy = Copy { pid, key, source, landing: &landing, cancelled, next };
                let outcome = copy.on_threads(permits.len());
                drop(permits);
                landing.finish(outcome);
            });
        });
        Box::new(move || token.cancel())
    }
}

struct Copy<'a> {
    pid: i32,
    key: RegionKey,
    source: Extents,
    landing: &'a Landing,
    cancelled: CancellationToken,
    /// Where the next turn starts.
    next: AtomicUsize,
}

impl Copy<'_> {
    fn on_threads(&self, count: usize) -> Result<(), TransportError> {
        thread::scope(|scope| {
            // The others do the share of one that cannot start.
            let helpers: Vec<_> = (1..count)
                .flat_map(|_| thread::Builder::new().spawn_scoped(scope, || self.take_turns()))
                .collect();
            let joined = helpers.into_iter().map(|helper| helper.join());
            let own = self.take_turns();
            joined.fold(own, |all, one| all.and(one.unwrap_or(Err(TransportError::Cancelled))))
        })
    }

    fn take_turns(&self) -> Result<(), TransportError> {
        while !self.cancelled.is_cancelled() {
            let start = self.next.fetch_add(TURN_BYTES, Relaxed);
            if start >= self.source.len() {
                return Ok(());
            }
            self.copy(start..start + TURN_BYTES)?;
        }
        Err(TransportError::Cancelled)
    }

    fn copy(&self, part: Range<usize>) -> Result<(), TransportError> {
        let base = self.landing.region().memory().address();
        let element = |address: usize, iov_len| libc::iovec { iov_base: address as _, iov_len };
        let (remote, local): (Vec<_>, Vec<_>) = (self.source)
            .copies_to(self.landing.extents(), part)
            .map(|(from, to)| {
                (element(self.key.at(from) as usize, to.len()), element(base + to.start, to.len()))
            })
            .unzip();
        for (remote, local) in remote.chunks(RANGES_MAX).zip(local.chunks(RANGES_MAX)) {
            let count = local.len() as _;
            // SAFETY: the landing owns the local ranges, and no two turns share one.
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
