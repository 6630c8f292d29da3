//! What a trace is played against in virtual time.

use std::time::Duration;

use kvgate_scheduler::{self as scheduler, Role};

use super::model::Model;

/// In a closed loop, a turn that is refused is sent again after this time.
pub(super) const RETRY_PAUSE: Duration = Duration::from_secs(5);
/// Once a turn has been refused for this long, its session gives up.
pub(super) const GIVE_UP_AFTER: Duration = Duration::from_secs(600);

/// How many workers of each role a cluster has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Shape {
    /// Prefill workers.
    pub prefill: usize,
    /// Decode workers.
    pub decode: usize,
    /// Regular workers.
    pub regular: usize,
}

impl Shape {
    pub(super) fn count(self, role: Role) -> usize {
        match role {
            Role::Prefill => self.prefill,
            Role::Decode => self.decode,
            Role::Regular => self.regular,
        }
    }

    /// All its workers.
    pub fn total(self) -> usize {
        self.prefill + self.decode + self.regular
    }
}

/// Gateways and their workers.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// The settings of each replica's scheduler.
    pub scheduler: scheduler::Config,
    /// Its workers.
    pub shape: Shape,
    /// Gateways that share nothing. Each request goes to one of them at random.
    pub replicas: usize,
    /// How often the replicas scrape the workers' loads, if at all.
    pub engine_load_interval: Option<Duration>,
    /// The workers' sizes and speeds.
    pub model: Model,
    /// What goodput is measured by. The schedulers know only the targets in their own settings.
    pub targets: scheduler::Targets,
    /// How many times faster than in the trace requests arrive.
    pub load: f64,
    /// Whether a session's next turn waits for the last one's answer. `load` then only speeds up
    /// the starts of sessions.
    pub is_closed_loop: bool,
    /// Seeds every random choice.
    pub seed: u64,
}
