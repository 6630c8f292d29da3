//! A scheduler with healthy workers, for tests of one thing at a time.

use crate::{queue::Need, *};

pub(super) struct Rig {
    pub(super) scheduler: Scheduler,
    pub(super) now: Time,
    joined: usize,
}

pub(super) fn base(name: &str) -> Model {
    Model { name: ModelKey::of(name), is_adapter: false }
}

pub(super) fn adapter(name: &str) -> Model {
    Model { name: ModelKey::of(name), is_adapter: true }
}

pub(super) fn asking(model: &str) -> RoutingRequest {
    RoutingRequest { model: Some(ModelKey::of(model)), ..RoutingRequest::default() }
}

pub(super) fn sender(tenant: u32, class: Class) -> Sender {
    Sender { tenant: TenantKey::default().child(&tenant.to_le_bytes()), class }
}

impl Scheduler {
    pub(super) fn is_queued(&self, id: RequestId) -> bool {
        self.queue.get(id).is_some_and(|waiter| !matches!(waiter.need, Need::ShimSlot(..)))
    }
}

impl Rig {
    /// Both roles take turns, unless `configure` says otherwise.
    pub(super) fn new(configure: impl FnOnce(&mut Config)) -> Self {
        let mut config = Config::default();
        config.routing.prefill = PolicyKind::RoundRobin;
        config.routing.decode = PolicyKind::RoundRobin;
        configure(&mut config);
        Self { scheduler: Scheduler::new(config, 1), now: Time::ZERO, joined: 0 }
    }

    pub(super) fn update<T>(&mut self, update: impl FnOnce(&mut Fleet) -> T) -> T {
        self.scheduler.update_fleet(self.now, update)
    }

    pub(super) fn add(&mut self, role: Role, models: &[Model]) -> WorkerId {
        self.joined += 1;
        let name = self.joined.to_string();
        self.update(|fleet| {
            let id = fleet.add_worker(&name, role);
            fleet.set_models(id, models.into());
            fleet.on_check(id, CheckResult::Passed);
            id
        })
    }

    pub(super) fn submit(&mut self, request: &RoutingRequest) -> (RequestId, Option<Decision>) {
        self.submit_as(Sender::default(), request)
    }

    pub(super) fn submit_as(
        &mut self,
        sender: Sender,
        request: &RoutingRequest,
    ) -> (RequestId, Option<Decision>) {
        let id = self.scheduler.arrive(sender).unwrap();
        (id, self.scheduler.schedule(id, request, self.now))
    }

    /// Serves a request that need not wait, and returns its prefill and its decode worker.
    pub(super) fn serve(&mut self, request: &RoutingRequest) -> Result<[WorkerId; 2], Refusal> {
        let (id, decision) = self.submit(request);
        self.scheduler.finish(id, 0, self.now);
        match decision {
            Some(Decision::Assigned(assignment)) => Ok(self.release(assignment)),
            Some(Decision::Refused(refusal)) => Err(refusal),
            other => panic!("{other:?}"),
        }
    }

    pub(super) fn release(&mut self, assignment: Assignment) -> [WorkerId; 2] {
        let Prefill::On(prefill) = assignment.prefill else { panic!("{assignment:?}") };
        let workers = [prefill.worker(), assignment.decode.worker()];
        self.scheduler.release(prefill, self.now);
        self.scheduler.release(assignment.decode, self.now);
        workers
    }

    pub(super) fn actions(&mut self) -> Vec<Action> {
        std::iter::from_fn(|| self.scheduler.poll_action()).collect()
    }

    pub(super) fn status(&self, worker: WorkerId) -> WorkerStatus {
        self.scheduler.fleet().status(worker, self.now).unwrap()
    }
}
