//! Pauses UCX's async event thread while a listener and its worker are destroyed.
//!
//! Destroying a listener leaves open the TCP connections that it has accepted but not yet read
//! from. If data arrives on one before the worker is destroyed too, the event thread follows a
//! pointer into the freed listener. No UCX call prevents that. But UCX has only one such thread, so
//! a handler of ours that blocks keeps the thread from doing anything else.

use std::{
    ffi::{c_int, c_void},
    io::{Read, Write},
    os::{fd::AsRawFd, unix::net::UnixStream},
    ptr,
    time::Duration,
};

use crate::Library;

/// The limit on a pause, because the connections of other workers wait during it.
const PAUSE_MAX: Duration = Duration::from_secs(5);
const UCS_ASYNC_MODE_THREAD_SPINLOCK: c_int = 1;
const UCS_EVENT_SET_EVREAD: u8 = 1;

// From `ucs/async/async_fwd.h`. They are in `libucs`, which the generated bindings do not load.
type Handler = unsafe extern "C" fn(c_int, u8, *mut c_void);
type SetHandler = unsafe extern "C" fn(c_int, c_int, u8, Handler, *mut c_void, *mut c_void) -> i8;
type RemoveHandler = unsafe extern "C" fn(c_int, c_int) -> i8;

/// The socket pair through which a later [`Pause`] talks to the event thread.
///
/// The pair is made long before the pause. Older UCX keeps the last event of a closed descriptor
/// for a moment, and aborts if it then finds a new handler under the same number.
pub(crate) struct PauseSockets {
    ours: UnixStream,
    theirs: UnixStream,
}

impl PauseSockets {
    pub(crate) fn new() -> std::io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(PAUSE_MAX))?;
        theirs.set_read_timeout(Some(PAUSE_MAX))?;
        Ok(Self { ours, theirs })
    }
}

/// Keeps the event thread blocked until it is dropped.
pub(crate) struct Pause {
    ours: UnixStream,
    theirs: UnixStream,
    remove: RemoveHandler,
}

impl Pause {
    /// Returns once the thread is blocked, or `None` if the handler cannot be installed.
    pub(crate) fn begin(
        library: &Library,
        PauseSockets { ours, theirs }: PauseSockets,
    ) -> Option<Self> {
        // SAFETY: the library is never unloaded, and the types are its header's. The handler is
        // removed before its descriptor is closed.
        let mut pause = unsafe {
            let library = &library.handle;
            let set = *library.get::<SetHandler>("ucs_async_set_event_handler").ok()?;
            let remove = *library.get::<RemoveHandler>("ucs_async_remove_handler").ok()?;
            let mode = UCS_ASYNC_MODE_THREAD_SPINLOCK;
            let none = ptr::null_mut();
            let status =
                set(mode, theirs.as_raw_fd(), UCS_EVENT_SET_EVREAD, block_event_thread, none, none);
            (status == 0).then(|| Self { ours, theirs, remove })?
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

/// Runs on the event thread: acknowledges the request, and blocks until the socket is shut down.
unsafe extern "C" fn block_event_thread(descriptor: c_int, _: u8, _: *mut c_void) {
    let mut byte = 0_u8;
    let byte = (&raw mut byte).cast();
    // SAFETY: the descriptor is open while the handler is set, and each call touches one byte.
    unsafe {
        if libc::read(descriptor, byte, 1) == 1 && libc::write(descriptor, byte, 1) == 1 {
            while libc::read(descriptor, byte, 1) < 0 && *libc::__errno_location() == libc::EINTR {}
        }
    }
}
