//! Reads a worker's own pages.

use bytes::Bytes;
use http::Response;
use kvgate_http::{Client, ClientError};

use super::borrowed_key::BorrowedKey;
use crate::{config::Config, engines::Page};

#[derive(Clone, Copy)]
pub(crate) struct Pages<'a> {
    pub(super) client: &'a Client,
    pub(super) config: &'a Config,
    pub(super) borrowed_key: &'a BorrowedKey,
    pub(crate) has_shim: bool,
}

impl Pages<'_> {
    /// Asks with the gateway's key, or else with a client's that the worker has accepted.
    pub(crate) async fn get(&self, page: Page) -> Result<Response<Bytes>, ClientError> {
        let path = match page {
            Page::Metrics if self.has_shim => "/engine/metrics",
            Page::Metrics => "/metrics",
            Page::At(path) => path,
        };
        let mut headers = self.borrowed_key.get().map(|key| key.0).unwrap_or_default();
        self.config.keys.engine.iter().for_each(|key| key.put_in(&mut headers));
        self.client.get_with(path, headers).await
    }
}
