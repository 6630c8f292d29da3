//! Runs the patterns, or a soak, on a fleet.

use std::{
    cell::Cell,
    collections::BTreeSet,
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use kvgate_audit::{Point, Trend};
use kvgate_scheduler::Role;
use tokio::time::{interval, timeout};

use super::{
    fleet::Fleet,
    orders::{Facts, Order, Prepared, Until, Usage},
    report::{Alone, HostReport, Pair, PatternReport, Report},
    schedule::{self, Link},
    verdict::{self, Criteria, Flows, Judge, Problems},
    workload::Workload,
};

/// A slow pair holds up its whole step, so it gets fewer rounds.
const FLOW_TIME_MAX: Duration = Duration::from_secs(5);
/// A pair that is only slow is measured again, since other work on its hosts may have been the cause.
const RETESTS: usize = 2;
/// If a retest is within this share of the earlier rate, the pair is not measured a third time.
const AGREEMENT: f64 = 0.05;
/// Flows that compete for a card share it unevenly, so a soak divides the outlier threshold by
/// this.
const SOAK_TOLERANCE: f64 = 2.5;
const MEMORY_READINGS: u32 = 24;
/// Connections and allocators take this much as they warm up.
const NEGLIGIBLE_BYTES: f64 = (8 << 20) as f64;

/// Which flows run together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Pattern {
    /// Every ordered pair alone. It always runs, since the others are held against it
    Pairs,
    /// Every ordered pair on each rail alone, where hosts have several
    Rails,
    /// All hosts send to one at once
    Incast,
    /// All prefills send to all decodes at once
    PrefillDecode,
}

/// What to run, and what passes.
#[derive(Clone, Debug)]
pub struct Plan {
    /// The patterns. A soak has none.
    pub patterns: Vec<Pattern>,
    /// The timed rounds of each flow. One more goes before them, as a warm-up.
    pub rounds: usize,
    /// What passes.
    pub criteria: Criteria,
}

/// The flows of one pattern.
struct Measured {
    name: String,
    flows: Flows,
    seconds: f64,
}

struct Survey<'a> {
    fleet: &'a Fleet,
    workload: Workload,
    plan: &'a Plan,
    hosts: Vec<HostReport>,
    everyone: Vec<usize>,
    steps_done: Cell<u64>,
    on_step: &'a dyn Fn(u64),
}

/// Measures the fleet. `on_step` is told how many sets of flows have run.
pub async fn survey(
    fleet: &Fleet,
    workload: Workload,
    plan: &Plan,
    on_step: &dyn Fn(u64),
) -> Report {
    let facts = fleet.ask_all::<Facts>(Order::Describe).await;
    let hosts = fleet.hosts.iter().zip(facts).map(|(host, facts)| HostReport {
        host: host.name(),
        facts: facts.unwrap_or_default(),
        ..HostReport::default()
    });
    let everyone = Vec::from_iter(0..fleet.hosts.len());
    let (hosts, steps_done) = (hosts.collect(), Cell::new(0));
    let mut survey = Survey { fleet, workload, plan, hosts, everyone, steps_done, on_step };
    let everyone = survey.everyone.clone();

    let prepared = survey.prepare(&everyone, None).await;
    survey.hosts.iter_mut().zip(prepared).for_each(|(host, prepared)| host.prepared = prepared);
    let (pairs, shared) = match fleet.config.soak {
        Some(time) => (survey.soak(time).await, Vec::new()),
        None => {
            let pairs = survey.matrix("pairs".into(), &everyone).await;
            let shared = survey.shared_patterns(&pairs.flows).await;
            (pairs, shared)
        }
    };
    survey.release(&everyone).await;
    let rails = survey.rails().await;

    let facts = fleet.ask_all::<Facts>(Order::Describe).await;
    for ((report, host), later) in survey.hosts.iter_mut().zip(&fleet.hosts).zip(facts) {
        report.keep_rises(later);
        report.problem = host.problem.get().cloned();
    }
    survey.report(&pairs, &shared, &rails)
}

