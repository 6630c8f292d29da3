//! The report of an audit. Its JSON is a saved format.

use std::fmt;

use serde::{Deserialize, Serialize, Serializer};

use crate::{Accounts, Comparison, PssByKind, Trend, Verdict, advice::advise, trace::TraceResult};

pub(crate) const VERSION: u32 = 1;

/// The accounts, with the owners of growth and what to do about them.
#[derive(Clone, Debug, Serialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// The latest accounts.
    #[serde(flatten)]
    pub accounts: Accounts,
    /// The code that touched memory which stayed, largest first.
    pub owners: Vec<Owner>,
    /// The growth that the owners do not explain.
    pub unowned_bytes_per_min: f64,
    /// Remedies for the known causes that the audit found.
    pub advice: Vec<String>,
    /// What the audit could not see, and what it would need to see it.
    pub blind_spots: Vec<String>,
    /// Memory over time.
    pub timeline: Vec<TimelineEntry>,
    /// How the owners differ from those of an earlier report, if one was given.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub comparison: Option<Comparison>,
}

impl Report {
    pub(crate) fn new(
        accounts: Accounts,
        result: TraceResult,
        timeline: Vec<TimelineEntry>,
    ) -> Self {
        let mut report = Self {
            version: VERSION,
            accounts,
            owners: result.owners,
            unowned_bytes_per_min: 0.0,
            advice: Vec::new(),
            blind_spots: result.blind_spots,
            timeline,
            comparison: None,
        };
        report.explain_growth();
        report
    }

    /// Replaces the trend of memory, and updates all that depends on it. A soak test uses this,
    /// because it knows when the target was under load.
    #[must_use]
    pub fn with_trend(mut self, trend: Trend) -> Self {
        if let Some(limit) = self.accounts.memory_limit.as_mut().filter(|_| !trend.is_growing()) {
            limit.growth_bytes_per_min = None;
            limit.seconds_left = None;
        }
        self.accounts.trend = trend;
        self.accounts.memory_verdict = trend.verdict;
        self.accounts.combine_verdicts();
        self.explain_growth();
        self
    }

    fn explain_growth(&mut self) {
        let trend = self.accounts.memory_trend();
        if trend.verdict == Verdict::Flat {
            self.owners.clear();
        }
        let unowned = UnownedGrowth::of(trend, &self.owners);
        self.accounts.unaccounted_bytes = unowned.bytes;
        self.unowned_bytes_per_min = unowned.bytes_per_min;
        self.advice = advise(&self.accounts, &self.owners, &self.timeline);
    }
}

/// The growth that has no owner.
pub(crate) struct UnownedGrowth {
    bytes_per_min: f64,
    /// The total over the trend's window.
    pub(crate) bytes: u64,
}

impl UnownedGrowth {
    pub(crate) fn of(trend: Trend, owners: &[Owner]) -> Self {
        let is_rising = matches!(trend.verdict, Verdict::Growing | Verdict::Warming);
        let growth = if is_rising { trend.growth_bytes_per_min } else { 0.0 };
        let bytes_per_min =
            (growth - owners.iter().map(|owner| owner.bytes_per_min).sum::<f64>()).max(0.0);
        Self { bytes_per_min, bytes: (bytes_per_min * trend.window_seconds / 60.0) as u64 }
    }
}

/// Code that makes the tree grow.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Owner {
    /// The file of the innermost frame that is not an allocator's or the C library's.
    pub library: String,
    /// That frame's function.
    pub function: String,
    /// The process in which it grows most.
    pub pid: u32,
    /// How fast it adds memory that stays resident.
    pub bytes_per_min: f64,
    /// How many samples that estimate rests on.
    pub samples: u64,
    /// The stack that added most memory, with the innermost frame first.
    pub stack: Vec<Frame>,
    /// Its Python stack, with the innermost frame first. It is empty if there is none, or none was
    /// read.
    pub python: Vec<PythonFrame>,
    /// Whether this code may only have touched the memory, and freed it for other code to keep.
    pub uncertain: bool,
    /// The code that touched the memory first, if that was other code which this one overwrote.
    pub first_touched_by: Option<String>,
}

impl Owner {
    /// Where it is, in a few words: its innermost Python frames, or else its native function.
    pub fn location(&self) -> String {
        location(&self.python, &self.function, &self.library)
    }
}

pub(crate) fn location(python: &[PythonFrame], function: &str, library: &str) -> String {
    let short =
        |frame: &PythonFrame| format!("{} ({}:{})", frame.function, frame.file_name(), frame.line);
    match python {
        [] => format!("{function} in {library}"),
        // The innermost frame is often a library's helper, such as `numpy.ones`, so its caller is
        // named too.
        [innermost, caller, ..] if innermost.file != caller.file => {
            format!("{} from {}", short(innermost), short(caller))
        }
        [innermost, ..] => short(innermost),
    }
}

/// One frame of a Python stack.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct PythonFrame {
    /// The source file's path, as the target sees it.
    pub file: String,
    /// The line that was running.
    pub line: u32,
    /// The function. From Python 3.11 on, that includes its class.
    pub function: String,
}

impl PythonFrame {
    pub(crate) fn file_name(&self) -> &str {
        self.file.rsplit('/').next().unwrap_or_default()
    }
}

impl fmt::Display for PythonFrame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({}:{})", self.function, self.file, self.line)
    }
}

/// One frame of a stack. It is written as `function (library)`.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Frame {
    /// Its name, or where it starts in the library if that is stripped.
    pub function: String,
    /// The library's file name.
    pub library: String,
}

impl fmt::Display for Frame {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} ({})", self.function, self.library)
    }
}

impl Serialize for Frame {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

/// PSS at one time.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct TimelineEntry {
    /// The time since the audit began.
    pub seconds: f64,
    /// PSS by kind.
    #[serde(flatten)]
    pub kinds: PssByKind,
}
