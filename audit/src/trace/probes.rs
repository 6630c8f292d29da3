//! The perf events on a tree's threads. New threads and children inherit them.

use std::{fs, io, ops::RangeInclusive, time::Duration};

use perf_event_open_sys::bindings::{
    HW_BREAKPOINT_X, PERF_COUNT_SW_PAGE_FAULTS_MIN, PERF_SAMPLE_DATA_PAGE_SIZE, PERF_TYPE_SOFTWARE,
    PERF_TYPE_TRACEPOINT, perf_event_attr,
};
use rustix::{
    event::{PollFd, PollFlags, poll},
    process::{Resource, getrlimit},
};

use super::{
    perf::{self, Event, Ring},
    record::{self, Arch, Probe, Record, STACK_BYTES},
};

const RING_BYTES: RangeInclusive<usize> = 64 << 10..=8 << 20;
const ALL_RINGS_BYTES_MAX: usize = 64 << 20;
const EVENTS_MAX: u64 = 1 << 16;
/// `MAP_POPULATE` or `MAP_LOCKED`.
const POPULATING: &std::ffi::CStr = c"flags & 0xa000";

/// One probe, on each thread and CPU.
struct Group {
    probe: Probe,
    ids: RangeInclusive<u64>,
    _events: Vec<Event>,
}

pub(super) struct Probes {
    rings: Vec<Ring>,
    faults: Vec<Group>,
    mmaps: Vec<Group>,
    calls: Vec<Group>,
    has_page_sizes: bool,
    /// Whether the events include faults that the kernel takes on the target's behalf, as in
    /// `read`.
    pub(super) sees_kernel_faults: bool,
    /// How many threads are not sampled, for lack of descriptors or of permission.
    pub(super) threads_left_out: usize,
}

impl Probes {
    pub(super) fn open(threads: &[u32], period: u64) -> io::Result<Self> {
        let is_allowed = |change: fn(&mut perf_event_attr)| {
            let mut attributes = perf::attributes(PERF_TYPE_SOFTWARE, 0);
            change(&mut attributes);
            Event::open(attributes, 0, -1).is_ok()
        };
        let mut probes = Self {
            rings: open_rings()?,
            faults: Vec::new(),
            mmaps: Vec::new(),
            calls: Vec::new(),
            has_page_sizes: is_allowed(|attributes| {
                attributes.set_exclude_kernel(1);
                attributes.sample_type = PERF_SAMPLE_DATA_PAGE_SIZE.into();
            }),
            sees_kernel_faults: is_allowed(|attributes| attributes.set_exclude_kernel(0)),
            threads_left_out: 0,
        };
        probes.sample_faults(threads, period)?;
        Ok(probes)
    }

    /// Reopens the fault events. Changing the period of an open event would not affect the copies
    /// that new threads have inherited.
    pub(super) fn sample_faults(&mut self, threads: &[u32], period: u64) -> io::Result<()> {
        self.faults.clear();
        for probe in [Probe::Fault, Probe::SampledFault { period }] {
            // The event for minor faults fires after the fault is handled, when the page's size is
            // known.
            let mut attributes =
                perf::attributes(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS_MIN.into());
            attributes.set_exclude_kernel((!self.sees_kernel_faults).into());
            if self.has_page_sizes {
                attributes.sample_type = PERF_SAMPLE_DATA_PAGE_SIZE.into();
            }
            let group = self.attach(probe, attributes, threads)?;
            self.faults.push(group);
        }
        Ok(())
    }

    pub(super) fn trace_mmap(&mut self, threads: &[u32]) -> io::Result<()> {
        let mut attach = |probe, name| {
            self.attach(probe, perf::attributes(PERF_TYPE_TRACEPOINT, tracepoint(name)?), threads)
        };
        self.mmaps = vec![
            attach(Probe::MmapReturn, "sys_exit_mmap")?,
            attach(Probe::PopulatingMmap, "sys_enter_mmap")?,
        ];
        Ok(())
    }

