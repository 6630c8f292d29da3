//! Finds the owners of growth, from sampled page faults and, where permitted, calls of `mmap`.

mod aarch64;
mod holders;
mod inspect;
mod library;
mod owners;
mod pages;
mod perf;
mod period;
mod probes;
mod record;
mod unwind;

use std::{collections::HashMap, io, time::Duration};

pub use self::inspect::{INSPECTION_HELPER_COMMAND, run_inspection_helper};
use self::{
    holders::{HolderSearch, SiteHistory},
    pages::{Residency, SampledPages, Site, StackUsage},
    period::SamplingPeriod,
    probes::Probes,
    record::{Arch, Probe, Record, Registers, Sample},
    unwind::{Stack, Unwinder},
};
use crate::{
    Owner,
    clock::now,
    procfs::{
        maps::{self, Kind, Mapping},
        page_bytes,
        pagemap::Pagemap,
        sysctl,
        tree::Tree,
    },
    throttle::Throttle,
};

/// The last part of a trace, as a share of its length, whose samples are not counted. Memory that
/// young may be about to be freed.
const UNSETTLED_SHARE: f64 = 0.15;
/// How many samples stand for a mapping that `mmap` populates, which causes no page faults.
const SAMPLES_PER_MMAP: u64 = 8;
const OPEN_MMAPS_MAX: usize = 4096;
const SITES_MAX: usize = 1 << 14;

/// What a trace has found.
#[derive(Clone, Default)]
pub(crate) struct TraceResult {
    pub(crate) owners: Vec<Owner>,
    pub(crate) blind_spots: Vec<String>,
}

/// The memory that was first touched in a window of time and is still resident, by stack.
#[derive(Default)]
struct Summary {
    usages: Vec<StackUsage>,
    minutes: f64,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    faults: u64,
    lost: u64,
}

pub(crate) struct Tracer {
    pub(crate) started_at: f64,
    /// Whether threads may be paused now, to inspect their pages.
    pub(crate) inspects_pages: bool,
    holders: HolderSearch,
    sites: HashMap<Site, SiteHistory>,
    probes: Probes,
    traces_mmap: bool,
    period: SamplingPeriod,
    period_review: Throttle,
    unwinder: Unwinder,
    pages: SampledPages,
    /// The stack of each thread that is inside a populating `mmap` call.
    open_mmaps: HashMap<u32, Stack>,
    last_mappings: HashMap<u32, Vec<Mapping>>,
    /// The latest summary, and the one before it.
    summaries: [Summary; 2],
    counts: Counts,
    reviewed_counts: Counts,
    buffer: Vec<u8>,
}

impl Tracer {
    /// Starts sampling. An error is a sentence for the report's blind spots.
    pub(crate) fn start(tree: &Tree) -> Result<Self, String> {
        if !cfg!(any(target_arch = "x86_64", target_arch = "aarch64")) {
            return Err("No owners: stacks are unwound only on x86-64 and aarch64.".into());
        }
        let threads = tree.threads();
        let started_at = now();
        let period = SamplingPeriod::new(started_at);
        let mut probes =
            Probes::open(&threads, period.current).map_err(|error| explain_failure(&error))?;
        Ok(Self {
            started_at,
            inspects_pages: false,
            holders: HolderSearch::new(),
            sites: HashMap::new(),
            traces_mmap: probes.trace_mmap(&threads).is_ok(),
            probes,
            period,
            period_review: Throttle::new(0.5, 0.02),
            unwinder: Unwinder::new(Arch::NATIVE),
            pages: SampledPages::new(),
            open_mmaps: HashMap::new(),
            last_mappings: HashMap::new(),
            summaries: Default::default(),
            counts: Counts::default(),
            reviewed_counts: Counts::default(),
            buffer: Vec::new(),
        })
    }

    /// Waits up to `time` for perf records, and processes them.
    pub(crate) fn poll(&mut self, time: Duration, tree: &mut Tree) {
        self.probes.wait(time);
        // The reply is taken first, so that every fault from before it is among the records.
        let reply = self.holders.take_reply();
        self.drain();
        if let Some((pid, page)) = reply {
            self.holders.add_evidence(pid, page, &mut self.pages, &mut self.unwinder);
        }
        if self.inspects_pages {
            self.holders.start_next(&self.summaries[0].usages, &self.sites);
        }
        let Some(run) = self.period_review.begin() else { return };
        let before = std::mem::replace(&mut self.reviewed_counts, self.counts);
        let faults = self.counts.faults - before.faults;
        let lost = self.counts.lost - before.lost;
        if self.period.review(now(), faults, lost) {
            tree.refresh();
            let threads = tree.threads();
            self.drain();
            if self.probes.sample_faults(&threads, self.period.current).is_err() {
                self.probes.threads_left_out = threads.len();
            }
        }
        self.period_review.end(run);
    }

