//! `rig load`: a closed-loop client that checks every response and measures the gateway.

mod check;
mod client;
mod process;
mod prompt;
mod report;
mod scenario;

use std::time::Duration;

use tokio::{
    task::JoinSet,
    time::{self, Instant},
};

use self::{
    client::{Answer, Client, Endpoint},
    process::ProcessTree,
    prompt::Conversation,
    report::Run,
    scenario::Scenario,
};
use crate::{Result, args::Args};

/// Requests unfinished this long after the start, plus one stream's length, count as failed.
const TIME_LIMIT: Duration = Duration::from_secs(45);
/// Triggers the gateway's lazy start-up work before anything is measured.
const WARM_UP: Scenario = Scenario { users: 4, requests: 25, ..scenario::SMALL };

pub async fn run(mut args: Args) -> Result<()> {
    let endpoint = Endpoint::new(args.required("address")?, args.optional("tls-ca")?)?;
    let gateway: ProcessTree = args.required("pid")?;
    let shims: Option<ProcessTree> = args.optional("shim-pids")?;
    let label: String = args.optional("label")?.unwrap_or_default();
    let mut scenario: Scenario = args.required("scenario")?;
    scenario.users = args.optional("users")?.unwrap_or(scenario.users);
    scenario.requests = args.optional("requests")?.unwrap_or(scenario.requests);
    scenario.delay = args.optional("delay-ms")?.map_or(scenario.delay, Duration::from_millis);
    scenario.message_bytes = args.optional("message-bytes")?.unwrap_or(scenario.message_bytes);
    scenario.tenants = args.optional("tenants")?;
    let settle = Duration::from_secs(args.optional("settle-secs")?.unwrap_or(0));
    args.finish()?;

    let mut run = measure(&endpoint, &gateway, shims, scenario).await?;
    time::sleep(settle.saturating_sub(scenario.idle)).await;
    run.rss_settled_kib = gateway.rss_kib()?;
    println!("{}", run.report(&label, &scenario));
    match run.outcomes.iter().filter(|outcome| outcome.is_err()).count() {
        0 => Ok(()),
        failed => Err(format!("{failed} requests failed").into()),
    }
}

async fn measure(
    endpoint: &Endpoint,
    gateway: &ProcessTree,
    shims: Option<ProcessTree>,
    scenario: Scenario,
) -> Result<Run> {
    let deadline = Instant::now() + TIME_LIMIT + scenario.delay * u32::try_from(scenario.tokens)?;
    round(endpoint, WARM_UP, 0, deadline).await;

    let mut run = Run { rss_before_kib: gateway.rss_kib()?, ..Run::default() };
    let peak_rss = gateway.watch_rss();
    let shims_cpu = || shims.as_ref().map(ProcessTree::cpu).transpose();
    let (cpu_before, shims_before) = (gateway.cpu()?, shims_cpu()?);
    for number in 1..=scenario.rounds {
        let start = Instant::now();
        run.outcomes.extend(round(endpoint, scenario, number, deadline).await);
        run.busy += start.elapsed();
        time::sleep(scenario.idle).await;
        run.rss_after_round_kib.push(gateway.rss_kib()?);
    }
    run.cpu = gateway.cpu()? - cpu_before;
    run.shims_cpu = shims_cpu()?.zip(shims_before).map(|(after, before)| after - before);
    run.rss_peak_kib = peak_rss();
    Ok(run)
}

/// Each round has new users, with new connections and new histories.
async fn round(
    endpoint: &Endpoint,
    scenario: Scenario,
    number: u64,
    deadline: Instant,
) -> Vec<Result<Answer>> {
    let users: JoinSet<_> = (0..scenario.users)
        .map(|index| user(endpoint.clone(), scenario, number * scenario.users + index, deadline))
        .collect();
    users.join_all().await.into_iter().flatten().collect()
}

async fn user(
    endpoint: Endpoint,
    scenario: Scenario,
    user_id: u64,
    deadline: Instant,
) -> Vec<Result<Answer>> {
    let conversation = Conversation::new(scenario, user_id);
    let mut client = Client::new(endpoint);
    let mut outcomes = Vec::new();
    for index in 0..scenario.requests {
        let number = user_id * scenario.requests + index;
        let prompt = conversation.prompt(number);
        client.tenant = scenario.tenants.and_then(|tenants| number.checked_rem(tenants));
        match time::timeout_at(deadline, client.request(prompt, &scenario)).await {
            Ok(outcome) => outcomes.push(outcome),
            Err(_) => {
                outcomes.extend((index..scenario.requests).map(|_| Err("time limit".into())));
                break;
            }
        }
    }
    outcomes
}
