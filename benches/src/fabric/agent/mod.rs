//! The agent on each host. It obeys one driver at a time, and holds nothing between runs.

mod contents;
mod host;
mod native;
mod python;
mod station;

use std::{sync::Arc, time::Duration};

use http::{Method, Request, StatusCode};
use hyper::body::Incoming;
use kvgate_http::{
    CLIENT_TIMEOUT, Client, Listener, Origin, error_response, json_response, receive,
};
use kvgate_protocol::ApiError;
use kvtransfer::{FaultPlan, FaultSite, Faults, TransportError};
use parking_lot::Mutex;
use serde_json::{Value, json, to_value};
use tokio::{
    sync::{Notify, RwLock},
    task::block_in_place,
    time::{sleep, timeout},
};
use tokio_util::{sync::CancellationToken, task::AbortOnDropHandle};

pub use self::station::AgentConfig;
use self::station::Station;
use super::{
    flow::Flow,
    orders::{BenchError, Envelope, MESSAGE_BYTES_MAX, Order, PATH, Setup, Until},
};

const HOLD_TIME: Duration = Duration::from_secs(1);
const RUN_TIMEOUT_MAX: Duration = Duration::from_secs(600);
const FLOWS_MAX: usize = 4096;
const NO_RUN: BenchError = BenchError::Refused("the agent has restarted, or has ended this run");
const NOT_PREPARED: BenchError = BenchError::Refused("the agent has no transport running");

/// Carries out orders. It needs a Tokio runtime with several threads.
pub struct Agent {
    config: AgentConfig,
    run: Mutex<Option<Arc<Run>>>,
    run_ended: Notify,
}

struct Run {
    id: u64,
    /// Stops every order of the run.
    ended: CancellationToken,
    heartbeat: Notify,
    /// The driver's fault plan, and the station's faults, which follow it.
    plan: Mutex<Option<FaultPlan>>,
    faults: Mutex<Option<Faults>>,
    station: RwLock<Option<Arc<Station>>>,
}

impl Agent {
    /// An agent with no run.
    pub fn new(config: AgentConfig) -> Arc<Self> {
        Arc::new(Self { config, run: Mutex::default(), run_ended: Notify::new() })
    }

    /// Takes orders from whomever `listener` admits, until `stop`.
    pub async fn serve(self: Arc<Self>, listener: Listener, stop: CancellationToken) {
        let agent = Arc::clone(&self);
        let serving = listener.serve(stop.clone(), move |request| {
            let agent = Arc::clone(&agent);
            async move {
                let answer = agent.answer(request).await;
                answer.map_or_else(error_response, |json| json_response(StatusCode::OK, &json))
            }
        });
        let ending = async {
            stop.cancelled().await;
            self.run.lock().iter().for_each(|run| run.ended.cancel());
        };
        tokio::join!(serving, ending);
    }

    /// Returns once a run has ended.
    pub async fn until_a_run_ends(&self) {
        self.run_ended.notified().await;
    }

    async fn answer(self: Arc<Self>, request: Request<Incoming>) -> Result<Value, ApiError> {
        match (request.method(), request.uri().path()) {
            (&Method::GET, "/health") => return Ok(json!({"status": "ok"})),
            (&Method::POST, PATH) => {}
            _ => return Err(ApiError::no_route()),
        }
        let body = receive(request.into_body(), MESSAGE_BYTES_MAX, CLIENT_TIMEOUT).await?;
        let envelope = kvgate_stored::parse_json(&body).map_err(ApiError::invalid)?;
        self.obey(envelope).await.map_err(|error| ApiError::invalid(error.to_string()))
    }

    pub(super) async fn obey(self: &Arc<Self>, envelope: Envelope) -> Result<Value, BenchError> {
        let Envelope { run: id, order } = envelope;
        if let Order::Open { timeout, .. } = order {
            self.open(id, timeout.min(RUN_TIMEOUT_MAX))?;
        }
        let run = self.run.lock().clone().filter(|run| run.id == id).ok_or(NO_RUN)?;
        run.ended.run_until_cancelled(self.carry_out(&run, order)).await.ok_or(NO_RUN)?
    }

    fn open(self: &Arc<Self>, id: u64, run_timeout: Duration) -> Result<(), BenchError> {
        let mut current = self.run.lock();
        if current.as_ref().is_some_and(|run| !run.ended.is_cancelled()) {
            return Err(BenchError::Refused(
                "the agent is busy with another run, or is named twice",
            ));
        }
        let (ended, heartbeat, plan, faults, station) = Default::default();
        let run = Arc::new(Run { id, ended, heartbeat, plan, faults, station });
        *current = Some(Arc::clone(&run));
        let agent = Arc::clone(self);
        tokio::spawn(async move {
            let beating =
                async { while timeout(run_timeout, run.heartbeat.notified()).await.is_ok() {} };
            run.ended.run_until_cancelled(beating).await;
            run.ended.cancel();
            agent.run.lock().take_if(|current| Arc::ptr_eq(current, &run));
            agent.run_ended.notify_one();
        });
        Ok(())
    }

