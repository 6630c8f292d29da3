//! Regular workers, revisions, what engines report, and the demand for each model.

use std::{collections::BTreeSet, time::Duration};

use super::rig::{Rig, asking, base};
use crate::*;

fn add_pool(rig: &mut Rig, revision: &str, counts: [usize; 2]) -> Vec<WorkerId> {
    let roles = [Role::Prefill, Role::Decode].into_iter().zip(counts);
    let ids: Vec<_> = roles
        .flat_map(|(role, count)| vec![role; count])
        .map(|role| rig.add(role, &[base("a")]))
        .collect();
    rig.update(|fleet| {
        ids.iter().for_each(|&id| fleet.set_pairing(id, Pairing::new("nixl", 0, revision, false)))
    });
    ids
}

fn of_length(tokens: usize) -> RoutingRequest {
    RoutingRequest { prompt: Prompt::measured(&[(&vec![b'x'; 4 * tokens], None)]), ..asking("a") }
}

/// The worker that generates, for a request that stays open.
fn assign(rig: &mut Rig, request: &RoutingRequest) -> Option<WorkerId> {
    match rig.submit(request).1? {
        Decision::Assigned(assignment) => Some(assignment.decode.worker()),
        other => panic!("{other:?}"),
    }
}

#[test]
fn revisions_never_pair_and_share_the_traffic_by_their_scarcer_role() {
    let mut rig = Rig::new(|_| {});
    let old = add_pool(&mut rig, "old", [2, 9]);
    let new = add_pool(&mut rig, "new", [1, 1]);
    add_pool(&mut rig, "without a prefill", [0, 1]);
    let mut to_new = 0;
    for _ in 0..2000 {
        let pair = rig.serve(&asking("a")).unwrap();
        assert!([&old, &new].iter().any(|pool| pair.iter().all(|id| pool.contains(id))));
        to_new += u32::from(new.contains(&pair[0]));
    }
    // The old pool has 2 of 3 prefills, and the new one 1 of 11 decodes: 12 requests in 100.
    assert!((190..290).contains(&to_new), "{to_new}");
    rig.update(|fleet| [old[0], old[1], new[1]].map(|id| fleet.set_drained(id, true)));
    assert!(rig.serve(&asking("a")).is_err() && !rig.update(Fleet::can_serve));
}

#[test]
fn a_conversation_stays_with_its_revision() {
    let mut rig = Rig::new(|config| config.routing.prefill = PolicyKind::CacheAware);
    add_pool(&mut rig, "old", [1, 1]);
    add_pool(&mut rig, "new", [1, 1]);
    for user in 0..20 {
        let pairs = (0..30).map(|turn| {
            let prompt = Prompt::hashed([].into_iter(), &[(&vec![user; 20_000 + 60 * turn], None)]);
            rig.serve(&RoutingRequest { prompt, ..asking("a") }).unwrap()
        });
        assert_eq!(BTreeSet::from_iter(pairs).len(), 1);
    }
}

#[test]
fn short_questions_after_one_system_prompt_are_shared_evenly() {
    for (revisions, prefills) in [(&["old", "new"][..], 1), (&["only"], 2)] {
        let mut rig = Rig::new(|config| config.routing.prefill = PolicyKind::CacheAware);
        let pools =
            Vec::from_iter(revisions.iter().map(|it| add_pool(&mut rig, it, [prefills, 1])));
        let to_first = (0..200).filter(|number| {
            let text = format!("{} What is {number} squared?", "Obey.".repeat(400));
            let prompt = Prompt::hashed([].into_iter(), &[(text.as_bytes(), None)]);
            rig.serve(&RoutingRequest { prompt, ..asking("a") }).unwrap()[0] == pools[0][0]
        });
        let count = to_first.count();
        assert!((75..125).contains(&count), "{count}");
    }
}

#[test]
fn regular_workers_take_what_suits_them_and_the_overflow() {
    let mut rig = Rig::new(|config| config.limits.decode_slots = 3);
    let decode = add_pool(&mut rig, "", [1, 1])[1];
    let regular = rig.add(Role::Regular, &[base("a")]);
    let alone = RoutingRequest { prefill: PrefillNeed::None, ..of_length(5000) };
    assert_eq!(
        [of_length(10), alone].map(|request| assign(&mut rig, &request)),
        [Some(regular); 2]
    );
    let long = [(); 5].map(|()| assign(&mut rig, &of_length(5000)));
    assert_eq!(long, [Some(decode), Some(decode), Some(decode), Some(regular), None]);
}

#[test]
fn a_full_engine_holds_requests_in_the_queue_and_gets_them_back_step_by_step() {
    let mut rig = Rig::new(|config| config.waits_for_full_engines = true);
    let worker = rig.add(Role::Regular, &[base("a")]);
    let report = |rig: &mut Rig, waiting| {
        let load = EngineLoad { running: 10, waiting, kv_usage: 0.5, ranks: 1 };
        rig.update(|fleet| fleet.on_engine_load(worker, Some(load)));
        rig.actions().len()
    };
    report(&mut rig, 50);
    assert!((0..40).all(|_| assign(&mut rig, &asking("a")).is_none()));
    assert_eq!([50, 0, 5, 9].map(|waiting| report(&mut rig, waiting)), [0, 8, 3, 0]);
    rig.update(|fleet| fleet.on_engine_load(worker, None));
    assert_eq!(rig.actions().len(), 29);
}

