//! A peer's key, and the mapping of GPU memory that it may own.

use std::{cell::Cell, ptr, rc::Rc};

use kvgate_ucx_sys as sys;

use crate::{EndpointId, Error, KEYS_OWN_MAPPINGS, Worker, packed_key, worker::Shared};

/// A peer's key, unpacked for one endpoint.
pub struct RemoteKey {
    pub(crate) handle: sys::ucp_rkey_h,
    pub(crate) endpoint: EndpointId,
    pub(crate) is_cuda: bool,
    pub(crate) is_emulated: Cell<bool>,
    pub(crate) shared: Rc<Shared>,
}

impl RemoteKey {
    /// Whether UCX said that it emulates the latest batch of gets with messages. UCX is asked only
    /// if GPU memory is at either end.
    pub fn is_emulated(&self) -> bool {
        self.is_emulated.get()
    }

    /// Keeps the peer's GPU memory at `address` mapped while the key lives. UCX would otherwise map
    /// and unmap it for each read.
    pub fn keep_mapped(&self, address: u64) {
        let library = self.shared.library();
        if self.is_cuda && library.version() >= KEYS_OWN_MAPPINGS {
            let mut local = ptr::null_mut();
            // SAFETY: the key is live, and the address is not dereferenced. The call fails on lanes
            // that map nothing, which is harmless.
            unsafe { library.api.ucp_rkey_ptr(self.handle, address, &mut local) };
        }
    }
}

impl Drop for RemoteKey {
    fn drop(&mut self) {
        // SAFETY: gets hold the key, so none is left, and the worker is still live.
        unsafe { self.shared.library().api.ucp_rkey_destroy(self.handle) };
    }
}

impl Worker {
    /// Unpacks what the peer's [`packed_key`](crate::Mapping::packed_key) returned.
    pub fn import_key(&mut self, from: EndpointId, packed: &[u8]) -> Result<Rc<RemoteKey>, Error> {
        let library = self.shared.library();
        let endpoint = self.endpoint(from)?.handle;
        let packed = packed_key::checked_and_padded(packed).ok_or(Error::MalformedKey)?;
        let mut handle = ptr::null_mut();
        // SAFETY: the endpoint is live, and the key is framed and padded so that UCX stays in it.
        let status = unsafe {
            library.api.ucp_ep_rkey_unpack(endpoint, packed.as_ptr().cast(), &mut handle)
        };
        library.check("unpack a key", status)?;
        Ok(Rc::new(RemoteKey {
            handle,
            endpoint: from,
            is_cuda: packed_key::is_cuda(&packed),
            is_emulated: Cell::new(false),
            shared: Rc::clone(&self.shared),
        }))
    }
}
