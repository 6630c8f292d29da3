//! A completion queue, and the descriptor that wakes its owner.

use std::{
    os::fd::BorrowedFd,
    ptr::{self, NonNull},
    sync::Arc,
};

use kvgate_rdma_sys as sys;

use crate::{
    Device, Error,
    library::{check, check_pointer},
};

pub(crate) const NO_OPERATION: Error = Error::Misuse("the provider lacks a basic operation");

struct Channel {
    handle: NonNull<sys::ibv_comp_channel>,
    device: Arc<Device>,
}

impl Drop for Channel {
    fn drop(&mut self) {
        // SAFETY: the completion queue is gone. If destroying it failed, this call fails
        // harmlessly.
        unsafe { self.device.verbs().ibv_destroy_comp_channel(self.handle.as_ptr()) };
    }
}

pub(crate) struct Completions {
    pub(crate) handle: NonNull<sys::ibv_cq>,
    channel: Channel,
}

impl Completions {
    pub(crate) fn new(device: &Arc<Device>, depth: usize) -> Result<Self, Error> {
        let verbs = device.verbs();
        let context = device.context.handle.as_ptr();
        // SAFETY: the context is live, and the channel keeps it so.
        let handle =
            check_pointer("make a channel", unsafe { verbs.ibv_create_comp_channel(context) })?;
        let channel = Channel { handle, device: Arc::clone(device) };
        // SAFETY: the context and the channel are live, and outlive the queue.
        let handle = unsafe {
            verbs.ibv_create_cq(context, depth as i32, ptr::null_mut(), handle.as_ptr(), 0)
        };
        let completions =
            Self { handle: check_pointer("make a completion queue", handle)?, channel };
        rustix::io::ioctl_fionbio(completions.descriptor(), true)
            .map_err(|error| Error::Call("make a channel", error.into()))?;
        Ok(completions)
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        &self.channel.device
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        // SAFETY: the descriptor is open as long as the channel.
        unsafe { BorrowedFd::borrow_raw(self.channel.handle.as_ref().fd) }
    }

    /// Drains the channel's events, and asks the device to signal the next completion.
    pub(crate) fn arm(&mut self) -> Result<(), Error> {
        let verbs = self.device().verbs();
        let notify = self.device().operations().req_notify_cq.ok_or(NO_OPERATION)?;
        let mut queue = ptr::null_mut();
        let mut tag = ptr::null_mut();
        // SAFETY: the handles are live. Each event is acknowledged, or destroying would block.
        unsafe {
            while verbs.ibv_get_cq_event(self.channel.handle.as_ptr(), &mut queue, &mut tag) == 0 {
                verbs.ibv_ack_cq_events(queue, 1);
            }
            check("wait for completions", notify(self.handle.as_ptr(), 0))
        }
    }

    pub(crate) fn next(&mut self) -> Result<Option<sys::ibv_wc>, Error> {
        let poll = self.device().operations().poll_cq.ok_or(NO_OPERATION)?;
        let mut completion = sys::ibv_wc::default();
        // SAFETY: the queue is live, and there is room for one completion.
        match unsafe { poll(self.handle.as_ptr(), 1, &mut completion) } {
            1 => Ok(Some(completion)),
            status => check("poll for completions", status).map(|()| None),
        }
    }
}

impl Drop for Completions {
    fn drop(&mut self) {
        // SAFETY: the queue pairs are gone. If destroying one failed, this call fails harmlessly.
        unsafe { self.device().verbs().ibv_destroy_cq(self.handle.as_ptr()) };
    }
}
