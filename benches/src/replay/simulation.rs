//! A cluster in virtual time. The schedulers are the gateway's own, and the workers are a [`Model`].

use std::time::Duration;

use kvgate_protocol::{ClientRequest, Route, json::JsonError};
use kvgate_scheduler::{self as scheduler, Prompt, Role, RoutingRequest};

use super::{Model, Report, Trace, run::Run, trace::Request};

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

/// What a trace is played against.
#[derive(Clone, Debug)]
pub struct Cluster {
    /// The settings of each replica's scheduler.
    pub scheduler: scheduler::Config,
    /// Its workers.
    pub shape: Shape,
    /// Gateways that share nothing. Each request goes to one of them at random.
    pub replicas: usize,
    /// How often they read the workers' loads, if at all.
    pub engine_load_interval: Option<Duration>,
    /// The workers' sizes and speeds.
    pub model: Model,
    /// What goodput is measured by. The schedulers know only the targets in their own settings.
    pub targets: scheduler::Targets,
    /// How many times faster than in the trace requests arrive.
    pub load: f64,
    /// Seeds every random choice.
    pub seed: u64,
}

/// A trace, read as the gateway would read its requests.
pub struct Simulator<'a> {
    trace: &'a Trace,
    routing: Vec<RoutingRequest>,
}

impl<'a> Simulator<'a> {
    /// Hashes the prompts, which all runs share.
    pub fn new(trace: &'a Trace) -> Result<Self, JsonError> {
        let routing = |request: &Request| {
            let parsed = ClientRequest::parse(Route::Chat, request.body("model"))?;
            Ok(RoutingRequest {
                prompt: Prompt::hashed(parsed.prompt_seeds(), &parsed.prompt_parts()),
                // A trace names no users. Its first block is often a system prompt.
                session: request.hash_ids.iter().take(2).next_back().copied(),
                ..RoutingRequest::default()
            })
        };
        Ok(Self { trace, routing: trace.0.iter().map(routing).collect::<Result<_, _>>()? })
    }

    /// Plays the whole trace.
    pub fn run(&self, cluster: &Cluster) -> Report {
        let mut run = Run::new(self.trace, cluster);
        self.routing.iter().for_each(|routing| run.arrive(routing));
        run.finish()
    }
}
