//! Holds UCX's event thread still.
//!
//! Destroying a listener leaves open the TCP connections that it had accepted but not yet heard
//! from. If one speaks before the worker is destroyed too, that thread follows a pointer into the
//! freed listener. UCX has no call that prevents it, but it has only one such thread, and lets us
//! put a handler on it.

use std::{
    ffi::{c_int, c_void},
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    ptr,
    time::Duration,
};

/// Other workers' connections wait while the thread stands still, so it never does for longer.
const PAUSE_MAX: Duration = Duration::from_secs(5);
const UCS_ASYNC_MODE_THREAD_SPINLOCK: c_int = 1;
const UCS_EVENT_SET_EVREAD: u8 = 1;

// From `ucs/async/async_fwd.h`. They are in `libucs`, which the generated bindings do not load.
type Handler = unsafe extern "C" fn(c_int, u8, *mut c_void);
type SetHandler = unsafe extern "C" fn(c_int, c_int, u8, Handler, *mut c_void, *mut c_void) -> i8;
type RemoveHandler = unsafe extern "C" fn(c_int, c_int) -> i8;

/// The descriptors for a later [`Pause`].
///
/// They are taken long before. Older UCX keeps a closed descriptor's last event for a moment, and
/// aborts if it then finds another's handler under that number.
pub(crate) struct Line {
    ours: UnixStream,
    theirs: UnixStream,
}

impl Line {
    pub(crate) fn new() -> std::io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PAUSE_MAX))?;
        theirs.set_read_timeout(Some(PAUSE_MAX))?;
        Ok(Self { ours, theirs })
    }
}

/// The thread goes on when this is dropped.
pub(crate) struct Pause {
    ours: UnixStream,
    theirs: UnixStream,
    remove: RemoveHandler,
    _library: libloading::Library,
}

impl Pause {
    /// Returns once the thread stands still. `None` if it cannot be asked to.
    pub(crate) fn begin(Line { ours, theirs }: Line) -> Option<Self> {
        // SAFETY: `libucp` has loaded this library already, and the types are its header's. The
        // handler is removed before its descriptor is closed.
        let mut pause = unsafe {
            let library = libloading::Library::new("libucs.so.0").ok()?;
            let set = *library.get::<SetHandler>("ucs_async_set_event_handler").ok()?;
            let remove = *library.get::<RemoveHandler>("ucs_async_remove_handler").ok()?;
            let (mode, none) = (UCS_ASYNC_MODE_THREAD_SPINLOCK, ptr::null_mut());
            let status =
                set(mode, theirs.as_raw_fd(), UCS_EVENT_SET_EVREAD, stand_still, none, none);
            (status == 0).then(|| Self { ours, theirs, remove, _library: library })?
        };
        pause.ours.write_all(&[0]).and_then(|()| pause.ours.read_exact(&mut [0])).ok()?;
        Some(pause)
    }
}

impl Drop for Pause {
    fn drop(&mut self) {
        let _ = self.ours.shutdown(std::net::Shutdown::Write);
        // SAFETY: the handler was set on this descriptor. The call waits until it has returned.
        unsafe { (self.remove)(self.theirs.as_raw_fd(), 1) };
    }
}

/// Takes the request, answers it, and waits for the end of the stream.
unsafe extern "C" fn stand_still(descriptor: c_int, _: u8, _: *mut c_void) {
    let mut byte = 0_u8;
    let byte = (&raw mut byte).cast();
    // SAFETY: the descriptor is open while the handler is set, and each call touches one byte.
    unsafe {
        if libc::read(descriptor, byte, 1) == 1 && libc::write(descriptor, byte, 1) == 1 {
            while libc::read(descriptor, byte, 1) < 0 && *libc::__errno_location() == libc::EINTR {}
        }
    }
}
