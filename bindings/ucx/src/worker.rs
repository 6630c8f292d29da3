//! A UCX worker and its endpoints, for use on one thread.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, VecDeque},
    ffi::c_void,
    net::SocketAddr,
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    rc::Rc,
    slice,
    sync::Arc,
};

use kvgate_ucx_sys as sys;
use socket2::SockAddr;

use crate::{
    Context, Error, Lanes, Library, Version,
    exit::InUse,
    pause::{Pause, PauseSockets},
    report,
};

/// The one active-message id in use.
pub(crate) const MESSAGE_ID: u32 = 0;
/// Connection requests past this many endpoints are rejected.
const ENDPOINTS_MAX: usize = 8192;
/// Older versions keep a closed socket's pending event until the next progress, and may then give
/// it to a new socket with the same number, which fails that socket's connection.
const DROPS_STALE_EVENTS: Version = Version::new(1, 18, 0);

/// Names an endpoint. A worker never uses one twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct EndpointId(u64);

/// Something that happened during [`Worker::progress`].
#[derive(Debug)]
pub enum Event {
    /// A peer connected to the listener.
    Accepted(EndpointId),
    /// The peer is gone. The endpoint still has to be closed.
    Failed(EndpointId, Error),
    /// UCX no longer touches the memory of the operation that was posted with this token.
    Completed(u64, Result<(), Error>),
}

/// An active message, in UCX's own buffer.
pub struct Message<'a> {
    /// Who sent it.
    pub from: EndpointId,
    /// The sender's header.
    pub header: &'a [u8],
    /// The sender's payload.
    pub data: &'a [u8],
}

/// The sender, the header and the payload.
type OwnedMessage = (EndpointId, Vec<u8>, Vec<u8>);
type Receiver<'a> = dyn FnMut(Message<'_>) + 'a;

#[derive(Clone)]
pub(crate) struct Endpoint {
    pub(crate) handle: sys::ucp_ep_h,
    pub(crate) unfinished: Rc<Cell<usize>>,
}

/// What callbacks, keys and operations share with the worker.
pub(crate) struct Shared {
    pub(crate) context: Arc<Context>,
    handle: Cell<sys::ucp_worker_h>,
    /// Destroyed together with the worker, and never before: see [`Pause`].
    listener: Cell<sys::ucp_listener_h>,
    pause_sockets: Cell<Option<PauseSockets>>,
    pub(crate) events: RefCell<VecDeque<Event>>,
    ids: RefCell<HashMap<sys::ucp_ep_h, EndpointId>>,
    connection_requests: RefCell<Vec<sys::ucp_conn_request_h>>,
    /// Set only inside `progress`.
    receiver: Cell<Option<NonNull<Receiver<'static>>>>,
    /// Messages that arrived outside `progress`, as messages to the worker's own listener can.
    deferred_messages: RefCell<Vec<OwnedMessage>>,
    in_use: InUse,
}

impl Shared {
    pub(crate) fn library(&self) -> &'static Library {
        self.context.library
    }

    fn callback_argument(self: &Rc<Self>) -> *mut c_void {
        Rc::as_ptr(self).cast_mut().cast()
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        let _pause = (!self.listener.get().is_null()).then(|| {
            let pause =
                self.pause_sockets.take().and_then(|sockets| Pause::begin(self.library(), sockets));
            // SAFETY: the listener is live, and `progress` has answered all its requests.
            unsafe { self.library().api.ucp_listener_destroy(self.listener.get()) };
            pause
        });
        if !self.handle.get().is_null() {
            // SAFETY: keys and operations hold `Shared`, so none is left.
            unsafe { self.library().api.ucp_worker_destroy(self.handle.get()) };
        }
    }
}

/// Sends, receives and completes operations, as long as [`Worker::progress`] is called.
///
/// If the worker is dropped while operations are unfinished, their memory is leaked.
pub struct Worker {
    pub(crate) shared: Rc<Shared>,
    endpoints: HashMap<EndpointId, Endpoint>,
    is_closing: bool,
    event_fd: i32,
    next_id: u64,
}

