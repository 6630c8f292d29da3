//! What a process's cgroup is charged, and its limits, in either version of cgroups.

use std::path::{Path, PathBuf};

use super::{number, read};

const MOUNT: &str = "sys/fs/cgroup";
/// Version 1 writes "no limit" as a number near 2^63.
const NO_LIMIT: u64 = 1 << 62;

struct FileNames {
    limit: &'static str,
    usage: &'static str,
    /// The keys in `memory.stat` of what the kernel reclaims before it kills a process. Shared
    /// memory, locked pages and all other kernel memory are not among them.
    reclaimable: &'static [&'static str],
}

const V1: FileNames = FileNames {
    limit: "memory.limit_in_bytes",
    usage: "memory.usage_in_bytes",
    reclaimable: &["total_active_file ", "total_inactive_file "],
};
const V2: FileNames = FileNames {
    limit: "memory.max",
    usage: "memory.current",
    reclaimable: &["active_file ", "inactive_file ", "slab_reclaimable "],
};

/// The memory of one cgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Charge {
    /// 0 for the process's own cgroup, 1 for its parent, and so on.
    pub(crate) level: usize,
    pub(crate) limit_bytes: Option<u64>,
    /// The charge that cannot be reclaimed, for all the processes in the cgroup.
    pub(crate) used_bytes: u64,
}

/// A process's cgroup, and those of its ancestors that can be read.
#[derive(Default)]
pub(crate) struct Cgroup {
    memory: Vec<PathBuf>,
    pids: Vec<PathBuf>,
    /// Whether the memory controller is version 1's.
    is_v1: bool,
    /// Whether the audited processes were alone in their cgroup when the audit began.
    is_exclusive: bool,
}

impl Cgroup {
    /// `tree` is the audited processes, starting with the one whose cgroup this is.
    pub(crate) fn of(tree: &[u32]) -> Self {
        Self::under(Path::new("/"), tree)
    }

    fn under(root: &Path, tree: &[u32]) -> Self {
        let Some(&pid) = tree.first() else { return Self::default() };
        let memberships = read(root.join(format!("proc/{pid}/cgroup"))).unwrap_or_default();
        let memory = folders(root, pid, &memberships, "memory");
        let members = memory.first().map(|own| members(own)).unwrap_or_default();
        Self {
            is_v1: membership(&memberships, "memory").is_some(),
            is_exclusive: !members.is_empty() && members.iter().all(|member| tree.contains(member)),
            pids: folders(root, pid, &memberships, "pids"),
            memory,
        }
    }

    /// The charges that a memory limit applies to.
    ///
    /// `limit_override` replaces the limit of the cgroup that it describes: one with about that
    /// limit, or one that holds only the audited tree. If there is none, the result is empty,
    /// because a charge that includes unrelated processes says nothing about that limit.
    pub(crate) fn limited_charges(&self, limit_override: Option<u64>) -> Vec<Charge> {
        let mut charges =
            (0..self.memory.len()).filter_map(|level| self.charge(level, limit_override.is_some()));
        let Some(limit) = limit_override else { return charges.collect() };
        let described = charges.find(|charge| {
            let is_similar =
                charge.limit_bytes.is_some_and(|own| own / 2 <= limit && limit / 2 <= own);
            is_similar || (charge.level == 0 && self.is_exclusive)
        });
        let with_limit = |charge: Charge| Charge {
            limit_bytes: Some(charge.limit_bytes.map_or(limit, |own| own.min(limit))),
            ..charge
        };
        described.map(with_limit).into_iter().collect()
    }

    /// Reading `memory.stat` is costly, so a cgroup with no limit is skipped unless it may be
    /// needed.
    fn charge(&self, level: usize, has_override: bool) -> Option<Charge> {
        let names = if self.is_v1 { &V1 } else { &V2 };
        let folder = &self.memory[level];
        let limit_bytes = figure(folder, names.limit).filter(|&limit| limit < NO_LIMIT);
        if limit_bytes.is_none() && !(has_override && level == 0 && self.is_exclusive) {
            return None;
        }
        let stat = read(folder.join("memory.stat"))?;
        let reclaimable = names.reclaimable.iter().filter_map(|key| number(&stat, key)).sum();
        let used_bytes = figure(folder, names.usage)?.saturating_sub(reclaimable);
        Some(Charge { level, limit_bytes, used_bytes })
    }

    /// How many more threads `pids.max` allows.
    pub(crate) fn threads_left(&self) -> Option<u64> {
        let left = |folder: &PathBuf| {
            Some(figure(folder, "pids.max")?.saturating_sub(figure(folder, "pids.current")?))
        };
        self.pids.iter().filter_map(left).min()
    }
}

fn figure(folder: &Path, name: &str) -> Option<u64> {
    number(&read(folder.join(name))?, "")
}

fn members(folder: &Path) -> Vec<u32> {
    let text = read(folder.join("cgroup.procs")).unwrap_or_default();
    text.lines().filter_map(|line| line.parse().ok()).collect()
}

/// The path in the line of `/proc/PID/cgroup` that names `controller`. Version 2's line names "".
fn membership<'a>(memberships: &'a str, controller: &str) -> Option<&'a Path> {
    memberships.lines().find_map(|line| {
        let (controllers, path) = line.split_once(':')?.1.split_once(":/")?;
        controllers.split(',').any(|name| name == controller).then_some(Path::new(path))
    })
}

