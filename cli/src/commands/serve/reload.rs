//! Reads the settings again when one of their files changes, or on SIGHUP.

use std::{path::PathBuf, sync::Arc, time::Duration};

use anyhow::ensure;
use arc_swap::ArcSwap;
use kvgate_gateway::Gateway;
use tokio::{signal::unix::Signal, time::timeout};

use super::{Args, Layers, config::Settings};

/// Polling also sees a file that is replaced, or reached by a link, as a mounted `ConfigMap` is.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

pub(super) struct Reloader {
    pub(super) gateway: Gateway,
    pub(super) given: Layers,
    pub(super) running: Layers,
    pub(super) settings: Arc<ArcSwap<Settings>>,
    pub(super) files: Files,
}

/// The files that settings came from, and what they held.
#[derive(Clone, PartialEq)]
pub(super) struct Files(Vec<(PathBuf, Option<Vec<u8>>)>);

impl Files {
    pub(super) fn of(args: &Args) -> Self {
        Self::read(
            [&args.config, &args.security.tls_cert, &args.security.tls_key].into_iter().flatten(),
        )
    }

    /// A pipe cannot be read twice.
    fn read<'a>(paths: impl Iterator<Item = &'a PathBuf>) -> Self {
        let content = |path: &PathBuf| path.is_file().then(|| std::fs::read(path).ok()).flatten();
        Self(paths.map(|path| (path.clone(), content(path))).collect())
    }
}

impl Reloader {
    pub(super) async fn run(mut self, mut hangups: Signal) {
        let mut last = self.files.clone();
        loop {
            let is_asked = timeout(POLL_INTERVAL, hangups.recv()).await.is_ok();
            let now = Files::read(self.files.0.iter().map(|(path, _)| path));
            // A file that is being written may be good TOML with half of its keys.
            let is_settled = std::mem::replace(&mut last, now) == last;
            if is_asked || (is_settled && last != self.files) {
                self.files = last.clone();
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
        let files = Files::of(&args);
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
        // What was read before the reload is kept, so that a change during it is seen.
        if !files.0.iter().map(|file| &file.0).eq(self.files.0.iter().map(|file| &file.0)) {
            self.files = files;
        }
        let changed = layers.differences(&self.running);
        self.running = layers;
        Ok(changed)
    }
}
