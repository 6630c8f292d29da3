//! The UCX settings of our contexts. A `UCX_*` variable in the environment wins over each.

use kvgate_ucx::Version;

use crate::{kernel, transport::Setup};

/// The most bytes and ranges in one message of a served read. With its headers it fits one TCP
/// segment of UCX, so the sender does not copy it and the receiver does not reassemble it.
pub(super) const MESSAGE_BYTES: usize = 256 << 10;
pub(super) const MESSAGE_RANGES: usize = 12;
const SEGMENT_SIZE: &str = "257k";
/// No more: UCP assumes 16 at most, and 1.13 fails an assertion if TCP offers more.
const SEGMENT_RANGES: &str = "16";

/// Older versions take a transport's settings without its prefix.
const TAKES_PREFIXES: Version = Version { major: 1, minor: 16 };
/// Since this, only UCP caches registrations.
const ONE_CACHE: Version = Version { major: 1, minor: 16 };

pub(super) fn choose(version: Version, setup: &Setup) -> Vec<(&'static str, &'static str)> {
    // The registration cache keeps memory pinned after it is deregistered, and in 1.17 to 1.20 its
    // queue grows with every munmap in the process.
    let mut own = vec![("RCACHE_ENABLE", "n")];
    if setup.loopback_only {
        own.push(("NET_DEVICES", "lo"));
    }
    own.retain(|(name, _)| !is_set(name));

    let mut of_transports = Vec::new();
    // Or a restarted process could not listen on its old port for a minute.
    if setup.listen.is_some() {
        of_transports.push(("TCP_CM_REUSEADDR", "y"));
    }
    // A blocking connect to a peer that dies just then is failed from inside the call that makes
    // the endpoint, which goes on to use what the failure has freed.
    if may_use("tcp") {
        of_transports.push(("TCP_CONN_NB", "y"));
    }
    if version < ONE_CACHE && kernel::rdma_devices() > 0 {
        of_transports.push(("IB_REG_METHODS", "direct"));
    }
    if setup.moves_blocks && may_use("tcp") {
        of_transports.push(("TCP_MAX_IOV", SEGMENT_RANGES));
    }
    // Every context needs these, or a peer's segment would overrun its buffer.
    if may_use("tcp") && !is_set("TCP_TX_SEG_SIZE") && !is_set("TCP_RX_SEG_SIZE") {
        of_transports
            .extend([("TCP_TX_SEG_SIZE", SEGMENT_SIZE), ("TCP_RX_SEG_SIZE", SEGMENT_SIZE)]);
    }
    // With peer failures handled, UCX drops a lane that cannot revoke its keys, and reads between
    // processes of one host fall back to TCP. Leases need no revocation.
    if setup.moves_blocks && version >= TAKES_PREFIXES && may_use("cma") {
        of_transports.push(("CMA_MEMORY_INVALIDATE", "y"));
    }
    own.extend(of_transports.into_iter().filter(|(name, _)| !is_set(name)).map(|(name, value)| {
        match name.split_once('_') {
            Some((_, bare)) if version < TAKES_PREFIXES => (bare, value),
            _ => (name, value),
        }
    }));
    own
}

fn is_set(name: &str) -> bool {
    std::env::var_os(format!("UCX_{name}")).is_some()
}

/// UCX warns of a setting for a transport that `UCX_TLS` leaves out.
fn may_use(transport: &str) -> bool {
    let Ok(list) = std::env::var("UCX_TLS") else { return true };
    let names = |list: &str| {
        list.split(',').any(|name| {
            name == transport
                || name == "all"
                || (transport == "cma" && matches!(name, "sm" | "shm"))
        })
    };
    list.strip_prefix('^').map_or_else(|| names(&list), |excluded| !names(excluded))
}
