//! An open device, with its protection domain and the port in use.

use std::{ffi::CStr, fmt, io, net::IpAddr, ptr::NonNull, slice, sync::Arc};

use kvgate_rdma_sys::{self as sys, Verbs};

use crate::{
    Error, Selection,
    library::{check, check_pointer, verbs},
    port::Port,
};

/// The kernel takes the table's size in 16 bits.
const GIDS_MAX: usize = u16::MAX as usize / size_of::<sys::ibv_gid_entry>();

pub(crate) struct Context {
    pub(crate) verbs: &'static Verbs,
    pub(crate) handle: NonNull<sys::ibv_context>,
    name: String,
}

impl Context {
    /// Opens every device that this process may use.
    fn open_all() -> Result<Vec<Self>, Error> {
        let verbs = verbs()?;
        let mut count = 0;
        // SAFETY: `count` is a valid out-pointer.
        let list = NonNull::new(unsafe { verbs.ibv_get_device_list(&mut count) });
        let list = list.ok_or(Error::NoDevice)?.as_ptr();
        let open = |&device: &*mut sys::ibv_device| {
            // SAFETY: the device is from the list, which is live, and so is its name.
            let (handle, name) = unsafe {
                (verbs.ibv_open_device(device), CStr::from_ptr(verbs.ibv_get_device_name(device)))
            };
            Ok(Self {
                verbs,
                handle: check_pointer("open", handle)?,
                name: name.to_string_lossy().into(),
            })
        };
        // SAFETY: the list has `count` entries.
        let devices = unsafe { slice::from_raw_parts(list, count.try_into().unwrap_or(0)) };
        let (opened, mut refused): (Vec<_>, Vec<_>) =
            devices.iter().map(open).partition(Result::is_ok);
        // SAFETY: an open device outlives the list.
        unsafe { verbs.ibv_free_device_list(list) };
        match refused.pop() {
            Some(Err(error)) if opened.is_empty() => Err(error),
            _ => opened.into_iter().collect(),
        }
    }

    fn ports(&self) -> Result<Vec<Port>, Error> {
        let mut gids = vec![sys::ibv_gid_entry::default(); GIDS_MAX];
        let context = self.handle.as_ptr();
        let size = size_of::<sys::ibv_gid_entry>();
        // SAFETY: the table has room for that many entries of that size.
        let count = unsafe {
            self.verbs._ibv_query_gid_table(context, gids.as_mut_ptr(), GIDS_MAX, 0, size)
        };
        let failed = |_| Error::Call("list GIDs", io::Error::from_raw_os_error(-count as i32));
        gids.truncate(count.try_into().map_err(failed)?);
        // A queue pair names its GID in one byte.
        gids.iter().filter(|entry| entry.gid_index <= 255).map(|entry| self.port(entry)).collect()
    }

    fn port(&self, entry: &sys::ibv_gid_entry) -> Result<Port, Error> {
        let number = entry.port_num as u8;
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the exported call fills a prefix of the zeroed structure, as in the header.
        let status = unsafe {
            self.verbs.ibv_query_port(self.handle.as_ptr(), number, (&raw mut port).cast())
        };
        check("query a port", status)?;
        Ok(Port {
            device: self.name.clone(),
            number,
            gid_index: entry.gid_index as u8,
            // SAFETY: any 16 bytes are a GID.
            gid: unsafe { entry.gid.raw }.into(),
            lid: port.lid,
            mtu: port.active_mtu,
            is_active: port.state == sys::IBV_PORT_ACTIVE,
            is_ethernet: u32::from(port.link_layer) == sys::IBV_LINK_LAYER_ETHERNET,
            is_roce_v2: entry.gid_type == sys::IBV_GID_TYPE_ROCE_V2,
            requires_grh: u32::from(port.flags) & sys::IB_UVERBS_QPF_GRH_REQUIRED != 0,
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        // SAFETY: everything made from the context holds its `Device`, so nothing is left.
        unsafe { self.verbs.ibv_close_device(self.handle.as_ptr()) };
    }
}

/// How a device's traffic is marked for the fabric. The defaults are all 0.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PathSettings {
    /// The traffic class. On RoCE v2 it is the IP header's byte of DSCP and ECN.
    pub traffic_class: u8,
    /// The service level, from 0 to 15.
    pub service_level: u8,
    /// The index of the partition key in the port's table.
    pub pkey_index: u16,
}

/// One port of an RDMA device. It prints as `DEVICE:PORT:GID_INDEX (GID)`.
pub struct Device {
    pub(crate) domain: NonNull<sys::ibv_pd>,
    pub(crate) port: Port,
    pub(crate) path: PathSettings,
    pub(crate) limits: sys::ibv_device_attr,
    pub(crate) context: Context,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for Device {}
// SAFETY: as above.
unsafe impl Sync for Device {}

impl Device {
    /// Opens the best port that fits `selection`. On RoCE, that is the one with `own_address`.
    /// Among equally good ports, `rank` picks one in turn, so that a host's ranks spread out.
    pub fn open(
        selection: &Selection,
        own_address: Option<IpAddr>,
        rank: usize,
        path: PathSettings,
    ) -> Result<Arc<Self>, Error> {
        if path.service_level > 15 {
            return Err(Error::Misuse("the RDMA service level is from 0 to 15"));
        }
        let contexts = Context::open_all()?;
        let ports = contexts.iter().map(Context::ports).collect::<Result<Vec<_>, _>>()?.concat();
        let port = selection.choose(&ports, own_address, rank)?.clone();
        let context = contexts.into_iter().find(|context| context.name == port.device);
        let context = context.ok_or(Error::NoDevice)?;
        let verbs = context.verbs;
        let handle = context.handle.as_ptr();
        let mut limits = sys::ibv_device_attr::default();
        // SAFETY: the context is live, and `limits` is a valid out-pointer.
        check("query the device", unsafe { verbs.ibv_query_device(handle, &mut limits) })?;
        // SAFETY: the context is live.
        let domain =
            check_pointer("make a protection domain", unsafe { verbs.ibv_alloc_pd(handle) })?;
        Ok(Arc::new(Self { domain, port, path, limits, context }))
    }

    pub(crate) fn verbs(&self) -> &'static Verbs {
        self.context.verbs
    }

    /// The provider's own functions, for the calls that are inline in the header.
    pub(crate) fn operations(&self) -> &sys::ibv_context_ops {
        // SAFETY: the context is live, and its table does not change once it is open.
        unsafe { &(*self.context.handle.as_ptr()).ops }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.port.fmt(f)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: regions and queue pairs hold the device, so none is left.
        unsafe { self.verbs().ibv_dealloc_pd(self.domain.as_ptr()) };
    }
}
