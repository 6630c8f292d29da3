//! Pauses threads with `ptrace`, and reads their registers and memory.
#![allow(unsafe_code, reason = "it calls ptrace and the signal functions of libc")]

use std::{
    cell::Cell,
    io, mem,
    os::fd::RawFd,
    ptr,
    rc::Rc,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
};

use libc::{c_int, c_uint, c_void};

use super::{
    interruptions::{Interruption, ReturningCall},
    signals::{PAUSE_SIGNALS, is_ignored},
};
use crate::{clock::now, procfs::thread::ThreadStatus, trace::record::Registers};

/// The helper is killed if it does not get round to its tracees for this long.
const WATCHDOG_SECONDS: libc::time_t = 1;
const WAIT_SECONDS_MAX: f64 = 0.1;
/// So that a flood of the target's own signals cannot keep an inspection from ending.
const STOPS_PER_POLL_MAX: usize = 256;
/// The estimated part of a pause that passes before the helper has woken up to measure it.
const WAKE_UP_SECONDS: f64 = 50e-6;
/// `si_code` from `POLL_IN` to `POLL_HUP`, which only a descriptor's `F_SETSIG` gives to a signal.
const DESCRIPTOR_CODES: std::ops::RangeInclusive<c_int> = 1..=6;

/// Returns how many bytes could be read.
pub(crate) fn read_memory(pid: u32, address: u64, buffer: &mut [u8]) -> usize {
    let local = libc::iovec { iov_base: buffer.as_mut_ptr().cast(), iov_len: buffer.len() };
    let remote = libc::iovec { iov_base: address as *mut c_void, iov_len: buffer.len() };
    // SAFETY: the kernel writes only to `buffer`. The remote address is never dereferenced here.
    let copied = unsafe { libc::process_vm_readv(pid.cast_signed(), &local, 1, &remote, 1, 0) };
    copied.max(0).cast_unsigned()
}

pub(crate) fn read_word(pid: u32, address: u64) -> Option<u64> {
    let mut word = [0; 8];
    (read_memory(pid, address, &mut word) == word.len()).then(|| u64::from_ne_bytes(word))
}

/// A timer that kills this process, even while it is stopped. The kernel then resumes its tracees.
pub(super) struct Watchdog(libc::timer_t);

// SAFETY: a `timer_t` is only the id of a timer that belongs to the whole process.
unsafe impl Sync for Watchdog {}

impl Watchdog {
    pub(super) fn new() -> io::Result<Self> {
        // SAFETY: all zeroes is a valid `sigevent`.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_SIGNAL;
        event.sigev_signo = libc::SIGKILL;
        let mut timer = ptr::null_mut();
        // SAFETY: both pointers are valid for the call.
        match unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &mut event, &mut timer) } {
            0 => Ok(Self(timer)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    pub(super) fn disarm(&self) {
        self.set(0);
    }

    fn set(&self, seconds: libc::time_t) {
        let time = |tv_sec| libc::timespec { tv_sec, tv_nsec: 0 };
        let setting = libc::itimerspec { it_interval: time(0), it_value: time(seconds) };
        // SAFETY: the timer exists, and the old setting is not asked for.
        unsafe { libc::timer_settime(self.0, 0, &setting, ptr::null_mut()) };
    }
}

pub(super) enum Stop {
    /// The perf event with this descriptor has paused a thread.
    Event(Pause, RawFd),
    /// A new thread is about to run its first instruction.
    NewThread(Pause),
    /// The thread was sent a signal that it ignores.
    Ignored(Pause),
    Exited(u32),
}

/// The threads that the calling thread traces. They are detached when it exits.
pub(super) struct Tracees<'a> {
    watchdog: &'a Watchdog,
    is_cancelled: &'a AtomicBool,
    paused_seconds: Rc<Cell<f64>>,
}

impl<'a> Tracees<'a> {
    /// Blocks `SIGCHLD`, so that it stays pending until [`Self::wait`] takes it.
    pub(super) fn prepare_signals() {
        // SAFETY: the set is valid, and the default action needs no handler.
        unsafe {
            libc::signal(libc::SIGCHLD, libc::SIG_DFL);
            libc::pthread_sigmask(libc::SIG_BLOCK, &child_signal(), ptr::null_mut());
        }
    }

    pub(super) fn new(watchdog: &'a Watchdog, is_cancelled: &'a AtomicBool) -> Self {
        Self { watchdog, is_cancelled, paused_seconds: Rc::default() }
    }

    /// The total length of all pauses that have ended.
    pub(super) fn paused_seconds(&self) -> f64 {
        self.paused_seconds.get()
    }

