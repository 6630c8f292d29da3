//! The terminal. Results go to stdout, and all else to stderr.

use std::{
    fmt::Display,
    fs::File,
    io::{self, Write},
    os::fd::AsFd,
    sync::OnceLock,
};

use indicatif::{ProgressBar, ProgressStyle};

static STDOUT: OnceLock<File> = OnceLock::new();

/// Keeps stdout for results, and points descriptor 1 at stderr, because UCX logs to it.
pub(crate) fn reserve_stdout() -> io::Result<()> {
    let _ = STDOUT.set(io::stdout().as_fd().try_clone_to_owned()?.into());
    Ok(rustix::stdio::dup2_stdout(io::stderr())?)
}

/// The original stdout, as saved by [`reserve_stdout`].
pub(crate) fn results() -> io::Result<File> {
    STDOUT.get().ok_or(io::ErrorKind::NotConnected)?.try_clone()
}

/// Writes to stdout. Errors are ignored, so that a closed pipe does not stop a service.
pub(crate) fn text(text: impl Display) {
    if let Some(mut results) = STDOUT.get() {
        let _ = results.write_all(text.to_string().as_bytes());
    }
}

pub(crate) fn line(line: impl Display) {
    text(format_args!("{line}\n"));
}

/// Replaces control characters, so that text from a model or a peer cannot send escape sequences.
pub(crate) fn printable(text: &str) -> String {
    text.replace(|character: char| character.is_control() && character != '\n', " ")
}

pub(crate) fn note(line: impl Display) {
    let _ = writeln!(io::stderr(), "{line}");
}

/// A progress bar, drawn on stderr only if that is a terminal. `template` is the text beside it, in
/// indicatif's syntax.
pub(crate) fn progress(length: u64, template: &str) -> ProgressBar {
    let style =
        ProgressStyle::with_template(&format!("{{msg}} [{{wide_bar}}] {template}, {{eta}} left"));
    let style = style.unwrap_or_else(|_| ProgressStyle::default_bar()).progress_chars("=> ");
    ProgressBar::new(length).with_style(style).with_finish(indicatif::ProgressFinish::AndClear)
}