impl Worker {
    /// Makes a worker for the calling thread.
    pub fn new(context: &Arc<Context>) -> Result<Self, Error> {
        let library = context.library;
        let shared = Rc::new(Shared {
            context: Arc::clone(context),
            handle: Cell::new(ptr::null_mut()),
            listener: Cell::new(ptr::null_mut()),
            pause_sockets: Cell::new(None),
            events: RefCell::default(),
            ids: RefCell::default(),
            connection_requests: RefCell::default(),
            receiver: Cell::new(None),
            deferred_messages: RefCell::default(),
            in_use: InUse::begin()?,
        });
        let params = sys::ucp_worker_params_t {
            field_mask: sys::UCP_WORKER_PARAM_FIELD_THREAD_MODE.into(),
            thread_mode: sys::UCS_THREAD_MODE_SINGLE,
            ..Default::default()
        };
        let handler = sys::ucp_am_handler_param_t {
            field_mask: (sys::UCP_AM_HANDLER_PARAM_FIELD_ID
                | sys::UCP_AM_HANDLER_PARAM_FIELD_FLAGS
                | sys::UCP_AM_HANDLER_PARAM_FIELD_CB
                | sys::UCP_AM_HANDLER_PARAM_FIELD_ARG)
                .into(),
            id: MESSAGE_ID,
            flags: sys::UCP_AM_FLAG_WHOLE_MSG,
            cb: Some(on_message),
            arg: shared.callback_argument(),
        };
        let api = &library.api;
        let mut handle = ptr::null_mut();
        let mut event_fd = -1;
        // SAFETY: the masks name only fields that are set, and `shared` outlives the worker.
        unsafe {
            let status = api.ucp_worker_create(context.handle, &params, &mut handle);
            library.check("make a worker", status)?;
            shared.handle.set(handle);
            library.check("receive", api.ucp_worker_set_am_recv_handler(handle, &handler))?;
            library.check("wait for events", api.ucp_worker_get_efd(handle, &mut event_fd))?;
        }
        Ok(Self { shared, endpoints: HashMap::new(), is_closing: false, event_fd, next_id: 0 })
    }

    /// Has `stop` called, on the thread that exits, if the process exits before this worker is
    /// dropped. The exit then waits a few seconds for that drop.
    pub fn on_exit(&self, stop: impl FnOnce() + Send + 'static) {
        self.shared.in_use.on_exit(Box::new(stop));
    }

    /// Listens at `address`, and returns it with the port in use. A worker has one listener at
    /// most.
    pub fn listen(&mut self, address: SocketAddr) -> Result<SocketAddr, Error> {
        let library = self.shared.library();
        let storage = SockAddr::from(address);
        if !self.shared.listener.get().is_null() {
            return Err(library.error("listen", sys::UCS_ERR_BUSY));
        }
        let sockets = PauseSockets::new()
            .map_err(|error| Error::Status { action: "listen", status: error.to_string() })?;
        self.shared.pause_sockets.set(Some(sockets));
        let params = sys::ucp_listener_params_t {
            field_mask: (sys::UCP_LISTENER_PARAM_FIELD_SOCK_ADDR
                | sys::UCP_LISTENER_PARAM_FIELD_CONN_HANDLER)
                .into(),
            sockaddr: view_of(&storage),
            conn_handler: sys::ucp_listener_conn_handler_t {
                cb: Some(on_connection_request),
                arg: self.shared.callback_argument(),
            },
            ..Default::default()
        };
        let field_mask = sys::UCP_LISTENER_ATTR_FIELD_SOCKADDR.into();
        let mut bound = sys::ucp_listener_attr_t { field_mask, ..Default::default() };
        let api = &library.api;
        let mut listener = ptr::null_mut();
        // SAFETY: UCX copies the address, and `shared` outlives the listener.
        unsafe {
            let status = api.ucp_listener_create(self.shared.handle.get(), &params, &mut listener);
            library.check("listen", status)?;
            self.shared.listener.set(listener);
            library.check("listen", api.ucp_listener_query(listener, &mut bound))?;
        }
        // Both families keep the port in the two bytes after the family.
        let [high, low, ..] = bound.sockaddr.__ss_padding;
        Ok(SocketAddr::new(address.ip(), u16::from_be_bytes([high as u8, low as u8])))
    }

    /// Starts to connect. The endpoint accepts operations at once. If the peer refuses, an
    /// [`Event::Failed`] follows.
    pub fn connect(&mut self, address: SocketAddr) -> Result<EndpointId, Error> {
        let storage = SockAddr::from(address);
        self.create_endpoint(sys::ucp_ep_params_t {
            field_mask: (sys::UCP_EP_PARAM_FIELD_SOCK_ADDR | sys::UCP_EP_PARAM_FIELD_FLAGS).into(),
            flags: sys::UCP_EP_PARAMS_FLAGS_CLIENT_SERVER,
            sockaddr: view_of(&storage),
            ..Default::default()
        })
    }

