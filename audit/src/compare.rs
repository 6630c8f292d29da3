//! Compares a report with an earlier one, to show which owners have gone, stayed or come.

use kvgate_stored::{from_json, parse_json};
use serde::Deserialize;

use crate::{
    Change, Comparison, Owner, OwnerChange, PythonFrame, Report, Verdict,
    report::VERSION,
    text::{library_stem, printable},
};

/// Python stacks that agree in this many innermost frames are the same owner's.
const FRAMES_COMPARED: usize = 4;
const OWNERS_MAX: usize = 100;

/// The parts of a saved report that a comparison needs.
#[derive(Clone, Debug, Deserialize)]
pub struct SavedReport {
    verdict: String,
    growth_bytes_per_min: f64,
    owners: Vec<SavedOwner>,
}

#[derive(Clone, Debug, Deserialize)]
struct SavedOwner {
    library: String,
    function: String,
    bytes_per_min: f64,
    /// The first release saved no Python stacks.
    #[serde(default)]
    python: Vec<PythonFrame>,
    /// Set only for owners of something other than memory, which are not compared.
    #[serde(default)]
    resource: Option<String>,
}

/// Why a saved report cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum SavedReportError {
    /// It is not JSON, or not a report.
    #[error("it is not a report of `kvgate audit --json` ({0})")]
    NotAReport(String),
    /// A later release has saved it.
    #[error("it has version {0}, and this kvgate reads version {VERSION}")]
    Version(u32),
}

impl SavedReport {
    /// Reads the JSON of `kvgate audit`, of a shim's report, or of `kvgate bench soak`.
    pub fn parse(json: &str) -> Result<Self, SavedReportError> {
        #[derive(Deserialize)]
        struct Header {
            version: u32,
            /// A soak's report has its audit here.
            audit: Option<serde_json::Value>,
        }
        let json = json.as_bytes();
        let report = match parse_json(json).map_err(SavedReportError::NotAReport)? {
            Header { version: VERSION, audit: Some(audit) } => from_json(audit),
            Header { version: VERSION, audit: None } => parse_json(json),
            Header { version, .. } => return Err(SavedReportError::Version(version)),
        };
        let mut report: Self = report.map_err(SavedReportError::NotAReport)?;
        report.owners.retain(|owner| owner.resource.is_none());
        report.owners.truncate(OWNERS_MAX);
        let owners = report.owners.iter_mut().flat_map(|owner| {
            let frames =
                owner.python.iter_mut().flat_map(|frame| [&mut frame.file, &mut frame.function]);
            frames.chain([&mut owner.library, &mut owner.function])
        });
        owners.chain([&mut report.verdict]).for_each(|text| *text = printable(text));
        Ok(report)
    }
}

impl Comparison {
    /// Pairs the owners of two reports.
    pub fn of(before: &SavedReport, after: &Report) -> Self {
        let owners = Vec::from_iter(after.owners.iter().filter(|owner| owner.resource.is_none()));
        let pairs = pair_up(&before.owners, &owners);
        let earlier = before.owners.iter().zip(&pairs).map(|(old, pair)| match pair {
            Some(index) => OwnerChange {
                change: Change::Stayed,
                bytes_per_min_before: Some(old.bytes_per_min),
                ..OwnerChange::new(owners[*index])
            },
            None => OwnerChange {
                change: if could_miss(after, old.bytes_per_min) {
                    Change::Unknown
                } else {
                    Change::Gone
                },
                library: old.library.clone(),
                function: old.function.clone(),
                python: old.python.clone(),
                bytes_per_min_before: Some(old.bytes_per_min),
                bytes_per_min: None,
            },
        });
        let unpaired =
            owners.iter().enumerate().filter(|&(index, _)| !pairs.contains(&Some(index)));
        Self {
            verdict_before: before.verdict.clone(),
            growth_bytes_per_min_before: before.growth_bytes_per_min,
            owners: earlier.chain(unpaired.map(|(_, owner)| OwnerChange::new(owner))).collect(),
        }
    }
}

impl OwnerChange {
    fn new(owner: &Owner) -> Self {
        Self {
            change: Change::New,
            library: owner.library.clone(),
            function: owner.function.clone(),
            python: owner.python.clone(),
            bytes_per_min_before: None,
            bytes_per_min: Some(owner.bytes_per_min),
        }
    }
}

/// Whether a leak of this rate could still be there, although the report has no such owner.
fn could_miss(report: &Report, bytes_per_min: f64) -> bool {
    let accounts = &report.accounts;
    let uncertain = report.owners.iter().filter(|owner| owner.uncertain);
    let unexplained =
        report.unowned_bytes_per_min + uncertain.map(|owner| owner.bytes_per_min).sum::<f64>();
    match accounts.memory_verdict {
        Verdict::Inconclusive => true,
        Verdict::Flat | Verdict::Plateau => bytes_per_min < accounts.trend.detectable_bytes_per_min,
        Verdict::Growing | Verdict::Warming => unexplained > bytes_per_min / 2.0,
    }
}

