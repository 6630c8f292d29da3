//! Finds the owners of growth, from sampled page faults and, where permitted, calls of `mmap`.

mod library;
mod owners;
mod pages;
mod perf;
mod period;
mod probes;
mod record;
mod unwind;

use std::{collections::HashMap, io, ops::Range, time::Duration};

use self::{
    pages::{Pages, Presence, Share},
    period::Period,
    probes::Probes,
    record::{Probe, Record, Sample},
    unwind::{Stack, Unwinder},
};
use crate::{
    Owner,
    pace::{Pace, now},
    procfs::{
        maps::{self, Kind, Mapping},
        pagemap::{PAGE_BYTES, Pagemap},
        sysctl,
        tree::Tree,
    },
};

/// Memory that was touched in this last share of a trace may yet be freed, and is left out.
const UNSETTLED_SHARE: f64 = 0.15;
/// A mapping that is filled at once is sampled at this many places.
const SAMPLES_PER_MMAP: u64 = 8;
const OPEN_MMAPS_MAX: usize = 4096;

/// What a trace has found.
#[derive(Clone, Default)]
pub(crate) struct Findings {
    pub(crate) owners: Vec<Owner>,
    pub(crate) blind_spots: Vec<String>,
}

/// What stayed of the memory that was touched in a window.
#[derive(Default)]
struct Tally {
    shares: Vec<Share>,
    minutes: f64,
}

/// A record, with its stack unwound.
struct Step {
    probe: Probe,
    pid: u32,
    thread: u32,
    seconds: f64,
    range: Range<u64>,
    stack: Option<Stack>,
}

#[derive(Clone, Copy, Default)]
struct Counts {
    faults: u64,
    lost: u64,
}

pub(crate) struct Tracer {
    pub(crate) began: f64,
    probes: Probes,
    traces_mmap: bool,
    period: Period,
    reviewing: Pace,
    unwinder: Unwinder,
    pages: Pages,
    /// By thread.
    open_mmaps: HashMap<u32, Stack>,
    last_mappings: HashMap<u32, Vec<Mapping>>,
    /// The latest, and the one before it.
    tallies: [Tally; 2],
    counts: Counts,
    reviewed_counts: Counts,
    buffer: Vec<u8>,
}

impl Tracer {
    /// The error is a blind spot, in words.
    pub(crate) fn start(tree: &Tree) -> Result<Self, String> {
        if !cfg!(target_arch = "x86_64") {
            return Err("No owners: stacks are unwound on x86-64 only.".into());
        }
        let (threads, began) = (tree.threads(), now());
        let period = Period::new(began);
        let mut probes = Probes::open(&threads, period.current).map_err(|it| refusal(&it))?;
        Ok(Self {
            began,
            traces_mmap: probes.trace_mmap(&threads).is_ok(),
            probes,
            period,
            reviewing: Pace::new(0.5, 0.02),
            unwinder: Unwinder::new(),
            pages: Pages::new(),
            open_mmaps: HashMap::new(),
            last_mappings: HashMap::new(),
            tallies: Default::default(),
            counts: Counts::default(),
            reviewed_counts: Counts::default(),
            buffer: Vec::new(),
        })
    }

    /// Waits for records, for `time` at most, and takes them in.
    pub(crate) fn listen(&mut self, time: Duration, tree: &mut Tree) {
        self.probes.wait(time);
        self.drain();
        let Some(turn) = self.reviewing.begin() else { return };
        let before = std::mem::replace(&mut self.reviewed_counts, self.counts);
        let (faults, lost) = (self.counts.faults - before.faults, self.counts.lost - before.lost);
        if self.period.review(now(), faults, lost) {
            tree.refresh();
            let threads = tree.threads();
            self.drain();
            if self.probes.sample_faults(&threads, self.period.current).is_err() {
                self.probes.threads_left_out = threads.len();
            }
        }
        self.reviewing.end(turn);
    }

    fn drain(&mut self) {
        let (mut steps, mut just_sampled) = (Vec::new(), None);
        self.probes.drain(&mut self.buffer, |record| match record {
            Record::Lost(count) => self.counts.lost += count,
            Record::Sample(sample) => {
                self.counts.faults += u64::from(sample.probe == Probe::Fault);
                // A sampled fault is reported twice, and must not replace itself.
                let fault = Some((sample.thread, sample.address, sample.ip));
                let is_echo = just_sampled.take() == fault && sample.probe == Probe::Fault;
                if matches!(sample.probe, Probe::SampledFault { .. }) {
                    just_sampled = fault;
                }
                if !is_echo {
                    steps.push(Step::of(&sample, &mut self.unwinder));
                }
            }
        });
        steps.sort_by(|a, b| a.seconds.total_cmp(&b.seconds));
        steps.into_iter().for_each(|step| self.apply(step));
    }

