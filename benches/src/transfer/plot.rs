//! A sweep as a picture: speed and latency by block size, with a line for each concurrency.

use bytesize::ByteSize;

use super::reader::Report;
use crate::plot::{FONT, Sweep};

/// The runs of one sweep, as SVG.
pub fn plot(runs: &[Report]) -> std::io::Result<String> {
    let mut runs = Vec::from_iter(runs);
    runs.sort_by_key(|run| (run.block_size, run.concurrency));
    let sweep = Sweep {
        runs: &runs,
        axis: "block size",
        place: &|run| ByteSize(run.block_size as u64).to_string(),
        series: |run| format!("{} at once", run.concurrency),
    };
    sweep.page((1000, 480), |page| {
        let Report { transport, lane, verify, .. } = runs.first().ok_or("there are no runs")?;
        let title = format!("Transfers over {transport}, lane {lane}, verified by {verify}");
        let (left, right) = page.titled(&title, (FONT, 22))?.split_horizontally(500);
        sweep.panel(&left, "GB/s, median round", |run| Some(run.gb_per_s))?;
        sweep.panel(&right, "ms for a transfer, p99", |run| Some(run.latency_ms.p99))
    })
}
