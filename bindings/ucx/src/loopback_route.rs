//! Lets UCX 1.20 connect over loopback.
//!
//! Its TCP transport asks the routing table whether an interface reaches the peer's IP address. But
//! a peer on loopback sends its host's id in place of an address, so the answer is almost always
//! "no route to" some address that nobody has. By then UCX has compared the ids, and from 1.21 it
//! stops there (<https://github.com/openucx/ucx/pull/11202>).
//!
//! The one setting that skips the check, `CM_USE_ALL_DEVICES=n`, also gives up `cma` and `cuda_ipc`,
//! and changes the greeting that peers must agree on. So `libuct`'s pointer to the lookup is
//! replaced with one that says yes for loopback, and passes on every other question.

use std::{
    ffi::{CStr, OsStr, c_int, c_void},
    fs, io,
    mem::MaybeUninit,
    os::unix::ffi::OsStrExt,
    sync::{
        OnceLock,
        atomic::{AtomicPtr, Ordering},
    },
};

use object::{
    Object, ObjectSymbol, ObjectSymbolTable, RelocationTarget,
    elf::PT_GNU_RELRO,
    read::elf::{ElfFile64, ProgramHeader},
};

use crate::Version;

/// Linux gives the loopback interface this index in every network namespace.
const LOOPBACK_INDEX: c_int = 1;

// From `ucs/sys/netlink.h`. The first two arguments are an interface's index and an address.
type RouteExists = unsafe extern "C" fn(c_int, *const c_void, c_int) -> c_int;
type IsBestRoute = unsafe extern "C" fn(c_int, *const c_void) -> c_int;

static ROUTE_EXISTS: OnceLock<RouteExists> = OnceLock::new();
static IS_BEST_ROUTE: OnceLock<IsBestRoute> = OnceLock::new();

unsafe extern "C" fn route_exists(index: c_int, peer: *const c_void, by_default: c_int) -> c_int {
    match ROUTE_EXISTS.get() {
        // SAFETY: the arguments are UCX's own, for this function.
        Some(lookup) if index != LOOPBACK_INDEX => unsafe { lookup(index, peer, by_default) },
        _ => 1,
    }
}

unsafe extern "C" fn is_best_route(index: c_int, peer: *const c_void) -> c_int {
    match IS_BEST_ROUTE.get() {
        // SAFETY: the arguments are UCX's own, for this function.
        Some(lookup) if index != LOOPBACK_INDEX => unsafe { lookup(index, peer) },
        _ => 1,
    }
}

/// Does nothing on other versions. `ucp` must never be unloaded.
pub(crate) fn repair(ucp: &libloading::Library, version: Version) -> io::Result<()> {
    if (version.major, version.minor) != (1, 20) {
        return Ok(());
    }
    // SAFETY: the types are those of each version's header, and each replacement has the same.
    unsafe {
        if version.patch == 0 {
            let name = "ucs_netlink_route_exists";
            let _ = ROUTE_EXISTS.set(*ucp.get(name).map_err(io::Error::other)?);
            redirect(ucp, name, route_exists as *mut c_void)
        } else {
            let name = "ucs_netlink_is_best_route";
            let _ = IS_BEST_ROUTE.set(*ucp.get(name).map_err(io::Error::other)?);
            redirect(ucp, name, is_best_route as *mut c_void)
        }
    }
}

/// Points `libuct`'s import of the function `name` at `replacement`.
///
/// # Safety
///
/// `replacement` must have that function's type.
unsafe fn redirect(
    ucp: &libloading::Library,
    name: &str,
    replacement: *mut c_void,
) -> io::Result<()> {
    // SAFETY: the symbol is only used as an address. If `dladdr` succeeds it has filled in `info`,
    // whose name lives as long as the library.
    let (path, base) = unsafe {
        let inside = *ucp.get::<*const c_void>("uct_iface_open").map_err(io::Error::other)?;
        let mut info = MaybeUninit::uninit();
        if libc::dladdr(inside, info.as_mut_ptr()) == 0 {
            return Err(io::Error::other("libuct is not loaded"));
        }
        let info = info.assume_init();
        (OsStr::from_bytes(CStr::from_ptr(info.dli_fname).to_bytes()), info.dli_fbase)
    };
    // SAFETY: it takes no pointer.
    let page_bytes = unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize;
    let import = Import::find(&fs::read(path)?, name, page_bytes)
        .ok_or_else(|| io::Error::other(format!("{} does not import {name}", path.display())))?;

    let slot = base.wrapping_byte_add(import.offset);
    let page = slot.map_addr(|address| address - address % page_bytes);
    // SAFETY: the page is the library's own data, and ends with the protection that it had.
    let protect = |protection| match unsafe { libc::mprotect(page, page_bytes, protection) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    };
    protect(libc::PROT_READ | libc::PROT_WRITE)?;
    // SAFETY: the slot is an aligned pointer, which other threads only load.
    unsafe { AtomicPtr::from_ptr(slot.cast()) }.store(replacement, Ordering::Release);
    if import.is_read_only { protect(libc::PROT_READ) } else { Ok(()) }
}

/// Where a library keeps the address of a function that it imports.
struct Import {
    offset: usize,
    /// Whether the dynamic linker has protected that page.
    is_read_only: bool,
}

impl Import {
    fn find(library: &[u8], name: &str, page_bytes: usize) -> Option<Self> {
        let elf = <ElfFile64<'_>>::parse(library).ok()?;
        let symbols = elf.dynamic_symbol_table()?;
        let (offset, _) = elf.dynamic_relocations()?.find(|(_, relocation)| {
            let RelocationTarget::Symbol(index) = relocation.target() else { return false };
            symbols.symbol_by_index(index).is_ok_and(|symbol| symbol.name() == Ok(name))
        })?;
        let endian = elf.endian();
        let page_of = |address: u64| address / page_bytes as u64;
        let is_read_only = elf.elf_program_headers().iter().any(|header| {
            let start = header.p_vaddr(endian);
            let pages = page_of(start)..page_of(start + header.p_memsz(endian));
            header.p_type(endian) == PT_GNU_RELRO && pages.contains(&page_of(offset))
        });
        Some(Self { offset: offset as usize, is_read_only })
    }
}
