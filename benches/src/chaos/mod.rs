//! Drives a simulated cluster through a fault plan, and checks every answer and every ledger.
//!
//! Each fault and each event gets a phase of its own, and a last phase has them all. After each
//! phase the cluster is healed, and must then answer again and hold nothing.

mod cluster;
mod config;
pub mod drill;
mod events;
mod leaks;
mod log;
mod packets;
mod plan;
mod process;
mod report;
mod traffic;

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use futures_util::future::join_all;
use kvtransfer::{FaultKind, FaultPlan, FaultRule, FaultSite};
use rand::{RngExt, SeedableRng, rngs::Xoshiro256PlusPlus, seq::SliceRandom};
use tokio::time::{Instant, sleep};

use self::{
    cluster::Cluster,
    leaks::Holdings,
    log::LogReview,
    plan::{Event, EventKind},
    traffic::{Traffic, Verdict},
};
pub use self::{
    config::{ChaosError, Config},
    plan::{PLANS, Plan},
    report::{COLUMNS, Phase, Report, Tally},
};

const PROMPTS_MAX: u64 = 256;
/// Enough successes in a row to have gone through every worker.
const RECOVERY_STREAK: u32 = 8;
const RECOVERY_TIMEOUT: Duration = Duration::from_secs(60);
/// More than a transport takes to give up a silent peer.
const SETTLE_TIMEOUT: Duration = Duration::from_secs(14);
/// How long a request may go without an answer after the gateway has given its worker up.
const WAIT_MAX: Duration = Duration::from_secs(2);
const POLL_INTERVAL: Duration = Duration::from_millis(50);

/// What one phase injects.
struct Script {
    name: String,
    rules: Vec<FaultRule>,
    events: Vec<Event>,
}

impl Script {
    fn leaves_a_healthy_pair(&self) -> bool {
        let hits_one_worker =
            |event: &Event| event.site.is_some_and(|site| site != FaultSite::Gateway);
        self.rules.is_empty() && matches!(&self.events[..], [event] if hits_one_worker(event))
    }
}

impl Plan {
    fn scripts(&self) -> Vec<Script> {
        let script = |kind: &str, site: Option<FaultSite>, rules, events| {
            let name = site.map_or(kind.to_owned(), |site| format!("{kind} at {}", site.name()));
            Script { name, rules, events }
        };
        let of_rule = |it: &FaultRule| script(it.kind.name(), it.site, vec![it.clone()], vec![]);
        let of_event = |it: &Event| script(it.kind.into(), it.site, vec![], vec![it.clone()]);
        let mut rules = self.faults.rules.clone();
        let mut events = self.events.clone();
        let mut scripts: Vec<_> =
            rules.iter().map(of_rule).chain(events.iter().map(of_event)).collect();
        // These leave an engine down for the rest of their phase.
        rules.retain(|rule| rule.kind != FaultKind::FailedRegistration);
        events.retain(|event| event.kind != EventKind::Memlock);
        if scripts.len() != 1 {
            let name = if scripts.is_empty() { "none" } else { "all together" };
            scripts.push(script(name, None, rules, events));
        }
        scripts
    }

    /// How many phases a campaign has.
    pub fn phases(&self) -> usize {
        self.scripts().len()
    }
}

/// Runs the campaign, and calls `on_phase` after each phase. Call it on the main thread, which its
/// child processes are tied to.
pub async fn run(config: &Config, on_phase: impl Fn(&Phase)) -> Result<Report, ChaosError> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(config.seed.into());
    let mut cluster = Cluster::new(config)?;
    cluster.heal().await?;
    let prompts = (config.requests / 8).clamp(4, PROMPTS_MAX) as usize;
    let engine = cluster.processes[0].client.origin();
    let traffic_rng = Xoshiro256PlusPlus::from_rng(&mut rng);
    let traffic = Traffic::learn(engine, &cluster.gateway, prompts, traffic_rng, config).await?;
    let mut campaign = Campaign { cluster, traffic, rng, held: Holdings::new() };

    let scripts = config.plan.scripts();
    let mut phases = Vec::new();
    let mut total = Tally::default();
    let mut recovered = campaign.recover(&mut total).await?;
    for script in &scripts {
        if !recovered {
            break;
        }
        let mut tally =
            campaign.inject(script, config.requests.div_ceil(scripts.len() as u64)).await?;
        let healed = Instant::now();
        recovered = campaign.recover(&mut tally).await?;
        let recovery_ms = recovered.then(|| healed.elapsed().as_millis() as u64);
        let leaks = campaign.new_leaks().await?;
        tally.leaked = leaks.values().sum();
        let review = LogReview::of(&campaign.cluster.take_gateway_log()?);
        tally.logged = review.requests;
        tally.unexplained = review.unexplained;
        tally.resumed = review.resumed;
        total += tally;
        let has_healthy_pair = script.leaves_a_healthy_pair();
        let wait = review.longest_wait.filter(|_| has_healthy_pair);
        phases.push(Phase {
            fault: script.name.clone(),
            tally,
            leaks,
            recovery_ms,
            longest_wait_ms: wait.map(|wait| wait.as_millis() as u64),
            waited_too_long: wait > Some(WAIT_MAX.max(config.patience * 6)),
            lost_streams: config.resumes && has_healthy_pair && tally.broken_streams > 0,
        });
        phases.last().into_iter().for_each(&on_phase);
    }
    let mut cluster = campaign.cluster;
    cluster.note_crashes();
    cluster.stop().await;
    let Config { seed, transport, .. } = *config;
    let crashes = cluster.crashes;
    let mut report = Report {
        version: 1,
        seed,
        transport,
        total,
        recovered,
        crashes,
        versions: Default::default(),
        skipped: Vec::new(),
        phases,
        logs: None,
    };
    report.logs =
        (!report.failures().is_empty()).then(|| cluster.folder.keep().display().to_string());
    Ok(report)
}