    fn apply(&mut self, Step { probe, pid, thread, seconds, range, stack }: Step) {
        self.pages.on_replaced(pid, &range, seconds);
        let bytes = range.end - range.start;
        match (probe, stack) {
            (Probe::SampledFault { period }, Some(stack)) => {
                self.pages.on_sample(pid, range.start, stack, period * bytes, seconds);
            }
            (Probe::PopulatingMmap, Some(stack)) if self.open_mmaps.len() < OPEN_MMAPS_MAX => {
                self.open_mmaps.insert(thread, stack);
            }
            (Probe::MmapReturn, _) => {
                let Some(stack) = self.open_mmaps.remove(&thread) else { return };
                let stride = (bytes / SAMPLES_PER_MMAP).max(1).next_multiple_of(PAGE_BYTES);
                for address in range.clone().step_by(stride as usize) {
                    let bytes = stride.min(range.end - address);
                    self.pages.on_sample(pid, address, stack.clone(), bytes, seconds);
                }
            }
            _ => {}
        }
    }

    /// Holds one process's samples against what is resident now.
    pub(crate) fn check(&mut self, pid: u32, mappings: Vec<Mapping>) {
        self.drain();
        self.unwinder.on_mappings(pid, &mappings);
        if let Some(before) = self.last_mappings.get(&pid) {
            self.pages.follow_moves(pid, before, &mappings);
        }
        let mut pagemap = Pagemap::open(pid);
        self.pages.check(pid, |address| {
            let Ok(page) = pagemap.as_mut().map(|it| it.page(address)) else {
                return Presence::Absent;
            };
            let is_file =
                || maps::containing(&mappings, address).is_some_and(|it| it.kind == Kind::File);
            match (page.is_present(), page.is_file_or_shared()) {
                (true, true) if is_file() => Presence::Absent,
                (true, false) if !page.is_exclusive() => Presence::Borrowed,
                (false, _) if !page.is_swapped() => Presence::Absent,
                _ => Presence::Resident,
            }
        });
        self.last_mappings.insert(pid, mappings);
    }

    /// Ends a round of checks, with a tally of what was touched from `since` on.
    pub(crate) fn tally(&mut self, tree: &Tree, since: f64) {
        let mut pids: Vec<_> = tree.pids().collect();
        pids.sort_unstable();
        let is_alive = |pid| pids.binary_search(&pid).is_ok();
        self.pages.retain_processes(is_alive);
        self.unwinder.retain_processes(is_alive);
        self.last_mappings.retain(|&pid, _| is_alive(pid));
        let window = since..now() - UNSETTLED_SHARE * (now() - self.began);
        let minutes = (window.end - window.start) / 60.0;
        self.tallies.swap(0, 1);
        self.tallies[0] = Tally { shares: self.pages.shares(&window), minutes };
    }

    /// The last tally of a target that has ended may have caught it cleaning up.
    pub(crate) fn findings(&self, has_ended: bool) -> Findings {
        let Tally { shares, minutes } = &self.tallies[usize::from(has_ended)];
        let places = shares.iter().flat_map(|share| share.stack.iter().copied()).collect();
        let owners = owners::rank(shares, &self.unwinder.frames(&places), *minutes);
        Findings { owners, blind_spots: self.blind_spots() }
    }

    fn blind_spots(&self) -> Vec<String> {
        let (mut spots, Counts { faults, lost }) = (Vec::new(), self.counts);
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
        let opaque: Vec<_> = self.unwinder.opaque_libraries().take(5).collect();
        if !opaque.is_empty() {
            let names = opaque.join(", ");
            spots.push(format!("Stacks may break off in {names}: no unwind tables could be read."));
        }
        spots
    }
}

impl Step {
    fn of(sample: &Sample<'_>, unwinder: &mut Unwinder) -> Self {
        let &Sample { probe, pid, thread, seconds, registers, .. } = sample;
        let (start, bytes) = match probe {
            Probe::Fault | Probe::SampledFault { .. } => {
                (sample.address & !(sample.page_bytes - 1), sample.page_bytes)
            }
            Probe::MmapReturn if registers.ax.cast_signed() > 0 => (registers.ax, registers.si),
            Probe::MmapReturn | Probe::PopulatingMmap => (0, 0),
        };
        let stack = probe.has_stack().then(|| unwinder.unwind(sample));
        Self { probe, pid, thread, seconds, range: start..start.saturating_add(bytes), stack }
    }
}

fn refusal(error: &io::Error) -> String {
    let cure = match (error.kind(), sysctl("kernel/perf_event_paranoid")) {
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
    format!("No owners: page faults cannot be sampled ({error}). {cure}.")
}
