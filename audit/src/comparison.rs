//! How a report differs from an earlier one.

use serde::Serialize;

use crate::PythonFrame;

/// How a report differs from an earlier one.
#[derive(Clone, Debug, Serialize)]
pub struct Comparison {
    /// The earlier report's verdict.
    pub verdict_before: String,
    /// The earlier report's growth.
    pub growth_bytes_per_min_before: f64,
    /// The earlier report's owners, and then the new ones.
    pub owners: Vec<OwnerChange>,
}

/// One owner, before and after.
#[derive(Clone, Debug, Serialize)]
pub struct OwnerChange {
    /// What has become of it.
    pub change: Change,
    /// Its library.
    pub library: String,
    /// Its function.
    pub function: String,
    /// Its Python stack, from the later report that has it.
    pub python: Vec<PythonFrame>,
    /// Its rate in the earlier report.
    pub bytes_per_min_before: Option<f64>,
    /// Its rate now.
    pub bytes_per_min: Option<f64>,
}

/// What has become of an owner.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, strum::Display)]
#[serde(rename_all = "snake_case")]
#[strum(serialize_all = "snake_case")]
pub enum Change {
    /// Only the earlier report has it.
    Gone,
    /// Both reports have it.
    Stayed,
    /// Only the new report has it.
    New,
    /// Only the earlier report has it, but the new audit could have missed it.
    Unknown,
}
