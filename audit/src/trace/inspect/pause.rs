//! Pauses a thread by taking its CPU, which is the one way that it cannot notice but for the time.
//!
//! Threads of ours wait for a perf event on the CPU on which the thread runs. The event wakes them,
//! and the scheduler preempts the thread for one of them before it is back in its own code. That is
//! likely but not certain, so the kernel's records must prove each pause.
//!
//! `ptrace` would be certain. But the kernel wakes a traced thread, or a sibling of a stopped one,
//! even for a signal that the process ignores, and that cuts system calls short.
#![allow(unsafe_code, reason = "no crate wraps `sched_setattr`")]

use std::{
    io,
    os::fd::{AsFd, OwnedFd},
    sync::Mutex,
};

use rustix::{
    event::{PollFd, PollFlags, poll},
    thread::{CpuSet, Pid, gettid, sched_getcpu, sched_setaffinity},
};

use crate::{
    procfs::tree::cpu_of,
    trace::{
        perf::Ring,
        record::{Record, Sample},
    },
};

/// A thread that has just had the CPU must let the target have its share. So pauses that come in
/// quick succession each need another waiter.
pub(super) const WAITERS_PER_POST: usize = 4;
/// It takes 3 to 15 µs from an event to the switch that it causes. A later one had another cause.
const SWITCH_SECONDS_MAX: f64 = 50e-6;
/// The shortest time slice there is. Since Linux 6.12 a thread with a shorter slice goes first.
const SLICE_NANOSECONDS: u64 = 100_000;
/// Rings count as locked memory. The second size fits the smallest usual `ulimit -l`.
const RING_BYTES: [usize; 2] = [128 << 10, 32 << 10];

/// Whose records a ring has.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Place {
    Thread(u32),
    /// For threads that do not exist yet.
    Cpu(usize),
}

/// The threads that wait for one ring's events.
pub(super) struct Post {
    pub(super) place: Place,
    ring: OwnedFd,
    waiters: Mutex<Vec<Pid>>,
}

impl Post {
    pub(super) fn open(place: Place) -> io::Result<(Self, Ring)> {
        let open = |bytes| match place {
            Place::Thread(thread) => Ring::open(thread, -1, bytes),
            Place::Cpu(cpu) => Ring::open(0, cpu as i32, bytes),
        };
        let ring = open(RING_BYTES[0]).or_else(|_| open(RING_BYTES[1]))?;
        let descriptor = ring.as_fd().try_clone_to_owned()?;
        Ok((Self { place, ring: descriptor, waiters: Mutex::default() }, ring))
    }

    /// Makes the calling thread one of the waiters.
    pub(super) fn join(&self) {
        if let Ok(mut waiters) = self.waiters.lock() {
            waiters.push(gettid());
        }
        // A real-time thread always preempts, but it takes CAP_SYS_NICE.
        let _ = schedule(libc::SCHED_FIFO, 1) || schedule(libc::SCHED_OTHER, 0);
        self.follow();
    }

    /// Moves the waiters to the CPU on which the next event is likely to happen.
    pub(super) fn follow(&self) {
        let cpu = match self.place {
            Place::Thread(thread) => cpu_of(thread),
            Place::Cpu(cpu) => Some(cpu),
        };
        let mut cpus = CpuSet::new();
        cpu.into_iter().filter(|&cpu| cpu < CpuSet::MAX_CPU).for_each(|cpu| cpus.set(cpu));
        // A copy, since a waiter that moves itself may have to wait for its new CPU.
        let waiters = self.waiters.lock().map(|waiters| waiters.clone()).unwrap_or_default();
        for waiter in waiters {
            let _ = sched_setaffinity(Some(waiter), &cpus);
        }
    }

    /// Waits for an event. Returns false once the ring's thread has ended, or `end` is closed.
    pub(super) fn wait(&self, end: &impl AsFd) -> bool {
        let mut both = [PollFd::new(&self.ring, PollFlags::IN), PollFd::new(end, PollFlags::IN)];
        let _ = poll(&mut both, None);
        !both.iter().any(|ready| ready.revents().contains(PollFlags::HUP))
    }
}

/// Sets the calling thread's scheduling policy. Returns whether it may.
fn schedule(policy: i32, priority: u32) -> bool {
    let attributes = libc::sched_attr {
        size: size_of::<libc::sched_attr>() as u32,
        sched_policy: policy.cast_unsigned(),
        sched_flags: 0,
        sched_nice: rustix::process::getpriority_process(None).unwrap_or(0),
        sched_priority: priority,
        sched_runtime: SLICE_NANOSECONDS,
        sched_deadline: 0,
        sched_period: 0,
    };
    // SAFETY: the kernel only reads the attributes, which are valid for their stated size.
    unsafe { libc::syscall(libc::SYS_sched_setattr, 0, &raw const attributes, 0) == 0 }
}

/// The sample at which a thread was preempted, if these records end with that.
pub(super) fn paused_at<'a>(records: &'a [Record<'a>]) -> Option<&'a Sample<'a>> {
    let [.., Record::Sample(sample), Record::Preempted(seconds)] = records else { return None };
    (seconds - sample.seconds < SWITCH_SECONDS_MAX).then_some(sample)
}

/// Whether a preempted thread has not run since its records were taken from `ring`.
pub(super) fn is_still_paused(thread: u32, ring: &Ring) -> bool {
    // A CPU's ring would not tell that the thread has gone to another.
    cpu_of(thread) == Some(sched_getcpu()) && ring.is_empty()
}