    /// Reports each time that the instruction at `address` runs, or else each return from `mmap`.
    pub(super) fn sample_calls(
        &mut self,
        probe: Probe,
        address: Option<u64>,
        threads: &[u32],
    ) -> io::Result<()> {
        let attributes = match address {
            Some(address) => perf::breakpoint(HW_BREAKPOINT_X, address),
            None => perf::attributes(PERF_TYPE_TRACEPOINT, tracepoint("sys_exit_mmap")?),
        };
        let left_out = self.threads_left_out;
        let group = self.attach(probe, attributes, threads);
        self.threads_left_out = left_out;
        self.calls.push(group?);
        Ok(())
    }

    fn attach(
        &mut self,
        probe: Probe,
        mut attributes: perf_event_attr,
        threads: &[u32],
    ) -> io::Result<Group> {
        attributes.set_inherit(1);
        attributes.sample_type |= probe.fields();
        attributes.__bindgen_anon_1.sample_period =
            if let Probe::SampledFault { period } = probe { period } else { 1 };
        attributes.sample_regs_user = Arch::NATIVE.register_mask(probe);
        attributes.sample_stack_user = STACK_BYTES;

        // There are up to seven groups, so each takes an eighth of the descriptors at most.
        let descriptors = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX);
        let room = ((descriptors / 2).min(EVENTS_MAX) as usize / 4 / self.rings.len()).max(1);
        self.threads_left_out = threads.len().saturating_sub(room);
        let mut events = Vec::new();
        let mut failure = io::Error::from_raw_os_error(libc::ESRCH);
        for &thread in threads.iter().take(room) {
            let opened = self.rings.iter().try_for_each(|ring| {
                let event = Event::open(attributes, thread, ring.cpu)?;
                if probe == Probe::PopulatingMmap {
                    event.set_filter(POPULATING)?;
                }
                event.start(ring)?;
                events.push(event);
                io::Result::Ok(())
            });
            if let Some(error) =
                opened.err().filter(|error| error.raw_os_error() != Some(libc::ESRCH))
            {
                failure = error;
                self.threads_left_out += 1;
            }
        }
        let (first, last) = events.first().zip(events.last()).ok_or(failure)?;
        Ok(Group { probe, ids: first.id()?..=last.id()?, _events: events })
    }

    /// Returns early when a ring begins to fill.
    pub(super) fn wait(&self, time: Duration) {
        let mut rings: Vec<_> =
            self.rings.iter().map(|ring| PollFd::new(ring, PollFlags::IN)).collect();
        // An interruption only ends the wait early.
        let _ = poll(&mut rings, time.try_into().ok().as_ref());
    }

    /// Passes each waiting record to `on_record`. They come CPU by CPU, and so not in time order.
    pub(super) fn drain(&mut self, buffer: &mut Vec<u8>, mut on_record: impl FnMut(Record<'_>)) {
        let groups = || self.faults.iter().chain(&self.mmaps).chain(&self.calls);
        let probe_of = |id| groups().find(|group| group.ids.contains(&id)).map(|group| group.probe);
        for ring in &mut self.rings {
            ring.take(buffer);
            record::parse(buffer, Arch::NATIVE, probe_of).for_each(&mut on_record);
        }
    }
}

/// Rings count as locked memory, so their size is halved until they fit `ulimit -l`.
fn open_rings() -> io::Result<Vec<Ring>> {
    let cpus = perf::cpus();
    let share = ALL_RINGS_BYTES_MAX / (cpus as usize).next_power_of_two();
    let mut bytes = share.clamp(*RING_BYTES.start(), *RING_BYTES.end());
    loop {
        let is_offline = |error: &io::Error| error.raw_os_error() == Some(libc::ENODEV);
        let rings = (0..cpus).map(|cpu| Ring::open(0, cpu, bytes));
        match rings.filter(|ring| !ring.as_ref().is_err_and(is_offline)).collect() {
            Err(_) if bytes > *RING_BYTES.start() => bytes /= 2,
            Ok(rings) if Vec::is_empty(&rings) => return Err(io::ErrorKind::Unsupported.into()),
            outcome => return outcome,
        }
    }
}

fn tracepoint(name: &str) -> io::Result<u64> {
    let id = fs::read_to_string(format!("/sys/kernel/tracing/events/syscalls/{name}/id"))?;
    id.trim().parse().map_err(io::Error::other)
}
