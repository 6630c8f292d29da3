//! Acts on the engine's accounts: warns of growth, and leads a drain.

use std::time::{Duration, Instant};

use kvgate_audit::{
    Accounts, Audit, AuditError, Mode,
    render::{headline, rate},
};
use kvgate_protocol::shim::Phase;
use metrics::counter;
use tokio::time::{sleep, timeout};

use crate::{
    CONNECT_TIMEOUT, OTHER_REQUESTS_MAX, Shim,
    course::{Course, Facts, is_threatened},
    reports,
};

const LOOK_INTERVAL: Duration = Duration::from_millis(500);
/// While the engine is out of service, and every moment counts.
const HURRIED_INTERVAL: Duration = Duration::from_millis(50);

impl Shim {
    /// Waits until the engine is ready, lets it serve, and returns when it has been drained.
    pub async fn guard(&self) {
        self.until_engine_is_ready().await;
        // Loading a model looks just like a leak.
        let _ = self.audit().forget_trend().await;
        self.desk.advance(Phase::Drained, Phase::Serving);

        let mut course = Course::new(Instant::now(), self.config.drain.timeout);
        let (mut phases, mut before) =
            (self.desk.phase.subscribe(), (Phase::Serving, self.accounts()));
        let mut saved_as = None;
        while before.0 != Phase::Drained {
            let interval =
                if before.0 == Phase::Draining { HURRIED_INTERVAL } else { LOOK_INTERVAL };
            let _ = timeout(interval, phases.changed()).await;
            let (phase, accounts) = (*phases.borrow_and_update(), self.accounts());
            self.tell_of_growth(&before.1, &accounts).await;
            if phase != before.0 {
                tell_of_phase(phase, &accounts);
                // At the wish too, in case the engine is killed before it gets its turn.
                if matches!(phase, Phase::WantsDrain | Phase::Drained) {
                    self.save_report(saved_as.get_or_insert_with(reports::new_name)).await;
                }
            }
            let facts = Facts {
                is_threatened: is_threatened(&accounts, self.config.drain.before),
                has_gateway: self.watchers.has_gateway(),
                is_idle: self.desk.is_idle()
                    && self.others.available_permits() == OTHER_REQUESTS_MAX,
            };
            self.desk.advance(phase, course.next(phase, Instant::now(), facts));
            before = (phase, accounts);
        }
        counter!("kvgate_shim_drains_total").increment(1);
    }

    /// Audits the engine's new process from now on.
    pub async fn on_restarted(&self, pid: u32) -> Result<(), AuditError> {
        tracing::info!(pid, "restarted the engine");
        counter!("kvgate_shim_restarts_total").increment(1);
        let audit = Audit::start(pid, Mode::Standing, self.config.drain.memory_limit).await?;
        *self.audit.lock() = audit;
        Ok(())
    }

    /// For an engine that somebody else has to restart.
    pub async fn until_engine_has_ended(&self) {
        tracing::warn!(
            "the shim did not start the engine, so it fails /health until that has ended"
        );
        self.engine_has_ended().await;
    }

    /// Returns once the audited process is gone.
    pub async fn engine_has_ended(&self) {
        let _ = self.audit().accounts().wait_for(|accounts| accounts.has_ended).await;
    }

    async fn until_engine_is_ready(&self) {
        while !matches!(
            timeout(CONNECT_TIMEOUT, self.engine.get("/health")).await,
            Ok(Ok(reply)) if reply.status().is_success()
        ) {
            sleep(if self.desk.is_closed() { HURRIED_INTERVAL } else { LOOK_INTERVAL }).await;
        }
    }

    async fn tell_of_growth(&self, before: &Accounts, now: &Accounts) {
        if now.is_tracing && !before.is_tracing {
            tracing::warn!("the engine's memory is {}", headline(now));
        } else if before.is_tracing
            && !now.is_tracing
            && let Ok(report) = self.audit().report().await
            && let Some(owner) = report.owners.first()
        {
            let (rate, advice) = (rate(owner.bytes_per_min), report.advice.join(" "));
            tracing::warn!("{} in {} adds {rate}. {advice}", owner.function, owner.library);
        }
    }

    async fn save_report(&self, name: &str) {
        let saved = async {
            let report = self.audit().report().await.map_err(std::io::Error::other)?;
            let (folder, name) = (self.config.drain.report_dir.clone(), name.to_owned());
            tokio::task::spawn_blocking(move || reports::save(&folder, &name, &report)).await?
        };
        match saved.await {
            Ok(path) => tracing::info!("saved the report as {}", path.display()),
            Err(error) => tracing::error!(%error, "cannot save the report (see --report-dir)"),
        }
    }
}

fn tell_of_phase(phase: Phase, accounts: &Accounts) {
    match phase {
        Phase::WantsDrain => tracing::warn!("asking to drain. Memory is {}", headline(accounts)),
        Phase::Draining => tracing::warn!("draining: open requests may finish"),
        Phase::Drained => tracing::info!("drained"),
        _ => tracing::info!("no drain is needed after all"),
    }
}
