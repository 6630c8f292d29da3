//! The plan, as users write it.

use std::{path::Path, str::FromStr, time::Duration};

use bytesize::ByteSize;
use kvgate_stored::{TomlError, decode, parse_toml, read_at_most};
use serde::{Deserialize, Serialize, Serializer, de::IgnoredAny};

const VERSION: u32 = 1;
const FILE_BYTES_MAX: u64 = 1 << 20;
const RULES_MAX: usize = 256;
const TIME_MAX: Duration = Duration::from_secs(3600);

/// Why a plan cannot be used.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum PlanError {
    /// The file cannot be read.
    #[error("cannot read the fault plan: {0}")]
    Read(std::io::Error),
    /// The plan is not TOML, or has an unknown key or kind. The text names the line.
    #[error("{0}")]
    Syntax(String),
    /// The plan has another version of the format.
    #[error("the fault plan has version {0}, and this build reads version {VERSION}")]
    Version(u32),
    /// The `[[fault]]` with this number, counted from 1, is invalid.
    #[error("fault {0} of the plan: {1}")]
    Rule(usize, &'static str),
    /// A tap cannot inject the `[[fault]]` with this number and kind.
    #[error("fault {} of the plan: the tap cannot inject {} here", .0, .1.name())]
    Kind(usize, FaultKind),
}

/// Which faults to inject, where, and how often. It is parsed from TOML, and prints as TOML.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FaultPlan {
    version: u32,
    /// With the same seed, the same operations fail: the 7th read, the 19th...
    #[serde(default)]
    pub seed: u32,
    /// The rules. If two rules hit the same operation, only the earlier one applies.
    #[serde(default, rename = "fault")]
    pub rules: Vec<FaultRule>,
    /// Process-level events. Only `kvgate chaos`, which reads the same file, uses them.
    #[serde(default, skip_serializing)]
    event: Vec<IgnoredAny>,
}

/// One `[[fault]]`. With neither `rate` nor `every`, it hits each operation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct FaultRule {
    /// What goes wrong.
    pub kind: FaultKind,
    /// In which processes; by default, in all.
    #[serde(rename = "where")]
    pub site: Option<FaultSite>,
    pub(super) rate: Option<f64>,
    pub(super) every: Option<u64>,
    pub(super) limit: Option<u64>,
    #[serde(default, with = "humantime_serde")]
    pub(super) time: Option<Duration>,
    #[serde(serialize_with = "as_exact_bytes")]
    pub(super) size: Option<ByteSize>,
}

/// `ByteSize` prints itself rounded to one decimal, which would change the plan.
fn as_exact_bytes<S: Serializer>(size: &Option<ByteSize>, to: S) -> Result<S::Ok, S::Error> {
    size.map(|size| size.0).serialize(to)
}

/// What can go wrong in a transport.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum FaultKind {
    /// A call, a reply or a read starts `time` late.
    Delay,
    /// A call or a reply is lost.
    DropMessage,
    /// A call arrives again, `time` later.
    RepeatMessage,
    /// At a call, the connection breaks, and the peer cannot be reached for `time`.
    LostPeer,
    /// A read makes no progress until it is cancelled.
    Stall,
    /// A read leaves out its end, and reports success.
    ShortRead,
    /// A read lands with one bit flipped, and reports success.
    FlipBit,
    /// A read stalls, and `time` after its cancel still writes to all its blocks.
    LateWrite,
    /// A read is sent with a key that the peer does not know.
    StaleKey,
    /// The connection fails under a read; on verbs, the queue pair goes to its error state.
    QueuePairError,
    /// At a read, a region of `size` is registered and forgotten.
    LeakRegion,
    /// A pool cannot be registered.
    FailedRegistration,
    /// At a transfer, a tapped worker hangs for `time`. On our own transports it is a `Delay`.
    Freeze,
}

/// The kinds of process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, strum::IntoStaticStr)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
#[non_exhaustive]
pub enum FaultSite {
    /// An engine that lends.
    Prefill,
    /// An engine that fetches.
    Decode,
    /// A decode engine's shim.
    Shim,
    /// The gateway.
    Gateway,
}

impl FaultSite {
    /// The name in plans.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl FaultKind {
    /// The name in plans and metrics.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

impl FaultRule {
    fn validation_error(&self) -> Option<&'static str> {
        use FaultKind::{Delay, Freeze, LateWrite, LeakRegion, LostPeer, RepeatMessage};
        let takes_time = matches!(self.kind, Delay | RepeatMessage | LostPeer | LateWrite | Freeze);
        let problems = [
            (self.rate.is_some() && self.every.is_some(), "give `rate` or `every`, not both"),
            (self.rate.is_some_and(|rate| !(0.0..=1.0).contains(&rate)), "`rate` is from 0 to 1"),
            (self.every == Some(0), "`every` is at least 1"),
            (self.time.is_some_and(|time| time > TIME_MAX), "`time` is at most an hour"),
            (self.time.is_some() && !takes_time, "this kind takes no `time`"),
            (self.size.is_some() && self.kind != LeakRegion, "only leak_region takes a `size`"),
            (
                self.size.is_some_and(|size| !(1..=1 << 30).contains(&size.0)),
                "`size` is 1 B to 1 GiB",
            ),
        ];
        problems.into_iter().find_map(|(applies, problem)| applies.then_some(problem))
    }
}

