//! Classes, fairness and quotas, with requests that come at random times and hold a slot for a while.

use std::{
    collections::{HashMap, VecDeque},
    num::NonZeroU32,
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::rig::Rig;
use crate::*;

const SLOTS: usize = 8;
/// Each request holds its slot for this many ticks, so the worker serves 0.4 requests in a tick.
const SERVICE_TICKS: u32 = 20;

fn sender(tenant: u32, class: Class) -> Sender {
    Sender { tenant: TenantKey::default().child(&tenant.to_le_bytes()), class }
}

fn rig_with(queue: usize) -> Rig {
    let mut rig = Rig::new(|config| {
        config.limits.decode_slots = SLOTS;
        config.limits.queue = queue;
    });
    rig.add(Role::Regular, &[]);
    rig
}

/// One sender's traffic.
#[derive(Clone, Copy)]
struct Flow {
    sender: Sender,
    requests_per_tick: f64,
    output_tokens: u64,
}

#[derive(Clone, Copy, Debug, Default)]
struct Served {
    count: u32,
    refused: u32,
    waited: Duration,
    longest_wait: Duration,
}

impl Served {
    fn mean_wait(&self) -> Duration {
        self.waited / self.count
    }
}

fn flow(tenant: u32, class: Class, requests_per_tick: f64) -> Flow {
    Flow { sender: sender(tenant, class), requests_per_tick, output_tokens: 10 }
}

fn play(flows: &[Flow]) -> Vec<Served> {
    let mut rig = rig_with(64);
    let mut rng = SmallRng::seed_from_u64(7);
    let mut served = vec![Served::default(); flows.len()];
    let mut waiting = HashMap::new();
    let mut running = VecDeque::<(Time, RequestId, Load, usize)>::new();
    for _ in 0..20_000 {
        rig.now += TICK;
        while let Some((_, id, load, flow)) = running.pop_front_if(|(end, ..)| *end <= rig.now) {
            rig.scheduler.finish(id, flows[flow].output_tokens, rig.now);
            rig.scheduler.release(load, rig.now);
        }
        let mut decisions = Vec::new();
        for (index, flow) in flows.iter().enumerate() {
            let count = (0..8).filter(|_| rng.random_bool(flow.requests_per_tick / 8.0)).count();
            for _ in 0..count {
                let id = rig.scheduler.arrive(flow.sender).unwrap();
                waiting.insert(id, (index, rig.now));
                let request = RoutingRequest { sender: flow.sender, ..RoutingRequest::default() };
                decisions.extend(
                    rig.scheduler
                        .schedule(id, &request, rig.now)
                        .map(|decision| Action::Wake(id, decision)),
                );
            }
        }
        for action in decisions.into_iter().chain(rig.actions()) {
            let Action::Wake(id, decision) = action else { panic!() };
            let (flow, arrived) = waiting.remove(&id).unwrap();
            let tally = &mut served[flow];
            let Decision::Assigned(assignment) = decision else {
                tally.refused += 1;
                rig.scheduler.finish(id, 0, rig.now);
                continue;
            };
            tally.count += 1;
            tally.waited += rig.now - arrived;
            tally.longest_wait = tally.longest_wait.max(rig.now - arrived);
            running.push_back((rig.now + SERVICE_TICKS * TICK, id, assignment.decode, flow));
        }
    }
    served
}

/// Four tenants at this rate, of whom the first sends `factor` times as much.
fn four_tenants(rate: f64, factor: f64) -> Vec<Served> {
    let rates = [factor * rate, rate, rate, rate].into_iter();
    play(&Vec::from_iter(rates.zip(0..).map(|(rate, tenant)| flow(tenant, Class::Default, rate))))
}

#[test]
fn with_slots_full_one_tenants_flood_does_not_delay_the_others() {
    let wait_of_three = |factor| {
        four_tenants(0.11, factor)[1..].iter().map(Served::mean_wait).sum::<Duration>() / 3
    };
    let [alike, flooded] = [1.0, 20.0].map(wait_of_three);
    println!("the three wait {alike:?} when all send alike, and {flooded:?} under the flood");
    assert!(flooded <= alike.mul_f64(1.5));
}

#[test]
fn one_tenants_flood_does_not_fill_the_queue_against_those_within_their_share() {
    let served = four_tenants(0.095, 20.0);
    assert!(served[1..].iter().all(|served| served.refused == 0), "{served:?}");
    assert!(served[0].refused > 0 && served[0].count > served[1].count);
}

#[test]
fn tenants_share_tokens_and_not_requests() {
    let long_answers = Flow { output_tokens: 1000, ..flow(0, Class::Default, 1.0) };
    let served = play(&[long_answers, Flow { output_tokens: 226, ..flow(1, Class::Default, 1.0) }]);
    assert!((served[1].count as f64 / served[0].count as f64 - 4.0).abs() < 0.2, "{served:?}");
}

#[test]
fn interactive_takes_the_next_slot_and_bulk_still_moves() {
    let served = play(&[flow(0, Class::Bulk, 3.0), flow(0, Class::Interactive, 0.01)]);
    assert!(served[1].refused == 0 && served[1].longest_wait <= SERVICE_TICKS * TICK, "{served:?}");

    let served = play(&[flow(0, Class::Bulk, 0.005), flow(1, Class::Interactive, 0.39)]);
    assert!(
        served[0].count > 50 && served[0].longest_wait < 20 * SERVICE_TICKS * TICK,
        "{served:?}"
    );
}

#[test]
fn a_full_queue_sheds_the_lowest_classs_newest_request() {
    let mut rig = rig_with(3);
    let mut submit = |class| {
        rig.submit(&RoutingRequest { sender: sender(0, class), ..RoutingRequest::default() })
    };
    (0..SLOTS).for_each(|_| _ = submit(Class::Bulk));
    let queued = [Class::Bulk, Class::Bulk, Class::Default].map(|class| submit(class).0);
    assert!(matches!(submit(Class::Bulk).1, Some(Decision::Refused(Refusal::QueueFull))));
    assert!(submit(Class::Interactive).1.is_none());
    assert!(
        matches!(rig.actions()[..], [Action::Wake(id, Decision::Refused(Refusal::Shed))] if id == queued[1])
    );
}

#[test]
fn a_request_that_cannot_meet_its_deadline_is_refused_at_once() {
    let mut rig = rig_with(100);
    let second = Duration::from_secs(1);
    let mut loads = VecDeque::new();
    for _ in 0..SLOTS + 30 {
        if let Some(Decision::Assigned(assignment)) = rig.submit(&RoutingRequest::default()).1 {
            loads.push_back(assignment.decode);
        }
    }
    for _ in 0..10 {
        rig.now += second;
        rig.scheduler.release(loads.pop_front().unwrap(), rig.now);
        let Some(Action::Wake(_, Decision::Assigned(assignment))) = rig.actions().pop() else {
            panic!()
        };
        loads.push_back(assignment.decode);
    }
    let mut submit = |seconds, sender| {
        rig.submit(&RoutingRequest {
            max_wait: Some(second * seconds),
            sender,
            ..RoutingRequest::default()
        })
        .1
    };
    assert!(
        matches!(submit(5, Sender::default()), Some(Decision::Refused(Refusal::TooLate(wait))) if wait == 21 * second)
    );
    assert!(
        submit(30, Sender::default()).is_none()
            && submit(5, sender(1, Class::Interactive)).is_none()
    );
}

#[test]
fn a_burst_passes_and_then_one_for_each_share_of_the_period() {
    let second = Duration::from_secs(1);
    let quota = Quota { requests: "3/min".parse().ok(), ..Quota::default() };
    let mut rig = rig_with(0);
    let mut take = |at| rig.scheduler.take_request(TenantKey::default(), quota, at * second).err();
    let waits = [0, 0, 0, 20, 1, 0, 20]
        .map(|wait| (wait > 0).then(|| Refusal::OverRequestRate(wait * second)));
    assert_eq!([0, 0, 0, 0, 19, 20, 20].map(&mut take), waits);
    assert_eq!((0..9).filter(|_| take(9999).is_none()).count(), 3);
}

#[test]
fn quotas_hold_and_idle_tenants_take_no_memory() {
    let mut rig = rig_with(100);
    let minute = Duration::from_secs(60);
    let rate = |count| Some(Rate { count: NonZeroU32::new(count).unwrap(), period: minute });
    let arrive = |rig: &mut Rig, tenant, quota| {
        let sender = sender(tenant, Class::Default);
        rig.scheduler.take_request(sender.tenant, quota, rig.now)?;
        rig.scheduler.arrive_with_quota(sender, quota)
    };
    let one_open = Quota { open: Some(1), tokens: rate(100), ..Quota::default() };
    let id = arrive(&mut rig, 0, one_open).unwrap();
    assert_eq!(arrive(&mut rig, 0, one_open), Err(Refusal::TooManyOpen));
    rig.scheduler.finish(id, 199, rig.now);
    assert_eq!(arrive(&mut rig, 0, one_open), Err(Refusal::OverTokenRate(minute)));

    let one_a_minute = Quota { requests: rate(1), ..Quota::default() };
    for tenant in 1..=10_000 {
        let id = arrive(&mut rig, tenant, one_a_minute).unwrap();
        rig.scheduler.finish(id, 0, rig.now);
        assert_eq!(arrive(&mut rig, tenant, one_a_minute), Err(Refusal::OverRequestRate(minute)));
    }
    rig.scheduler.sweep(rig.now + 2 * minute);
    assert_eq!(rig.scheduler.quotas.capacity(), 0);
}
