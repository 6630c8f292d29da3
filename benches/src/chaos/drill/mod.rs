//! A campaign on stock engines that are already running. Their taps inject the faults.

mod judge;
mod simulated;
mod taps;

use std::{
    cell::{Cell, RefCell},
    collections::BTreeMap,
    fs::File,
    io::Read,
    time::Duration,
};

use futures_util::{StreamExt, future::join_all, stream};
use kvtransfer::{FaultKind, FaultSite};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus};
use tokio::time::{Instant, sleep};

pub use self::simulated::Simulated;
use self::{
    judge::{Judge, Question},
    taps::{RENEWAL_INTERVAL, Taps},
};
use super::{
    ChaosError, POLL_INTERVAL, Phase, Plan, Report, Script, Tally,
    leaks::{Holdings, beyond},
    log::LogReview,
    traffic::Verdict,
};
use crate::endpoint::Endpoint;

/// The size of the prompts that make prefill reuse its freed blocks.
const FILL_TOKENS: usize = 1024;
/// Before any fault, this many requests must show that the model recalls its passwords.
const TRIAL_REQUESTS: u64 = 8;

/// A prefill or a decode worker.
pub struct Worker {
    /// Its role.
    pub site: FaultSite,
    /// Its HTTP port.
    pub endpoint: Endpoint,
}

/// What is known of the cluster besides the taps.
#[derive(Default)]
pub struct Outlook {
    /// Whether the router avoids some worker or pair.
    pub avoids_workers: bool,
    /// What the router and any simulated engines hold, by kind.
    pub holdings: BTreeMap<String, u64>,
}

/// A drill.
pub struct Drill<'a> {
    /// The faults.
    pub plan: Plan,
    /// Whether to leave out the faults that the taps cannot inject. Otherwise they are an error.
    pub may_skip: bool,
    /// Overrides the plan's seed.
    pub seed: u32,
    /// The number of requests in each phase, unless it runs out of time.
    pub requests: u64,
    /// How many are open at once.
    pub users: usize,
    /// The engines' `KVTRANSFER_FAULT_KEY`.
    pub key: &'a str,
    /// Where requests go. One that reaches its time limit has hung.
    pub router: Endpoint,
    /// The model to ask.
    pub model: Option<String>,
    /// All the workers behind the router.
    pub workers: Vec<Worker>,
    /// Whether prefill serves a request that has no decode leg.
    pub prefill_serves_alone: bool,
    /// Called whenever the drill waits for the cluster.
    pub outlook: &'a dyn Fn() -> Outlook,
    /// The JSON log of the router, if that is the drill's own gateway.
    pub log: Option<File>,
    /// The engines' lease time. A phase injects faults for this long, or longer if no fault has hit
    /// yet. The drill's other waits are multiples of it.
    pub lease: Duration,
}

