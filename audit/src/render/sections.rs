//! Turns a report into a headline, tables and notes.

use super::{Content, Section, rate, size, time};
use crate::{Accounts, Owner, Report, Verdict};

/// The verdict, in one sentence.
pub fn headline(accounts: &Accounts) -> String {
    let held = size(accounts.held_bytes);
    let trend = accounts.trend;
    let rate = rate(trend.growth_bytes_per_min);
    let window = time(trend.window_seconds);
    let finding = match trend.verdict {
        Verdict::Flat => format!("it holds {held}, and has not grown in {window}"),
        Verdict::Warming => format!("it holds {held}, and growth has slowed to {rate}"),
        Verdict::Plateau => format!("it grew to {held}, and has stopped"),
        Verdict::Growing => format!("it holds {held}, and has added {rate} over {window}"),
        Verdict::Inconclusive => format!("it holds {held}, and a verdict needs more time"),
    };
    let forecast = accounts.memory_limit.and_then(|memory_limit| {
        let limit = size(memory_limit.limit_bytes);
        let left = time(memory_limit.seconds_left?);
        Some(format!(". It will reach its limit of {limit} in {left}"))
    });
    format!("{}: {finding}{}", trend.verdict.name(), forecast.unwrap_or_default())
}

pub(super) fn of(report: &Report) -> Vec<Section> {
    let accounts = &report.accounts;
    [
        ("Owners of growth", owners(report)),
        ("Advice", Content::Notes(report.advice.clone())),
        ("Stacks", Content::Stacks(report.owners.iter().map(stack).collect())),
        ("Memory", kinds(report)),
        ("Registered regions", regions(accounts)),
        ("Limits", limits(accounts)),
        ("Processes", processes(accounts)),
        ("Blind spots", Content::Notes(report.blind_spots.clone())),
    ]
    .map(|(title, content)| Section { title, content })
    .into()
}

fn owners(report: &Report) -> Content {
    let row = |owner: &Owner| {
        let samples = owner.samples.to_string();
        let pid = owner.pid.to_string();
        vec![rate(owner.bytes_per_min), samples, pid, owner.library.clone(), owner.function.clone()]
    };
    let mut rows: Vec<_> = report.owners.iter().map(row).collect();
    if report.unowned_bytes_per_min > 0.0 {
        let rate = rate(report.unowned_bytes_per_min);
        rows.push([&rate, "-", "-", "no owner found", ""].map(String::from).into());
    }
    Content::Table(vec!["rate", "samples", "pid", "library", "function"], rows)
}

fn stack(owner: &Owner) -> (String, Vec<String>) {
    let caption = format!("{} from {}", rate(owner.bytes_per_min), owner.library);
    (caption, owner.stack.iter().map(ToString::to_string).collect())
}

fn kinds(report: &Report) -> Content {
    let Accounts { kinds, device_mapped_bytes, .. } = report.accounts;
    let first = report.timeline.first().map_or(kinds, |entry| entry.kinds);
    let pairs = first.named().into_iter().zip(kinds.named());
    let mut rows: Vec<_> = pairs
        .map(|((name, first), (_, last))| (name, first, last))
        .chain([("all", first.total(), kinds.total())])
        .filter(|&(_, first, last)| first + last > 0)
        .map(|(name, first, last)| vec![name.into(), size(first), size(last)])
        .collect();
    if device_mapped_bytes > 0 {
        rows.push(vec!["mapped from devices".into(), "-".into(), size(device_mapped_bytes)]);
    }
    if let Some(bytes @ 1..) = report.accounts.registered.pinned_beyond_ledgers_bytes {
        rows.push(vec!["pinned beyond the ledger".into(), "-".into(), size(bytes.unsigned_abs())]);
    }
    Content::Table(vec!["kind", "PSS at first", "PSS at last"], rows)
}

fn regions(accounts: &Accounts) -> Content {
    let rows = accounts.registered.regions.iter().map(|region| {
        vec![
            region.count.to_string(),
            size(region.length),
            region.age_seconds.map_or_else(|| "-".into(), time),
            region.pid.to_string(),
            region.source.into(),
            region.owner.clone(),
            if region.stranded { "nothing holds it" } else { "" }.into(),
        ]
    });
    Content::Table(vec!["count", "each", "oldest", "pid", "source", "owner", ""], rows.collect())
}

fn limits(accounts: &Accounts) -> Content {
    let row = |name: &str, used, limit: Option<u64>, pid: String| {
        let (name, show): (_, fn(u64) -> String) = match name.strip_suffix("_bytes") {
            Some(name) => (name, size),
            None => (name, |count| count.to_string()),
        };
        vec![name.into(), show(used), limit.map_or_else(|| "-".into(), show), pid]
    };
    let memory_limit = accounts.memory_limit.iter();
    let memory = memory_limit
        .map(|limit| row("memory_bytes", limit.used_bytes, Some(limit.limit_bytes), "-".into()));
    let others = accounts
        .limits
        .iter()
        .map(|usage| row(usage.resource, usage.used, usage.limit, usage.pid.to_string()));
    Content::Table(vec!["resource", "used", "limit", "pid"], memory.chain(others).collect())
}

fn processes(accounts: &Accounts) -> Content {
    let rows = accounts.processes.iter();
    let rows = rows.map(|process| {
        vec![process.pid.to_string(), size(process.pss_bytes), process.name.clone()]
    });
    Content::Table(vec!["pid", "PSS", "name"], rows.collect())
}
