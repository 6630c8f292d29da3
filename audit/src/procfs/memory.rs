//! Reads another process's memory, which takes the right to trace it.

use std::io::{self, IoSliceMut};

use nix::{
    sys::uio::{RemoteIoVec, process_vm_readv},
    unistd::Pid,
};

/// Returns how many bytes could be read.
pub(crate) fn read_memory(pid: u32, address: u64, buffer: &mut [u8]) -> io::Result<usize> {
    let remote = RemoteIoVec { base: address as usize, len: buffer.len() };
    let pid = Pid::from_raw(pid.cast_signed());
    Ok(process_vm_readv(pid, &mut [IoSliceMut::new(buffer)], &[remote])?)
}

pub(crate) fn read_word(pid: u32, address: u64) -> Option<u64> {
    let mut word = [0; 8];
    (read_memory(pid, address, &mut word).ok()? == word.len()).then(|| u64::from_ne_bytes(word))
}
