//! The files that `--html` and `--plot` name.

use std::{
    fs::{self, File},
    path::Path,
};

use anyhow::Context;

/// Makes a wrong path fail before a long run, and not after it. The path is left as it was, so a
/// run that fails does not destroy an earlier report.
pub(crate) fn check_writable(flag: &str, path: Option<&Path>) -> anyhow::Result<()> {
    let Some(path) = path else { return Ok(()) };
    let is_new = File::create_new(path).is_ok();
    let outcome = if is_new {
        fs::remove_file(path)
    } else {
        File::options().write(true).create(true).truncate(false).open(path).map(drop)
    };
    outcome.with_context(|| format!("cannot write {} (see {flag})", path.display()))
}

pub(crate) fn write(path: &Path, text: &str) -> anyhow::Result<()> {
    fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
}
