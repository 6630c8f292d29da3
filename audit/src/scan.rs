//! One scan of the mappings and the resource limits of each process in a tree.

use std::{collections::HashMap, io, ops::Range};

use kvtransfer::{KernelView, Snapshot};

use crate::{
    Process, PssByKind, Registered, ResourceUsage,
    procfs::{
        self, Rlimits, Status,
        maps::{self, Kind, Mapping},
    },
    registered,
};

#[derive(Default)]
pub(crate) struct Scan {
    pub(crate) kinds: PssByKind,
    pub(crate) device_mapped_bytes: u64,
    pub(crate) registered: Registered,
    pub(crate) limits: Vec<ResourceUsage>,
    pub(crate) processes: Vec<Process>,
    /// For each process, RSS minus PSS of its anonymous and shared mappings. Subtracting this from
    /// its counters makes a page that several processes share count once.
    pub(crate) shared_with_others: HashMap<u32, u64>,
    /// How many processes have mappings that this user may not read.
    pub(crate) unreadable_count: usize,
    /// How many processes are in another network namespace, where their ledger sockets are
    /// unreachable.
    pub(crate) other_network_count: usize,
}

impl Scan {
    /// Adds one process to the scan. Returns its mappings, if they can be read.
    pub(crate) fn add(&mut self, pid: u32, ledger: Option<&Snapshot>) -> Option<Vec<Mapping>> {
        let mappings = maps::with_sizes(pid);
        // If the process exits, `smaps` is cut short with no error. Reading its status afterwards
        // detects that.
        let status = Status::of(pid)?;
        let before = self.kinds.total();
        let shared_with_others = match &mappings {
            Ok(mappings) => {
                self.add_mappings(mappings, &ledger.map_or(Vec::new(), registered::ranges))
            }
            Err(error) => {
                self.unreadable_count +=
                    usize::from(error.kind() == io::ErrorKind::PermissionDenied);
                self.kinds.anonymous += status.anonymous;
                self.kinds.files += status.files;
                self.kinds.shared += status.shared;
                0
            }
        };
        self.shared_with_others.insert(pid, shared_with_others);
        self.other_network_count += usize::from(procfs::has_other_network(pid));
        let kernel = KernelView::of_process(pid);
        self.registered.add(pid, &kernel, ledger);
        self.add_limits(pid, &status, &kernel, mappings.as_ref().ok().map(Vec::len));
        let pss_bytes = self.kinds.total() - before;
        let rss_bytes = status.rss();
        self.processes.push(Process { pid, name: status.name, pss_bytes, rss_bytes });
        mappings.ok()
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
        for (mapping, registered) in mappings.iter().zip(registered) {
            let registered = mapping.pss.min(registered);
            self.kinds.registered += registered;
            *match mapping.kind {
                Kind::Heap => &mut self.kinds.heap,
                Kind::Anonymous => &mut self.kinds.anonymous,
                Kind::Stack => &mut self.kinds.stacks,
                Kind::File => &mut self.kinds.files,
                Kind::Shared | Kind::Device => &mut self.kinds.shared,
            } += mapping.pss - registered;
            match mapping.kind {
                Kind::Device => self.device_mapped_bytes += mapping.len(),
                Kind::File => {}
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
        mappings: Option<usize>,
    ) {
        let rlimits = Rlimits::of(pid);
        let mappings_max = procfs::sysctl("vm/max_map_count").map(i64::unsigned_abs);
        for (resource, used, limit) in [
            ("mappings", mappings.map(|count| count as u64), mappings_max),
            ("pinned_bytes", kernel.pinned_bytes, kernel.memlock_limit_bytes),
            ("descriptors", procfs::descriptors(pid), rlimits.descriptors),
            ("threads", Some(status.threads), rlimits.threads),
        ] {
            let Some(new) = used.map(|used| ResourceUsage { resource, pid, used, limit }) else {
                continue;
            };
            match self.limits.iter_mut().find(|usage| usage.resource == resource) {
                Some(worst) if worst.share_used() < new.share_used() => *worst = new,
                Some(_) => {}
                None => self.limits.push(new),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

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
        assert_eq!((scan.kinds, scan.device_mapped_bytes), (kinds, 500));
    }
}
