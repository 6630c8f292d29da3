//! How to serve a request, given the kinds of worker that its model has.

use kvgate_protocol::{ApiError, ClientRequest};
use kvgate_scheduler::WorkerKinds;

use crate::engines::{self, Dialect, Plan};

/// The request may go to any of its model's pools, so it is handed off only if all their dialects
/// can. `usual` stands in while the model has no workers.
pub(super) fn plan(
    request: &ClientRequest,
    kinds: WorkerKinds,
    usual: &dyn Dialect,
) -> Result<Plan, ApiError> {
    if kinds.dialects == 0 {
        return if kinds.regular { Ok(Plan::DecodeAlone) } else { usual.plan(request) };
    }
    let dialects =
        engines::ALL.iter().enumerate().filter(|(bit, _)| kinds.dialects >> bit & 1 == 1);
    let mut plans = dialects.map(|(_, dialect)| dialect.plan(request));
    match plans.find(|plan| !matches!(plan, Ok(Plan::HandOff))) {
        None => Ok(Plan::HandOff),
        Some(_) if kinds.regular || kinds.decode => Ok(Plan::DecodeAlone),
        Some(plan) => plan,
    }
}
