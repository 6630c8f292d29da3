//! Reads the settings again when one of their files changes, or on SIGHUP.

use std::{sync::Arc, time::Duration};

use anyhow::ensure;
use arc_swap::ArcSwap;
use kvgate_gateway::Gateway;
use kvgate_stored::Watch;
use tokio::{signal::unix::Signal, time::timeout};

use super::{Args, Layers, config::Settings};

const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Reloader {
    pub(super) gateway: Gateway,
    /// The command line alone.
    pub(super) given: Layers,
    /// The merged settings that are in effect.
    pub(super) running: Layers,
    pub(super) settings: Arc<ArcSwap<Settings>>,
    pub(super) files: Watch,
}

/// Watches the files that these settings came from.
pub(super) fn watch_files(args: &Args) -> Watch {
    let paths = [&args.config, &args.security.tls_cert, &args.security.tls_key];
    Watch::new(paths.into_iter().flatten().cloned())
}

impl Reloader {
    pub(super) async fn run(mut self, mut hangups: Signal) {
        loop {
            let is_asked = timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
            if self.files.poll() || is_asked {
                self.files.accept();
                let outcome = self.reload();
                match &outcome {
                    // Only the names, since values may be keys.
                    Ok(changed) => {
                        tracing::info!(changed = changed.join(", "), "the settings are reloaded")
                    }
                    Err(error) => tracing::error!("keeping the old settings: {error:#}"),
                }
                let outcome = if outcome.is_ok() { "ok" } else { "refused" };
                metrics::counter!("kvgate_reloads_total", "outcome" => outcome).increment(1);
            }
        }
    }

    /// Returns the names of the settings that have changed.
    fn reload(&mut self) -> anyhow::Result<Vec<String>> {
        let mut layers = self.given.completed()?;
        let fixed = layers.keep_fixed(&self.running);
        let args = layers.serve_args()?;
        let old = self.settings.load();
        let files = watch_files(&args);
        let mut new = args.settings(old.gateway.link.clone(), old.gateway.worker_tls.clone())?;
        ensure!(
            new.tls.is_some() == old.tls.is_some(),
            "TLS is turned on or off only by a restart"
        );
        // A file that was cut short is often still good TOML.
        ensure!(
            old.gateway.keys.clients.is_empty() || !new.gateway.keys.clients.is_empty(),
            "it has no client_key, which would let anyone in. Only a restart turns the keys off"
        );
        ensure!(
            old.gateway.tenancy.tenant_header.is_none()
                || new.gateway.tenancy.tenant_header.is_some(),
            "it has no trust_tenant_header, which would make its tenants one. Only a restart turns that off"
        );
        ensure!(
            old.metrics_key.is_none() || new.metrics_key.is_some(),
            "it has no metrics_key, which would let anyone in. Only a restart turns the key off"
        );
        if let (Some(listening), Some(newer)) = (&old.tls, &new.tls) {
            listening.replace(newer);
        }
        new.tls.clone_from(&old.tls);
        self.gateway.reload(new.gateway.clone());
        self.settings.store(Arc::new(new));
        if !fixed.is_empty() {
            tracing::warn!("these change only with a restart: {}", fixed.join(", "));
        }
        // The old watch is kept if it can be, so that it sees a change made during this reload.
        if files.paths() != self.files.paths() {
            self.files = files;
        }
        let changed = layers.differences(&self.running);
        self.running = layers;
        Ok(changed)
    }
}
