//! Settings of `cuda_ipc`, the lane between two processes' GPU memory on one host.

use std::path::Path;

use crate::Version;

/// From this version on, a remote key can hold the peer's memory mapped until it is destroyed.
/// Older versions never unmap what they have mapped for a key.
pub const KEYS_OWN_MAPPINGS: Version = Version::new(1, 23, 0);

/// Whether this process can see an NVIDIA GPU.
pub fn has_nvidia_gpu() -> bool {
    Path::new("/dev/nvidiactl").exists()
}

/// The settings that every context gets on a host with a GPU, unless their variable `is_set`.
/// UCX drops the lane from a context whose `CACHE` differs from that of the process's first.
pub(crate) fn defaults(
    version: Version,
    is_set: impl Fn(&str) -> bool,
) -> Vec<(&'static str, &'static str)> {
    // Without NVLink, UCX otherwise emulates gets over TCP, even on one GPU.
    let mut defaults = vec![("CUDA_IPC_ENABLE_GET_ZCOPY", "on")];
    // The cache keeps a peer's memory allocated after the peer has exited.
    if version >= KEYS_OWN_MAPPINGS {
        defaults.push(("CUDA_IPC_CACHE", "n"));
    }
    defaults.retain(|(name, _)| !is_set(&format!("UCX_{name}")));
    defaults
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_cache_is_off_only_where_keys_own_mappings_and_variables_win() {
        let direct_gets = ("CUDA_IPC_ENABLE_GET_ZCOPY", "on");
        let no_cache = ("CUDA_IPC_CACHE", "n");
        let newest = Version::new(1, 23, 0);
        assert_eq!(defaults(newest, |_| false), [direct_gets, no_cache]);
        assert_eq!(defaults(Version::new(1, 22, 0), |_| false), [direct_gets]);
        assert_eq!(defaults(newest, |name| name == "UCX_CUDA_IPC_CACHE"), [direct_gets]);
    }
}
