//! Workers from a TOML file, which is read again as it changes.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::BoxFuture;
use kvgate_stored::{Document, FileError};
use serde::Deserialize;
use tokio::time::sleep;

use super::source::{DiscoveryError, Source};
use crate::config::WorkerSpec;

/// Polling also sees a file that is replaced, or reached by a link, as a mounted `ConfigMap` is.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    workers: Vec<WorkerSpec>,
}

pub(super) struct WatchedFile {
    path: PathBuf,
    /// The text that the workers were last taken from. `None` if the file could not be read.
    applied: Option<Document>,
    first: Option<Vec<WorkerSpec>>,
}

impl WatchedFile {
    pub(super) fn open(path: &Path) -> Result<Self, FileError> {
        let document = Document::read(path)?;
        let first = Some(document.parse::<List>()?.workers);
        Ok(Self { path: path.into(), applied: Some(document), first })
    }
}

impl Source for WatchedFile {
    fn next(&mut self) -> BoxFuture<'_, Result<Vec<WorkerSpec>, DiscoveryError>> {
        Box::pin(async {
            if let Some(first) = self.first.take() {
                return Ok(first);
            }
            let mut last = self.applied.clone();
            loop {
                sleep(POLL_INTERVAL).await;
                let read = Document::read(&self.path);
                // A file that is being written may be good TOML with half of its workers.
                let is_settled = read.as_ref().ok() == last.as_ref();
                last = read.as_ref().ok().cloned();
                if is_settled && last != self.applied {
                    self.applied = last;
                    return Ok(read?.parse::<List>()?.workers);
                }
            }
        })
    }
}
