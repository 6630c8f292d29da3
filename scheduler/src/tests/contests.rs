//! Senders compete for two workers that cannot serve them all. Requests come at random times, and
//! hold their body and a slot for a while.

use std::{
    collections::{HashMap, VecDeque},
    time::Duration,
};

use rand::{RngExt, SeedableRng, rngs::SmallRng};

use super::rig::{Rig, adapter, asking, base, sender};
use crate::{
    Class::{Bulk, Interactive},
    *,
};

/// The requests that are served at once. With their time, that makes 0.4 in a tick.
const SLOTS: usize = 8;
const SERVICE_TIME: Duration = TICK.saturating_mul(20);
const BODY: Upload = Upload { received: 400, expected: 400 };

/// What there is too little of.
const SHORTAGES: [fn(&mut Limits); 3] = [
    |limits| limits.decode_slots = SLOTS / 2,
    |limits| limits.requests = SLOTS,
    |limits| limits.buffered_bytes = SLOTS * BODY.expected,
];

/// What a request may ask for. All but the first leave it only the given worker.
const DEMANDS: [fn(&mut RoutingRequest, WorkerId); 5] = [
    |_, _| {},
    |request, _| request.model = Some(ModelKey::of("sql")),
    |request, worker| request.pinned = Some(worker),
    |request, worker| request.subset = Some([worker].into()),
    |request, _| request.revision = Some(Pairing::new("", 0, "new", false).revision),
];

/// One sender's traffic.
#[derive(Clone, Copy)]
struct Flow {
    sender: Sender,
    requests_per_tick: f64,
    open_max: usize,
    output_tokens: u64,
    demand: usize,
    /// Whether each of its requests names a new tenant.
    changes_name: bool,
}

#[derive(Clone, Copy, Debug, Default)]
struct Served {
    count: u32,
    refused: u32,
    open: usize,
    waited: Duration,
    longest_wait: Duration,
}

fn flow(tenant: u32, class: Class, requests_per_tick: f64) -> Flow {
    let (sender, open_max) = (sender(tenant, class), usize::MAX);
    Flow { sender, requests_per_tick, open_max, output_tokens: 10, demand: 0, changes_name: false }
}

/// It always has this many requests open.
fn steady(tenant: u32, class: Class, open_max: usize) -> Flow {
    Flow { open_max, ..flow(tenant, class, 4.0) }
}

fn play(shortage: usize, ticks: u32, flows: &[Flow]) -> Vec<Served> {
    let mut rig = Rig::new(|config| {
        config.limits.queue = 64;
        SHORTAGES[shortage](&mut config.limits);
    });
    rig.add(Role::Regular, &[base("a")]);
    let special = rig.add(Role::Regular, &[base("a"), adapter("sql")]);
    rig.update(|fleet| fleet.set_pairing(special, Pairing::new("", 0, "new", false)));
    let Rig { mut scheduler, mut now, .. } = rig;
    let mut rng = SmallRng::seed_from_u64(7);
    let mut served = vec![Served::default(); flows.len()];
    let mut waiting = HashMap::new();
    let mut running = VecDeque::<(Time, RequestId, Load, usize)>::new();
    for _ in 0..ticks {
        now += TICK;
        while let Some((_, id, load, flow)) = running.pop_front_if(|(end, ..)| *end <= now) {
            served[flow].open -= 1;
            scheduler.finish(id, flows[flow].output_tokens, now);
            scheduler.release_body(id);
            scheduler.release(load, now);
        }
        let mut decided = VecDeque::new();
        for (index, flow) in flows.iter().enumerate() {
            let count = (0..8).filter(|_| rng.random_bool(flow.requests_per_tick / 8.0)).count();
            for _ in 0..count.min(flow.open_max - served[index].open) {
                let renamed = flow.changes_name.then(|| sender(rng.random(), flow.sender.class));
                let Ok(id) = scheduler.arrive(renamed.unwrap_or(flow.sender)) else { continue };
                served[index].open += 1;
                waiting.insert(id, (index, now));
                decided.extend(scheduler.buffer(id, BODY, now).map(|it| Action::Wake(id, it)));
            }
        }
        while let Some(Action::Wake(id, decision)) =
            decided.pop_front().or_else(|| scheduler.poll_action())
        {
            let (flow, arrived) = waiting[&id];
            let tally = &mut served[flow];
            match decision {
                Decision::Buffered => {
                    let mut request = asking("a");
                    DEMANDS[flows[flow].demand](&mut request, special);
                    let decision = scheduler.schedule(id, &request, now);
                    decided.extend(decision.map(|it| Action::Wake(id, it)));
                }
                Decision::Assigned(assignment) => {
                    tally.count += 1;
                    tally.waited += now - arrived;
                    tally.longest_wait = tally.longest_wait.max(now - arrived);
                    running.push_back((now + SERVICE_TIME, id, assignment.decode, flow));
                }
                _ => {
                    tally.refused += 1;
                    tally.open -= 1;
                    scheduler.finish(id, 0, now);
                    scheduler.release_body(id);
                }
            }
        }
    }
    served
}