    /// Starts to trace a thread, without interrupting it.
    pub(super) fn attach(&self, thread: u32, follows_new_threads: bool) -> io::Result<()> {
        self.watchdog.set(WATCHDOG_SECONDS);
        let options = if follows_new_threads { libc::PTRACE_O_TRACECLONE } else { 0 };
        control(libc::PTRACE_SEIZE, thread, options)
    }

    /// Waits for the next stop. Meanwhile, the target's own signals are passed on unchanged.
    pub(super) fn wait(&self, deadline: f64) -> Option<Stop> {
        while now() < deadline && !self.is_cancelled.load(Relaxed) {
            if let Some(stop) = self.poll() {
                return Some(stop);
            }
            let seconds = (deadline - now()).clamp(0.0, WAIT_SECONDS_MAX);
            let timeout = libc::timespec { tv_sec: 0, tv_nsec: (seconds * 1e9) as _ };
            // SAFETY: the set and the timeout are valid, and no `siginfo_t` is asked for.
            unsafe { libc::sigtimedwait(&child_signal(), ptr::null_mut(), &timeout) };
        }
        None
    }

    /// Like [`Self::wait`], but only for a stop that has happened already.
    pub(super) fn poll(&self) -> Option<Stop> {
        self.watchdog.set(WATCHDOG_SECONDS);
        for _ in 0..STOPS_PER_POLL_MAX {
            // With `WNOWAIT`, a signal that a tracee has stopped for is still delivered to it if
            // this process is killed.
            let (thread, code, status) = next_change(libc::P_ALL, 0, libc::WNOWAIT)?;
            if code != libc::CLD_TRAPPED {
                next_change(libc::P_PID, thread, 0);
                return Some(Stop::Exited(thread));
            }
            if let Some(stop) = self.on_trap(thread, status) {
                return Some(stop);
            }
        }
        None
    }

    fn on_trap(&self, thread: u32, status: c_int) -> Option<Stop> {
        let mut pause = Pause {
            thread,
            interruption: None,
            resume: Cell::new((libc::PTRACE_CONT, 0)),
            started_at: now() - WAKE_UP_SECONDS,
            total_seconds: Rc::clone(&self.paused_seconds),
        };
        match (status >> 8, status & 0xff) {
            // `SIGCONT` stops every traced thread in the same way as a new thread starts.
            (libc::PTRACE_EVENT_STOP, libc::SIGTRAP) => {
                pause.undo_interruption();
                return Some(Stop::NewThread(pause));
            }
            // Somebody has stopped the process, as with Ctrl-Z, and it must stay stopped.
            (libc::PTRACE_EVENT_STOP, _) => pause.resume.set((libc::PTRACE_LISTEN, 0)),
            (0, signal) => {
                let is_ours = PAUSE_SIGNALS.contains(&signal);
                if let Some(descriptor) = pause.signalling_descriptor().filter(|_| is_ours) {
                    // Taking the status discards the signal, even if this process is killed.
                    next_change(libc::P_PID, thread, 0);
                    pause.undo_interruption();
                    return Some(Stop::Event(pause, descriptor));
                }
                pause.resume.set((libc::PTRACE_CONT, signal));
                // `SIGPIPE` is the result of a call, and not what ended it.
                if signal != libc::SIGPIPE
                    && ThreadStatus::of(thread).is_some_and(|status| is_ignored(&status, signal))
                {
                    pause.undo_interruption();
                    return Some(Stop::Ignored(pause));
                }
            }
            _ => {}
        }
        None
    }
}

/// A paused thread, which is resumed on drop.
pub(super) struct Pause {
    pub(super) thread: u32,
    /// What being traced has done to the system call that the thread was in.
    pub(super) interruption: Option<Interruption>,
    /// The request that resumes the thread, and the signal that is then delivered.
    resume: Cell<(c_uint, c_int)>,
    started_at: f64,
    total_seconds: Rc<Cell<f64>>,
}

impl Pause {
    pub(super) fn detach_on_drop(&self) {
        self.resume.update(|(_, signal)| (libc::PTRACE_DETACH, signal));
    }

