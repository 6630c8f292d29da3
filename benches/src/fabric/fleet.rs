//! The driver's connections to its agents. An agent that fails or hangs is left out, and the rest
//! go on.

use std::{
    collections::BTreeMap,
    path::PathBuf,
    sync::{Arc, OnceLock},
    time::{Duration, Instant},
};

use futures_util::future::join_all;
use kvgate_http::{Client, ClientError, ClientTls, Origin};
use kvgate_scheduler::Role;
use kvtransfer::FaultPlan;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use tokio::{
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;

use super::{
    agent::Agent,
    client::ask,
    flow::Flow,
    orders::{BenchError, Envelope, Leaks, Order, Prepared, Setup, Until},
    schedule::Link,
    workload::Workload,
};

/// A soak's outages may cut the driver off too, and TCP takes up to twice their length to resume.
const SOAK_PATIENCE: Duration = Duration::from_secs(60);
const RETRY_PAUSE: Duration = Duration::from_millis(200);

/// An agent to drive.
#[derive(Clone)]
pub struct Member {
    /// Where it listens.
    pub url: Origin,
    /// The role of its host's engines.
    pub role: Role,
    /// Set if it runs in this process. It then needs no listener, and can only read.
    pub local: Option<Arc<Agent>>,
}

/// How a fleet is driven.
#[derive(Clone)]
pub struct FleetConfig {
    /// How agents are called.
    pub tls: Option<ClientTls>,
    /// The wait for a connection. An agent that is silent for twice as long is left out.
    pub timeout: Duration,
    /// How long the flows run, if they are a soak.
    pub soak: Option<Duration>,
    /// A plan of faults for every agent. Changes to the file reach them too.
    pub faults: Option<PathBuf>,
}

/// The agents of a run. Dropping it ends the run.
pub struct Fleet {
    pub(super) hosts: Vec<Arc<Host>>,
    pub(super) config: FleetConfig,
    _heartbeats: JoinSet<()>,
}

pub(super) struct Host {
    pub(super) member: Member,
    client: Client,
    run: u64,
    /// Why it is left out, once it is.
    pub(super) problem: OnceLock<String>,
    lost: CancellationToken,
}

impl Fleet {
    /// Begins a run on each agent.
    pub async fn open(members: Vec<Member>, config: FleetConfig) -> Self {
        let run = rand::random();
        let host = |member: Member| {
            let client = Client::with_tls(member.url.clone(), config.timeout, config.tls.clone());
            let (problem, lost) = Default::default();
            Arc::new(Host { member, client, run, problem, lost })
        };
        let hosts: Vec<_> = members.into_iter().map(host).collect();
        let heartbeats = Mutex::new(JoinSet::new());
        let open = async |host: &Arc<Host>| {
            let order = Order::Open { timeout: 2 * config.patience(), faults: config.plan() };
            if timeout(2 * config.timeout, host.ask::<()>(order)).await.is_err() {
                host.leave_out(&BenchError::Silent);
            }
            heartbeats.lock().spawn(Arc::clone(host).keep_holding(config.clone()));
        };
        join_all(hosts.iter().map(open)).await;
        Self { hosts, config, _heartbeats: heartbeats.into_inner() }
    }

    /// Ends the run, so that the agents are free for the next at once.
    pub async fn close(self) {
        self.ask_all::<()>(Order::Close).await;
    }

    /// Each host's answer, or `None` for a host that is left out.
    pub(super) async fn ask_all<T: DeserializeOwned>(&self, order: Order) -> Vec<Option<T>> {
        join_all(self.hosts.iter().map(|host| host.ask(order.clone()))).await
    }

    /// Runs the flows of all `links` at once. Those of a host that is left out are missing.
    pub(super) async fn run(&self, links: &[Link], until: Until) -> BTreeMap<Link, Flow> {
        // Only `bench transfer` reports CPU time, and only it has an agent in this process.
        let counts_cpu = self.hosts.iter().any(|host| host.member.local.is_some());
        let mut by_reader = BTreeMap::<_, Vec<_>>::new();
        for &link in links.iter().filter(|&&link| self.is_live(link)) {
            by_reader.entry(link.to).or_default().push(link);
        }
        let read = async |(reader, links): (usize, Vec<Link>)| {
            let url = |link: &Link| self.hosts[link.from].member.url.to_string();
            let order = Order::Read { lenders: links.iter().map(url).collect(), until, counts_cpu };
            let flows: Option<Vec<Flow>> = self.hosts[reader].ask(order).await;
            links.into_iter().zip(flows.unwrap_or_default())
        };
        join_all(by_reader.into_iter().map(read)).await.into_iter().flatten().collect()
    }

    /// Stops the hosts' transports, and returns what each has leaked. Each host comes with the
    /// number of connections that it may rightly have.
    pub(super) async fn release(&self, hosts: &[(usize, usize)]) -> Vec<Option<Leaks>> {
        // Check every host before stopping any, since a peer's departure would free what was leaked
        // for that peer.
        let settle = |&(host, connections): &(usize, usize)| {
            self.hosts[host].ask::<Option<Leaks>>(Order::Settle { connections })
        };
        let running = join_all(hosts.iter().map(settle)).await;
        let stop = |&(host, _): &(usize, _)| self.hosts[host].ask::<Option<Leaks>>(Order::Release);
        let stopped = join_all(hosts.iter().map(stop)).await;
        let both = |(running, stopped): (Option<Option<Leaks>>, Option<Option<Leaks>>)| {
            Some(running??.into_iter().chain(stopped??).collect())
        };
        running.into_iter().zip(stopped).map(both).collect()
    }

    pub(super) fn is_live(&self, link: Link) -> bool {
        [link.from, link.to].iter().all(|&host| self.hosts[host].problem.get().is_none())
    }
}

impl FleetConfig {
    fn patience(&self) -> Duration {
        (2 * self.timeout).max(self.soak.map_or(Duration::from_secs(2), |_| SOAK_PATIENCE))
    }

    /// `None` also while the file cannot be used, so that the last plan stays.
    fn plan(&self) -> Option<String> {
        let text = FaultPlan::read_file(self.faults.as_ref()?).ok()?;
        text.parse::<FaultPlan>().is_ok().then_some(text)
    }
}

impl Host {
    pub(super) fn name(&self) -> String {
        self.member.url.authority()
    }

    pub(super) async fn prepare(
        &self,
        workload: Workload,
        flows: usize,
        rail: Option<usize>,
    ) -> Option<Prepared> {
        let (host, lends) = (self.member.url.host().into(), self.member.local.is_none());
        self.ask(Order::Prepare(Setup { workload, host, lends, flows, rail })).await
    }

    /// Waits for as long as the agent answers its heartbeats. A failure leaves the host out.
    pub(super) async fn ask<T: DeserializeOwned>(&self, order: Order) -> Option<T> {
        let answer = self.lost.run_until_cancelled(self.try_ask(order)).await?;
        answer.inspect_err(|error| self.leave_out(error)).ok()
    }

    pub(super) async fn try_ask<T: DeserializeOwned>(&self, order: Order) -> Result<T, BenchError> {
        let envelope = Envelope { run: self.run, order };
        match &self.member.local {
            Some(agent) => Ok(serde_json::from_value(agent.obey(envelope).await?)?),
            None => ask(&self.client, &envelope).await,
        }
    }

    fn leave_out(&self, why: &BenchError) {
        let _ = self.problem.set(why.to_string());
        self.lost.cancel();
    }

    async fn keep_holding(self: Arc<Self>, config: FleetConfig) {
        let holding = async {
            let mut last_answer = Instant::now();
            loop {
                let left = config.patience().saturating_sub(last_answer.elapsed());
                match timeout(left, self.try_ask(Order::Hold { faults: config.plan() })).await {
                    Ok(Ok(())) => last_answer = Instant::now(),
                    // The network may come back. An agent that refuses connections has ended.
                    Ok(Err(BenchError::Unreachable(error)))
                        if !ClientError::is_refused(&error) && !left.is_zero() =>
                    {
                        sleep(RETRY_PAUSE).await;
                    }
                    Ok(Err(error)) => return self.leave_out(&error),
                    Err(_) => return self.leave_out(&BenchError::Silent),
                }
            }
        };
        self.lost.run_until_cancelled(holding).await;
    }
}
