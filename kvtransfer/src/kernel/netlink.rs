//! The kernel's list of memory regions. The numbers are from `<rdma/rdma_netlink.h>`.

use std::{io, iter, os::fd::OwnedFd, time::Duration};

use rustix::net::{
    AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink, recv, send, socket_with,
    sockopt::{Timeout, set_socket_timeout},
};

use super::KernelRegion;

const LIST_DEVICES: u16 = 5 << 10 | 1;
const LIST_REGIONS: u16 = 5 << 10 | 13;
const DEVICE_INDEX: u16 = 1;
const DEVICE_NAME: u16 = 2;
const THREAD: u16 = 28;
const REGION_TABLE: u16 = 40;
const REGION_LENGTH: u16 = 45;

const HEADER_BYTES: usize = 16;
const REQUEST_DUMP: u16 = 0x301;
const ERROR: u16 = 2;
const DONE: u16 = 3;
const TYPE_MASK: u16 = 0x3fff;
/// The most that the kernel puts in one datagram of a dump.
const DATAGRAM_BYTES: usize = 32 << 10;
const DATAGRAMS_MAX: usize = 1 << 16;

/// The regions of every device that were registered by one of these threads.
pub(super) fn regions(is_wanted: impl Fn(u32) -> bool) -> io::Result<Vec<KernelRegion>> {
    let family = AddressFamily::NETLINK;
    let flags = SocketFlags::CLOEXEC;
    let socket = socket_with(family, SocketType::RAW, flags, Some(netlink::RDMA))?;
    set_socket_timeout(&socket, Timeout::Recv, Some(Duration::from_secs(2)))?;
    let mut devices = Vec::new();
    dump(&socket, LIST_DEVICES, &[], |device| {
        let name = find(device, DEVICE_NAME).map(String::from_utf8_lossy);
        let name = name.map(|name| name.trim_end_matches('\0').to_owned());
        devices.extend(number::<4>(device, DEVICE_INDEX).zip(name));
    })?;
    let mut regions = Vec::new();
    for (index, device) in devices {
        let which = [&8u16.to_ne_bytes()[..], &DEVICE_INDEX.to_ne_bytes(), &index].concat();
        dump(&socket, LIST_REGIONS, &which, |message| {
            for (_, entry) in attributes(find(message, REGION_TABLE).unwrap_or_default()) {
                if number(entry, THREAD).map(u32::from_ne_bytes).is_some_and(&is_wanted)
                    && let Some(length) = number(entry, REGION_LENGTH).map(u64::from_ne_bytes)
                {
                    regions.push(KernelRegion { device: device.clone(), length });
                }
            }
        })?;
    }
    Ok(regions)
}

/// Sends a dump request, and calls `each` with the attributes of every message in the response.
fn dump(socket: &OwnedFd, kind: u16, body: &[u8], mut each: impl FnMut(&[u8])) -> io::Result<()> {
    let len = ((HEADER_BYTES + body.len()) as u32).to_ne_bytes();
    let request = [&len[..], &kind.to_ne_bytes(), &REQUEST_DUMP.to_ne_bytes(), &[0; 8], body];
    send(socket, &request.concat(), SendFlags::empty())?;
    let mut buffer = vec![0; DATAGRAM_BYTES];
    for _ in 0..DATAGRAMS_MAX {
        let (received, _) = recv(socket, &mut buffer[..], RecvFlags::empty())?;
        let mut rest = &buffer[..received];
        while let Some(&[a, b, c, d, e, f]) = rest.first_chunk() {
            let len = u32::from_ne_bytes([a, b, c, d]) as usize;
            let message = rest.get(HEADER_BYTES..len).ok_or(io::ErrorKind::InvalidData)?;
            if matches!(u16::from_ne_bytes([e, f]), DONE | ERROR) {
                return match message.first_chunk().map_or(0, |&code| i32::from_ne_bytes(code)) {
                    0 => Ok(()),
                    code => Err(io::Error::from_raw_os_error(code.saturating_abs())),
                };
            }
            each(message);
            rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        }
    }
    Err(io::Error::other("the kernel's list does not end"))
}

fn attributes(mut rest: &[u8]) -> impl Iterator<Item = (u16, &[u8])> {
    iter::from_fn(move || {
        let &[a, b, c, d] = rest.first_chunk()?;
        let len = usize::from(u16::from_ne_bytes([a, b]));
        let value = rest.get(4..len)?;
        rest = rest.get(len.next_multiple_of(4)..).unwrap_or_default();
        Some((u16::from_ne_bytes([c, d]) & TYPE_MASK, value))
    })
}

fn find(message: &[u8], wanted: u16) -> Option<&[u8]> {
    attributes(message).find_map(|(kind, value)| (kind == wanted).then_some(value))
}

fn number<const BYTES: usize>(message: &[u8], wanted: u16) -> Option<[u8; BYTES]> {
    find(message, wanted)?.try_into().ok()
}
