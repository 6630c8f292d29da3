//! Drops every packet that comes for a child process, as a failed switch port does. It puts a
//! filter on the child's own sockets, so it needs no root and changes no network.

use std::{fs, io};

use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags, pidfd_getfd, pidfd_open};
use socket2::{SockFilter, Socket};

/// `BPF_RET | BPF_K`: returns how many bytes of the packet to keep.
const RETURN: u16 = 0x06;

/// Packets arrive again when this is dropped.
pub(super) struct DroppedPackets {
    pid: u32,
}

impl DroppedPackets {
    pub(super) fn begin(pid: u32) -> io::Result<Self> {
        let dropped = Self { pid };
        for socket in sockets_of(pid)? {
            socket.attach_filter(&[SockFilter::new(RETURN, 0, 0, 0)])?;
        }
        Ok(dropped)
    }
}

impl Drop for DroppedPackets {
    fn drop(&mut self) {
        // A connection that a listener was just accepting has inherited its filter, so the sockets
        // are listed again. Those that were opened meanwhile have none.
        for socket in sockets_of(self.pid).unwrap_or_default() {
            let _ = socket.detach_filter();
        }
    }
}

/// Copies of the process's TCP and UDP sockets.
fn sockets_of(pid: u32) -> io::Result<Vec<Socket>> {
    let process = Pid::from_raw(pid.cast_signed()).ok_or(io::ErrorKind::InvalidInput)?;
    let process = pidfd_open(process, PidfdFlags::empty())?;
    let mut sockets = Vec::new();
    for entry in fs::read_dir(format!("/proc/{pid}/fd"))? {
        let Ok(number) = entry?.file_name().to_string_lossy().parse() else { continue };
        match pidfd_getfd(&process, number, PidfdGetfdFlags::empty()) {
            Ok(descriptor) => sockets.push(Socket::from(descriptor)),
            // It has been closed since it was listed.
            Err(rustix::io::Errno::BADF) => {}
            Err(error) => return Err(error.into()),
        }
    }
    sockets.retain(|socket| socket.local_addr().is_ok_and(|address| address.as_socket().is_some()));
    Ok(sockets)
}
