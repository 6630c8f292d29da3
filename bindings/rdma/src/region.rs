//! Registered memory.

use std::{ops::Range, ptr::NonNull, sync::Arc};

use kvgate_rdma_sys as sys;

use crate::{
    Device, Error,
    library::{check, check_pointer},
};

/// Memory that a device may be given.
///
/// # Safety
///
/// The span must stay the same, and valid for reads and writes, while the value lives. Its owner
/// must hold no reference into a range while a read that it posted may write there, and none at
/// all into memory that it gave to a queue pair for messages.
pub unsafe trait Buffer: Send + Sync {
    /// The whole memory.
    fn span(&self) -> *mut [u8];
}

/// What peers may do. They can never write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Nothing.
    Local,
    /// Read, if they have the key.
    RemoteRead,
}

impl Access {
    pub(crate) fn remote_flags(self) -> u32 {
        if self == Self::RemoteRead { sys::IBV_ACCESS_REMOTE_READ } else { 0 }
    }
}

/// Memory that is pinned for a device.
pub struct Region {
    handle: Option<NonNull<sys::ibv_mr>>,
    local_key: u32,
    remote_key: u32,
    buffer: Arc<dyn Buffer>,
    pub(crate) device: Arc<Device>,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Region {}
// SAFETY: as above.
unsafe impl Sync for Region {}

impl Device {
    /// Pins `buffer`. The kernel lists it under the calling thread.
    pub fn register(
        self: &Arc<Self>,
        buffer: Arc<dyn Buffer>,
        access: Access,
    ) -> Result<Region, Error> {
        let span = buffer.span();
        check_size(span.len() as u64, self.limits.max_mr_size)?;
        // Relaxed ordering raises PCIe bandwidth on some hosts, and a completion still guarantees
        // the data. The flag is optional: a device or kernel without it ignores it.
        let flags =
            sys::IBV_ACCESS_LOCAL_WRITE | sys::IBV_ACCESS_RELAXED_ORDERING | access.remote_flags();
        let start = span.cast();
        // SAFETY: `Buffer` promises that the span is valid, and the region keeps the buffer.
        let handle = unsafe {
            self.verbs().ibv_reg_mr_iova2(
                self.domain.as_ptr(),
                start,
                span.len(),
                start as u64,
                flags,
            )
        };
        let handle = check_pointer("register memory", handle)?;
        // SAFETY: the library has just made it.
        let sys::ibv_mr { lkey: local_key, rkey: remote_key, .. } = unsafe { handle.read() };
        Ok(Region { handle: Some(handle), local_key, remote_key, buffer, device: Arc::clone(self) })
    }
}

fn check_size(asked: u64, maximum: u64) -> Result<(), Error> {
    if asked > maximum { Err(Error::RegionTooLarge { asked, maximum }) } else { Ok(()) }
}

impl Region {
    /// The key with which a peer reads this memory.
    pub fn remote_key(&self) -> u32 {
        self.remote_key
    }

    /// Unpins. On failure the buffer is never freed, since the device may still reach it.
    pub fn deregister(mut self) -> Result<(), Error> {
        self.deregister_once()
    }

    fn deregister_once(&mut self) -> Result<(), Error> {
        let Some(handle) = self.handle.take() else { return Ok(()) };
        // SAFETY: queue pairs hold the regions that they use, and the handle is used once.
        check("deregister memory", unsafe { self.device.verbs().ibv_dereg_mr(handle.as_ptr()) })
            .inspect_err(|_| std::mem::forget((Arc::clone(&self.buffer), Arc::clone(&self.device))))
    }

    /// The address of `range`, and the scatter-gather element that names it in a work request.
    pub(crate) fn element(&self, range: &Range<usize>) -> Result<(*mut u8, sys::ibv_sge), Error> {
        let span = self.buffer.span();
        let is_inside = range.start <= range.end && range.end <= span.len();
        let length = u32::try_from(range.len()).ok().filter(|_| is_inside);
        let length = length.ok_or(Error::Misuse("a range lies outside its region"))?;
        let start = span.cast::<u8>().wrapping_add(range.start);
        Ok((start, sys::ibv_sge { addr: start as u64, length, lkey: self.local_key }))
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // A caller who wants the outcome calls `deregister`.
        let _ = self.deregister_once();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_region_over_the_devices_maximum_is_refused_with_both_sizes() {
        assert!(super::check_size(4096, 4096).is_ok());
        let refusal = super::check_size(4097, 4096).unwrap_err().to_string();
        assert_eq!(refusal, "a region of 4097 bytes is over the device's maximum of 4096");
    }
}
