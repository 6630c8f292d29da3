//! Events that hit real processes and real links: kills, stops, and links that go down.

use std::process::Command;

use kvtransfer::FaultSite;
use rand::{rngs::Xoshiro256PlusPlus, seq::IteratorRandom};
use rustix::process::{Signal, geteuid};
use tokio::time::sleep;

use super::{
    cluster::Cluster,
    config::ChaosError,
    packets::DroppedPackets,
    plan::{Event, EventKind},
};

impl Cluster<'_> {
    /// Causes the event, waits for its time, and undoes it.
    pub(super) async fn inject_event(
        &mut self,
        event: &Event,
        rng: &mut Xoshiro256PlusPlus,
    ) -> Result<(), ChaosError> {
        let target = self.pick(rng, |site| event.site.is_none_or(|wanted| wanted == site));
        let interface = event.interface.as_deref().unwrap_or_default();
        let mut outage = None;
        let mut dropped_packets = None;
        match event.kind {
            EventKind::Kill => self.end(target, Signal::KILL).await,
            EventKind::Restart => self.end(target, Signal::TERM).await,
            EventKind::Stop => self.processes[target].signal(Signal::STOP),
            EventKind::DropPackets => {
                let begun = self.processes[target].pid().map(DroppedPackets::begin).transpose();
                dropped_packets = begun.map_err(ChaosError::DropPackets)?;
            }
            EventKind::SlowChecks => self.restart_with_slow_checks(target).await?,
            EventKind::Memlock => {
                let limit = event.size.map_or(0, |size| size.0);
                let mut wrapper = vec!["prlimit".to_owned(), format!("--memlock={limit}")];
                if geteuid().is_root() {
                    wrapper.extend(["setpriv", "--bounding-set=-ipc_lock"].map(String::from));
                }
                return self.expect_failed_start(target, &wrapper, "memlock limit").await;
            }
            EventKind::LinkDown => {
                let set = |state| ["ip", "link", "set", "dev", interface, state];
                outage = Some(Outage::begin(&set("down"), &set("up"))?);
            }
            EventKind::PacketLoss => {
                let loss = format!("{}%", event.rate.unwrap_or_default() * 100.0);
                let qdisc =
                    |verb| ["tc", "qdisc", verb, "dev", interface, "root", "netem", "loss", &loss];
                outage = Some(Outage::begin(&qdisc("add"), &qdisc("del"))?);
            }
        }
        self.faults += 1;
        sleep(event.time).await;
        drop((outage, dropped_packets));
        if event.kind == EventKind::SlowChecks {
            self.end(target, Signal::TERM).await;
        }
        self.processes[target].signal(Signal::CONT);
        self.restart_stopped().await
    }

    /// Restarts an engine so that it answers health checks only after their timeout.
    async fn restart_with_slow_checks(&mut self, target: usize) -> Result<(), ChaosError> {
        self.end(target, Signal::TERM).await;
        let delay = self.config.patience.mul_f64(1.4).as_millis();
        self.processes[target].arguments.push(format!("--health-delay={delay}ms").into());
        let restarted = self.restart_stopped().await;
        self.processes[target].arguments.pop();
        restarted
    }

    /// An engine registers only as it starts, so one is started again under the plan in force.
    pub(super) async fn fail_a_registration(
        &mut self,
        wanted: Option<FaultSite>,
        rng: &mut Xoshiro256PlusPlus,
    ) -> Result<(), ChaosError> {
        let is_engine = |site| matches!(site, FaultSite::Prefill | FaultSite::Decode);
        if !wanted.is_none_or(is_engine) {
            return Ok(());
        }
        let target =
            self.pick(rng, |site| is_engine(site) && wanted.is_none_or(|wanted| wanted == site));
        self.expect_failed_start(target, &[], "an injected fault").await
    }

    /// Restarts a process that should now refuse to start, with these `words` in its log. That counts
    /// as one injected fault. The process stays down.
    async fn expect_failed_start(
        &mut self,
        target: usize,
        wrapper: &[String],
        words: &str,
    ) -> Result<(), ChaosError> {
        self.end(target, Signal::KILL).await;
        let process = &mut self.processes[target];
        if process.start(wrapper, &[]).await? {
            process.end(Signal::KILL).await;
        } else if process.last_log_line().contains(words) {
            self.faults += 1;
        } else {
            return Err(ChaosError::Start(process.name.clone(), process.last_log_line()));
        }
        Ok(())
    }

    fn pick(&self, rng: &mut Xoshiro256PlusPlus, fits: impl Fn(FaultSite) -> bool) -> usize {
        let fitting = (0..self.processes.len()).filter(|&index| fits(self.processes[index].site));
        fitting.choose(rng).unwrap_or_default()
    }
}

/// A change to a link, which is undone on drop.
struct Outage(Vec<String>);

impl Outage {
    fn begin(change: &[&str], undo: &[&str]) -> Result<Self, ChaosError> {
        run(change)?;
        Ok(Self(undo.iter().map(ToString::to_string).collect()))
    }
}

impl Drop for Outage {
    fn drop(&mut self) {
        if let Err(error) = run(&self.0.iter().map(String::as_str).collect::<Vec<_>>()) {
            tracing::error!(%error, "a link was left broken");
        }
    }
}

fn run(words: &[&str]) -> Result<(), ChaosError> {
    let cause = match Command::new(words[0]).args(&words[1..]).output() {
        Ok(output) if output.status.success() => return Ok(()),
        Ok(output) => String::from_utf8_lossy(&output.stderr).trim().to_owned(),
        Err(error) => error.to_string(),
    };
    Err(ChaosError::Link(words.join(" "), cause))
}