impl Survey<'_> {
    async fn prepare(&self, hosts: &[usize], rail: Option<usize>) -> Vec<Option<Prepared>> {
        let shares = [Pattern::Incast, Pattern::PrefillDecode].iter().any(|&it| self.wants(it));
        let reads_many = rail.is_none() && (shares || self.fleet.config.soak.is_some());
        let flows = if reads_many { hosts.len().saturating_sub(1) } else { 1 };
        let prepare = |&host: &usize| self.fleet.hosts[host].prepare(self.workload, flows, rail);
        join_all(hosts.iter().map(prepare)).await
    }

    async fn release(&mut self, hosts: &[usize]) {
        // A host reads from each of the others, and lends to it.
        let connected = Vec::from_iter(hosts.iter().map(|&host| (host, 2 * (hosts.len() - 1))));
        for (&host, leaks) in hosts.iter().zip(self.fleet.release(&connected).await) {
            leaks.into_iter().for_each(|leaks| self.hosts[host].add_leaks(leaks));
        }
    }

    fn wants(&self, pattern: Pattern) -> bool {
        self.fleet.config.soak.is_none() && self.plan.patterns.contains(&pattern)
    }

    async fn step(&self, links: &[Link]) -> Flows {
        let until = Until::Rounds { count: self.plan.rounds, time_max: FLOW_TIME_MAX };
        let flows = self.fleet.run(links, until).await;
        self.steps_done.update(|steps| steps + 1);
        (self.on_step)(self.steps_done.get());
        flows
    }

    async fn matrix(&self, name: String, hosts: &[usize]) -> Measured {
        let start = Instant::now();
        let mut flows = Flows::new();
        let mut links = schedule::between(hosts, hosts);
        for _ in 0..=RETESTS {
            let mut confirmed = BTreeSet::new();
            for step in schedule::steps(self.hosts.len(), &links) {
                for (link, flow) in self.step(&step).await {
                    let is_clean = flow.errors.is_empty() && flow.wrong_bytes == 0;
                    let before = flows.get(&link).map_or(0.0, |flow| flow.gb_per_s);
                    if (flow.gb_per_s - before).abs() < AGREEMENT * before {
                        confirmed.insert(link);
                    }
                    if !is_clean || flow.gb_per_s >= before {
                        flows.insert(link, flow);
                    }
                }
            }
            let judge = self.plan.criteria.judge(flows.values());
            let apart_from_rate = Judge { min_gb_per_s: 0.0, ..judge };
            let is_only_slow =
                |flow| judge.problem(flow).is_some() && apart_from_rate.problem(flow).is_none();
            links = flows.iter().filter(|it| is_only_slow(it.1)).map(|it| *it.0).collect();
            links.retain(|link| !confirmed.contains(link));
        }
        Measured { name, flows, seconds: start.elapsed().as_secs_f64() }
    }

    /// Runs incast, and all prefills to all decodes. Pairs that were down even when measured alone
    /// are left out.
    async fn shared_patterns(&self, alone: &Flows) -> Vec<Measured> {
        let works =
            |link: &Link| self.fleet.is_live(*link) && alone.get(link).is_some_and(|it| !it.down);
        let with_role = |role| {
            let has_role = |&host: &usize| self.fleet.hosts[host].member.role == role;
            Vec::from_iter(self.everyone.iter().copied().filter(has_role))
        };
        let (mut prefills, mut decodes) = (with_role(Role::Prefill), with_role(Role::Decode));
        if prefills.is_empty() || decodes.is_empty() {
            prefills.clone_from(&self.everyone);
            decodes = prefills.split_off(prefills.len() / 2);
        }
        let intake = |host| -> f64 {
            let links = schedule::between(&self.everyone, &[host]).into_iter().filter(works);
            links.map(|link| alone[&link].gb_per_s).sum()
        };
        let best = decodes.iter().copied().max_by(|&a, &b| intake(a).total_cmp(&intake(b)));
        let patterns = [
            (Pattern::Incast, "incast", schedule::between(&self.everyone, best.as_slice())),
            (Pattern::PrefillDecode, "prefill-decode", schedule::between(&prefills, &decodes)),
        ];
        let mut measured = Vec::new();
        for (pattern, name, mut links) in patterns {
            links.retain(works);
            if self.wants(pattern) && links.len() > 1 {
                let start = Instant::now();
                let flows = self.step(&links).await;
                let seconds = start.elapsed().as_secs_f64();
                measured.push(Measured { name: name.into(), flows, seconds });
            }
        }
        measured
    }

    async fn rails(&mut self) -> Vec<Measured> {
        let mut measured = Vec::new();
        while self.wants(Pattern::Rails) {
            let rail = measured.len();
            let has_rail = |&host: &usize| {
                self.hosts[host].prepared.as_ref().is_some_and(|it| it.rails.len() > rail.max(1))
            };
            let hosts = Vec::from_iter(self.everyone.iter().copied().filter(has_rail));
            if hosts.len() < 2 {
                break;
            }
            self.prepare(&hosts, Some(rail)).await;
            measured.push(self.matrix(format!("rail {rail}"), &hosts).await);
            self.release(&hosts).await;
        }
        measured
    }

    /// Every pair runs all the time, so that no outage falls between two of its turns.
    async fn soak(&mut self, time: Duration) -> Measured {
        let start = Instant::now();
        let period = (time / MEMORY_READINGS).max(Duration::from_millis(1));
        let watch_memory = async |host: usize| {
            let (mut points, mut ticks) = (Vec::new(), interval(period));
            // The first quarter is left out, since connections and buffers are made in it.
            for reading in 0..MEMORY_READINGS {
                ticks.tick().await;
                let usage = timeout(period, self.fleet.hosts[host].try_ask(Order::Usage)).await;
                if let (Ok(Ok(Usage { held_bytes, .. })), true) =
                    (usage, reading >= MEMORY_READINGS / 4)
                {
                    let seconds = start.elapsed().as_secs_f64();
                    points.push(Point { seconds, bytes: held_bytes as f64 });
                }
                (self.on_step)(start.elapsed().as_secs());
            }
            Trend::of(&points, NEGLIGIBLE_BYTES)
        };
        let links = schedule::between(&self.everyone, &self.everyone);
        let (flows, trends) = tokio::join!(
            self.fleet.run(&links, Until::Elapsed(time)),
            join_all(self.everyone.iter().copied().map(watch_memory)),
        );
        self.hosts.iter_mut().zip(trends).for_each(|(host, trend)| host.memory = Some(trend));
        Measured { name: "soak".into(), flows, seconds: start.elapsed().as_secs_f64() }
    }

    fn report(self, pairs: &Measured, shared: &[Measured], rails: &[Measured]) -> Report {
        let (criteria, soak) = (&self.plan.criteria, self.fleet.config.soak.is_some());
        let mut judge = criteria.judge(pairs.flows.values());
        judge.counts_stalls = soak;
        judge.expects_errors = soak && self.fleet.config.faults.is_some();
        if soak && criteria.min_gb_per_s.is_none() {
            judge.min_gb_per_s /= SOAK_TOLERANCE;
        }
        // A pair that shares a card, or has only one of several, cannot reach the rate of the matrix.
        let sharing = Judge { min_gb_per_s: 0.0, ..judge };
        let of_rails = Criteria { min_gb_per_s: None, ..criteria.clone() };
        let of_rails = of_rails.judge(rails.iter().flat_map(|rail| rail.flows.values()));

        let pattern = |measured: &Measured, judge: Judge, is_at_once: bool| {
            let bytes: f64 = measured.flows.values().map(|flow| flow.bytes as f64).sum();
            let pair = |&link| self.pair(link, &measured.flows, judge, Some(&pairs.flows));
            PatternReport {
                name: measured.name.clone(),
                seconds: measured.seconds,
                total_gb_per_s: is_at_once.then(|| bytes / 1e9 / measured.seconds),
                pairs: measured.flows.keys().map(pair).collect(),
            }
        };
        let patterns = rails.iter().map(|rail| pattern(rail, of_rails, false));
        let patterns = patterns.chain(shared.iter().map(|it| pattern(it, sharing, true))).collect();

        let mut problems = judge.problems(&pairs.flows);
        for Measured { name, flows, .. } in shared {
            for (link, problem) in sharing.problems(flows) {
                let known = problems.entry(link).or_default();
                *known = known.take().or(problem.map(|problem| format!("in {name}, {problem}")));
            }
        }
        let on_rails: Vec<Problems> = rails.iter().map(|it| of_rails.problems(&it.flows)).collect();
        let suspects = verdict::suspects(&self.hosts, problems, on_rails);
        let links = schedule::between(&self.everyone, &self.everyone).into_iter();
        Report {
            version: 1,
            ok: suspects.is_empty(),
            suspects,
            shape: self.workload.shape,
            verify: self.workload.verify(),
            min_gb_per_s: judge.min_gb_per_s,
            seconds: pairs.seconds,
            soak,
            pairs: links.map(|link| self.pair(link, &pairs.flows, judge, None)).collect(),
            patterns,
            hosts: self.hosts,
        }
    }

    fn pair(&self, link: Link, flows: &Flows, judge: Judge, matrix: Option<&Flows>) -> Pair {
        let flow = flows.get(&link);
        let problem = flow.map_or_else(|| Some("not measured".into()), |flow| judge.problem(flow));
        let alone = matrix.and_then(|matrix| matrix.get(&link));
        Pair {
            from: self.hosts[link.from].host.clone(),
            to: self.hosts[link.to].host.clone(),
            ok: problem.is_none(),
            problem,
            flow: flow.cloned().unwrap_or_default(),
            alone: alone.map(|it| Alone { gb_per_s: it.gb_per_s, latency_ms: it.latency_ms }),
        }
    }
}