/// For each earlier owner, the index of the same owner in `after`. The best matches are paired
/// first.
fn pair_up(before: &[SavedOwner], after: &[&Owner]) -> Vec<Option<usize>> {
    let mut candidates = Vec::new();
    for (old_index, old) in before.iter().enumerate() {
        for (new_index, new) in after.iter().enumerate() {
            candidates.extend(distance(old, new).map(|distance| (distance, old_index, new_index)));
        }
    }
    candidates.sort_by(|left, right| left.0.total_cmp(&right.0));
    let mut pairs = vec![None; before.len()];
    for (_, old_index, new_index) in candidates {
        if pairs[old_index].is_none() && !pairs.contains(&Some(new_index)) {
            pairs[old_index] = Some(new_index);
        }
    }
    pairs
}

/// How much two owners differ, or `None` if they are not the same code. A fix moves lines and a new
/// build moves folders, so those only decide between several matches.
fn distance(old: &SavedOwner, new: &Owner) -> Option<f64> {
    let is_same_native =
        library_stem(&old.library) == library_stem(&new.library) && old.function == new.function;
    let frames = || old.python.iter().zip(&new.python).take(FRAMES_COMPARED);
    let is_same_python = frames()
        .all(|(old, new)| old.function == new.function && old.file_name() == new.file_name());
    let is_same = if frames().count() == 0 { is_same_native } else { is_same_python };
    let has_moved = frames().any(|(old, new)| old.line != new.line);
    let rate_change = (old.bytes_per_min.max(1.0) / new.bytes_per_min.max(1.0)).ln().abs();
    is_same.then(|| {
        f64::from(u8::from(!is_same_native)) + 0.5 * f64::from(u8::from(has_moved)) + rate_change
    })
}

#[cfg(test)]
mod tests {
    use super::{Change::*, *};
    use crate::{Accounts, Target, trace::TraceResult};

    fn owner(library: &str, python: Option<(&str, u32)>, bytes_per_min: f64) -> Owner {
        let frame = |(function, line): (&str, u32)| PythonFrame {
            file: format!("/build-{line}/server.py"),
            line,
            function: function.into(),
        };
        let python = python.map(frame).into_iter().collect();
        Owner {
            library: library.into(),
            function: "allocate".into(),
            bytes_per_min,
            python,
            ..Owner::default()
        }
    }

    fn report(verdict: Verdict, growth_bytes_per_min: f64, owners: Vec<Owner>) -> Report {
        let mut accounts = Accounts { memory_verdict: verdict, ..Accounts::default() };
        accounts.trend.growth_bytes_per_min = growth_bytes_per_min;
        accounts.trend.detectable_bytes_per_min = 50.0;
        let result = TraceResult { owners, blind_spots: Vec::new() };
        Report::new(Target::default(), accounts, result, Vec::new())
    }

    fn changes(before: &[Owner], after: &Report) -> Vec<Change> {
        let saved = serde_json::to_string(&report(Verdict::Growing, 1e3, before.into())).unwrap();
        let comparison = Comparison::of(&SavedReport::parse(&saved).unwrap(), after);
        comparison.owners.iter().map(|owner| owner.change).collect()
    }

    #[test]
    fn owners_are_recognized_after_lines_have_moved_and_libraries_were_rebuilt() {
        let before = [
            owner("python3", Some(("cache", 10)), 900.0),
            owner("python3", Some(("cache", 12)), 100.0),
            owner("libucs-1a2b.so.0", None, 300.0),
        ];
        let after = vec![
            owner("libucs-9f8e.so.0", Some(("step", 3)), 300.0),
            owner("python3", Some(("log", 40)), 200.0),
            owner("python3", Some(("cache", 10)), 110.0),
        ];
        assert_eq!(
            changes(&before, &report(Verdict::Growing, 610.0, after)),
            [Gone, Stayed, Stayed, New]
        );
    }

    #[test]
    fn an_owner_has_gone_only_if_the_new_audit_would_have_seen_it() {
        let before = [owner("fast", None, 900.0), owner("slow", None, 20.0)];
        assert_eq!(changes(&before, &report(Verdict::Flat, 0.0, Vec::new())), [Gone, Unknown]);
        assert_eq!(changes(&before, &report(Verdict::Inconclusive, 0.0, Vec::new())), [Unknown; 2]);
        assert_eq!(changes(&before, &report(Verdict::Growing, 900.0, Vec::new())), [Unknown; 2]);
    }

    #[test]
    fn names_from_a_file_cannot_send_escape_sequences() {
        let json = r#"{"version": 1, "verdict": "\u001b", "growth_bytes_per_min": 1,
            "owners": [{"library": "\u001b", "function": "\u001b", "bytes_per_min": 1,
                        "python": [{"file": "\u001b", "line": 1, "function": "\u001b"}]}]}"#;
        let saved = format!("{:?}", SavedReport::parse(json).unwrap());
        assert_eq!(saved.matches('\u{fffd}').count(), 5, "{saved}");
    }
}
