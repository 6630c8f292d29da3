//! The terminal. Results go to stdout, and all else to stderr.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    sync::OnceLock,
};

use indicatif::{ProgressBar, ProgressStyle};

static RESULTS: OnceLock<File> = OnceLock::new();

/// Keeps stdout for results, and points descriptor 1 at stderr, because UCX logs to it.
pub(crate) fn reserve_stdout() -> io::Result<()> {
    let _ = RESULTS.set(io::stdout().as_fd().try_clone_to_owned()?.into());
    Ok(rustix::stdio::dup2_stdout(io::stderr())?)
}

/// The real stdout.
pub(crate) fn results() -> io::Result<File> {
    RESULTS.get().ok_or(io::ErrorKind::NotConnected)?.try_clone()
}

/// Writes to stdout. A reader that has gone is no reason to stop serving.
pub(crate) fn text(text: impl Display) {
    if let Some(mut results) = RESULTS.get() {
        let _ = results.write_all(text.to_string().as_bytes());
    }
}

pub(crate) fn line(line: impl Display) {
    text(format_args!("{line}\n"));
}

/// Text from a model or a peer must not drive the terminal.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|c: char| c.is_control() && c != '\n', " ")
}

pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A bar on stderr, drawn only if that is a terminal, with `figures` in indicatif's syntax.
pub(crate) fn progress(length: u64, figures: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(&format!("{{msg}} [{{wide_bar}}] {figures}, {{eta}} left"));
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    ProgressBar::new(length).with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}
