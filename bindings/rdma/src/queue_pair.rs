//! A reliable connection: a stream of bytes each way, and reads of the peer's memory.

use std::{
    collections::VecDeque,
    ffi::CStr,
    ops::Range,
    os::fd::{AsFd, BorrowedFd},
    ptr::{self, NonNull},
    slice,
    sync::Arc,
};

use kvgate_rdma_sys as sys;

use crate::{
    Device, Error, PathSettings, Region,
    completions::{Completions, NO_OPERATION},
    library::{check, check_pointer},
};

const SLOT_BYTES: usize = 8 << 10;
/// The message buffers for each direction. The receive buffers come first in the memory.
const SLOTS: usize = 8;
/// The registered memory that a queue pair needs for its messages.
pub const MESSAGE_MEMORY_BYTES: usize = 2 * SLOTS * SLOT_BYTES;
/// The most reads in one chain.
pub const CHAIN_READS_MAX: usize = 64;
/// The most chains in flight on one queue pair.
const CHAINS_MAX: usize = 4;
/// The most queue pairs in one connection.
pub const QUEUE_PAIRS_MAX: usize = 16;
const SEND_DEPTH: usize = CHAINS_MAX * CHAIN_READS_MAX + SLOTS;

// A failed completion has no valid opcode, so the low byte of the work request's id tells its kind.
// For a receive, that byte is its slot number. For a read, the next byte is its queue pair's index.
const SEND_ID: u64 = SLOTS as u64;
const READ_ID: u64 = SEND_ID + 1;
const LAST_READ_ID: u64 = SEND_ID + 2;

/// One copy from the peer's memory.
pub struct Read {
    /// The source, in the peer's address space.
    pub remote_address: u64,
    /// The destination, in the local region.
    pub local: Range<usize>,
}

/// What the device has finished.
pub enum Event<'a> {
    /// The next bytes from the peer.
    Received(&'a [u8]),
    /// The chain of reads with this token has completed.
    ChainDone(u64),
}

struct QueuePair {
    handle: NonNull<sys::ibv_qp>,
    /// The token and the destination region of each chain in flight, oldest first.
    chains: VecDeque<(u64, Arc<Region>)>,
}

/// One end of a connection. After any error, the only valid call is [`Self::close`].
///
/// A device runs only about 16 reads at once on a queue pair, which is too few to fill a fast link
/// with small blocks. So reads spread over several pairs. The first pair also carries the messages.
pub struct QueuePairs {
    pairs: Vec<QueuePair>,
    messages: Arc<Region>,
    next_send_slot: usize,
    sends_in_flight: usize,
    completions: Completions,
}

// SAFETY: libibverbs is thread-safe.
unsafe impl Send for QueuePairs {}
// SAFETY: as above, and all that changes anything takes `&mut self`.
unsafe impl Sync for QueuePairs {}