impl Drill<'_> {
    /// Runs the drill, and calls `on_phase` after each phase.
    pub async fn run(mut self, on_phase: impl Fn(&Phase)) -> Result<Report, ChaosError> {
        let mut log = self.log.take();
        let mut review = || {
            let mut bytes = Vec::new();
            log.as_mut().map(|log| log.read_to_end(&mut bytes)).transpose()?;
            Ok::<_, ChaosError>(LogReview::of(&String::from_utf8_lossy(&bytes)))
        };
        let taps = Taps::find(&self.workers, self.key).await?;
        let (plan, skipped) = self.possible_plan(&taps)?;
        let mut rng = Xoshiro256PlusPlus::seed_from_u64(self.seed.into());
        let model = self.router.model(self.model.as_deref()).await?;
        let judge = Judge::new(&self.router, model, Xoshiro256PlusPlus::from_rng(&mut rng));
        let run = Run { drill: &self, taps: &taps, judge };

        let mut total = run.trial().await?;
        let (mut injected, mut held) = run.idle_holdings().await?;
        review()?;
        let (mut phases, mut recovered) = (Vec::new(), true);
        for script in plan.scripts() {
            let mut answers = run.inject(&script, rng.random()).await?;
            let healed = answers.healed;
            recovered = run.recover(&mut answers).await;
            let recovery_ms = recovered.then(|| healed.elapsed().as_millis() as u64);
            let mut tally = run.judge_all(answers, recovered).await;
            let (injected_now, held_now) = run.settle(&held).await?;
            let leaks = beyond(&held_now, &held);
            tally.faults_injected = injected_now.saturating_sub(injected);
            tally.leaked = leaks.values().sum();
            (injected, held) = (injected_now, held_now);
            let LogReview { requests, unexplained, resumed, recomputed, .. } = review()?;
            tally = Tally { logged: requests, unexplained, resumed, recomputed, ..tally };
            total += tally;
            let (longest_wait_ms, waited_too_long, lost_streams) = (None, false, false);
            let fault = script.name;
            phases.push(Phase {
                fault,
                tally,
                leaks,
                recovery_ms,
                longest_wait_ms,
                waited_too_long,
                lost_streams,
            });
            phases.last().into_iter().for_each(&on_phase);
            if !recovered {
                break;
            }
        }
        let (seed, transport, versions) = (self.seed, taps.transport(), taps.versions.clone());
        Ok(Report {
            version: 1,
            seed,
            transport,
            total,
            recovered,
            crashes: Vec::new(),
            versions,
            skipped,
            phases,
            logs: None,
        })
    }

    /// The plan without what cannot be injected, and the names of that.
    fn possible_plan(&self, taps: &Taps) -> Result<(Plan, Vec<&'static str>), ChaosError> {
        let mut plan = self.plan.clone();
        if let Some(event) = plan.events.first() {
            return Err(ChaosError::CannotInject(event.kind.into()));
        }
        // An engine registers its memory when it starts.
        let impossible = plan.faults.rules.extract_if(.., |rule| {
            rule.kind == FaultKind::FailedRegistration || !taps.can_inject(rule)
        });
        let skipped = Vec::from_iter(impossible.map(|rule| rule.kind.name()));
        match skipped.first() {
            Some(kind) if !self.may_skip => Err(ChaosError::CannotInject(kind)),
            _ => Ok((plan, skipped)),
        }
    }
}

/// One phase's requests so far.
struct Answers {
    /// The requests sent under faults. Their prompts are sent again after the healing.
    under_faults: Vec<(Question, Verdict)>,
    others: Vec<(Question, Verdict)>,
    healed: Instant,
}

struct Run<'a> {
    drill: &'a Drill<'a>,
    taps: &'a Taps<'a>,
    judge: Judge<'a>,
}

