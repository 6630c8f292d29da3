//! Work that goes on when its caller is dropped, because its result is a guard that must not be
//! lost: blocks that prefill lent just as the client left.

use std::{
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll, ready},
    time::Duration,
};

use futures_util::future::BoxFuture;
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
pub(super) struct Detached<'a, T: Send + 'static> {
    work: Option<BoxFuture<'static, T>>,
    abandoned: Abandoned,
    releaser: &'a Releaser,
}

impl<'a, T: Send + 'static> Detached<'a, T> {
    pub(super) fn new<F>(releaser: &'a Releaser, work: impl FnOnce(Abandoned) -> F) -> Self
    where
        F: Future<Output = T> + Send + 'static,
    {
        let abandoned = Abandoned::default();
        Self { work: Some(Box::pin(work(abandoned.clone()))), abandoned, releaser }
    }
}

impl<T: Send + 'static> Future for Detached<'_, T> {
    type Output = T;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<T> {
        let Some(work) = &mut self.work else { return Poll::Pending };
        let result = ready!(work.as_mut().poll(cx));
        self.work = None;
        Poll::Ready(result)
    }
}

impl<T: Send + 'static> Drop for Detached<'_, T> {
    fn drop(&mut self) {
        if let Some(work) = self.work.take() {
            self.abandoned.0.store(true, Relaxed);
            self.releaser.spawn(async { drop(timeout(GRACE, work).await) });
        }
    }
}