/// The folders of the process's cgroup and of its ancestors, for one controller.
fn folders(root: &Path, pid: u32, memberships: &str, controller: &str) -> Vec<PathBuf> {
    let (hierarchy, path) = match (membership(memberships, controller), membership(memberships, ""))
    {
        (Some(path), _) => (Path::new(MOUNT).join(controller), path),
        (None, Some(path)) => (PathBuf::from(MOUNT), path),
        (None, None) => return Vec::new(),
    };
    let is_own = |folder: &PathBuf| members(folder).contains(&pid);
    // A container has its own cgroup mounted as the root. From a sidecar, that mount is the only
    // way to the engine's cgroup, whose path then starts with `..` or is missing from our mount.
    let in_container = root.join(format!("proc/{pid}/root")).join(&hierarchy);
    let ours = root.join(&hierarchy);
    if !path.starts_with("..") && ours.join(path).is_dir() {
        path.ancestors().map(|ancestor| ours.join(ancestor)).collect()
    } else {
        [in_container, ours].into_iter().find(is_own).into_iter().collect()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::TempDir;

    use super::*;

    const PID: u32 = 7;

    /// A file system with cgroups, each of which has 50 bytes of page cache.
    struct Root(TempDir);

    impl Root {
        fn new() -> Self {
            Self(tempfile::tempdir().unwrap())
        }

        fn write(&self, path: &str, text: &str) {
            let path = self.0.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }

        fn add(&self, folder: &str, names: &FileNames, limit: &str, usage: u64, members: &str) {
            let stat = format!(
                "anon 1\nshmem 9\n{}20\n{}30\n",
                names.reclaimable[1], names.reclaimable[0]
            );
            self.write(&format!("{folder}/memory.stat"), &stat);
            self.write(&format!("{folder}/{}", names.limit), limit);
            self.write(&format!("{folder}/{}", names.usage), &format!("{usage}\n"));
            self.write(&format!("{folder}/cgroup.procs"), members);
        }

        fn cgroup(&self, memberships: &str) -> Cgroup {
            self.write("proc/7/cgroup", memberships);
            Cgroup::under(self.0.path(), &[PID])
        }

        /// Each limit, with the usage that counts against it.
        fn limits(&self, memberships: &str, limit_override: Option<u64>) -> Vec<(u64, u64)> {
            let charges = self.cgroup(memberships).limited_charges(limit_override);
            charges.iter().map(|charge| (charge.limit_bytes.unwrap(), charge.used_bytes)).collect()
        }
    }

    #[test]
    fn each_limited_ancestor_counts_without_what_can_be_reclaimed() {
        let root = Root::new();
        root.add("sys/fs/cgroup/pod", &V2, "1000\n", 950, "");
        root.add("sys/fs/cgroup/pod/engine", &V2, "800\n", 350, "7\n");
        root.add("sys/fs/cgroup/free", &V2, "max\n", 350, "7\n");
        root.add("sys/fs/cgroup/memory", &V1, "700\n", 150, "7\n");
        root.add("sys/fs/cgroup/memory/a", &V1, "9223372036854771712\n", 150, "7\n");
        assert_eq!(root.limits("0::/pod/engine\n", None), [(800, 300), (1000, 900)]);
        assert_eq!(root.limits("0::/free\n", None), []);
        assert_eq!(root.limits("4:memory:/a\n0::/pod\n", None), [(700, 100)]);
        assert_eq!(root.limits("4:cpu,memory:/docker/unmounted\n", None), [(700, 100)]);

        let stat = "active_file 5\nslab_reclaimable 40\nslab_unreclaimable 100\nunevictable 100\n";
        root.write("sys/fs/cgroup/pod/memory.stat", stat);
        assert_eq!(root.limits("0::/pod\n", None), [(1000, 905)]);
    }

    #[test]
    fn a_sidecar_reads_the_engines_cgroup_and_never_its_own() {
        let root = Root::new();
        root.add("sys/fs/cgroup", &V2, "100\n", 60, "8\n");
        root.add("sys/fs/cgroup/memory", &V1, "100\n", 60, "8\n");
        for memberships in ["0::/../engine\n", "4:memory:/kubepods/engine\n"] {
            assert_eq!(root.limits(memberships, None), []);
        }
        root.add("proc/7/root/sys/fs/cgroup", &V2, "800\n", 350, "6\n7\n");
        root.add("proc/7/root/sys/fs/cgroup/memory", &V1, "800\n", 350, "6\n7\n");
        for memberships in ["0::/../engine\n", "4:memory:/kubepods/engine\n"] {
            assert_eq!(root.limits(memberships, None), [(800, 300)]);
            assert_eq!(root.limits(memberships, Some(800)), [(800, 300)]);
        }
    }

    #[test]
    fn a_given_limit_applies_only_to_a_cgroup_that_it_describes() {
        let root = Root::new();
        root.add("sys/fs/cgroup/shared", &V2, "8000\n", 5050, "6\n7\n");
        root.add("sys/fs/cgroup/alone", &V2, "max\n", 350, "7\n");
        assert_eq!(root.limits("0::/shared\n", Some(500)), []);
        assert_eq!(root.limits("0::/shared\n", Some(7000)), [(7000, 5000)]);
        assert_eq!(root.limits("0::/shared\n", Some(9000)), [(8000, 5000)]);
        assert_eq!(root.limits("0::/alone\n", Some(500)), [(500, 300)]);
    }

    #[test]
    fn the_tightest_limit_on_threads_counts() {
        let root = Root::new();
        for (folder, limit, used) in [("pod", "100\n", "90\n"), ("pod/engine", "max\n", "40\n")] {
            root.write(&format!("sys/fs/cgroup/{folder}/pids.max"), limit);
            root.write(&format!("sys/fs/cgroup/{folder}/pids.current"), used);
        }
        assert_eq!(root.cgroup("0::/pod/engine\n").threads_left(), Some(10));
    }
}