#[test]
fn an_engines_absurd_report_overflows_no_sum() {
    let mut rig = Rig::new(|_| {});
    let most = usize::MAX;
    let load = EngineLoad { running: most, waiting: most, kv_usage: f64::INFINITY, ranks: most };
    for _ in 0..2 {
        let worker = rig.add(Role::Regular, &[base("a")]);
        rig.update(|fleet| fleet.on_engine_load(worker, Some(load)));
    }
    assert!(assign(&mut rig, &asking("a")).is_some());
    let waiting = rig.scheduler.demand(rig.now).into_iter().map(|demand| demand.requests_waiting);
    assert_eq!(waiting.max(), Some(2_000_000));
}

#[test]
fn a_model_without_workers_is_refused_and_still_shows_its_demand() {
    let mut rig = Rig::new(|config| {
        config.limits.decode_slots = 2;
        config.expected_models = vec![ModelKey::of("new")];
    });
    let [kept, gone] = ["a", "b"].map(|name| rig.add(Role::Regular, &[base(name)]));
    (0..6).for_each(|_| _ = assign(&mut rig, &of_length(100)));
    rig.update(|fleet| fleet.set_named(|id| id == kept));
    assert_eq!(rig.update(Fleet::remove_drained_workers), [gone]);
    let demand = |rig: &mut Rig, name| {
        let all = rig.scheduler.demand(rig.now).into_iter();
        let of_model = { all }.find(|demand| {
            demand.model == Some(ModelKey::of(name)) && demand.role == Role::Regular
        });
        of_model
            .map(|demand| (demand.requests_waiting, demand.tokens_waiting, demand.workers_wanted))
            .unwrap()
    };
    assert_eq!([demand(&mut rig, "a"), demand(&mut rig, "b")], [(4, 400, 4), (0, 0, 0)]);
    for name in ["b", "new"] {
        assert_eq!(rig.serve(&asking(name)), Err(Refusal::NoWorker(Role::Decode)));
        assert_eq!(demand(&mut rig, name), (0, 0, 1));
    }
    rig.now += Duration::from_secs(121);
    assert_eq!(demand(&mut rig, "b"), (0, 0, 0));
}

#[test]
fn a_subset_limits_decode_and_a_full_one_holds_up_no_other() {
    let mut rig = Rig::new(|config| config.limits.decode_slots = 1);
    let prefill = rig.add(Role::Prefill, &[base("m")]);
    let [first, second] = [(); 2].map(|()| rig.add(Role::Decode, &[base("m")]));
    let within =
        |workers: &[WorkerId]| RoutingRequest { subset: Some(workers.into()), ..asking("m") };
    for _ in 0..3 {
        assert_eq!(rig.serve(&within(&[second])), Ok([prefill, second]));
    }
    assert_eq!(rig.serve(&within(&[])), Err(Refusal::NoWorker(Role::Decode)));
    assert!(matches!(rig.submit(&within(&[first])).1, Some(Decision::Assigned(_))));
    assert!(rig.submit(&within(&[first])).1.is_none());
    assert_eq!(rig.serve(&within(&[second])), Ok([prefill, second]));
}

#[test]
fn requests_at_prefill_count_in_decodes_report_only_if_the_legs_run_together() {
    for (runs_legs_together, foreign) in [(false, 5), (true, 2)] {
        let mut rig = Rig::new(|_| {});
        let pair = [Role::Prefill, Role::Decode].map(|role| rig.add(role, &[base("a")]));
        let pairing = Pairing::new("dialect", 0, "", runs_legs_together);
        rig.update(|fleet| pair.map(|id| fleet.set_pairing(id, pairing)));
        let at_prefill = [(); 3].map(|()| match rig.submit(&of_length(1000)).1 {
            Some(Decision::Assigned(assignment)) => assignment,
            other => panic!("{other:?}"),
        });
        let work = at_prefill[0].decode.work;

        // The engine holds five requests of that length.
        let report = |rig: &mut Rig| {
            let load = EngineLoad { running: 5, ranks: 1, ..EngineLoad::default() };
            let progress = EngineProgress { kv_tokens: Some(5000), ..EngineProgress::default() };
            rig.update(|fleet| {
                fleet.on_engine_load(pair[1], Some(load));
                fleet.on_engine_progress(pair[1], progress, Time::ZERO);
                let room = &fleet.workers[pair[1]].room;
                (room.foreign_requests, room.full_work(0))
            })
        };
        assert_eq!(report(&mut rig), (foreign as f64, (3 + foreign) * work));
        for assignment in at_prefill {
            rig.release(assignment);
        }
        assert_eq!(report(&mut rig), (5.0, 5 * work));
    }
}