/// Plays one flow against a flood, under each shortage and with each demand. Returns the failures.
fn failures(flow: Flow, flood: Flow, is_right: impl Fn(Served, Served) -> bool) -> Vec<String> {
    let cases = (0..SHORTAGES.len()).flat_map(|s| (0..DEMANDS.len()).map(move |d| (s, d)));
    let failed = cases.filter_map(|(shortage, demand)| {
        let served = play(shortage, 2000, &[Flow { demand, ..flow }, flood]);
        (!is_right(served[0], served[1])).then(|| format!("{shortage} {demand} {served:?}"))
    });
    failed.collect()
}

#[test]
fn interactive_goes_next_whatever_it_waits_for() {
    let goes_next = |own: Served, _| own.refused == 0 && own.longest_wait <= SERVICE_TIME;
    let interactive = Flow { open_max: 1, ..flow(0, Interactive, 0.02) };
    assert_eq!(failures(interactive, flow(0, Bulk, 3.0), goes_next), [""; 0]);
}

#[test]
fn bulk_gets_a_small_share_whatever_it_waits_for() {
    let has_share =
        |bulk: Served, other: Served| (10..40).contains(&(other.count / bulk.count.max(1)));
    assert_eq!(failures(steady(0, Bulk, 3), steady(1, Interactive, 40), has_share), [""; 0]);
}

#[test]
fn tenants_take_turns_whatever_they_wait_for() {
    let is_prompt = |own: Served, _| own.refused == 0 && own.waited <= SERVICE_TIME * own.count;
    let modest = Flow { open_max: 1, ..flow(0, Class::Default, 0.02) };
    assert_eq!(failures(modest, flow(1, Class::Default, 3.0), is_prompt), [""; 0]);

    let has_share = |own: Served, others: Served| own.count > others.count / 80;
    let crowd = Flow { changes_name: true, ..steady(1, Class::Default, 30) };
    assert_eq!(failures(steady(0, Class::Default, 3), crowd, has_share), [""; 0]);
}

#[test]
fn one_tenants_flood_neither_delays_nor_pushes_out_three_others() {
    let play_four = |rate, factor| {
        let rates = [factor * rate, rate, rate, rate].into_iter().zip(0..);
        play(
            0,
            20_000,
            &Vec::from_iter(rates.map(|(rate, tenant)| flow(tenant, Class::Default, rate))),
        )
    };
    let [alike, flooded] = [1.0, 20.0].map(|factor| {
        play_four(0.11, factor)[1..].iter().map(|it| it.waited / it.count).sum::<Duration>()
    });
    assert!(flooded <= alike.mul_f64(1.5), "{alike:?} {flooded:?}");

    let served = play_four(0.095, 20.0);
    assert!(served[1..].iter().all(|served| served.refused == 0), "{served:?}");
    assert!(served[0].refused > 0 && served[0].count > served[1].count);
}

#[test]
fn tenants_share_tokens_and_not_requests() {
    let flows = [(0, 1000), (1, 226)]
        .map(|(tenant, output_tokens)| Flow { output_tokens, ..flow(tenant, Class::Default, 1.0) });
    let served = play(0, 20_000, &flows);
    assert!((served[1].count as f64 / served[0].count as f64 - 4.0).abs() < 0.2, "{served:?}");
}
