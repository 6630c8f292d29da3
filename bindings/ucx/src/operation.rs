//! Sends and gets. Each operation owns all memory that UCX may touch, until UCX completes it.

use std::{cell::Cell, ffi::c_void, ops::Range, rc::Rc, sync::Arc};

use kvgate_ucx_sys as sys;

use crate::{
    EndpointId, Error, Event, Library, Mapping, RemoteKey, Worker,
    library::immediate_status,
    worker::{MESSAGE_ID, Shared},
};

/// How many operations may wait on one endpoint, as they do when its peer has stalled.
const UNFINISHED_MAX: usize = 16_384;

/// What a message carries after its header.
pub enum Payload {
    /// Bytes that the message owns.
    Owned(Vec<u8>),
    /// These ranges of a mapping, one after another, sent from where they lie.
    Gathered(Arc<Mapping>, Vec<Range<usize>>),
}

/// One copy from a peer's memory.
pub struct Get {
    /// The source, in the peer's address space.
    pub remote_address: u64,
    /// The destination, in the local mapping.
    pub local: Range<usize>,
}

/// What an operation keeps alive for UCX.
#[derive(Default)]
struct Resources {
    header: Vec<u8>,
    bytes: Vec<u8>,
    iov: Vec<sys::ucp_dt_iov_t>,
    mapping: Option<Arc<Mapping>>,
    _key: Option<Rc<RemoteKey>>,
}

/// A send or a batch of gets. Each of its UCX requests holds one reference, and dropping the last
/// reference reports the completion.
struct Operation {
    resources: Resources,
    token: Option<u64>,
    status: Cell<sys::ucs_status_t>,
    unfinished: Rc<Cell<usize>>,
    shared: Rc<Shared>,
}

impl Operation {
    /// Calls `post` with request parameters whose completion callback points at this operation.
    fn track(
        self: &Rc<Self>,
        mut params: sys::ucp_request_param_t,
        post: impl FnOnce(&sys::ucp_request_param_t) -> sys::ucs_status_ptr_t,
    ) {
        let count = Rc::into_raw(Rc::clone(self));
        params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_CALLBACK | sys::UCP_OP_ATTR_FIELD_USER_DATA;
        params.cb.send = Some(on_completion);
        params.user_data = count.cast_mut().cast();
        if let Some(status) = immediate_status(post(&params)) {
            // SAFETY: UCX calls back only when it returned a request, so the count is still ours.
            unsafe { Rc::from_raw(count) }.record(status);
        }
    }

    fn record(&self, status: sys::ucs_status_t) {
        if status != sys::UCS_OK {
            self.status.set(status);
        }
    }
}

impl Drop for Operation {
    fn drop(&mut self) {
        self.unfinished.set(self.unfinished.get() - 1);
        if let Some(token) = self.token {
            let outcome = self.shared.library().check("move data", self.status.get());
            self.shared.events.borrow_mut().push_back(Event::Completed(token, outcome));
        }
    }
}

