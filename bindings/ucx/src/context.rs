//! The UCX context, and the memory mapped into it.

use std::{ffi::CString, ops::Range, ptr, slice, sync::Arc};

use kvgate_ucx_sys as sys;

use crate::{Error, Library, cuda_ipc, exit::InUse, report};

/// The UCP features of a context.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Features {
    /// Active messages alone.
    Messages,
    /// Active messages, and remote memory access.
    MessagesAndRma,
}

/// Whether the value of a setting such as `UCX_TLS` (`all`, `a,b` or `^a,b`) allows the item that
/// has these `names`.
pub fn list_allows(list: &str, names: &[&str]) -> bool {
    let contains = |list: &str| list.split(',').any(|item| item == "all" || names.contains(&item));
    list.strip_prefix('^').map_or_else(|| contains(list), |excluded| !contains(excluded))
}

/// A UCX context, which any thread may use.
pub struct Context {
    pub(crate) library: &'static Library,
    pub(crate) handle: sys::ucp_context_h,
}

// SAFETY: the context is made with `mt_workers_shared`, so UCX locks it.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    /// Makes a context from the `UCX_*` environment, with `settings` laid over it.
    pub fn new(features: Features, settings: &[(&str, String)]) -> Result<Arc<Self>, Error> {
        let _in_use = InUse::begin()?;
        let library = Library::load()?;
        let api = &library.api;
        let rma = if features == Features::MessagesAndRma { sys::UCP_FEATURE_RMA } else { 0 };
        let params = sys::ucp_params_t {
            field_mask: (sys::UCP_PARAM_FIELD_FEATURES | sys::UCP_PARAM_FIELD_MT_WORKERS_SHARED)
                .into(),
            features: (sys::UCP_FEATURE_AM | sys::UCP_FEATURE_WAKEUP | rma).into(),
            mt_workers_shared: 1,
            ..Default::default()
        };
        let mut config = ptr::null_mut();
        // SAFETY: both names may be null, and `config` is a valid out-pointer.
        let status = unsafe { api.ucp_config_read(ptr::null(), ptr::null(), &mut config) };
        library.check("read its settings", status)?;

        let apply = |name: &str, value: &str| {
            let name = CString::new(name).unwrap_or_default();
            let value = CString::new(value).unwrap_or_default();
            // SAFETY: `config` is live, and UCX copies both strings.
            let status = unsafe { api.ucp_config_modify(config, name.as_ptr(), value.as_ptr()) };
            library.check("change a setting", status)
        };
        if cuda_ipc::has_nvidia_gpu() && library.check_version_for_cuda().is_ok() {
            let is_set = |variable: &str| std::env::var_os(variable).is_some();
            for (name, value) in cuda_ipc::defaults(library.version(), is_set) {
                // A UCX that was built without CUDA refuses these, and has no use for them.
                let _ = apply(name, value);
            }
        }
        let applied = settings.iter().try_for_each(|(name, value)| apply(name, value));
        let mut handle = ptr::null_mut();
        let started = applied.and_then(|()| {
            let major = sys::UCP_API_MAJOR;
            let minor = sys::UCP_API_MINOR;
            // SAFETY: the mask names only fields that are set, and `config` is live.
            let status =
                unsafe { api.ucp_init_version(major, minor, &params, config, &mut handle) };
            library.check("start", status)
        });
        // SAFETY: the context keeps no reference to `config`.
        unsafe { api.ucp_config_release(config) };
        started.map(|()| Arc::new(Self { library, handle }))
    }

    /// Fails, with the cause, unless this context can move CUDA memory.
    pub fn check_cuda_support(&self) -> Result<(), Error> {
        let _in_use = InUse::begin()?;
        self.library.check_version_for_cuda()?;
        let field_mask = sys::UCP_ATTR_FIELD_MEMORY_TYPES.into();
        let mut attributes = sys::ucp_context_attr_t { field_mask, ..Default::default() };
        // SAFETY: the context is live, and UCX writes only the fields that the mask names.
        let status = unsafe { self.library.api.ucp_context_query(self.handle, &mut attributes) };
        self.library.check("list its memory types", status)?;
        let has_cuda = attributes.memory_types & (1 << sys::UCS_MEMORY_TYPE_CUDA) != 0;
        if has_cuda { Ok(()) } else { Err(Error::NoCuda) }
    }

    /// Whether a worker must be polled, because a transport in use raises no events.
    ///
    /// That is `srd`, on Amazon's EFA. [`Worker::arm`](crate::Worker::arm) still allows a sleep.
    pub fn needs_polling(&self) -> bool {
        let Ok(_in_use) = InUse::begin() else { return false };
        // SAFETY: the context is live, and the stream is open during the call.
        let report = report::capture(|stream| unsafe {
            self.library.api.ucp_context_print_info(self.handle, stream.cast());
        });
        report.contains(" srd/")
    }

    /// Registers `buffer` with every memory domain of the context.
    pub fn map(self: &Arc<Self>, buffer: Arc<dyn Buffer>) -> Result<Mapping, Error> {
        let _in_use = InUse::begin()?;
        // A UCX without CUDA would accept the memory here, and fail only when it is read.
        if buffer.is_cuda() {
            self.check_cuda_support()?;
        }
        let span = buffer.span();
        let params = sys::ucp_mem_map_params_t {
            field_mask: (sys::UCP_MEM_MAP_PARAM_FIELD_ADDRESS
                | sys::UCP_MEM_MAP_PARAM_FIELD_LENGTH
                | sys::UCP_MEM_MAP_PARAM_FIELD_MEMORY_TYPE)
                .into(),
            address: span.cast(),
            length: span.len(),
            memory_type: buffer.memory_type(),
            ..Default::default()
        };
        let mut handle = ptr::null_mut();
        // SAFETY: `Buffer` promises that the span is valid, and the mapping keeps the buffer.
        let status = unsafe { self.library.api.ucp_mem_map(self.handle, &params, &mut handle) };
        self.library.check("register memory", status)?;
        Ok(Mapping { context: Arc::clone(self), handle, buffer })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        let Ok(_in_use) = InUse::begin() else { return };
        // SAFETY: workers and mappings hold the context, so none is left.
        unsafe { self.library.api.ucp_cleanup(self.handle) };
    }
}

