//! What a campaign saw.

use std::collections::{BTreeMap, BTreeSet};

use kvgate_audit::render::{self, Content, Section};
use kvtransfer::TransportKind;
use serde::Serialize;

use super::traffic::Verdict;

/// The outcome of a campaign.
#[derive(Debug, Serialize)]
pub struct Report {
    /// The version of this format.
    pub version: u32,
    /// The seed that reproduces the run's prompts, events and failed operations.
    pub seed: u32,
    /// The transport.
    pub transport: TransportKind,
    /// The sums over all phases.
    #[serde(flatten)]
    pub total: Tally,
    /// Whether requests succeeded again after each phase. If not, the campaign ended there.
    pub recovered: bool,
    /// Processes that ended though no event ended them.
    pub crashes: Vec<String>,
    /// The versions of the engines and their libraries, as their taps give them.
    pub versions: BTreeMap<String, BTreeSet<String>>,
    /// The kinds of the plan that these engines' taps cannot inject.
    pub skipped: Vec<&'static str>,
    /// Each fault alone, and then all together.
    pub phases: Vec<Phase>,
    /// Where the processes' logs were kept, if the campaign failed.
    pub logs: Option<String>,
}

/// One fault, or all of them, with the healing after it.
#[derive(Debug, Serialize)]
pub struct Phase {
    /// The kind of fault, and where.
    pub fault: String,
    /// What came of it.
    #[serde(flatten)]
    pub tally: Tally,
    /// What was still held after the healing.
    pub leaks: BTreeMap<String, u64>,
    /// The time from the healing until every worker was answering again. `None` if that never came.
    pub recovery_ms: Option<u64>,
    /// While a healthy pair was left: the longest that a request went without an answer after the
    /// gateway had given its worker up.
    pub longest_wait_ms: Option<u64>,
    /// Whether that fails the campaign.
    pub waited_too_long: bool,
    /// Whether streams broke that a healthy pair should have resumed. That fails the campaign too.
    pub lost_streams: bool,
}

/// Counts. Each request is one of answered, failed, abandoned, wrong, hung or unjudged.
#[derive(Clone, Copy, Debug, Default, Serialize, derive_more::AddAssign)]
pub struct Tally {
    /// The faults that the processes report to have injected, plus the events.
    pub faults_injected: u64,
    /// Sent in all.
    pub requests: u64,
    /// With the right text.
    pub answered: u64,
    /// Of those, the ones whose transfer failed, and whose prompt decode computed.
    pub recomputed: u64,
    /// With an error, or a broken connection.
    pub failed: u64,
    /// Of those, the streams that had begun.
    pub broken_streams: u64,
    /// The streams that went on at another worker.
    pub resumed: u64,
    /// Left by their client, on purpose.
    pub abandoned: u64,
    /// With any wrong text, or cut short with no error.
    pub wrong_answers: u64,
    /// With neither an answer nor an error, within the time limit.
    pub hung: u64,
    /// With a missed answer that proves nothing, since the model misses that prompt without faults
    /// too.
    pub unjudged: u64,
    /// Leases, blocks, regions, endpoints, slots and counts that were never given back.
    pub leaked: u64,
    /// The requests in the gateway's log.
    pub logged: u64,
    /// Of those, the ones whose phases do not add up, or that leave a failed attempt unnamed.
    pub unexplained: u64,
}

impl Tally {
    pub(super) fn count(&mut self, verdict: Verdict) {
        self.requests += 1;
        self.recomputed += u64::from(verdict == Verdict::Recomputed);
        self.broken_streams += u64::from(verdict == Verdict::Broken);
        *match verdict {
            Verdict::Transferred | Verdict::Recomputed => &mut self.answered,
            Verdict::Failed | Verdict::Broken => &mut self.failed,
            Verdict::Abandoned => &mut self.abandoned,
            Verdict::Wrong => &mut self.wrong_answers,
            Verdict::Hung => &mut self.hung,
            Verdict::Unjudged => &mut self.unjudged,
        } += 1;
    }
}

impl Report {
    /// Why the campaign failed. It passed if there is nothing.
    pub fn failures(&self) -> Vec<String> {
        let Tally { wrong_answers, hung, leaked, unexplained, .. } = self.total;
        let mut failures = self.crashes.clone();
        let mut note =
            |count, what| failures.extend((count > 0).then(|| format!("{count} {what}")));
        note(wrong_answers, "wrong answers");
        note(hung, "hung requests");
        note(leaked, "leaks");
        note(unexplained, "log lines that do not explain their request");
        let under = |what| move |phase: &Phase| format!("under {}, {what}", phase.fault);
        let slow = self.phases.iter().filter(|phase| phase.waited_too_long);
        failures.extend(slow.map(under("a request waited for a lost worker")));
        let lossy = self.phases.iter().filter(|phase| phase.lost_streams);
        failures.extend(lossy.map(under("a stream was not resumed")));
        failures.extend((!self.recovered).then(|| "requests did not succeed after healing".into()));
        failures
    }

    /// The report as one self-contained page.
    pub fn html(&self) -> String {
        let failures = self.failures();
        let (class, headline) = match &failures[..] {
            [] => (
                "passed",
                format!(
                    "passed: {} faults on {}, and no wrong answer",
                    self.total.faults_injected, self.transport
                ),
            ),
            _ => ("failed", format!("failed: {}", failures.join("; "))),
        };
        let phases = self.phases.iter().map(Phase::row).chain([self.total.row("total", None)]);
        let leaks = self.phases.iter().flat_map(|phase| {
            phase.leaks.iter().map(|(what, count)| format!("After {}: {count} {what}", phase.fault))
        });
        let versions = self.versions.iter().map(|(name, versions)| {
            vec![name.clone(), Vec::from_iter(versions.iter().cloned()).join(", ")]
        });
        let skipped =
            self.skipped.iter().map(|kind| format!("These engines' taps cannot inject {kind}."));
        let notes = skipped.chain([format!("To repeat this plan, add --seed {}.", self.seed)]);
        let sections = [
            ("What clients saw", Content::Table(COLUMNS.into(), phases.collect())),
            ("Never given back", Content::Notes(leaks.collect())),
            ("Versions", Content::Table(vec!["name", "version"], versions.collect())),
            ("Notes", Content::Notes(notes.collect())),
        ];
        render::document(
            class,
            &headline,
            "",
            &sections.map(|(title, content)| Section { title, content }),
        )
    }
}

/// The names of the cells of [`Tally::row`].
pub const COLUMNS: [&str; 10] =
    ["", "faults", "right", "recomputed", "failed", "left", "WRONG", "hung", "leaked", "recovery"];

impl Tally {
    /// A row of the report's table.
    pub fn row(&self, name: &str, recovery_ms: Option<u64>) -> Vec<String> {
        let Self { faults_injected, answered, recomputed, failed, abandoned, hung, leaked, .. } =
            *self;
        let counts = [
            faults_injected,
            answered,
            recomputed,
            failed,
            abandoned,
            self.wrong_answers,
            hung,
            leaked,
        ];
        let recovery =
            recovery_ms.map_or("-".into(), |millis| format!("{:.1} s", millis as f64 / 1e3));
        [name.to_owned()]
            .into_iter()
            .chain(counts.map(|count| count.to_string()))
            .chain([recovery])
            .collect()
    }
}

impl Phase {
    /// Its row of the report's table.
    pub fn row(&self) -> Vec<String> {
        self.tally.row(&self.fault, self.recovery_ms)
    }
}