    /// Notes how this stop has interrupted a system call, and has a wait start again.
    ///
    /// aarch64 has forgotten the call's number and first argument by the time of the stop.
    fn undo_interruption(&mut self) {
        // Indexes in x86-64's `user_regs_struct`.
        const RESULT: usize = 10;
        const NUMBER: usize = 15;
        const ARGUMENTS: [usize; 4] = [14, 13, 12, 7];
        /// The kernel restarts the call, or returns `EINTR` if a signal handler runs first.
        const ERESTARTNOHAND: isize = 514;
        if !cfg!(target_arch = "x86_64") {
            return;
        }
        let Ok(words) = self.register_set::<27>(libc::NT_PRSTATUS) else { return };
        let call = ReturningCall {
            number: words[NUMBER].cast_signed(),
            arguments: ARGUMENTS.map(|index| words[index]),
            result: words[RESULT].cast_signed(),
        };
        self.interruption = call.interruption().filter(|_| call.number >= 0);
        if self.interruption == Some(Interruption::Wait) {
            // SAFETY: this request takes two numbers, and touches no memory of ours.
            unsafe {
                libc::ptrace(libc::PTRACE_POKEUSER, self.thread, 8 * RESULT, -ERESTARTNOHAND)
            };
        }
    }

    #[cfg(not(target_arch = "aarch64"))]
    pub(super) fn registers(&self) -> io::Result<Registers> {
        // The layout of x86-64's `user_regs_struct`.
        let words = self.register_set::<27>(libc::NT_PRSTATUS)?;
        Ok(Registers { fp: words[4], ip: words[16], sp: words[19], ..Registers::default() })
    }

    #[cfg(target_arch = "aarch64")]
    pub(super) fn registers(&self) -> io::Result<Registers> {
        let [.., fp, lr, sp, ip, _pstate] = self.register_set::<34>(libc::NT_PRSTATUS)?;
        Ok(Registers { fp, lr, sp, ip, ..Registers::default() })
    }

    /// The register that points to the thread's local storage.
    pub(super) fn thread_pointer(&self) -> io::Result<u64> {
        const FS_BASE: usize = 21;
        const NT_ARM_TLS: c_int = 0x401;
        if cfg!(target_arch = "aarch64") {
            Ok(self.register_set::<1>(NT_ARM_TLS)?[0])
        } else {
            Ok(self.register_set::<27>(libc::NT_PRSTATUS)?[FS_BASE])
        }
    }

    fn register_set<const WORDS: usize>(&self, set: c_int) -> io::Result<[u64; WORDS]> {
        let mut words = [0; WORDS];
        let mut buffer = libc::iovec { iov_base: words.as_mut_ptr().cast(), iov_len: 8 * WORDS };
        // SAFETY: the kernel writes at most `iov_len` bytes to `words`.
        checked(unsafe {
            libc::ptrace(libc::PTRACE_GETREGSET, self.thread, set as usize, &raw mut buffer)
        })?;
        Ok(words)
    }

    /// The descriptor that sent the signal for which the thread has stopped, if one did.
    fn signalling_descriptor(&self) -> Option<RawFd> {
        // A `siginfo_t` as 32 ints, because `libc` has no accessor for `si_fd`.
        const SI_CODE: usize = 2;
        const SI_FD: usize = 6;
        let mut info = [0 as c_int; 32];
        // SAFETY: the kernel writes one `siginfo_t`, which has 128 bytes.
        checked(unsafe {
            libc::ptrace(libc::PTRACE_GETSIGINFO, self.thread, 0_usize, &raw mut info)
        })
        .ok()?;
        DESCRIPTOR_CODES.contains(&info[SI_CODE]).then_some(info[SI_FD])
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let (request, signal) = self.resume.get();
        // This fails only if the thread has been killed.
        let _ = control(request, self.thread, signal);
        self.total_seconds.update(|total| total + now() - self.started_at);
    }
}

/// A `ptrace` request whose argument is a number.
fn control(request: c_uint, thread: u32, argument: c_int) -> io::Result<()> {
    // SAFETY: the requests that are made with this function read and write no memory.
    checked(unsafe { libc::ptrace(request, thread, 0_usize, argument as usize) })
}

fn checked(result: libc::c_long) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// The thread, `si_code` and `si_status` of a tracee that has stopped or exited. It does not block.
fn next_change(kind: libc::idtype_t, id: u32, flags: c_int) -> Option<(u32, c_int, c_int)> {
    let flags = flags | libc::WEXITED | libc::WNOHANG | libc::__WALL;
    // SAFETY: all zeroes is a valid `siginfo_t`. `waitid` leaves it so, or fills in the fields of
    // `SIGCHLD`, which are the ones that are read.
    unsafe {
        let mut info: libc::siginfo_t = mem::zeroed();
        libc::waitid(kind, id, &mut info, flags);
        (info.si_pid() > 0).then(|| (info.si_pid().cast_unsigned(), info.si_code, info.si_status()))
    }
}

fn child_signal() -> libc::sigset_t {
    // SAFETY: `sigemptyset` initializes the set.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        set
    }
}
