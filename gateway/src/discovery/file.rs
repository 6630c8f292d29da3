//! Workers from a TOML file, which is read again as it changes.

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use futures_util::future::BoxFuture;
use kvgate_protocol::stored::{Document, FileError};
use serde::Deserialize;
use tokio::time::sleep;

use super::{DiscoveryError, Member, Source};

/// Polling also sees a file that is replaced, or reached by a link, as a mounted `ConfigMap` is.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct List {
    #[serde(rename = "version")]
    _version: u32,
    #[serde(default)]
    workers: Vec<Member>,
}

pub(super) struct WatchedFile {
    path: PathBuf,
    /// What was last acted on. `None` if the file could not be read.
    taken: Option<Document>,
    first: Option<Vec<Member>>,
}

impl WatchedFile {
    pub(super) fn open(path: &Path) -> Result<Self, FileError> {
        let document = Document::read(path)?;
        let first = Some(document.parse::<List>()?.workers);
        Ok(Self { path: path.into(), taken: Some(document), first })
    }
}

impl Source for WatchedFile {
    fn next(&mut self) -> BoxFuture<'_, Result<Vec<Member>, DiscoveryError>> {
        Box::pin(async {
            if let Some(first) = self.first.take() {
                return Ok(first);
            }
            let mut last = self.taken.clone();
            loop {
                sleep(POLL_INTERVAL).await;
                let read = Document::read(&self.path);
                // A file that is being written may be good TOML with half of its workers.
                let is_settled = read.as_ref().ok() == last.as_ref();
                last = read.as_ref().ok().cloned();
                if is_settled && last != self.taken {
                    self.taken = last;
                    return Ok(read?.parse::<List>()?.workers);
                }
            }
        })
    }
}
