//! What `/proc` and the cgroup files say about a process.

pub(crate) mod cgroup;
pub(crate) mod maps;
pub(crate) mod pagemap;
pub(crate) mod tree;

use std::{fs, path::Path};

use crate::text::printable;

/// Reads a file as text. Invalid UTF-8 is replaced, because a process's name can hold any bytes.
fn read(path: impl AsRef<Path>) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

/// The rest of the line that begins with `key`.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    text.lines().find_map(|line| line.strip_prefix(key)).map(str::trim)
}

fn number(text: &str, key: &str) -> Option<u64> {
    field(text, key)?.split_whitespace().next()?.parse().ok()
}

/// The counters in `/proc/PID/status`, in bytes. Reading them is cheap, and needs no privilege.
#[derive(Clone, Debug, Default)]
pub(crate) struct Status {
    pub(crate) name: String,
    /// The id of the process, which differs from the id asked for if that was a thread's.
    pub(crate) process: u32,
    pub(crate) anonymous: u64,
    pub(crate) files: u64,
    pub(crate) shared: u64,
    /// Memory that is swapped out or in hugetlbfs, neither of which is part of RSS.
    pub(crate) outside_rss: u64,
    pub(crate) threads: u64,
}

impl Status {
    /// `None` for a process that has ended, and for a kernel thread.
    pub(crate) fn of(pid: u32) -> Option<Self> {
        let mut status = Self::default();
        let mut has_memory = false;
        for line in read(format!("/proc/{pid}/status"))?.lines() {
            let Some((key, value)) = line.split_once(':') else { continue };
            let count = || number(value, "").unwrap_or(0);
            match key {
                "Name" => status.name = printable(value.trim()),
                "Tgid" => status.process = count() as u32,
                "RssAnon" => {
                    status.anonymous = count() << 10;
                    has_memory = true;
                }
                "RssFile" => status.files = count() << 10,
                "RssShmem" => status.shared = count() << 10,
                "VmSwap" | "HugetlbPages" => status.outside_rss += count() << 10,
                "Threads" => {
                    status.threads = count();
                    break;
                }
                _ => {}
            }
        }
        has_memory.then_some(status)
    }

    pub(crate) fn held(&self) -> u64 {
        self.anonymous + self.shared + self.outside_rss
    }

    pub(crate) fn rss(&self) -> u64 {
        self.anonymous + self.shared + self.files
    }
}

/// A process's soft limits. `None` is no limit.
pub(crate) struct Rlimits {
    pub(crate) descriptors: Option<u64>,
    pub(crate) threads: Option<u64>,
}

impl Rlimits {
    pub(crate) fn of(pid: u32) -> Self {
        let text = read(format!("/proc/{pid}/limits")).unwrap_or_default();
        Self {
            descriptors: number(&text, "Max open files"),
            threads: number(&text, "Max processes"),
        }
    }
}

pub(crate) fn descriptors(pid: u32) -> Option<u64> {
    let path = format!("/proc/{pid}/fd");
    // Since Linux 6.2 the folder's size is the count, which saves listing it.
    match fs::metadata(&path).ok()?.len() {
        0 => Some(fs::read_dir(path).ok()?.count() as u64),
        count => Some(count),
    }
}

pub(crate) fn has_other_network(pid: u32) -> bool {
    let ours = fs::read_link("/proc/self/ns/net").ok();
    fs::read_link(format!("/proc/{pid}/ns/net")).is_ok_and(|theirs| Some(theirs) != ours)
}

/// A setting such as `vm/max_map_count`.
pub(crate) fn sysctl(name: &str) -> Option<i64> {
    read(format!("/proc/sys/{name}"))?.trim().parse().ok()
}