    fn drain(&mut self) {
        let mut samples = Vec::new();
        let mut just_sampled = None;
        self.probes.drain(&mut self.buffer, |record| match record {
            Record::Lost(count) => self.counts.lost += count,
            Record::Preempted(_) | Record::Switched => {}
            Record::Sample(sample) => {
                self.counts.faults += u64::from(sample.probe == Probe::Fault);
                // Both events report a sampled fault. The second report must not evict the sample.
                let fault = Some((sample.thread, sample.address, sample.ip));
                let is_duplicate = just_sampled.take() == fault && sample.probe == Probe::Fault;
                if matches!(sample.probe, Probe::SampledFault { .. }) {
                    just_sampled = fault;
                }
                if !is_duplicate {
                    let unwind =
                        || self.unwinder.unwind(sample.pid, sample.registers, sample.stack);
                    let stack = sample.probe.has_stack().then(unwind);
                    samples.push((Sample { stack: &[], ..sample }, stack));
                }
            }
        });
        samples.sort_by(|(left, _), (right, _)| left.seconds.total_cmp(&right.seconds));
        samples.into_iter().for_each(|(sample, stack)| self.apply(&sample, stack));
    }

    fn apply(&mut self, sample: &Sample<'_>, stack: Option<Stack>) {
        let &Sample { probe, pid, thread, seconds, registers: Registers { ip, sp, .. }, .. } =
            sample;
        let site = Site { thread, stack_pointer: sp, in_kernel: sample.ip != ip };
        let range = sample.new_pages();
        self.pages.on_replaced(pid, &range, seconds);
        self.holders.on_replaced(pid, &range, seconds);
        let bytes = range.end - range.start;
        // Faults of huge pages are too rare to sample, so each of them counts with its own size.
        let is_huge = bytes > page_bytes();
        match (probe, stack) {
            (Probe::SampledFault { period }, Some(stack)) => {
                if self.sites.len() == SITES_MAX {
                    self.sites.clear();
                }
                let first =
                    SiteHistory { first_seconds: seconds, faults: 0, ip, stack: stack.clone() };
                let history = self.sites.entry(site).or_insert(first);
                history.faults += period;
                history.ip = ip;
                history.stack = stack.clone();
                let weight = if is_huge { bytes } else { period * bytes };
                self.pages.on_sample(pid, range.start, stack, Some(site), weight, seconds);
            }
            // This record has no stack. It takes that of a sample at the same place, or else has
            // only its innermost frame until its pages are inspected.
            (Probe::Fault, _) if is_huge => {
                let stack = match self.sites.get(&site).filter(|history| history.ip == ip) {
                    Some(history) => history.stack.clone(),
                    None => {
                        self.unwinder.unwind(pid, Registers { ip, ..Registers::default() }, &[])
                    }
                };
                self.pages.on_sample(pid, range.start, stack, Some(site), bytes, seconds);
            }
            (Probe::PopulatingMmap, Some(stack)) if self.open_mmaps.len() < OPEN_MMAPS_MAX => {
                self.open_mmaps.insert(thread, stack);
            }
            (Probe::MmapReturn, _) => {
                let Some(stack) = self.open_mmaps.remove(&thread) else { return };
                let stride = (bytes / SAMPLES_PER_MMAP).max(1).next_multiple_of(page_bytes());
                for address in range.clone().step_by(stride as usize) {
                    let bytes = stride.min(range.end - address);
                    self.pages.on_sample(pid, address, stack.clone(), None, bytes, seconds);
                }
            }
            _ => {}
        }
    }