impl Run<'_> {
    async fn ask_all(&self, questions: impl Iterator<Item = Question>) -> Vec<(Question, Verdict)> {
        let ask = async |question| {
            let verdict = self.judge.ask(&question, false).await;
            (question, verdict)
        };
        stream::iter(questions).map(ask).buffer_unordered(self.drill.users).collect().await
    }

    /// Checks that the model recalls its passwords without faults. This also connects the engines
    /// to each other.
    async fn trial(&self) -> Result<Tally, ChaosError> {
        let mut tally = Tally::default();
        for (_, verdict) in self.ask_all((0..TRIAL_REQUESTS).map(|_| self.judge.question())).await {
            tally.count(if verdict == Verdict::Wrong { Verdict::Unjudged } else { verdict });
        }
        match tally.answered * 4 >= TRIAL_REQUESTS * 3 {
            true => Ok(tally),
            false => Err(ChaosError::NoRecall(tally.answered, TRIAL_REQUESTS)),
        }
    }

    /// Puts load on the cluster under a script, and heals it. Every request has ended on return.
    async fn inject(&self, script: &Script, seed: u32) -> Result<Answers, ChaosError> {
        let Self { drill, taps, judge } = self;
        let (injected_before, _) = taps.read().await?;
        taps.send(seed, &script.rules).await?;
        let (start, has_injected) = (Instant::now(), Cell::new(script.rules.is_empty()));
        // A slow cluster makes few transfers, and a phase without a fault would prove nothing.
        let wants_more = |requests: u64| match has_injected.get() {
            true => requests < drill.requests && start.elapsed() < drill.lease,
            false => start.elapsed() < drill.lease * 4,
        };
        let (sent, answers) = (Cell::new(0), RefCell::new(Vec::new()));
        let user = async || {
            while wants_more(sent.get()) {
                sent.set(sent.get() + 1);
                let question = judge.question();
                let verdict = judge.ask(&question, true).await;
                answers.borrow_mut().push((question, verdict));
                if matches!(verdict, Verdict::Failed | Verdict::Broken) {
                    // Back off, or a short outage would use up the phase's requests.
                    sleep(drill.lease / 30).await;
                }
            }
        };
        let renew_and_heal = async {
            let mut renewed = Instant::now();
            while wants_more(answers.borrow().len() as u64) {
                sleep(POLL_INTERVAL).await;
                if !has_injected.get() {
                    has_injected.set(taps.read().await?.0 > injected_before);
                }
                if renewed.elapsed() >= RENEWAL_INTERVAL {
                    taps.send(seed, &script.rules).await?;
                    renewed = Instant::now();
                }
            }
            taps.send(0, &[]).await.map(|()| Instant::now())
        };
        let load = async {
            tokio::try_join!(
                async { Ok(join_all((0..drill.users).map(|_| user())).await) },
                renew_and_heal
            )
        };
        // A late read does harm only once prefill has given the blocks to another request.
        let fill = async {
            while drill.prefill_serves_alone
                && script.rules.iter().any(|rule| rule.kind == FaultKind::Freeze)
            {
                self.fill_prefills(FILL_TOKENS).await;
                sleep(POLL_INTERVAL).await;
            }
            std::future::pending().await
        };
        let (_, healed) = tokio::select! {
            done = load => done,
            never = fill => never,
        }?;
        Ok(Answers { under_faults: answers.take(), others: Vec::new(), healed })
    }

    async fn fill_prefills(&self, tokens: usize) {
        let prefills = self.drill.workers.iter().filter(|worker| worker.site == FaultSite::Prefill);
        join_all(prefills.map(|worker| self.judge.fill(&worker.endpoint, tokens))).await;
    }

    /// Whether every worker comes back into use, with a run of answers long enough to reach each.
    async fn recover(&self, answers: &mut Answers) -> bool {
        let deadline = Instant::now() + self.drill.lease * 10;
        let mut streak = 0;
        while Instant::now() < deadline {
            let question = self.judge.question();
            let verdict = self.judge.ask(&question, false).await;
            answers.others.push((question, verdict));
            let is_answered = matches!(verdict, Verdict::Transferred | Verdict::Wrong);
            streak = if is_answered { streak + 1 } else { 0 };
            if streak >= self.drill.workers.len() && !(self.drill.outlook)().avoids_workers {
                return true;
            }
            if streak == 0 || streak >= self.drill.workers.len() {
                sleep(self.drill.lease / 30).await;
            }
        }
        false
    }

    /// Asks the phase's prompts again, to find a poisoned cache, and then looks into each miss.
    async fn judge_all(&self, mut answers: Answers, has_recovered: bool) -> Tally {
        if has_recovered {
            let again = answers.under_faults.iter().map(|(question, _)| question.clone());
            answers.others.extend(self.ask_all(again).await);
        }
        let confirm = async |(question, verdict): (Question, Verdict)| match verdict {
            Verdict::Wrong if has_recovered => self.judge.confirm_miss(&question).await,
            verdict => verdict,
        };
        let all = stream::iter(answers.under_faults.into_iter().chain(answers.others));
        let verdicts: Vec<_> = all.map(confirm).buffer_unordered(self.drill.users).collect().await;
        let mut tally = Tally::default();
        verdicts.into_iter().for_each(|verdict| tally.count(verdict));
        tally
    }

    async fn holdings(&self) -> Result<(u64, Holdings), ChaosError> {
        let (injected, mut holdings) = self.taps.read().await?;
        holdings.extend((self.drill.outlook)().holdings);
        Ok((injected, holdings))
    }

    /// What the cluster starts with: its regions, and nothing that a request holds.
    async fn idle_holdings(&self) -> Result<(u64, Holdings), ChaosError> {
        let (_, mut lasting) = self.holdings().await?;
        lasting.retain(|what, _| what.starts_with("regions"));
        self.settle(&lasting).await
    }

    /// Waits until no more is held than `earlier`, or every lease has had time to run out.
    async fn settle(&self, earlier: &Holdings) -> Result<(u64, Holdings), ChaosError> {
        let deadline = Instant::now() + self.drill.lease * 3;
        loop {
            let (injected, held) = self.holdings().await?;
            if beyond(&held, earlier).is_empty() || Instant::now() > deadline {
                return Ok((injected, held));
            }
            // vLLM frees a lease that has run out only at its next step.
            if self.drill.prefill_serves_alone {
                self.fill_prefills(0).await;
            }
            sleep(self.drill.lease / 30).await;
        }
    }
}
