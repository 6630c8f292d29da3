//! One walk over the mappings and limits of a tree's processes.

use std::{collections::HashMap, io, ops::Range};

use kvtransfer::{KernelView, Snapshot};

use crate::{
    Kinds, Limit, Process, Registered,
    procfs::{
        self, Rlimits, Status,
        maps::{self, Kind, Mapping},
    },
    registered,
};

#[derive(Default)]
pub(crate) struct Census {
    pub(crate) kinds: Kinds,
    pub(crate) device_mapped_bytes: u64,
    pub(crate) registered: Registered,
    pub(crate) limits: Vec<Limit>,
    pub(crate) processes: Vec<Process>,
    /// By process: how much of what its counters say it holds is really other processes' share.
    pub(crate) shared_with_others: HashMap<u32, u64>,
    /// How many processes hide their mappings from this user.
    pub(crate) closed: usize,
    /// How many are in another network namespace, and with them their ledgers' sockets.
    pub(crate) out_of_reach: usize,
}

impl Census {
    /// Returns the process's mappings, if they can be read.
    pub(crate) fn add(&mut self, pid: u32, ledger: Option<&Snapshot>) -> Option<Vec<Mapping>> {
        let mappings = maps::with_sizes(pid);
        // Read after the mappings, which break off without an error if the process ends.
        let status = Status::of(pid)?;
        let before = self.kinds.total();
        let shared_with_others = match &mappings {
            Ok(mappings) => {
                self.add_mappings(mappings, &ledger.map_or(Vec::new(), registered::ranges))
            }
            Err(error) => {
                self.closed += usize::from(error.kind() == io::ErrorKind::PermissionDenied);
                self.kinds.anonymous += status.anonymous;
                self.kinds.files += status.files;
                self.kinds.shared += status.shared;
                0
            }
        };
        self.shared_with_others.insert(pid, shared_with_others);
        self.out_of_reach += usize::from(procfs::has_other_network(pid));
        let kernel = KernelView::of_process(pid);
        self.registered.add(pid, &kernel, ledger);
        self.add_limits(pid, &status, &kernel, mappings.as_ref().ok().map(Vec::len));
        let (pss_bytes, rss_bytes) = (self.kinds.total() - before, status.rss());
        self.processes.push(Process { pid, name: status.name, pss_bytes, rss_bytes });
        mappings.ok()
    }

    /// Returns how much of the memory that is not a file's is other processes' share.
    fn add_mappings(&mut self, mappings: &[Mapping], regions: &[Range<u64>]) -> u64 {
        // The kernel merges neighbours, so a pool's mapping may hold a leak too.
        let mut registered = vec![0; mappings.len()];
        for region in regions {
            let first = mappings.partition_point(|it| it.range.end <= region.start);
            let overlapped = mappings[first..].iter().take_while(|it| it.range.start < region.end);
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
            let Some(new) = used.map(|used| Limit { resource, pid, used, limit }) else { continue };
            match self.limits.iter_mut().find(|it| it.resource == resource) {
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
        let mut census = Census::default();
        assert_eq!(census.add_mappings(&mappings, &[400..1000, 1000..1120, 1500..1600]), 50);
        let kinds =
            Kinds { files: 10, shared: 30, registered: 720, anonymous: 200, ..Kinds::default() };
        assert_eq!((census.kinds, census.device_mapped_bytes), (kinds, 500));
    }
}