impl QueuePairs {
    pub(crate) fn create(messages: Arc<Region>, count: usize) -> Result<Self, Error> {
        if !(1..=QUEUE_PAIRS_MAX).contains(&count) {
            return Err(Error::Misuse("a connection has 1 to 16 queue pairs"));
        }
        let device = Arc::clone(&messages.device);
        // On failure every request completes, signalled or not.
        let completions = Completions::new(&device, count * SEND_DEPTH + SLOTS)?;
        let queue = completions.handle.as_ptr();
        let mut created = Self {
            pairs: Vec::new(),
            messages,
            next_send_slot: 0,
            sends_in_flight: 0,
            completions,
        };
        for _ in 0..count {
            let mut attributes = sys::ibv_qp_init_attr {
                send_cq: queue,
                recv_cq: queue,
                cap: sys::ibv_qp_cap {
                    max_send_wr: SEND_DEPTH as u32,
                    max_recv_wr: SLOTS as u32,
                    max_send_sge: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: sys::IBV_QPT_RC,
                ..Default::default()
            };
            // SAFETY: the domain and the completion queue are live, and `created` keeps both.
            let handle =
                unsafe { device.verbs().ibv_create_qp(device.domain.as_ptr(), &mut attributes) };
            let handle = check_pointer("make a queue pair", handle)?;
            created.pairs.push(QueuePair { handle, chains: VecDeque::new() });
        }
        Ok(created)
    }

    /// The number of queue pairs.
    pub fn count(&self) -> usize {
        self.pairs.len()
    }

    /// The path settings in effect, as the device reports them.
    pub fn query_path(&self) -> Result<PathSettings, Error> {
        let mut attributes = sys::ibv_qp_attr::default();
        let mask = (sys::IBV_QP_AV | sys::IBV_QP_PKEY_INDEX).cast_signed();
        // SAFETY: the pair is live, and both structures are valid out-pointers.
        let status = unsafe {
            self.device().verbs().ibv_query_qp(
                self.raw(0),
                &mut attributes,
                mask,
                &mut Default::default(),
            )
        };
        check("query a queue pair", status)?;
        Ok(PathSettings {
            traffic_class: attributes.ah_attr.grh.traffic_class,
            service_level: attributes.ah_attr.sl,
            pkey_index: attributes.pkey_index,
        })
    }

    pub(crate) fn device(&self) -> &Arc<Device> {
        self.completions.device()
    }

    fn raw(&self, index: usize) -> *mut sys::ibv_qp {
        self.pairs[index].handle.as_ptr()
    }

    pub(crate) fn number(&self, index: usize) -> u32 {
        // SAFETY: the pair is live.
        unsafe { (*self.raw(index)).qp_num }
    }

    /// Moves to the state in `attributes`, with the other fields that `mask` names.
    pub(crate) fn modify(
        &mut self,
        index: usize,
        mut attributes: sys::ibv_qp_attr,
        mask: u32,
    ) -> Result<(), Error> {
        let mask = (sys::IBV_QP_STATE | mask).cast_signed();
        // SAFETY: the pair is live, and the attributes hold no pointer.
        let status =
            unsafe { self.device().verbs().ibv_modify_qp(self.raw(index), &mut attributes, mask) };
        check("connect a queue pair", status)
    }

    fn slot(&self, index: usize, len: usize) -> Result<(*mut u8, sys::ibv_sge), Error> {
        self.messages.element(&(index * SLOT_BYTES..index * SLOT_BYTES + len.min(SLOT_BYTES)))
    }

    pub(crate) fn start_receiving(&mut self) -> Result<(), Error> {
        (0..SLOTS).try_for_each(|slot| self.receive_into(slot))
    }

    fn receive_into(&mut self, slot: usize) -> Result<(), Error> {
        let post = self.device().operations().post_recv.ok_or(NO_OPERATION)?;
        let (_, mut element) = self.slot(slot, SLOT_BYTES)?;
        let wr_id = slot as u64;
        let next = ptr::null_mut();
        let mut request = sys::ibv_recv_wr { wr_id, next, sg_list: &mut element, num_sge: 1 };
        // SAFETY: the provider copies the request, and the slot is left alone until it completes.
        check("receive", unsafe { post(self.raw(0), &mut request, &mut ptr::null_mut()) })
    }

    /// Sends the start of `parts`, joined, in one message. Returns the bytes sent, or 0 if every
    /// send buffer is in use.
    pub fn send<'a>(&mut self, parts: impl IntoIterator<Item = &'a [u8]>) -> Result<usize, Error> {
        if self.sends_in_flight == SLOTS {
            return Ok(0);
        }
        let (start, mut element) = self.slot(SLOTS + self.next_send_slot, SLOT_BYTES)?;
        let mut len = 0;
        for part in parts {
            let taken = part.len().min(SLOT_BYTES - len);
            // SAFETY: the bytes fit the slot. Sends complete in order, so the slot is free.
            unsafe { ptr::copy_nonoverlapping(part.as_ptr(), start.add(len), taken) };
            len += taken;
            if len == SLOT_BYTES {
                break;
            }
        }
        if len > 0 {
            element.length = len as u32;
            self.next_send_slot = (self.next_send_slot + 1) % SLOTS;
            self.sends_in_flight += 1;
            let request =
                sys::ibv_send_wr { wr_id: SEND_ID, opcode: sys::IBV_WR_SEND, ..Default::default() };
            self.post(0, &mut [(request, element)])?;
        }
        Ok(len)
    }

    /// Whether [`Self::read`] can take another chain.
    pub fn has_room_for_a_chain(&self) -> bool {
        self.pairs.iter().any(|pair| pair.chains.len() < CHAINS_MAX)
    }

    /// Posts a chain of reads on the least busy pair, with one doorbell. Only the last read
    /// signals, as an [`Event::ChainDone`] with `token`.
    pub fn read(
        &mut self,
        into: &Arc<Region>,
        key: u32,
        reads: &[Read],
        token: u64,
    ) -> Result<(), Error> {
        if !self.has_room_for_a_chain() || !(1..=CHAIN_READS_MAX).contains(&reads.len()) {
            return Err(Error::Misuse("a chain of reads is empty, too long, or one too many"));
        }
        // Of equally busy pairs take the last, so that messages seldom queue behind reads.
        let least_busy =
            (0..self.count()).rev().min_by_key(|&index| self.pairs[index].chains.len());
        let index = least_busy.unwrap_or(0);
        if !Arc::ptr_eq(&into.device, self.device()) {
            return Err(Error::Misuse("the region is registered with another device"));
        }
        let mut chain = Vec::with_capacity(reads.len());
        for (count, read) in (1..).zip(reads) {
            let kind = if count == reads.len() { LAST_READ_ID } else { READ_ID };
            let wr_id = (index as u64) << 8 | kind;
            let mut request =
                sys::ibv_send_wr { wr_id, opcode: sys::IBV_WR_RDMA_READ, ..Default::default() };
            request.wr.rdma.remote_addr = read.remote_address;
            request.wr.rdma.rkey = key;
            chain.push((request, into.element(&read.local)?.1));
        }
        // Keep the region before posting, because a post that fails may have started some reads.
        self.pairs[index].chains.push_back((token, Arc::clone(into)));
        self.post(index, &mut chain)
    }