/// Memory that UCX may be given.
///
/// # Safety
///
/// The span must stay the same, and valid for reads and writes, while the value lives. Its owner
/// must hold no reference into a range while a get that it posted may write there.
pub unsafe trait Buffer: Send + Sync {
    /// The whole memory.
    fn span(&self) -> *mut [u8];

    /// Whether it is on an NVIDIA GPU, and not the host's.
    fn is_cuda(&self) -> bool;
}

impl dyn Buffer {
    pub(crate) fn memory_type(&self) -> sys::ucs_memory_type_t {
        if self.is_cuda() { sys::UCS_MEMORY_TYPE_CUDA } else { sys::UCS_MEMORY_TYPE_HOST }
    }
}

/// Registered memory.
pub struct Mapping {
    pub(crate) context: Arc<Context>,
    pub(crate) handle: sys::ucp_mem_h,
    pub(crate) buffer: Arc<dyn Buffer>,
}

// SAFETY: the handle is only used through the context, which UCX locks.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// The key with which a peer reaches this memory.
    pub fn packed_key(&self) -> Result<Vec<u8>, Error> {
        let _in_use = InUse::begin()?;
        let Context { library, handle: context } = *self.context;
        let mut packed = ptr::null_mut();
        let mut len = 0;
        // SAFETY: both handles are live.
        let status =
            unsafe { library.api.ucp_rkey_pack(context, self.handle, &mut packed, &mut len) };
        library.check("pack a key", status)?;
        // SAFETY: UCX has just written `len` bytes there, and they are copied before the release.
        unsafe {
            let key = slice::from_raw_parts(packed.cast::<u8>(), len).to_vec();
            library.api.ucp_rkey_buffer_release(packed);
            Ok(key)
        }
    }

    /// Deregisters. On failure the buffer is never freed, since a device may still reach it.
    pub fn unmap(mut self) -> Result<(), Error> {
        self.unmap_once()
    }

    fn unmap_once(&mut self) -> Result<(), Error> {
        let handle = std::mem::replace(&mut self.handle, ptr::null_mut());
        if handle.is_null() {
            return Ok(());
        }
        let Ok(_in_use) = InUse::begin() else {
            // The process is exiting, and the kernel will deregister the memory.
            std::mem::forget(Arc::clone(&self.buffer));
            return Ok(());
        };
        let library = self.context.library;
        // SAFETY: operations hold the mapping, so none is left, and the handle is used once.
        let status = unsafe { library.api.ucp_mem_unmap(self.context.handle, handle) };
        library
            .check("deregister memory", status)
            .inspect_err(|_| std::mem::forget(Arc::clone(&self.buffer)))
    }

    pub(crate) fn address_of(&self, range: &Range<usize>) -> Result<*mut u8, Error> {
        let span = self.buffer.span();
        if range.start > range.end || range.end > span.len() {
            return Err(Error::OutOfBounds);
        }
        Ok(span.cast::<u8>().wrapping_add(range.start))
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // A caller who wants the outcome calls `unmap`.
        let _ = self.unmap_once();
    }
}