struct Campaign<'a> {
    cluster: Cluster<'a>,
    traffic: Traffic,
    rng: Xoshiro256PlusPlus,
    /// What earlier phases have leaked.
    held: Holdings,
}

impl Campaign<'_> {
    /// Puts load on the cluster under a script, and then heals it.
    async fn inject(&mut self, script: &Script, requests: u64) -> Result<Tally, ChaosError> {
        let Self { cluster, traffic, rng, .. } = self;
        // Seed 0 is reserved for the empty plan of a healed cluster.
        let seed = rng.random_range(1..=u32::MAX);
        cluster.set_plan(&FaultPlan::new(seed, script.rules.clone())).await?;
        let mut events: Vec<_> = script
            .events
            .iter()
            .flat_map(|event| std::iter::repeat_n(event, event.times as usize))
            .collect();
        events.shuffle(rng);

        let tally = RefCell::new(Tally::default());
        let sent = Cell::new(0);
        let has_events = Cell::new(true);
        let user = async || {
            while sent.get() < requests || has_events.get() {
                sent.set(sent.get() + 1);
                let verdict = traffic.request(true).await;
                tally.borrow_mut().count(verdict);
                if matches!(verdict, Verdict::Failed | Verdict::Broken) {
                    // Back off, or a short outage would use up the phase's requests.
                    sleep(POLL_INTERVAL).await;
                }
            }
        };
        let users = join_all((0..cluster.config.users).map(|_| user()));
        let happen = async {
            for rule in
                script.rules.iter().filter(|rule| rule.kind == FaultKind::FailedRegistration)
            {
                cluster.fail_a_registration(rule.site, rng).await?;
            }
            for event in events {
                // Wait until the gateway uses the previous event's worker again, or there may be no
                // healthy pair to resume a stream on.
                if cluster.config.resumes && script.leaves_a_healthy_pair() {
                    let deadline = Instant::now() + RECOVERY_TIMEOUT;
                    while !cluster.all_workers_are_in_use().await? && Instant::now() < deadline {
                        sleep(POLL_INTERVAL).await;
                    }
                }
                sleep(cluster.config.patience.mul_f64(rng.random_range(0.1..1.0))).await;
                cluster.inject_event(event, rng).await?;
            }
            has_events.set(false);
            Ok::<_, ChaosError>(())
        };
        tokio::try_join!(async { Ok(users.await) }, happen)?;
        cluster.heal().await?;
        Ok(Tally { faults_injected: cluster.take_faults().await, ..tally.into_inner() })
    }

    /// Whether every worker comes back into use, with requests answered from transferred blocks.
    async fn recover(&self, tally: &mut Tally) -> Result<bool, ChaosError> {
        let deadline = Instant::now() + RECOVERY_TIMEOUT;
        let mut streak = 0;
        while Instant::now() < deadline {
            let verdict = self.traffic.request(false).await;
            tally.count(verdict);
            streak = if verdict == Verdict::Transferred { streak + 1 } else { 0 };
            if streak >= RECOVERY_STREAK && self.cluster.all_workers_are_in_use().await? {
                return Ok(true);
            }
            if !(1..RECOVERY_STREAK).contains(&streak) {
                sleep(POLL_INTERVAL).await;
            }
        }
        Ok(false)
    }

    /// What is still held, with no traffic, once every lease and slot has had time to run out.
    async fn new_leaks(&mut self) -> Result<Holdings, ChaosError> {
        let deadline = Instant::now() + SETTLE_TIMEOUT.max(self.cluster.config.patience * 12);
        loop {
            let held = self.cluster.holdings().await?;
            let new = leaks::beyond(&held, &self.held);
            if new.is_empty() || Instant::now() > deadline {
                self.held = held;
                return Ok(new);
            }
            sleep(POLL_INTERVAL).await;
        }
    }
}
