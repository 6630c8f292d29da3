//! An audit, which runs on a thread of its own.

use std::{
    io,
    sync::{Arc, mpsc},
    thread,
};

use tokio::sync::{oneshot, watch};

use crate::{Accounts, Report, auditor::Auditor, procfs::Status};

const REQUESTS_MAX: usize = 16;

/// How closely an audit looks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// For a hunt: it samples page faults throughout, and judges the whole run.
    Thorough,
    /// For always: it judges the last ten minutes, and samples page faults only after it has seen
    /// growth.
    Standing,
}

/// Why there are no accounts.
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
    Silent,
}

pub(crate) enum Request {
    Accounts(oneshot::Sender<Arc<Accounts>>),
    Report(oneshot::Sender<Report>),
    ForgetTrend(oneshot::Sender<()>),
}

/// A running audit of a process and its descendants. It ends with its last clone.
#[derive(Clone)]
pub struct Audit {
    requests: mpsc::SyncSender<Request>,
    accounts: watch::Receiver<Arc<Accounts>>,
}

impl Audit {
    /// Returns once there are accounts. A `memory_limit` on the tree replaces its cgroup's.
    pub async fn start(
        pid: u32,
        mode: Mode,
        memory_limit: Option<u64>,
    ) -> Result<Self, AuditError> {
        // `/proc` also answers to the id of any of its threads.
        let root = Status::of(pid).ok_or(AuditError::NoProcess(pid))?.process;
        let (requests, incoming) = mpsc::sync_channel(REQUESTS_MAX);
        let (published, accounts) = watch::channel(Arc::default());
        let (started, outcome) = oneshot::channel();
        thread::Builder::new().name("kvgate-audit".into()).spawn(move || {
            match Auditor::new(root, mode, memory_limit, published) {
                Ok(auditor) => {
                    let _ = started.send(Ok(()));
                    auditor.run(&incoming);
                }
                Err(error) => drop(started.send(Err(error))),
            }
        })?;
        outcome.await.map_err(|_| AuditError::Silent)??;
        Ok(Self { requests, accounts })
    }

    /// The latest accounts. They are renewed each second, and at least their trend is new then.
    pub fn accounts(&self) -> watch::Receiver<Arc<Accounts>> {
        self.accounts.clone()
    }

    /// Accounts that are drawn up now.
    pub async fn fresh_accounts(&self) -> Result<Arc<Accounts>, AuditError> {
        self.ask(Request::Accounts).await
    }

    /// All that has been found so far.
    pub async fn report(&self) -> Result<Report, AuditError> {
        self.ask(Request::Report).await
    }

    /// Judges from now on only, for example because a start-up is over.
    pub async fn forget_trend(&self) -> Result<(), AuditError> {
        self.ask(Request::ForgetTrend).await
    }

    async fn ask<T>(&self, request: fn(oneshot::Sender<T>) -> Request) -> Result<T, AuditError> {
        let (reply, answer) = oneshot::channel();
        self.requests.try_send(request(reply)).map_err(|_| AuditError::Silent)?;
        answer.await.map_err(|_| AuditError::Silent)
    }
}
