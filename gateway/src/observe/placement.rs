//! Why a request went to its workers.

use std::sync::LazyLock;

use kvgate_protocol::Route;
use kvgate_scheduler::{PickReason, Role, SkipReason};
use metrics::{Counter, counter};

use crate::dispatch::{AssignedPrefill, DecodeSlot};

/// The reasons for the last attempt.
#[derive(Clone, Default)]
pub(crate) struct Reasons {
    pub(crate) prefill: Option<PickReason>,
    /// Why a decode worker computed the prompt.
    pub(crate) skipped: Option<SkipReason>,
    pub(crate) decode: Option<PickReason>,
}

impl Reasons {
    /// Notes an attempt's reasons, and counts them.
    pub(crate) fn on_assigned(
        &mut self,
        route: Route,
        slot: &DecodeSlot,
        prefill: &AssignedPrefill,
    ) {
        self.decode = slot.reason().inspect(|&reason| count(slot.worker().role(), reason));
        self.skipped = None;
        match prefill {
            AssignedPrefill::On(load) => {
                self.prefill = load.reason().inspect(|&reason| count(Role::Prefill, reason))
            }
            AssignedPrefill::Done => {}
            AssignedPrefill::Skipped(reason) => {
                self.prefill = None;
                if *reason != SkipReason::Regular && route.generates() {
                    self.skipped = Some(*reason);
                    counter!("kvgate_prefills_skipped_total", "why" => reason.name()).increment(1);
                }
            }
        }
    }
}

fn count(role: Role, reason: PickReason) {
    // Looking a counter up costs more than counting.
    static COUNTERS: LazyLock<[[Counter; PickReason::ALL.len()]; Role::ALL.len()]> =
        LazyLock::new(|| Role::ALL.map(|role| PickReason::ALL.map(|why| counter_of(role, why))));
    COUNTERS[role as usize][reason as usize].increment(1);
}

fn counter_of(role: Role, reason: PickReason) -> Counter {
    counter!("kvgate_placements_total", "role" => role.name(), "why" => reason.name())
}
