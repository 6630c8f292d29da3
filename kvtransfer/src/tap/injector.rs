//! Decides which of a tapped library's operations go wrong. The adapter makes them go wrong.

use std::time::{Duration, Instant};

use parking_lot::Mutex;
use ring::hmac;
use serde::{Deserialize, Serialize};

use crate::{
    FaultKind, FaultPlan, FaultRule, FaultSite, Faults, PlanError, TransportKind,
    faults::{Fault, Operation},
};

/// A plan that arrives at the control address expires after this time at most, unless it is
/// renewed.
const SENT_TIME_MAX: Duration = Duration::from_secs(60);

/// What a tap can inject.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Abilities {
    /// The library.
    pub transport: TransportKind,
    /// The roles of its engine.
    pub sites: Vec<FaultSite>,
    /// What can go wrong in that library, at either end.
    pub kinds: Vec<FaultKind>,
    /// Whether this end posts the transfers. The other end has only notifications and registrations.
    pub moves_blocks: bool,
}

impl Abilities {
    /// Whether this process would inject the rule's faults.
    pub fn injects(&self, rule: &FaultRule) -> bool {
        use FaultKind::{DropMessage, FailedRegistration, RepeatMessage};
        let is_at_both_ends = matches!(rule.kind, DropMessage | RepeatMessage | FailedRegistration);
        rule.site.is_none_or(|site| self.sites.contains(&site))
            && self.kinds.contains(&rule.kind)
            && (self.moves_blocks || is_at_both_ends)
    }

    /// Refuses a plan with a rule that this tap cannot inject. A rule without `where` may be meant
    /// for the other end, so only its kind is checked.
    fn check(&self, plan: &FaultPlan) -> Result<(), PlanError> {
        let is_refused = |rule: &FaultRule| match rule.site {
            Some(site) => self.sites.contains(&site) && !self.injects(rule),
            None => !self.kinds.contains(&rule.kind),
        };
        let refused = (1..).zip(&plan.rules).find(|(_, rule)| is_refused(rule));
        refused.map_or(Ok(()), |(number, rule)| Err(PlanError::Kind(number, rule.kind)))
    }
}

/// A plan that is sent to a tap's control address.
#[derive(Serialize, Deserialize)]
pub(super) struct Order {
    pub(super) plan: String,
    pub(super) lasts: Duration,
    /// From the tap's last status. It changes with each order, so that none can be replayed.
    pub(super) challenge: u64,
}

pub(super) fn signing_key(key: &str) -> hmac::Key {
    hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes())
}

/// Draws faults from a file's plan. A plan sent to the control address overrides that until it
/// expires.
pub struct Injector {
    pub(super) abilities: Abilities,
    key: Option<hmac::Key>,
    faults: Faults,
    state: Mutex<State>,
}

struct State {
    of_file: FaultPlan,
    /// The plan from the control address, and when it expires.
    sent: Option<(FaultPlan, Instant)>,
    changes: u64,
    injected: u64,
    challenge: u64,
}

impl Injector {
    /// Without a `key`, the injector accepts no plan from the control address.
    pub fn new(abilities: Abilities, key: Option<&str>) -> Self {
        let of_file = FaultPlan::new(0, Vec::new());
        let state =
            State { of_file, sent: None, changes: 0, injected: 0, challenge: rand::random() };
        let faults = Faults::new(&abilities.sites);
        Self { abilities, key: key.map(signing_key), faults, state: state.into() }
    }

    /// Replaces the file's plan. If the new plan is refused, the previous one stays.
    pub fn set_file_plan(&self, plan: FaultPlan) -> Result<(), PlanError> {
        self.abilities.check(&plan)?;
        let mut state = self.current();
        if state.of_file != plan {
            state.of_file = plan;
            if state.sent.is_none() {
                self.apply(&mut state);
            }
        }
        Ok(())
    }

    /// The fault for this operation, if it gets one.
    pub fn draw(&self, operation: Operation) -> Option<Fault> {
        let mut state = self.current();
        self.faults.draw(operation).inspect(|_| state.injected += 1)
    }

    /// How often the plan has changed. A stall lasts until this rises.
    pub fn changes(&self) -> u64 {
        self.current().changes
    }

    /// The faults injected so far, and the challenge for the next order. `None` without a key.
    pub(super) fn progress(&self) -> Option<(u64, u64)> {
        let state = self.current();
        self.key.as_ref().map(|_| (state.injected, state.challenge))
    }

    /// Checks a signed [`Order`], and applies its plan. The error is sent back to the caller.
    pub(super) fn obey(&self, order: &[u8], signature: &[u8]) -> Result<(), String> {
        let is_signed =
            self.key.as_ref().is_some_and(|key| hmac::verify(key, order, signature).is_ok());
        let order = postcard::from_bytes::<Order>(order).ok().filter(|_| is_signed);
        let Order { plan, lasts, challenge } = order.ok_or("the fault key is wrong")?;
        let mut state = self.current();
        if challenge != state.challenge {
            return Err("another drill is sending plans too".into());
        }
        state.challenge = rand::random();
        let plan = plan.parse().and_then(|plan| self.abilities.check(&plan).map(|()| plan));
        let plan: FaultPlan = plan.map_err(|error| error.to_string())?;
        // Sending the same plan again renews it, and keeps its counters.
        let is_new = state.sent.as_ref().is_none_or(|(last, _)| *last != plan);
        state.sent = Some((plan, Instant::now() + lasts.min(SENT_TIME_MAX)));
        if is_new {
            self.apply(&mut state);
        }
        Ok(())
    }

    /// Locks the state, and first drops a sent plan that has expired.
    fn current(&self) -> parking_lot::MutexGuard<'_, State> {
        let mut state = self.state.lock();
        if state.sent.take_if(|(_, end)| Instant::now() >= *end).is_some() {
            self.apply(&mut state);
        }
        state
    }

    fn apply(&self, state: &mut State) {
        state.changes += 1;
        self.faults.set(state.sent.as_ref().map_or(&state.of_file, |(plan, _)| plan));
    }
}
