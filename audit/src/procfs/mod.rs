//! What `/proc` and the cgroup files say about a process.

pub(crate) mod cgroup;
pub(crate) mod descriptors;
pub(crate) mod maps;
pub(crate) mod memory;
pub(crate) mod pagemap;
pub(crate) mod tree;

use std::{fs, path::Path};

/// The size of a base page. It is 64 KiB on many aarch64 hosts.
pub(crate) fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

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
    /// As the process has set it. [`crate::command::process_name`] makes it safe to show.
    pub(crate) name: String,
    /// The id of the process, which differs from the id asked for if that was a thread's.
    pub(crate) process: u32,
    pub(crate) anonymous: u64,
    pub(crate) files: u64,
    pub(crate) shared: u64,
    pub(crate) swapped: u64,
    /// Explicit huge pages, which are not part of RSS.
    pub(crate) hugetlb: u64,
    pub(crate) address_space: u64,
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
                "Name" => status.name = value.trim().into(),
                "Tgid" => status.process = count() as u32,
                "RssAnon" => {
                    status.anonymous = count() << 10;
                    has_memory = true;
                }
                "RssFile" => status.files = count() << 10,
                "RssShmem" => status.shared = count() << 10,
                "VmSwap" => status.swapped = count() << 10,
                "HugetlbPages" => status.hugetlb = count() << 10,
                "VmSize" => status.address_space = count() << 10,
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
        self.anonymous + self.shared + self.swapped + self.hugetlb
    }

    pub(crate) fn rss(&self) -> u64 {
        self.anonymous + self.shared + self.files
    }
}

/// Some of a process's soft limits, such as `Max open files`. `None` is no limit.
pub(crate) fn soft_limits<const N: usize>(pid: u32, names: [&str; N]) -> [Option<u64>; N] {
    let text = read(format!("/proc/{pid}/limits")).unwrap_or_default();
    names.map(|name| number(&text, name))
}

/// How many more bytes the kernel can give out in explicit huge pages of the default size.
pub(crate) fn hugetlb_bytes_left() -> Option<u64> {
    let info = read("/proc/meminfo")?;
    let surplus_max = sysctl("vm/nr_overcommit_hugepages")?.unsigned_abs();
    let surplus_left = surplus_max.saturating_sub(number(&info, "HugePages_Surp:")?);
    let pages = number(&info, "HugePages_Free:")?.saturating_add(surplus_left);
    Some(pages.saturating_mul(number(&info, "Hugepagesize:")? << 10))
}

pub(crate) fn has_other_network(pid: u32) -> bool {
    let ours = fs::read_link("/proc/self/ns/net").ok();
    fs::read_link(format!("/proc/{pid}/ns/net")).is_ok_and(|theirs| Some(theirs) != ours)
}

/// The arguments of a process, each followed by a zero byte. They may hold secrets, so a report
/// gets them only through [`crate::command`].
pub(crate) fn command_line(pid: u32) -> Option<String> {
    read(format!("/proc/{pid}/cmdline"))
}

pub(crate) fn host_name() -> Option<String> {
    read("/proc/sys/kernel/hostname")
}

/// A setting such as `vm/max_map_count`.
pub(crate) fn sysctl(name: &str) -> Option<i64> {
    read(format!("/proc/sys/{name}"))?.trim().parse().ok()
}
