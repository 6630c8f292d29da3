//! Finds a model's folder, and downloads it from Hugging Face's hub if need be.
//!
//! `HF_ENDPOINT`, `HF_TOKEN`, the proxy variables and `SSL_CERT_FILE` are honoured.

use std::{
    env,
    fs::{self, File},
    io::{self, Read, Write},
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use ureq::{
    Agent,
    tls::{Certificate, RootCerts, TlsConfig},
};

use crate::{
    ModelError,
    model::llama::{SINGLE_WEIGHTS, WEIGHTS_INDEX, weight_files},
};

const REQUIRED: [&str; 3] = ["config.json", "tokenizer.json", "tokenizer_config.json"];
const OPTIONAL: [&str; 2] = ["generation_config.json", "chat_template.jinja"];
/// A marker file. It is written last, so that an interrupted download is resumed.
const COMPLETE: &str = ".complete";

/// Why there is no folder with the model.
#[derive(Debug, thiserror::Error)]
pub enum DownloadError {
    /// It is neither a folder nor a hub name.
    #[error("{0:?} is neither a folder nor a hub name such as owner/model")]
    Name(String),
    /// There is nowhere to keep it.
    #[error("there is no cache folder: set HOME or XDG_CACHE_HOME")]
    NoCache,
    /// The hub did not deliver a file.
    #[error("cannot download {0}: {1}")]
    Download(String, ureq::Error),
    /// The cache could not be written.
    #[error("cannot write to {path}: {1}", path = .0.display())]
    Cache(PathBuf, io::Error),
    /// Its index of weights is wrong.
    #[error(transparent)]
    Model(#[from] ModelError),
}

/// A callback that gets a file's name, the bytes received so far, and the file's size if known.
pub type Progress<'a> = &'a mut dyn FnMut(&str, u64, Option<u64>);

/// Returns the folder of `model`, which is a folder or a hub name. It blocks while it downloads.
pub fn locate(model: &str, progress: Progress<'_>) -> Result<PathBuf, DownloadError> {
    if Path::new(model).is_dir() {
        return Ok(model.into());
    }
    let is_word = |word: &str| {
        word.starts_with(|c: char| c.is_ascii_alphanumeric())
            && word.chars().all(|c| c.is_ascii_alphanumeric() || "-_.".contains(c))
    };
    if !model.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name)) {
        return Err(DownloadError::Name(model.into()));
    }
    let cache =
        env::var_os("XDG_CACHE_HOME").filter(|folder| !folder.is_empty()).map(PathBuf::from);
    let cache =
        cache.or_else(|| Some(env::home_dir()?.join(".cache"))).ok_or(DownloadError::NoCache)?;
    let folder = cache.join("kvgate/models").join(model);
    if !folder.join(COMPLETE).exists() {
        let endpoint = env::var("HF_ENDPOINT").unwrap_or_else(|_| "https://huggingface.co".into());
        let base = format!("{}/{model}/resolve/main", endpoint.trim_end_matches('/'));
        Download { agent: agent(), base, folder: &folder, progress }.all()?;
    }
    Ok(folder)
}

#[allow(deprecated, reason = "the post-quantum provider would add a long C build")]
fn agent() -> Agent {
    let roots = rustls_native_certs::load_native_certs().certs;
    let roots: Vec<_> = roots.iter().map(|root| Certificate::from_der(root).to_owned()).collect();
    let tls = TlsConfig::builder()
        .root_certs(RootCerts::new_with_certs(&roots))
        .unversioned_rustls_crypto_provider(Arc::new(rustls::crypto::ring::default_provider()));
    let config = Agent::config_builder()
        .tls_config(tls.build())
        .timeout_resolve(Some(Duration::from_secs(20)))
        .timeout_connect(Some(Duration::from_secs(20)))
        .timeout_global(Some(Duration::from_secs(2 * 3600)));
    config.build().into()
}

struct Download<'a> {
    agent: Agent,
    base: String,
    folder: &'a Path,
    progress: Progress<'a>,
}

impl Download<'_> {
    fn all(&mut self) -> Result<(), DownloadError> {
        let folder = self.folder;
        let unwritable = |error| DownloadError::Cache(folder.into(), error);
        fs::create_dir_all(folder).map_err(unwritable)?;
        // Engines that start together download once.
        let lock = File::create(folder.join(".lock")).map_err(unwritable)?;
        lock.lock().map_err(unwritable)?;
        for name in REQUIRED {
            self.file(name)?;
        }
        for name in OPTIONAL {
            self.file_if_there(name)?;
        }
        if !self.file_if_there(SINGLE_WEIGHTS)? {
            self.file(WEIGHTS_INDEX)?;
            weight_files(folder)?.iter().try_for_each(|name| self.file(name))?;
        }
        fs::write(folder.join(COMPLETE), "").map_err(unwritable)
    }

    fn file_if_there(&mut self, name: &str) -> Result<bool, DownloadError> {
        match self.file(name) {
            // Some mirrors say 403 for a file that they lack.
            Err(DownloadError::Download(_, ureq::Error::StatusCode(403 | 404))) => Ok(false),
            outcome => outcome.map(|()| true),
        }
    }

    fn file(&mut self, name: &str) -> Result<(), DownloadError> {
        let path = self.folder.join(name);
        let url = format!("{}/{name}", self.base);
        if path.exists() {
            return Ok(());
        }
        let failed = |error: ureq::Error| DownloadError::Download(url.clone(), error);
        let unwritable = |error| DownloadError::Cache(path.clone(), error);
        let mut request = self.agent.get(&url);
        if let Ok(token) = env::var("HF_TOKEN") {
            request = request.header("authorization", format!("Bearer {token}"));
        }
        let body = request.call().map_err(failed)?.into_body();
        let size = body.content_length();
        let mut reader = body.into_reader();

        let partial = self.folder.join(".partial");
        let mut file = File::create(&partial).map_err(unwritable)?;
        let mut buffer = vec![0; 256 << 10];
        let mut done = 0;
        while let count @ 1.. = reader.read(&mut buffer).map_err(|error| failed(error.into()))? {
            file.write_all(&buffer[..count]).map_err(unwritable)?;
            done += count as u64;
            (self.progress)(name, done, size);
        }
        file.sync_all().and_then(|()| fs::rename(&partial, &path)).map_err(unwritable)
    }
}
