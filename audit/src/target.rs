//! What was audited, where and when.

use std::time::SystemTime;

use serde::Serialize;

use crate::{command, procfs, text::printable};

/// The root of the audited tree.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Target {
    /// The name of the auditor's host.
    pub host: String,
    /// The process.
    pub pid: u32,
    /// The names of its program and of its flags. `***` stands for all other arguments.
    pub command: String,
    /// When the audit began, in UTC, as in RFC 3339.
    pub started_at: String,
}

impl Target {
    pub(crate) fn new(pid: u32) -> Self {
        let mut target = Self {
            host: printable(procfs::host_name().unwrap_or_default().trim()),
            pid,
            command: String::new(),
            started_at: humantime::format_rfc3339_seconds(SystemTime::now()).to_string(),
        };
        target.read_command();
        target
    }

    /// A process that has just started may have no command yet, or that of a launcher.
    pub(crate) fn read_command(&mut self) {
        if let Some(line) = procfs::command_line(self.pid).filter(|line| !line.is_empty()) {
            self.command = command::summary(&line);
        }
    }
}