impl Worker {
    /// Sends an active message. With a `token`, an [`Event::Completed`] reports its completion.
    pub fn send(
        &mut self,
        to: EndpointId,
        header: Vec<u8>,
        payload: Payload,
        token: Option<u64>,
    ) -> Result<(), Error> {
        let mut resources = Resources { header, ..Resources::default() };
        match payload {
            Payload::Owned(bytes) => resources.bytes = bytes,
            Payload::Gathered(mapping, ranges) => {
                for range in ranges {
                    let buffer = mapping.address_of(&range)?.cast();
                    resources.iov.push(sys::ucp_dt_iov_t { buffer, length: range.len() });
                }
                resources.mapping = Some(mapping);
            }
        }
        let (endpoint, operation) = self.begin(to, resources, token)?;
        let Resources { header, bytes, iov, .. } = &operation.resources;
        let mut params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_AM_SEND_FLAG_REPLY | sys::UCP_AM_SEND_FLAG_EAGER,
            ..Default::default()
        };
        let (data, count): (*const c_void, _) = if iov.is_empty() {
            (bytes.as_ptr().cast(), bytes.len())
        } else {
            params.op_attr_mask |= sys::UCP_OP_ATTR_FIELD_DATATYPE;
            params.datatype = sys::UCP_DATATYPE_IOV.into();
            (iov.as_ptr().cast(), iov.len())
        };
        let api = &self.shared.library().api;
        let header_len = header.len();
        let header = header.as_ptr().cast();
        // SAFETY: the operation keeps every buffer until the request completes.
        operation.track(params, |params| unsafe {
            api.ucp_am_send_nbx(endpoint, MESSAGE_ID, header, header_len, data, count, params)
        });
        Ok(())
    }

    /// Posts a batch of gets, which completes with one [`Event::Completed`]. After an error, no get
    /// has started.
    pub fn get(
        &mut self,
        key: &Rc<RemoteKey>,
        into: &Arc<Mapping>,
        gets: &[Get],
        token: u64,
    ) -> Result<(), Error> {
        if !Rc::ptr_eq(&key.shared, &self.shared) {
            return Err(Error::Closed);
        }
        // UCX would index the mapping's registrations by this context's memory domains.
        if !Arc::ptr_eq(&into.context, &self.shared.context) {
            return Err(Error::ForeignMapping);
        }
        let targets: Vec<_> =
            gets.iter().map(|get| into.address_of(&get.local)).collect::<Result<_, _>>()?;
        let resources = Resources {
            mapping: Some(Arc::clone(into)),
            _key: Some(Rc::clone(key)),
            ..Resources::default()
        };
        let (endpoint, operation) = self.begin(key.endpoint, resources, Some(token))?;
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_MEMH | sys::UCP_OP_ATTR_FIELD_MEMORY_TYPE,
            memory_type: into.buffer.memory_type(),
            memh: into.handle,
            ..Default::default()
        };
        let library = self.shared.library();
        let has_gpu_memory = key.is_cuda || into.buffer.is_cuda();
        for (index, (get, target)) in gets.iter().zip(targets).enumerate() {
            let target = target.cast();
            let len = get.local.len();
            let source = get.remote_address;
            operation.track(params, |params| {
                // SAFETY: the target lies in the mapping, which the operation keeps with the key.
                let returned = unsafe {
                    library.api.ucp_get_nbx(endpoint, target, len, source, key.handle, params)
                };
                if has_gpu_memory && index == 0 {
                    // SAFETY: the worker has not progressed since the get was posted.
                    key.is_emulated.set(unsafe { is_emulated(library, returned) });
                }
                returned
            });
        }
        Ok(())
    }

    fn begin(
        &self,
        id: EndpointId,
        resources: Resources,
        token: Option<u64>,
    ) -> Result<(sys::ucp_ep_h, Rc<Operation>), Error> {
        let endpoint = self.endpoint(id)?;
        let unfinished = Rc::clone(&endpoint.unfinished);
        if unfinished.get() >= UNFINISHED_MAX {
            return Err(Error::Backlog);
        }
        unfinished.set(unfinished.get() + 1);
        let status = Cell::new(sys::UCS_OK);
        let shared = Rc::clone(&self.shared);
        Ok((endpoint.handle, Rc::new(Operation { resources, token, status, unfinished, shared })))
    }
}

/// Whether UCX reports that it emulates the get whose request is `returned`. The lanes cannot
/// tell: UCX passes over `cuda_ipc` for memory that it cannot map, and for GPUs without peer access.
///
/// # Safety
///
/// If `returned` is a request, it must not have been freed.
unsafe fn is_emulated(library: &Library, returned: sys::ucs_status_ptr_t) -> bool {
    if immediate_status(returned).is_some() {
        return false;
    }
    let mut description = [0_u8; 512];
    let mut attributes = sys::ucp_request_attr_t {
        field_mask: (sys::UCP_REQUEST_ATTR_FIELD_INFO_STRING
            | sys::UCP_REQUEST_ATTR_FIELD_INFO_STRING_SIZE)
            .into(),
        debug_string: description.as_mut_ptr().cast(),
        debug_string_size: description.len(),
        ..Default::default()
    };
    // SAFETY: the request is live, and UCX writes at most the stated size.
    unsafe { library.api.ucp_request_query(returned, &mut attributes) };
    String::from_utf8_lossy(&description).contains("software emulation")
}

unsafe extern "C" fn on_completion(
    request: *mut c_void,
    status: sys::ucs_status_t,
    count: *mut c_void,
) {
    // SAFETY: `track` gave this count to the request, which completes once.
    let operation = unsafe { Rc::from_raw(count.cast_const().cast::<Operation>()) };
    operation.record(status);
    // SAFETY: the request is complete, and nothing else frees it.
    unsafe { operation.shared.library().api.ucp_request_free(request) };
}
