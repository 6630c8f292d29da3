//! One scan of the mappings and the resource limits of each process in a tree.

use std::{
    collections::{HashMap, HashSet},
    io,
    ops::Range,
};

use kvtransfer::{KernelView, Snapshot};

use crate::{
    Accounts, Process, Resource, ResourceUsage, UnmappedFiles, command,
    procfs::{
        self, Status,
        descriptors::{self, FileId, MemoryFile},
        maps::{self, Kind, Mapping, without_overlaps},
    },
};

#[derive(Default)]
pub(crate) struct Scan {
    /// The figures that a scan gives. Its `limits` have each process's use of each resource.
    pub(crate) accounts: Accounts,
    /// The processes that have mapped an NVIDIA device.
    pub(crate) gpu_users: Vec<u32>,
    /// For each process, RSS minus PSS of its anonymous and shared mappings. Subtracting this from
    /// its counters makes a page that several processes share count once.
    pub(crate) shared_with_others: HashMap<u32, u64>,
    /// How many processes have mappings that this user may not read.
    pub(crate) unreadable_count: usize,
    /// How many processes are in another network namespace, where their ledger sockets are
    /// unreachable.
    pub(crate) other_network_count: usize,
    /// How many more threads the cgroup allows.
    threads_left: Option<u64>,
    /// The open files that live in memory, each with the first process that has it open.
    memory_files: HashMap<FileId, (u32, MemoryFile)>,
    /// The RSS of the mappings of each file in memory.
    mapped_bytes: HashMap<FileId, u64>,
    /// The file and the offset of each mapping whose shared huge pages have been counted.
    counted_hugetlb: HashSet<(FileId, u64)>,
}

impl Scan {
    pub(crate) fn new(threads_left: Option<u64>) -> Self {
        Self { threads_left, ..Self::default() }
    }

    /// Adds one process to the scan. Returns its mappings, if they can be read.
    pub(crate) fn add(&mut self, pid: u32, ledger: Option<&Snapshot>) -> Option<Vec<Mapping>> {
        // Files are read before mappings, so that pages which are added in between count only once.
        for file in descriptors::memory_files(pid) {
            self.memory_files.entry(file.id).or_insert((pid, file));
        }
        let mappings = maps::with_sizes(pid);
        // If the process exits, `smaps` is cut short with no error. Reading its status afterwards
        // detects that.
        let status = Status::of(pid)?;
        let before = self.accounts.kinds.total();
        let shared_with_others = match &mappings {
            Ok(mappings) => {
                let regions = ledger.iter().flat_map(|ledger| &ledger.regions);
                let ranges = regions
                    .map(|region| region.address..region.address.saturating_add(region.length));
                self.add_mappings(mappings, &without_overlaps(ranges.collect()))
            }
            Err(error) => {
                self.unreadable_count +=
                    usize::from(error.kind() == io::ErrorKind::PermissionDenied);
                self.accounts.kinds.anonymous += status.anonymous;
                self.accounts.kinds.files += status.files;
                self.accounts.kinds.shared += status.shared;
                self.accounts.kinds.hugetlb += status.hugetlb;
                0
            }
        };
        self.shared_with_others.insert(pid, shared_with_others);
        self.other_network_count += usize::from(procfs::has_other_network(pid));
        let kernel = KernelView::of_process(pid);
        self.accounts.registered.add(pid, &kernel, ledger);
        self.add_limits(pid, &status, &kernel, mappings.as_deref().ok());
        self.accounts.processes.push(Process {
            pid,
            pss_bytes: self.accounts.kinds.total() - before,
            rss_bytes: status.rss(),
            name: command::process_name(&status.name, || procfs::command_line(pid)),
            gpu_bytes: None,
        });
        if mappings.iter().flatten().any(|mapping| mapping.is_nvidia_device) {
            self.gpu_users.push(pid);
        }
        mappings.ok()
    }

    /// Completes the scan, after every process has been added.
    pub(crate) fn finish(&mut self) {
        self.accounts.registered.finish();
        let mapped_bytes = std::mem::take(&mut self.mapped_bytes);
        let mut files: Vec<_> = std::mem::take(&mut self.memory_files).into_values().collect();
        for (_, file) in &mut files {
            file.bytes =
                file.bytes.saturating_sub(mapped_bytes.get(&file.id).copied().unwrap_or(0));
        }
        files.retain(|(_, file)| file.bytes > 0);
        files.sort_by_key(|(_, file)| file.bytes);
        let mut by_process: HashMap<u32, UnmappedFiles> = HashMap::new();
        for (pid, file) in files {
            self.accounts.kinds.shared_unmapped += file.bytes;
            let sum = by_process.entry(pid).or_default();
            *sum = UnmappedFiles {
                pid,
                count: sum.count + 1,
                bytes: sum.bytes + file.bytes,
                largest: file.path,
            };
        }
        self.accounts.unmapped_files = by_process.into_values().max_by_key(|files| files.bytes);
    }

