//! The UCX settings of our contexts. A `UCX_*` variable in the environment wins over each.

use kvgate_ucx::Version;

use crate::{kernel, transport::Setup};

/// The most bytes and ranges in one message of a served read. With its headers it fits one TCP
/// segment of UCX, so the sender does not copy it and the receiver does not reassemble it.
pub(super) const MESSAGE_BYTES: usize = 256 << 10;
pub(super) const MESSAGE_RANGES: usize = 12;
const SEGMENT_SIZE: &str = "257k";
/// UCP assumes 16 ranges at most, and 1.13 fails an assertion if TCP offers more.
const SEGMENT_RANGES: &str = "16";

/// Older versions take a transport's settings without its prefix.
const TAKES_PREFIXES: Version = Version { major: 1, minor: 16 };
/// From this version on, only UCP caches registrations, and the IB layer does not.
const ONE_CACHE: Version = Version { major: 1, minor: 16 };

pub(super) fn choose(version: Version, setup: &Setup) -> Vec<(&'static str, &'static str)> {
    // The registration cache keeps memory pinned after it is deregistered, and in 1.17 to 1.20 its
    // queue grows with every munmap in the process.
    let mut settings = vec![("RCACHE_ENABLE", "n")];
    if setup.loopback_only {
        settings.push(("NET_DEVICES", "lo"));
    }
    settings.retain(|(name, _)| !is_set(name));

    let mut transport_settings = Vec::new();
    // Without this, a restarted process cannot listen on its old port for a minute.
    if setup.listen.is_some() {
        transport_settings.push(("TCP_CM_REUSEADDR", "y"));
    }
    // If a peer dies during a blocking connect, UCX frees the endpoint inside the call that creates
    // it, and then uses it. A non-blocking connect avoids that crash.
    if may_use("tcp") {
        transport_settings.push(("TCP_CONN_NB", "y"));
    }
    if version < ONE_CACHE && kernel::rdma_devices() > 0 {
        transport_settings.push(("IB_REG_METHODS", "direct"));
    }
    if setup.moves_blocks && may_use("tcp") {
        transport_settings.push(("TCP_MAX_IOV", SEGMENT_RANGES));
    }
    // Every context needs these, or a peer's segment would overrun its buffer.
    if may_use("tcp") && !is_set("TCP_TX_SEG_SIZE") && !is_set("TCP_RX_SEG_SIZE") {
        transport_settings
            .extend([("TCP_TX_SEG_SIZE", SEGMENT_SIZE), ("TCP_RX_SEG_SIZE", SEGMENT_SIZE)]);
    }
    // With peer failures handled, UCX drops a lane that cannot revoke its keys, and reads between
    // processes of one host fall back to TCP. Leases need no revocation.
    if setup.moves_blocks && version >= TAKES_PREFIXES && may_use("cma") {
        transport_settings.push(("CMA_MEMORY_INVALIDATE", "y"));
    }
    settings.extend(transport_settings.into_iter().filter(|(name, _)| !is_set(name)).map(
        |(name, value)| match name.split_once('_') {
            Some((_, bare)) if version < TAKES_PREFIXES => (bare, value),
            _ => (name, value),
        },
    ));
    settings
}

fn is_set(name: &str) -> bool {
    std::env::var_os(format!("UCX_{name}")).is_some()
}

/// Whether `UCX_TLS` allows `transport`. UCX warns about settings for a transport that is left out.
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