    async fn carry_out(&self, run: &Run, order: Order) -> Result<Value, BenchError> {
        let station = async || run.station.read().await.clone().ok_or(NOT_PREPARED);
        Ok(match order {
            Order::Open { faults, .. } => to_value(run.follow(faults)?)?,
            Order::Hold { faults } => {
                run.heartbeat.notify_one();
                run.follow(faults)?;
                let if_the_driver_leaves = run.ended.drop_guard_ref();
                sleep(HOLD_TIME).await;
                if_the_driver_leaves.disarm();
                Value::Null
            }
            Order::Describe => to_value(block_in_place(host::facts))?,
            Order::Prepare(setup) => {
                let mut station = run.station.write().await;
                // Drop the previous pool first, or both pools would be in memory at once.
                *station = None;
                let faults = run.new_faults(&setup);
                let (started, prepared) = Station::start(&self.config, &setup, faults).await?;
                *station = Some(Arc::new(started));
                to_value(prepared)?
            }
            Order::Lend { transfers } => to_value(station().await?.lend(&transfers).await?)?,
            Order::Read { lenders, until, counts_cpu } => {
                to_value(self.read(run.id, station().await?, &lenders, until, counts_cpu).await?)?
            }
            Order::Usage => to_value(station().await?.usage().await?)?,
            Order::Settle { connections } => to_value(station().await?.settle(connections).await)?,
            Order::Release => {
                let mut station = run.station.write().await.take().ok_or(NOT_PREPARED)?;
                // A late order from a peer may still be using it.
                loop {
                    match Arc::try_unwrap(station) {
                        Ok(unused) => break to_value(unused.stop().await)?,
                        Err(in_use) => station = in_use,
                    }
                    sleep(Duration::from_millis(10)).await;
                }
            }
            Order::Close => to_value(run.ended.cancel())?,
        })
    }

    async fn read(
        &self,
        run: u64,
        station: Arc<Station>,
        lenders: &[String],
        until: Until,
        counts_cpu: bool,
    ) -> Result<Vec<Flow>, BenchError> {
        let AgentConfig { link, tls, .. } = &self.config;
        if lenders.len() > FLOWS_MAX {
            return Err(BenchError::Refused("an agent reads from 4096 others at most"));
        }
        let mut tasks = Vec::new();
        for url in lenders {
            let origin: Origin = url.parse().or(Err(TransportError::BadAddress))?;
            if !link.insecure && link.credentials.is_none() {
                let host = block_in_place(|| kvgate_stored::values::host(origin.host()));
                if let Some(host) = host.ok().filter(|host| !host.is_loopback()) {
                    return Err(TransportError::OffLoopback((host, origin.port()).into()).into());
                }
            }
            let lender = Client::with_tls(origin, link.call_timeout, tls.clone());
            let station = Arc::clone(&station);
            let flow =
                tokio::spawn(async move { station.flow(run, &lender, until, counts_cpu).await });
            tasks.push(AbortOnDropHandle::new(flow));
        }
        Ok(futures_util::future::try_join_all(tasks).await.map_err(std::io::Error::from)?)
    }
}

impl Run {
    /// Puts the driver's fault plan in force, if it has changed.
    fn follow(&self, text: Option<String>) -> Result<(), BenchError> {
        let Some(text) = text else { return Ok(()) };
        let plan: FaultPlan = text.parse()?;
        if self.plan.lock().replace(plan.clone()).as_ref() != Some(&plan) {
            self.faults.lock().iter().for_each(|faults| faults.set(&plan));
        }
        Ok(())
    }

    /// The plan's faults for prefill apply to an agent that lends, and those for decode to an agent
    /// that reads.
    fn new_faults(&self, setup: &Setup) -> Option<Faults> {
        let plan = self.plan.lock();
        let plan = plan.as_ref()?;
        let sites = [(setup.lends, FaultSite::Prefill), (setup.flows > 0, FaultSite::Decode)];
        let sites = sites.into_iter().filter_map(|(applies, site)| applies.then_some(site));
        let faults = Faults::new(&Vec::from_iter(sites));
        faults.set(plan);
        *self.faults.lock() = Some(faults.clone());
        Some(faults)
    }
}