impl FaultPlan {
    /// A plan with these rules. A plan with no rules turns injection off.
    pub fn new(seed: u32, rules: Vec<FaultRule>) -> Self {
        Self { version: VERSION, seed, rules, event: Vec::new() }
    }

    /// The text of a plan's file, of at most 1 MiB.
    pub fn read_file(path: &Path) -> Result<String, PlanError> {
        let refused = |why| PlanError::Read(std::io::Error::other(why));
        let bytes = read_at_most(path, FILE_BYTES_MAX).map_err(PlanError::Read)?;
        let bytes = bytes.ok_or_else(|| refused("it is larger than 1 MiB"))?;
        decode(&bytes).ok_or_else(|| refused("it is not text: save it as UTF-8"))
    }
}

impl FromStr for FaultPlan {
    type Err = PlanError;

    fn from_str(text: &str) -> Result<Self, PlanError> {
        #[derive(Deserialize)]
        struct Versioned {
            version: u32,
        }
        let syntax = |error: TomlError| PlanError::Syntax(error.to_string());
        // Check the version first, or a later format would be reported for its unknown keys.
        match parse_toml(text).map_err(syntax)? {
            Versioned { version: VERSION } => {}
            Versioned { version } => return Err(PlanError::Version(version)),
        }
        let plan: Self = parse_toml(text).map_err(syntax)?;
        for (number, rule) in (1..).zip(&plan.rules) {
            let too_many = (number > RULES_MAX).then_some("a plan has at most 256 faults");
            if let Some(problem) = too_many.or_else(|| rule.validation_error()) {
                return Err(PlanError::Rule(number, problem));
            }
        }
        Ok(plan)
    }
}

impl std::fmt::Display for FaultPlan {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(&toml::to_string(self).map_err(|_| std::fmt::Error)?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PLAN: &str = "version = 1\nseed = 7\n[[fault]]\nkind = 'delay'\nwhere = 'decode'\n\
        rate = 1\ntime = '20ms'\n[[fault]]\nkind = 'leak_region'\nsize = '64KiB'\nevery = 3\n";

    #[test]
    fn a_plan_opens_however_it_was_saved_and_prints_as_it_reads() {
        let plan: FaultPlan = PLAN.parse().unwrap();
        assert_eq!((plan.seed, plan.rules[0].time), (7, Some(Duration::from_millis(20))));
        assert_eq!((plan.rules[0].rate, plan.rules[1].size), (Some(1.0), Some(ByteSize(65536))));
        let windows = format!("\u{feff}{}", PLAN.replace('\n', "\r\n"));
        let typed =
            PLAN.replace("'leak_region'", "'Leak-Region'").replace("every = 3", "Every = 3.0");
        for text in [windows, typed, plan.to_string()] {
            assert_eq!(text.parse::<FaultPlan>().unwrap(), plan);
        }
    }

    #[test]
    fn a_printed_plan_keeps_its_sizes_to_the_byte() {
        let plan: FaultPlan = PLAN.replace("64KiB", "1MB").parse().unwrap();
        let printed: FaultPlan = plan.to_string().parse().unwrap();
        assert_eq!(printed.rules[1].size, Some(ByteSize(1_000_000)));
    }

    #[test]
    fn a_mistake_is_named() {
        let cases = [
            ("version = 1", "version = 2\nnews = 1", "has version 2"),
            ("version = 1", "", "`version` is missing"),
            ("seed = 7", "seed = -7", "line 2: expected a whole number from 0 to"),
            ("'delay'", "'dely'", "line 4"),
            ("where", "were", "unknown key `were`; the nearest is `where`"),
            ("'decode'", "'decoder'", "expected one of `prefill`"),
            ("rate = 1", "rate = nan", "fault 1 of the plan: `rate` is from 0 to 1"),
            ("every = 3", "every = 0", "fault 2 of the plan: `every`"),
            ("'delay'", "'flip_bit'", "takes no `time`"),
        ];
        for (right, wrong, complaint) in cases {
            let error = PLAN.replace(right, wrong).parse::<FaultPlan>().unwrap_err().to_string();
            assert!(error.contains(complaint), "{error}");
        }
    }
}