    /// Drops the samples of one process whose pages are no longer resident.
    pub(crate) fn check(&mut self, pid: u32, mappings: Vec<Mapping>) {
        self.drain();
        self.unwinder.on_mappings(pid, &mappings);
        if let Some(before) = self.last_mappings.get(&pid) {
            self.pages.follow_moves(pid, before, &mappings);
        }
        let mut pagemap = Pagemap::open(pid);
        self.pages.check(pid, |address| {
            let Ok(page) = pagemap.as_mut().map(|pagemap| pagemap.page(address)) else {
                return Residency::Absent;
            };
            let is_file = || {
                maps::containing(&mappings, address)
                    .is_some_and(|mapping| mapping.kind == Kind::File)
            };
            match (page.is_present, page.is_file_or_shared) {
                (true, true) if is_file() => Residency::Absent,
                (true, false) if !page.is_exclusive => Residency::NotCharged,
                (false, _) if !page.is_swapped => Residency::Absent,
                _ => Residency::Resident,
            }
        });
        self.holders.recheck(pid, &self.pages);
        self.last_mappings.insert(pid, mappings);
    }

    /// Sums up the memory that was touched from `since` on. Call it after checking every process.
    pub(crate) fn summarize(&mut self, tree: &Tree, since: f64) {
        let mut pids: Vec<_> = tree.pids().collect();
        pids.sort_unstable();
        let is_alive = |pid| pids.binary_search(&pid).is_ok();
        self.pages.retain_processes(is_alive);
        self.unwinder.retain_processes(is_alive);
        self.last_mappings.retain(|&pid, _| is_alive(pid));
        let window = since..now() - UNSETTLED_SHARE * (now() - self.started_at);
        let minutes = (window.end - window.start) / 60.0;
        self.summaries.swap(0, 1);
        self.summaries[0] = Summary { usages: self.pages.usages(&window), minutes };
    }

    /// If the target has ended, this uses the summary before the last. The last may have been made
    /// while the target was freeing memory to exit.
    pub(crate) fn result(&self, has_ended: bool) -> TraceResult {
        let Summary { usages, minutes } = &self.summaries[usize::from(has_ended)];
        let evidence = usages.iter().flat_map(|usage| &usage.evidence);
        let stacks = usages
            .iter()
            .map(|usage| &usage.stack)
            .chain(evidence.map(|evidence| &evidence.last.stack));
        let addresses = stacks.flat_map(|stack| stack.iter().copied()).collect();
        let owners = owners::rank(usages, &self.unwinder.frames(&addresses), *minutes);
        TraceResult { owners, blind_spots: self.blind_spots() }
    }

    fn blind_spots(&self) -> Vec<String> {
        let mut spots = Vec::from_iter(self.holders.problem.clone());
        let Counts { faults, lost } = self.counts;
        if !self.probes.sees_kernel_faults {
            spots.push(
                "Pages that the kernel touches first, as in read(), have no owner. \
                 To see them, run with CAP_PERFMON."
                    .into(),
            );
        }
        if !self.traces_mmap {
            spots.push(
                "Pages that mmap fills at once (MAP_POPULATE, MAP_LOCKED) have no owner. To see \
                 them, run as root, with tracefs mounted on /sys/kernel/tracing."
                    .into(),
            );
        }
        if let count @ 1.. = self.probes.threads_left_out {
            spots.push(format!(
                "{count} threads were not sampled. Raise ulimit -n, or if they are another \
                 user's, run with CAP_SYS_PTRACE."
            ));
        }
        if lost > faults / 20 {
            spots.push(format!(
                "{lost} records were lost beside {faults} page faults, so owners may be too \
                 small. Raise ulimit -l, or give the audit a free core."
            ));
        }
        let without_tables: Vec<_> = self.unwinder.libraries_without_tables().take(5).collect();
        if !without_tables.is_empty() {
            let names = without_tables.join(", ");
            spots.push(format!("Stacks may break off in {names}: no unwind tables could be read."));
        }
        spots
    }
}

fn explain_failure(error: &io::Error) -> String {
    let remedy = match (error.kind(), sysctl("kernel/perf_event_paranoid")) {
        (io::ErrorKind::PermissionDenied, Some(level @ 3..)) => {
            format!("kernel.perf_event_paranoid is {level}: set it to 2, or run with CAP_SYS_ADMIN")
        }
        (io::ErrorKind::PermissionDenied, _) => {
            "Run as the target's user, or with CAP_SYS_PTRACE. \
            In a container, add CAP_PERFMON too, or seccomp may refuse perf_event_open"
                .into()
        }
        _ => {
            "It takes a kernel with perf events, and descriptors and locked memory to spare".into()
        }
    };
    format!("No owners: page faults cannot be sampled ({error}). {remedy}.")
}
