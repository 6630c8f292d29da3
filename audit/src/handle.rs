//! The handle to an audit, which runs on a thread of its own.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
};

use tokio::sync::{oneshot, watch};

use crate::{
    Accounts, Options, Report,
    auditor::{Auditor, Request},
    procfs::Status,
};

const REQUESTS_MAX: usize = 16;

/// Why an audit cannot start or cannot answer.
#[derive(Debug, thiserror::Error)]
pub enum AuditError {
    /// The target does not exist, has ended, or is a kernel thread.
    #[error("there is no process {0}")]
    NoProcess(u32),
    /// The auditor's thread could not start.
    #[error("the auditor cannot start: {0}")]
    Start(#[from] io::Error),
    /// The auditor's thread has ended, or has too many requests waiting.
    #[error("the auditor does not answer")]
    Unresponsive,
}

/// A running audit of a process and its descendants. It stops when the last clone is dropped.
#[derive(Clone)]
pub struct Audit {
    requests: mpsc::SyncSender<Request>,
    accounts: watch::Receiver<Arc<Accounts>>,
}

impl Audit {
    /// Starts an audit, and waits for its first accounts.
    pub async fn start(pid: u32, options: Options) -> Result<Self, AuditError> {
        // `pid` may be the id of a thread, which `/proc` accepts too. The audit covers its process.
        let root = Status::of(pid).ok_or(AuditError::NoProcess(pid))?.process;
        let (requests, incoming) = mpsc::sync_channel(REQUESTS_MAX);
        let (published, accounts) = watch::channel(Arc::default());
        let (started, outcome) = oneshot::channel();
        thread::Builder::new().name("kvgate-audit".into()).spawn(move || {
            match Auditor::new(root, options, published) {
                Ok(auditor) => {
                    let _ = started.send(Ok(()));
                    auditor.run(&incoming);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        outcome.await.map_err(|_| AuditError::Unresponsive)??;
        Ok(Self { requests, accounts })
    }

    /// The latest accounts. The trend is updated each second, and the other figures after each
    /// scan.
    pub fn accounts(&self) -> watch::Receiver<Arc<Accounts>> {
        self.accounts.clone()
    }

    /// Scans the tree now, and returns the new accounts.
    pub async fn fresh_accounts(&self) -> Result<Arc<Accounts>, AuditError> {
        self.call(Auditor::fresh_accounts).await
    }

    /// The full report, as of now.
    pub async fn report(&self) -> Result<Report, AuditError> {
        self.call(Auditor::report).await
    }

    /// Discards the readings so far, for example because the target has finished starting up.
    pub async fn reset_trend(&self) -> Result<(), AuditError> {
        self.call(Auditor::reset_trend).await
    }

    async fn call<T: Send + 'static>(&self, job: fn(&mut Auditor) -> T) -> Result<T, AuditError> {
        let (reply, answer) = oneshot::channel();
        // A failed send only means that the caller no longer waits.
        let request: Request = Box::new(move |auditor| drop(reply.send(job(auditor))));
        self.requests.try_send(request).map_err(|_| AuditError::Unresponsive)?;
        answer.await.map_err(|_| AuditError::Unresponsive)
    }
}
