//! The perf events that pause a traced thread.
//!
//! Each sends its signal only while the thread runs its own code. A signal that was sent inside a
//! system call would cut the call short, even though the tracer then discards it.

use std::{io, os::fd::RawFd};

use libc::c_int;
use perf_event_open_sys::bindings::{
    HW_BREAKPOINT_W, HW_BREAKPOINT_X, PERF_COUNT_SW_PAGE_FAULTS_MIN, PERF_TYPE_BREAKPOINT,
    PERF_TYPE_SOFTWARE, perf_event_attr,
};

use crate::{
    procfs::page_bytes,
    trace::{
        perf::{self, Event, Ring},
        record::{self, Arch, Probe, Record, Registers},
    },
};

/// On aarch64 the kernel steps a thread over a breakpoint or a watched write, and a pause would
/// cancel that step. So there the writes are only recorded, which can confirm the first writer but
/// cannot name another.
pub(super) const PAUSES_AT_BREAKPOINTS: bool = !cfg!(target_arch = "aarch64");

/// A page fault, or a write to the watched word.
#[derive(Clone, Copy)]
pub(super) struct Access {
    pub(super) address: u64,
    pub(super) registers: Registers,
}

/// Pauses a thread at one page fault in every `period`.
pub(super) struct FaultTrigger {
    faults: Ring,
    /// For faults inside a system call, the breakpoint that pauses the thread when the call returns.
    at_return: Option<Ring>,
}

impl FaultTrigger {
    pub(super) fn open(
        thread: u32,
        signal: c_int,
        period: u64,
        return_address: Option<u64>,
    ) -> io::Result<Self> {
        let mut attributes =
            perf::attributes(PERF_TYPE_SOFTWARE, PERF_COUNT_SW_PAGE_FAULTS_MIN.into());
        attributes.set_exclude_kernel(return_address.is_none().into());
        attributes.set_exclude_user(return_address.is_some().into());
        let faults = open_with_ring(attributes, thread, period)?;
        let Some(address) = return_address else {
            faults.event().signal_on_sample(thread, signal)?;
            return Ok(Self { faults, at_return: None });
        };
        if !PAUSES_AT_BREAKPOINTS {
            return Err(io::Error::other("on aarch64, not those that a system call fills"));
        }
        let at_return = breakpoint(thread, HW_BREAKPOINT_X, address)?;
        at_return.event().signal_on_sample(thread, signal)?;
        faults.event().enable()?;
        Ok(Self { faults, at_return: Some(at_return) })
    }

    /// The address of the fault for which the thread was paused with these registers, if any.
    pub(super) fn take_fault(&mut self, paused: Registers) -> Option<u64> {
        let is_from_here = |access: &Access| {
            access.registers.sp == paused.sp
                && (self.at_return.is_none() || access.registers.ip == paused.ip)
        };
        let mut faults = take_samples(&mut self.faults).into_iter().flatten();
        faults.find(is_from_here).map(|access| access.address)
    }

    pub(super) fn disable(&self) {
        self.at_return.iter().chain([&self.faults]).for_each(|ring| ring.event().disable());
    }
}

/// Pauses a thread after each write to a word.
pub(super) struct Watchpoint(Ring);

impl Watchpoint {
    pub(super) fn open(thread: u32, signal: c_int, address: u64) -> io::Result<Self> {
        let ring = breakpoint(thread, HW_BREAKPOINT_W, address)?;
        if PAUSES_AT_BREAKPOINTS {
            ring.event().signal_on_sample(thread, signal)?;
        } else {
            ring.event().enable()?;
        }
        Ok(Self(ring))
    }

    pub(super) fn descriptor(&self) -> RawFd {
        self.0.event().descriptor()
    }

    /// The writes so far, with `None` where some were lost.
    pub(super) fn take_writes(&mut self) -> Vec<Option<Access>> {
        take_samples(&mut self.0)
    }
}

fn breakpoint(thread: u32, kind: u32, address: u64) -> io::Result<Ring> {
    let mut attributes = perf::attributes(PERF_TYPE_BREAKPOINT, 0);
    attributes.set_exclude_kernel(1);
    attributes.bp_type = kind;
    attributes.__bindgen_anon_3.bp_addr = address;
    attributes.__bindgen_anon_4.bp_len = 8;
    open_with_ring(attributes, thread, 1)
}

fn open_with_ring(mut attributes: perf_event_attr, thread: u32, period: u64) -> io::Result<Ring> {
    attributes.sample_type = Probe::Fault.fields();
    attributes.sample_regs_user = Arch::NATIVE.register_mask();
    attributes.__bindgen_anon_1.sample_period = period;
    Ring::of(Event::open(attributes, thread, -1)?, page_bytes() as usize)
}

fn take_samples(ring: &mut Ring) -> Vec<Option<Access>> {
    let mut records = Vec::new();
    ring.take(&mut records);
    let access = |record| match record {
        Record::Sample(sample) => {
            Some(Access { address: sample.address, registers: sample.registers })
        }
        Record::Lost(_) => None,
    };
    record::parse(&records, Arch::NATIVE, |_| Some(Probe::Fault)).map(access).collect()
}
