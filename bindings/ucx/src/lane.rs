//! Finds the lane that an endpoint's gets would take. UCX 1.13 has no query for that, so this
//! parses the report of `ucp_ep_print_info`.

use crate::Version;

/// From this version on, gets also use lanes marked `rma_bw`, and not only those marked `rma`.
const GETS_USE_BANDWIDTH_LANES: Version = Version { major: 1, minor: 16 };

/// The lane that carries an endpoint's bulk data.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Lane {
    /// UCX's name for it: `rc_verbs`, `cma`, `tcp`...
    pub name: String,
    /// Whether a get reads the peer's memory directly. If not, UCX emulates it with messages.
    pub has_rma: bool,
}

impl Lane {
    /// Reads lines such as `# lane[2]:  4:cma/memory.0 md[4] -> md[4]/cma/sysdev[255] rma_bw#0`.
    pub(crate) fn from_report(report: &str, version: Version) -> Self {
        let with_role = |wanted: &dyn Fn(&str, &str) -> bool| {
            report.lines().find_map(|line| {
                let (_, lane) = line.split_once("lane[")?.1.split_once("]:")?;
                let name = lane.split_once(':')?.1.split_once('/')?.0;
                lane.split_whitespace().any(|role| wanted(name, role)).then(|| name.to_owned())
            })
        };
        let direct = with_role(&|name, role| {
            let bandwidth = version >= GETS_USE_BANDWIDTH_LANES && role.starts_with("rma_bw#");
            name != "tcp" && (bandwidth || role.starts_with("rma#"))
        });
        let has_rma = direct.is_some();
        let name = direct.or_else(|| with_role(&|_, role| role == "am"));
        Self { name: name.unwrap_or_else(|| "unknown".into()), has_rma }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE_HOST: &str = "\
#                 lane[0]: cm rdmacm
#                 lane[1]:  1:tcp/lo.0 md[1]     -> md[1]/tcp/sysdev[255] am am_bw#0 wireup
#                 lane[2]:  4:cma/memory.0 md[4] -> md[4]/cma/sysdev[255] rma_bw#0";
    const TCP: &str = "#  lane[1]:  0:tcp/lo.0 md[0] -> md[0]/tcp/sysdev[255] rma_bw#0 am wireup";

    fn lane(report: &str, minor: u32) -> (String, bool) {
        let lane = Lane::from_report(report, Version { major: 1, minor });
        (lane.name, lane.has_rma)
    }

    #[test]
    fn a_bandwidth_lane_counts_only_where_gets_use_it() {
        assert_eq!(lane(ONE_HOST, 22), ("cma".into(), true));
        assert_eq!(lane(ONE_HOST, 13), ("tcp".into(), false));
    }

    #[test]
    fn tcp_is_never_direct() {
        assert_eq!(lane(TCP, 22), ("tcp".into(), false));
        assert_eq!(lane("", 22), ("unknown".into(), false));
    }
}
