//! Work that goes on when its caller is dropped, because its result is a guard that must not be
//! lost: blocks that prefill lent just as the client left.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::FutureExt;
use scopeguard::ScopeGuard;
use tokio::time::timeout;

use super::release::Releaser;

/// How long abandoned work may still take.
const GRACE: Duration = Duration::from_secs(2);

/// Tells the work that nobody waits for it any more. The work is polled right after.
#[derive(Clone, Default)]
pub(super) struct Abandoned(Arc<AtomicBool>);

impl Abandoned {
    pub(super) fn is_set(&self) -> bool {
        self.0.load(Relaxed)
    }
}

/// Runs in its caller's task. If it is dropped early it goes on in a task of its own, and its
/// result is dropped there.
pub(super) fn detached<F: Future<Output: Send> + Send + 'static>(
    releaser: &Releaser,
    work: impl FnOnce(Abandoned) -> F,
) -> impl Future<Output = F::Output> {
    let abandoned = Abandoned::default();
    let mut work = scopeguard::guard(work(abandoned.clone()).boxed(), move |work| {
        abandoned.0.store(true, Relaxed);
        releaser.spawn(async { drop(timeout(GRACE, work).await) });
    });
    async move {
        let result = work.as_mut().await;
        drop(ScopeGuard::into_inner(work));
        result
    }
}