    fn create_endpoint(&mut self, mut params: sys::ucp_ep_params_t) -> Result<EndpointId, Error> {
        params.field_mask |= u64::from(
            sys::UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE | sys::UCP_EP_PARAM_FIELD_ERR_HANDLER,
        );
        params.err_mode = sys::UCP_ERR_HANDLING_MODE_PEER;
        params.err_handler =
            sys::ucp_err_handler_t { cb: Some(on_failure), arg: self.shared.callback_argument() };
        let library = self.shared.library();
        let mut handle = ptr::null_mut();
        // SAFETY: the mask names only fields that are set, and `shared` outlives the endpoint.
        let status =
            unsafe { library.api.ucp_ep_create(self.shared.handle.get(), &params, &mut handle) };
        library.check("connect", status)?;
        self.next_id += 1;
        let id = EndpointId(self.next_id);
        self.shared.ids.borrow_mut().insert(handle, id);
        self.endpoints.insert(id, Endpoint { handle, unfinished: Rc::default() });
        Ok(id)
    }

    /// Force-closes the endpoint. Its unfinished operations complete later, and keep their memory
    /// until then.
    pub fn close(&mut self, id: EndpointId) {
        let Some(endpoint) = self.endpoints.remove(&id) else { return };
        self.shared.ids.borrow_mut().remove(&endpoint.handle);
        let params = sys::ucp_request_param_t {
            op_attr_mask: sys::UCP_OP_ATTR_FIELD_FLAGS,
            flags: sys::UCP_EP_CLOSE_FLAG_FORCE,
            ..Default::default()
        };
        let api = &self.shared.library().api;
        // SAFETY: the handle is live and is closed once. A request may be freed before it ends.
        unsafe {
            let request = api.ucp_ep_close_nbx(endpoint.handle, &params);
            if crate::library::immediate_status(request).is_none() {
                api.ucp_request_free(request);
            }
        }
        if self.shared.library().version() < DROPS_STALE_EVENTS {
            // SAFETY: the worker is live and belongs to this thread. With no receiver set, arriving
            // messages are kept for the next `progress`.
            unsafe { api.ucp_worker_progress(self.shared.handle.get()) };
        }
    }

    /// The endpoint's lanes. They are final once a message has arrived from the peer.
    pub fn lanes(&self, id: EndpointId) -> Result<Lanes, Error> {
        let library = self.shared.library();
        let endpoint = self.endpoint(id)?;
        // SAFETY: the endpoint is live, and the stream is open during the call.
        let report = report::capture(|stream| unsafe {
            library.api.ucp_ep_print_info(endpoint.handle, stream.cast());
        });
        Ok(Lanes::from_report(&report, library.version()))
    }

    /// Progresses the worker once, and hands arriving messages to `receiver`. Returns whether
    /// anything happened.
    pub fn progress(&mut self, receiver: &mut Receiver<'_>) -> bool {
        let deferred_messages = self.shared.deferred_messages.take();
        for (from, header, data) in &deferred_messages {
            receiver(Message { from: *from, header, data });
        }
        // SAFETY: only the lifetime changes, and the pointer is taken back before it ends. A
        // panic in `receiver` cannot skip that: it aborts at the C boundary.
        let erased = unsafe {
            std::mem::transmute::<NonNull<Receiver<'_>>, NonNull<Receiver<'static>>>(NonNull::from(
                receiver,
            ))
        };
        self.shared.receiver.set(Some(erased));
        // SAFETY: the worker is live and belongs to this thread.
        let work =
            unsafe { self.shared.library().api.ucp_worker_progress(self.shared.handle.get()) };
        self.shared.receiver.set(None);

        for request in self.shared.connection_requests.take() {
            self.accept(request);
        }
        work > 0 || !deferred_messages.is_empty()
    }

    fn accept(&mut self, conn_request: sys::ucp_conn_request_h) {
        if self.is_closing || self.endpoints.len() >= ENDPOINTS_MAX {
            let listener = self.shared.listener.get();
            // SAFETY: the request came from this listener, and is answered once.
            unsafe { self.shared.library().api.ucp_listener_reject(listener, conn_request) };
            return;
        }
        let field_mask = sys::UCP_EP_PARAM_FIELD_CONN_REQUEST.into();
        let params = sys::ucp_ep_params_t { field_mask, conn_request, ..Default::default() };
        // On failure UCX rejects the request, and the peer hears of it.
        if let Ok(id) = self.create_endpoint(params) {
            self.shared.events.borrow_mut().push_back(Event::Accepted(id));
        }
    }

