//! Socket addresses in C's form.

use std::net::SocketAddr;

use kvgate_ucx_sys as sys;

/// Storage for either family.
#[repr(C)]
pub(crate) union CAddress {
    v4: libc::sockaddr_in,
    v6: libc::sockaddr_in6,
}

impl CAddress {
    pub(crate) fn new(address: SocketAddr) -> Self {
        match address {
            SocketAddr::V4(address) => Self {
                v4: libc::sockaddr_in {
                    sin_family: libc::AF_INET as _,
                    sin_port: address.port().to_be(),
                    sin_addr: libc::in_addr { s_addr: address.ip().to_bits().to_be() },
                    sin_zero: [0; 8],
                },
            },
            SocketAddr::V6(address) => Self {
                v6: libc::sockaddr_in6 {
                    sin6_family: libc::AF_INET6 as _,
                    sin6_port: address.port().to_be(),
                    sin6_flowinfo: address.flowinfo(),
                    sin6_addr: libc::in6_addr { s6_addr: address.ip().octets() },
                    sin6_scope_id: address.scope_id(),
                },
            },
        }
    }

    /// A view that is valid while `self` stays where it is.
    pub(crate) fn view(&self) -> sys::ucs_sock_addr_t {
        // SAFETY: both families begin with this field.
        let len = match i32::from(unsafe { self.v4.sin_family }) {
            libc::AF_INET => size_of::<libc::sockaddr_in>(),
            _ => size_of::<libc::sockaddr_in6>(),
        };
        sys::ucs_sock_addr_t { addr: std::ptr::from_ref(self).cast(), addrlen: len as _ }
    }
}

/// The port, which both families keep in the first two bytes after the family.
pub(crate) fn port_of(storage: &sys::sockaddr_storage) -> u16 {
    u16::from_be_bytes([storage.__ss_padding[0] as u8, storage.__ss_padding[1] as u8])
}