    fn post(
        &mut self,
        index: usize,
        chain: &mut [(sys::ibv_send_wr, sys::ibv_sge)],
    ) -> Result<(), Error> {
        let post = self.device().operations().post_send.ok_or(NO_OPERATION)?;
        let mut first: *mut sys::ibv_send_wr = ptr::null_mut();
        for (request, element) in chain.iter_mut().rev() {
            request.send_flags = if first.is_null() { sys::IBV_SEND_SIGNALED } else { 0 };
            request.next = first;
            request.sg_list = element;
            request.num_sge = 1;
            first = request;
        }
        // SAFETY: the provider copies the requests, and the pair keeps the regions that they name.
        check("post", unsafe { post(self.raw(index), first, &mut ptr::null_mut()) })
    }

    /// Passes completions to `on_event`. Returns true if the queue is now empty, and the descriptor
    /// will then turn readable at the next completion.
    pub fn poll(&mut self, mut on_event: impl FnMut(Event<'_>)) -> Result<bool, Error> {
        // Arm first, so that no completion falls between the last poll and the wait.
        self.completions.arm()?;
        for _ in 0..SEND_DEPTH {
            let Some(completion) = self.completions.next()? else { return Ok(true) };
            let index = (completion.wr_id >> 8) as usize;
            self.check_status(index, completion.status)?;
            match completion.wr_id & 0xff {
                SEND_ID => self.sends_in_flight = self.sends_in_flight.saturating_sub(1),
                READ_ID => {}
                LAST_READ_ID => {
                    if let Some((token, _)) = self.pairs[index].chains.pop_front() {
                        on_event(Event::ChainDone(token));
                    }
                }
                slot => {
                    let (start, element) =
                        self.slot(slot as usize, completion.byte_len as usize)?;
                    // SAFETY: the device has left this slot, and gets it back only afterwards.
                    on_event(Event::Received(unsafe {
                        slice::from_raw_parts(start, element.length as usize)
                    }));
                    self.receive_into(slot as usize)?;
                }
            }
        }
        Ok(false)
    }

    fn check_status(&self, index: usize, status: sys::ibv_wc_status) -> Result<(), Error> {
        // Chains complete in order, so a refused read is in the pair's oldest chain.
        match (status, self.pairs[index].chains.front()) {
            (sys::IBV_WC_SUCCESS, _) => Ok(()),
            (sys::IBV_WC_REM_ACCESS_ERR, Some(&(chain, _))) => Err(Error::RemoteAccess { chain }),
            _ => {
                // SAFETY: the library returns a static C string for any value.
                let name =
                    unsafe { CStr::from_ptr(self.device().verbs().ibv_wc_status_str(status)) };
                Err(Error::Completion(name.to_string_lossy().into_owned()))
            }
        }
    }

    /// Flushes and destroys the pairs. Only after success is it certain that no read will write.
    pub fn close(mut self) -> Result<(), Error> {
        self.truncate(0)
    }

    /// Destroys the pairs after the first `count`. If a pair cannot be destroyed, its memory is
    /// leaked.
    pub(crate) fn truncate(&mut self, count: usize) -> Result<(), Error> {
        let mut result = Ok(());
        for index in (count..self.count()).rev() {
            // The error state stops all work at once. Destroying then waits for the device.
            let failed = sys::ibv_qp_attr { qp_state: sys::IBV_QPS_ERR, ..Default::default() };
            let _ = self.modify(index, failed, 0);
            let QueuePair { handle, chains } = self.pairs.remove(index);
            // SAFETY: the pair is live, and its handle is used no more.
            let status = unsafe { self.device().verbs().ibv_destroy_qp(handle.as_ptr()) };
            if let Err(error) = check("destroy a queue pair", status) {
                std::mem::forget((Arc::clone(&self.messages), chains));
                result = Err(error);
            }
        }
        result
    }
}

impl AsFd for QueuePairs {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.completions.descriptor()
    }
}

impl Drop for QueuePairs {
    fn drop(&mut self) {
        // A caller who wants the outcome calls `close`.
        let _ = self.truncate(0);
    }
}
