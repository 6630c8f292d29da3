//! One scrape of a gateway's metrics and workers.

use std::time::{Duration, Instant};

use anyhow::{Context, bail};
use bytes::Bytes;
use http::{Request, StatusCode};
use kvgate_http::{Client, Key, collect};
use kvgate_protocol::{Pieces, prometheus::Scrape};
use tokio::time::timeout;

use crate::workers::{Worker, Workers};

const TIMEOUT: Duration = Duration::from_secs(5);
const PAGE_BYTES_MAX: usize = 64 << 20;

pub(super) struct Sample {
    pub(super) taken: Instant,
    pub(super) series: Scrape,
    pub(super) workers: Vec<Worker>,
}

impl Sample {
    pub(super) async fn take(client: &Client, key: Option<&Key>) -> anyhow::Result<Self> {
        let both = async {
            tokio::try_join!(page(client, key, "/metrics"), page(client, key, "/workers"))
        };
        let (metrics, workers) =
            timeout(TIMEOUT, both).await.context("it did not answer in time")??;
        let Workers { workers } =
            serde_json::from_slice(&workers).context("its /workers is not kvgate's")?;
        Ok(Self { taken: Instant::now(), series: Scrape::parse(&metrics), workers })
    }
}

async fn page(client: &Client, key: Option<&Key>, path: &str) -> anyhow::Result<Bytes> {
    let mut request = Request::get(path).body(Pieces::default())?;
    key.inspect(|key| key.put_in(request.headers_mut()));
    let response = client.send(request).await.map_err(|error| anyhow::anyhow!("it {error}"))?;
    match response.status() {
        StatusCode::OK => Ok(collect(response.into_body(), PAGE_BYTES_MAX).await?),
        StatusCode::UNAUTHORIZED => bail!("it wants a key: see --metrics-key"),
        status => bail!("its {path} answered {status}"),
    }
}