    /// Adds the mappings' PSS by kind. Returns the process's value for `shared_with_others`.
    fn add_mappings(&mut self, mappings: &[Mapping], regions: &[Range<u64>]) -> u64 {
        // The kernel merges adjacent mappings, so one mapping may contain both a KV pool and a
        // leak.
        let mut registered = vec![0; mappings.len()];
        for region in regions {
            let first = mappings.partition_point(|mapping| mapping.range.end <= region.start);
            let overlapped =
                mappings[first..].iter().take_while(|mapping| mapping.range.start < region.end);
            for (sum, Mapping { range, .. }) in registered[first..].iter_mut().zip(overlapped) {
                *sum += range.end.min(region.end) - range.start.max(region.start);
            }
        }
        let mut shared_with_others = 0;
        let kinds = &mut self.accounts.kinds;
        for (mapping, registered) in mappings.iter().zip(registered) {
            let registered = mapping.pss.min(registered);
            kinds.registered += registered;
            *match mapping.kind {
                Kind::Heap => &mut kinds.heap,
                Kind::Anonymous => &mut kinds.anonymous,
                Kind::Stack => &mut kinds.stacks,
                Kind::File => &mut kinds.files,
                Kind::Shared | Kind::Device => &mut kinds.shared,
                Kind::Hugetlb => &mut kinds.hugetlb,
            } += mapping.pss - registered;
            self.accounts.transparent_huge_bytes += mapping.transparent_huge.min(mapping.pss);
            if mapping.file.1 != 0 {
                *self.mapped_bytes.entry(mapping.file).or_default() +=
                    mapping.rss + mapping.private_hugetlb + mapping.shared_hugetlb;
            }
            match mapping.kind {
                Kind::Device => self.accounts.device_mapped_bytes += mapping.len(),
                Kind::File => {}
                Kind::Hugetlb => {
                    let is_counted = !self.counted_hugetlb.insert((mapping.file, mapping.offset));
                    let repeated = if is_counted { mapping.shared_hugetlb } else { 0 };
                    kinds.hugetlb += mapping.private_hugetlb + mapping.shared_hugetlb - repeated;
                    shared_with_others += repeated;
                }
                _ => shared_with_others += mapping.rss.saturating_sub(mapping.pss),
            }
        }
        shared_with_others
    }

    fn add_limits(
        &mut self,
        pid: u32,
        status: &Status,
        kernel: &KernelView,
        mappings: Option<&[Mapping]>,
    ) {
        let [descriptors_max, threads_max, address_space_max] =
            procfs::soft_limits(pid, ["Max open files", "Max processes", "Max address space"]);
        let mappings_max = procfs::sysctl("vm/max_map_count").map(i64::unsigned_abs);
        let cgroup_threads_max = self.threads_left.map(|left| status.threads + left);
        let threads_max = threads_max.into_iter().chain(cgroup_threads_max).min();
        let address_space = address_space_max.map(|_| status.address_space);
        let untouched =
            mappings.map(|all| maps::untouched_bytes(all).saturating_sub(status.swapped));
        let hugetlb = Some(status.hugetlb).filter(|&bytes| bytes > 0);
        let hugetlb_max =
            hugetlb.and_then(|bytes| Some(bytes.saturating_add(procfs::hugetlb_bytes_left()?)));
        for (resource, used, limit) in [
            (Resource::Mappings, mappings.map(|all| all.len() as u64), mappings_max),
            (Resource::Pinned, kernel.pinned_bytes, kernel.memlock_limit_bytes),
            (Resource::Descriptors, descriptors::count(pid), descriptors_max),
            (Resource::Threads, Some(status.threads), threads_max),
            (Resource::AddressSpace, address_space, address_space_max),
            (Resource::Hugetlb, hugetlb, hugetlb_max),
            (Resource::Untouched, untouched, None),
        ] {
            let usage = used.map(|used| ResourceUsage::new(resource, pid, used, limit));
            self.accounts.limits.extend(usage);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::PssByKind;

    #[test]
    fn an_open_file_counts_only_as_far_as_it_is_not_mapped() {
        let mut scan = Scan::default();
        for (inode, bytes) in [(1, 100), (2, 100), (3, 500)] {
            let file = MemoryFile { id: (9, inode), path: format!("/dev/shm/{inode}"), bytes };
            scan.memory_files.insert(file.id, (7, file));
        }
        let mapped = |inode, rss| Mapping {
            kind: Kind::Shared,
            file: (9, inode),
            rss,
            pss: rss,
            ..Mapping::default()
        };
        scan.add_mappings(&[mapped(1, 100), mapped(2, 30)], &[]);
        scan.finish();
        assert_eq!((scan.accounts.kinds.shared, scan.accounts.kinds.shared_unmapped), (130, 570));
        let files = scan.accounts.unmapped_files.unwrap();
        assert_eq!((files.pid, files.count, &*files.largest), (7, 2, "/dev/shm/3"));
    }

    #[test]
    fn explicit_huge_pages_that_two_processes_share_count_once() {
        let pool = [Mapping {
            kind: Kind::Hugetlb,
            file: (9, 1),
            private_hugetlb: 2,
            shared_hugetlb: 40,
            ..Mapping::default()
        }];
        let mut scan = Scan::default();
        assert_eq!([scan.add_mappings(&pool, &[]), scan.add_mappings(&pool, &[])], [0, 40]);
        assert_eq!(scan.accounts.kinds.hugetlb, 44);
    }

    #[test]
    fn a_pool_is_cut_out_of_a_mapping_that_a_leak_has_merged_with() {
        let mapping =
            |range, kind, rss, pss| Mapping { range, kind, rss, pss, ..Mapping::default() };
        let mappings = [
            mapping(0..100, Kind::File, 100, 10),
            mapping(100..1100, Kind::Anonymous, 900, 900),
            mapping(1100..1200, Kind::Shared, 100, 50),
            mapping(2000..2500, Kind::Device, 0, 0),
        ];
        let mut scan = Scan::default();
        assert_eq!(scan.add_mappings(&mappings, &[400..1000, 1000..1120, 1500..1600]), 50);
        let kinds = PssByKind {
            files: 10,
            shared: 30,
            registered: 720,
            anonymous: 200,
            ..PssByKind::default()
        };
        assert_eq!((scan.accounts.kinds, scan.accounts.device_mapped_bytes), (kinds, 500));
    }
}
