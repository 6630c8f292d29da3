//! Finds the lane that an endpoint's gets would take. UCX 1.13 has no query for that, so this
//! parses the report of `ucp_ep_print_info`.

use crate::{Version, packed_key::memory_domains};

/// From this version on, gets also use lanes marked `rma_bw`, and not only those marked `rma`.
const GETS_USE_BANDWIDTH_LANES: Version = Version::new(1, 16, 0);

/// The lanes of one endpoint. UCX chooses among them by the kind of memory. Each is given by UCX's
/// name for it: `rc_verbs`, `cma`, `cuda_ipc`, `tcp`...
#[derive(Clone, Debug, Default)]
pub struct Lanes {
    direct: Vec<DirectLane>,
    messages: Option<String>,
}

#[derive(Clone, Debug)]
struct DirectLane {
    name: String,
    local_domain: u32,
    remote_domain: u32,
}

impl Lanes {
    /// Reads lines such as `# lane[2]:  4:cma/memory.0 md[4] -> md[4]/cma/sysdev[255] rma_bw#0`.
    pub(crate) fn from_report(report: &str, version: Version) -> Self {
        let mut lanes = Self::default();
        for (lane, roles) in report.lines().filter_map(parse_line) {
            let mut roles = roles.split_whitespace();
            if roles.clone().any(|role| role == "am") {
                lanes.messages = Some(lane.name.clone());
            }
            let carries_gets = roles.any(|role| {
                role.starts_with("rma#")
                    || (version >= GETS_USE_BANDWIDTH_LANES && role.starts_with("rma_bw#"))
            });
            if carries_gets && !matches!(&*lane.name, "tcp" | "cuda_copy") {
                lanes.direct.push(lane);
            }
        }
        lanes
    }

    /// The lane on which gets read a peer's host memory. Without one, UCX emulates them with messages.
    pub fn direct_for_host_memory(&self) -> Option<&str> {
        self.direct.iter().map(|lane| &*lane.name).find(|&name| name != "cuda_ipc")
    }

    /// The lane between two regions of host memory.
    pub fn for_host_memory(&self) -> &str {
        self.direct_for_host_memory().unwrap_or(self.message_lane())
    }

    /// The lane between two regions, given by their packed keys, of which one or both are on a GPU.
    ///
    /// A lane reads directly only if both regions are registered with its memory domains. Without
    /// GPUDirect RDMA a network card's are not, and the lane is [`Self::staged`]. Once a get has been
    /// posted, [`RemoteKey::is_emulated`](crate::RemoteKey::is_emulated) has the last word.
    pub fn for_gpu_memory(&self, remote_key: &[u8], local_key: &[u8]) -> String {
        let is_registered = |key, domain| {
            memory_domains(key).and_then(|map| map.checked_shr(domain)).unwrap_or(0) & 1 == 1
        };
        let usable = self.direct.iter().filter(|lane| {
            lane.name != "cma"
                && is_registered(remote_key, lane.remote_domain)
                && is_registered(local_key, lane.local_domain)
        });
        let best = usable.min_by_key(|lane| lane.name != "cuda_ipc");
        best.map_or_else(|| self.staged(), |lane| lane.name.clone())
    }

    /// The lane of GPU memory that UCX copies through host memory, and sends as messages.
    pub fn staged(&self) -> String {
        format!("{}_staged", self.message_lane())
    }

    fn message_lane(&self) -> &str {
        self.messages.as_deref().unwrap_or("unknown")
    }
}

/// A lane, and the rest of its line, which lists its roles.
fn parse_line(line: &str) -> Option<(DirectLane, &str)> {
    fn next_domain(text: &str) -> Option<(u32, &str)> {
        let (number, rest) = text.split_once("md[")?.1.split_once(']')?;
        Some((number.parse().ok()?, rest))
    }
    let (_, lane) = line.split_once("lane[")?.1.split_once("]:")?;
    let (name, rest) = lane.split_once(':')?.1.split_once('/')?;
    let (local_domain, rest) = next_domain(rest)?;
    let (remote_domain, roles) = next_domain(rest)?;
    Some((DirectLane { name: name.to_owned(), local_domain, remote_domain }, roles))
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE_HOST: &str = "\
#                 lane[0]: cm rdmacm
#                 lane[1]:  1:tcp/lo.0 md[1]     -> md[1]/tcp/sysdev[255] am am_bw#0 wireup
#                 lane[2]:  5:cuda_ipc/cuda.0 md[5] -> md[6]/cuda_ipc/sysdev[0] rma_bw#1
#                 lane[3]:  4:cma/memory.0 md[4] -> md[4]/cma/sysdev[255] rma_bw#0";
    const TWO_HOSTS: &str =
        "#  lane[1]:  7:rc_mlx5/mlx5_0:1.0 md[3] -> md[2]/ib/sysdev[1] rma_bw#0 am am_bw#0";
    const TCP: &str = "#  lane[1]:  0:tcp/lo.0 md[0] -> md[0]/tcp/sysdev[255] rma_bw#0 am wireup";

    fn host_lane(report: &str, minor: u32) -> (String, bool) {
        let lanes = Lanes::from_report(report, Version::new(1, minor, 0));
        (lanes.for_host_memory().into(), lanes.direct_for_host_memory().is_some())
    }

    fn gpu_lane(report: &str, remote_domains: u64, local_domains: u64) -> String {
        let lanes = Lanes::from_report(report, Version::new(1, 22, 0));
        lanes.for_gpu_memory(&remote_domains.to_ne_bytes(), &local_domains.to_ne_bytes())
    }

    #[test]
    fn a_bandwidth_lane_counts_only_where_gets_use_it() {
        assert_eq!(host_lane(ONE_HOST, 22), ("cma".into(), true));
        assert_eq!(host_lane(ONE_HOST, 13), ("tcp".into(), false));
    }

    #[test]
    fn tcp_is_never_direct() {
        assert_eq!(host_lane(TCP, 22), ("tcp".into(), false));
        assert_eq!(host_lane("", 22), ("unknown".into(), false));
    }

    #[test]
    fn gpu_memory_takes_only_a_lane_that_both_ends_are_registered_with() {
        assert_eq!(gpu_lane(ONE_HOST, 1 << 6, 1 << 5), "cuda_ipc");
        assert_eq!(gpu_lane(ONE_HOST, 1 << 6 | 1 << 4, 1 << 4), "tcp_staged");
        assert_eq!(gpu_lane(TWO_HOSTS, 1 << 2, 1 << 3), "rc_mlx5");
        assert_eq!(gpu_lane(TWO_HOSTS, 1 << 6, 1 << 3), "rc_mlx5_staged");
    }
}
