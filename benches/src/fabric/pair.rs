//! One flow, with what it costs its two processes.

use std::time::{Duration, Instant};

use kvtransfer::TransportKind;
use serde::Serialize;
use tokio::time::sleep;

use super::{
    fleet::Fleet,
    flow::{CHECKSUM, Flow},
    orders::{BenchError, Order, Until, Usage},
    schedule::Link,
    workload::{Shape, Workload},
};

const IDLE_WINDOW: Duration = Duration::from_millis(500);
const LINK: Link = Link { from: 0, to: 1 };

/// The figures of one pair.
#[derive(Debug, Serialize)]
pub struct PairReport {
    /// The version of this format.
    pub version: u32,
    /// The transport.
    pub transport: TransportKind,
    /// The blocks of one round.
    #[serde(flatten)]
    pub shape: Shape,
    /// `lease`, `checksum`, or `none` for NIXL.
    pub verify: &'static str,
    /// The rate, the latencies, the CPU time and the errors.
    #[serde(flatten)]
    pub flow: Flow,
    /// The CPU that both processes use while they are connected and idle.
    pub idle_cores: f64,
    /// The peers that came and went.
    pub peers_churned: u64,
    /// The leases and endpoints that the lender still had at the end, without the reader's own
    /// endpoint.
    pub leaked: u64,
    /// Whether every byte that arrived was right.
    pub verified: bool,
}

/// Measures the second of the fleet's two hosts reading from the first, for `rounds` rounds or for
/// the soak's duration.
pub async fn measure_pair(
    fleet: &Fleet,
    workload: Workload,
    rounds: usize,
) -> Result<PairReport, BenchError> {
    measure(fleet, workload, rounds).await.ok_or_else(|| {
        let mut problems = fleet.hosts.iter().zip(["lender", "reader"]);
        let problem = problems.find_map(|(host, role)| Some((role, host.problem.get()?)));
        problem.map_or(BenchError::Silent, |(role, it)| BenchError::Remote(format!("{role}: {it}")))
    })
}

async fn measure(fleet: &Fleet, workload: Workload, rounds: usize) -> Option<PairReport> {
    let [lender, reader] = &fleet.hosts[..] else { return None };
    let prepared =
        tokio::join!(lender.prepare(workload, 0, None), reader.prepare(workload, 1, None));
    let transport = prepared.0.and(prepared.1)?.transport;
    let cpu_of_both = async || {
        let usages = fleet.ask_all::<Usage>(Order::Usage).await;
        usages.into_iter().map(|usage| Some(usage?.cpu.as_secs_f64())).sum::<Option<f64>>()
    };
    let in_rounds = Until::Rounds { count: rounds, time_max: Duration::MAX };
    let until = fleet.config.soak.map_or(in_rounds, Until::Elapsed);

    let flow = fleet.run(&[LINK], until).await.remove(&LINK)?;
    let cpu_after = cpu_of_both().await?;
    let idle_start = Instant::now();
    sleep(IDLE_WINDOW).await;
    let idle_cores = (cpu_of_both().await? - cpu_after) / idle_start.elapsed().as_secs_f64();

    let leaks = fleet.release(&[(LINK.from, 1), (LINK.to, usize::MAX)]).await;
    let of_lender = leaks.into_iter().next().flatten().unwrap_or_default();
    fleet.is_live(LINK).then(|| PairReport {
        version: 1,
        transport,
        shape: workload.shape,
        verify: workload.verify(),
        idle_cores,
        peers_churned: flow.rounds.saturating_mul(workload.churn as u64),
        leaked: ["leases", "endpoints"].iter().filter_map(|&kind| of_lender.get(kind)).sum(),
        verified: flow.wrong_bytes == 0 && !flow.errors.contains_key(CHECKSUM),
        flow,
    })
}