    /// The events since the last call, oldest first.
    pub fn take_events(&mut self) -> VecDeque<Event> {
        self.shared.events.take()
    }

    /// A descriptor that turns readable when there is work, or `None` if there is some already.
    pub fn arm(&mut self) -> Result<Option<BorrowedFd<'_>>, Error> {
        if !self.shared.events.borrow().is_empty()
            || !self.shared.deferred_messages.borrow().is_empty()
            || !self.shared.connection_requests.borrow().is_empty()
        {
            return Ok(None);
        }
        let library = self.shared.library();
        // SAFETY: the worker is live and belongs to this thread.
        match unsafe { library.api.ucp_worker_arm(self.shared.handle.get()) } {
            // SAFETY: the descriptor is open as long as the worker.
            sys::UCS_OK => Ok(Some(unsafe { BorrowedFd::borrow_raw(self.event_fd) })),
            sys::UCS_ERR_BUSY => Ok(None),
            status => Err(library.error("wait for events", status)),
        }
    }

    pub(crate) fn endpoint(&self, id: EndpointId) -> Result<&Endpoint, Error> {
        self.endpoints.get(&id).ok_or(Error::Closed)
    }
}

impl Drop for Worker {
    fn drop(&mut self) {
        const CLOSING_ROUNDS_MAX: usize = 1000;
        self.is_closing = true;
        for id in self.endpoints.keys().copied().collect::<Vec<_>>() {
            self.close(id);
        }
        let _ = (0..CLOSING_ROUNDS_MAX).find(|_| !self.progress(&mut |_| ()));
    }
}

/// A view that is valid while `address` stays where it is.
fn view_of(address: &SockAddr) -> sys::ucs_sock_addr_t {
    sys::ucs_sock_addr_t { addr: address.as_ptr().cast(), addrlen: address.len() }
}

/// # Safety
///
/// `data` must point to `len` bytes that stay unchanged for `'a`, unless `len` is zero.
unsafe fn borrow<'a>(data: *const c_void, len: usize) -> &'a [u8] {
    // SAFETY: the caller's promise. UCX may pass null for nothing, which a slice may not hold.
    if len == 0 { &[] } else { unsafe { slice::from_raw_parts(data.cast(), len) } }
}

unsafe extern "C" fn on_message(
    shared: *mut c_void,
    header: *const c_void,
    header_len: usize,
    data: *mut c_void,
    data_len: usize,
    params: *const sys::ucp_am_recv_param_t,
) -> sys::ucs_status_t {
    // SAFETY: the argument is the worker's `Shared`, and UCX lends the rest for this call.
    let (shared, params) = unsafe { (&*shared.cast::<Shared>(), &*params) };
    let has = |flag: u32| params.recv_attr & u64::from(flag) != 0;
    // `send` always asks for an eager message that names its sender. Others are dropped.
    if !has(sys::UCP_AM_RECV_ATTR_FIELD_REPLY_EP) || has(sys::UCP_AM_RECV_ATTR_FLAG_RNDV) {
        return sys::UCS_OK;
    }
    let Some(from) = shared.ids.borrow().get(&params.reply_ep).copied() else {
        return sys::UCS_OK;
    };
    // SAFETY: an eager message is whole in these buffers until this call returns.
    let (header, data) = unsafe { (borrow(header, header_len), borrow(data, data_len)) };
    match shared.receiver.get() {
        // SAFETY: `progress` holds the receiver's only borrow, and callbacks do not nest.
        Some(mut receiver) => (unsafe { receiver.as_mut() })(Message { from, header, data }),
        None => shared.deferred_messages.borrow_mut().push((from, header.to_vec(), data.to_vec())),
    }
    sys::UCS_OK
}

unsafe extern "C" fn on_connection_request(request: sys::ucp_conn_request_h, shared: *mut c_void) {
    // SAFETY: the argument is the worker's `Shared`.
    unsafe { &*shared.cast::<Shared>() }.connection_requests.borrow_mut().push(request);
}

unsafe extern "C" fn on_failure(
    shared: *mut c_void,
    endpoint: sys::ucp_ep_h,
    status: sys::ucs_status_t,
) {
    // SAFETY: the argument is the worker's `Shared`.
    let shared = unsafe { &*shared.cast::<Shared>() };
    if let Some(&id) = shared.ids.borrow().get(&endpoint) {
        let error = shared.library().error("reach the peer", status);
        shared.events.borrow_mut().push_back(Event::Failed(id, error));
    }
}
