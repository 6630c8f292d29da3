//! The memory limit of a process's cgroup, in either version.

use std::path::{Path, PathBuf};

use super::{number, read};
use crate::MemoryLimit;

/// Version 1 writes "no limit" as a number near 2^63.
const NO_LIMIT: u64 = 1 << 62;

struct FileNames {
    limit: &'static str,
    usage: &'static str,
    /// The keys of the page cache in `memory.stat`. The kernel reclaims it before it kills a
    /// process. These keys do not include shared memory.
    cache: [&'static str; 2],
}

const V1: FileNames = FileNames {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file ", "total_inactive_file "],
};
const V2: FileNames = FileNames {
    limit: "memory.max",
    usage: "memory.current",
    cache: ["active_file ", "inactive_file "],
};

/// A cgroup and its ancestors.
pub(crate) struct Cgroup {
    folders: Vec<PathBuf>,
    names: &'static FileNames,
}

impl Cgroup {
    pub(crate) fn of(pid: u32) -> Option<Self> {
        Self::under(Path::new("/sys/fs/cgroup"), &read(format!("/proc/{pid}/cgroup"))?)
    }

    fn under(mount: &Path, memberships: &str) -> Option<Self> {
        let path_of = |controller: &str| {
            memberships.lines().find_map(|line| {
                let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
                controllers.split(',').any(|name| name == controller).then_some(Path::new(path))
            })
        };
        let (root, path, names) = match path_of("memory") {
            Some(path) => (mount.join("memory"), path, &V1),
            None => (mount.to_owned(), path_of("")?, &V2),
        };
        // In a container the cgroup may be mounted as the root, so some of these folders may not
        // exist. A path that starts with `..` is outside our cgroup namespace, and cannot be read.
        let folders = path.ancestors().map(|ancestor| root.join(ancestor)).collect();
        (!path.starts_with("..")).then_some(Self { folders, names })
    }

    /// The limit with the least room left.
    pub(crate) fn memory_limit(&self) -> Option<MemoryLimit> {
        let of = |folder: &PathBuf| {
            let figure = |name| number(&read(folder.join(name))?, "");
            let limit_bytes = figure(self.names.limit).filter(|&limit| limit < NO_LIMIT)?;
            let stat = read(folder.join("memory.stat"))?;
            let cache = self.names.cache.iter().filter_map(|key| number(&stat, key)).sum();
            let used_bytes = figure(self.names.usage)?.saturating_sub(cache);
            Some(MemoryLimit { limit_bytes, used_bytes, seconds_left: None })
        };
        let ceilings = self.folders.iter().filter_map(of);
        ceilings.min_by_key(|limit| limit.limit_bytes.saturating_sub(limit.used_bytes))
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn the_tightest_limit_counts_without_the_page_cache() {
        let mount = tempfile::tempdir().unwrap();
        let write = |folder: &str, names: &FileNames, limit: &str, usage: &str| {
            let folder = mount.path().join(folder);
            fs::create_dir_all(&folder).unwrap();
            let stat = format!("anon 1\n{}20\n{}30\n", names.cache[1], names.cache[0]);
            for (name, text) in [(names.limit, limit), (names.usage, usage), ("memory.stat", &stat)]
            {
                fs::write(folder.join(name), text).unwrap();
            }
        };
        write("pod", &V2, "1000\n", "950\n");
        write("pod/engine", &V2, "800\n", "350\n");
        write("free", &V2, "max\n", "350\n");
        write("memory", &V1, "700\n", "150\n");
        write("memory/a", &V1, "9223372036854771712\n", "150\n");
        let memory_limit = |memberships| {
            let memory_limit = Cgroup::under(mount.path(), memberships)?.memory_limit()?;
            Some((memory_limit.limit_bytes, memory_limit.used_bytes))
        };
        assert_eq!(memory_limit("0::/pod/engine\n"), Some((1000, 900)));
        assert_eq!(memory_limit("0::/free\n"), None);
        assert_eq!(memory_limit("0::/../pod\n"), None);
        assert_eq!(memory_limit("4:memory:/a\n0::/pod\n"), Some((700, 100)));
        assert_eq!(memory_limit("4:cpu,memory:/docker/unmounted\n"), Some((700, 100)));
    }
}
