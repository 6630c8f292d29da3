use super::rig::{Rig, adapter, asking, base, sender};
use crate::*;

fn shim(slots: usize) -> Option<Shim> {
    Some(Shim { slots, incarnation: String::new() })
}

#[test]
fn pools_follow_the_base_models() {
    let mut rig = Rig::new(|_| {});
    let prefill = rig.add(Role::Prefill, &[base("alias"), base("a"), adapter("sql")]);
    rig.add(Role::Decode, &[base("a")]);
    let with_adapter = rig.add(Role::Decode, &[base("a"), base("alias"), adapter("sql")]);
    for request in [RoutingRequest::default(), asking("a"), asking("not listed")] {
        assert!(rig.serve(&request).is_ok());
    }
    for name in ["sql", "sql", "alias", "alias"] {
        assert_eq!(rig.serve(&asking(name)), Ok([prefill, with_adapter]));
    }

    let other = [Role::Prefill, Role::Decode].map(|role| rig.add(role, &[base("b")]));
    assert_eq!(rig.serve(&asking("b")), Ok(other));
    assert_eq!(rig.serve(&asking("not listed")), Err(Refusal::UnknownModel));
    assert_eq!(rig.serve(&RoutingRequest::default()), Err(Refusal::ModelRequired));
}

#[test]
fn a_full_pool_holds_up_no_other() {
    let mut rig = Rig::new(|config| config.limits.decode_slots = 1);
    for name in ["a", "b"] {
        rig.add(Role::Prefill, &[base(name)]);
        rig.add(Role::Decode, &[base(name)]);
    }
    assert!(matches!(rig.submit(&asking("a")).1, Some(Decision::Assigned(_))));
    assert!(rig.submit(&asking("a")).1.is_none());
    assert!(rig.serve(&asking("b")).is_ok());
}

#[test]
fn a_request_that_a_shim_refuses_keeps_its_place() {
    let mut rig = Rig::new(|_| {});
    rig.add(Role::Prefill, &[]);
    let decode = rig.add(Role::Decode, &[]);
    rig.update(|fleet| fleet.set_shim(decode, shim(2)));
    let requests = [(); 4].map(|()| rig.submit(&RoutingRequest::default()).0);
    assert_eq!(rig.actions().len(), 2, "the shim is asked for no more slots than it has");

    for _ in 0..2 {
        rig.scheduler.on_slot_reply(decode, SlotRequest::Now, SlotReply::Full, rig.now);
    }
    assert!(matches!(rig.actions()[..], [Action::ReserveSlot(_, SlotRequest::WhenFree)]));
    assert_eq!(rig.scheduler.totals().queued, 4);
    for expected in requests {
        rig.scheduler.on_slot_reply(decode, SlotRequest::WhenFree, SlotReply::Granted, rig.now);
        let Action::Wake(id, Decision::Assigned(assignment)) = rig.actions().remove(0) else {
            panic!()
        };
        assert!(id == expected && assignment.takes_shim_slot);
        rig.release(assignment);
    }
}

#[test]
fn a_worker_is_blamed_when_its_handoffs_fail_with_several_partners() {
    let mut rig = Rig::new(|_| {});
    let prefills = [(); 8].map(|()| rig.add(Role::Prefill, &[]));
    let decodes = [(); 3].map(|()| rig.add(Role::Decode, &[]));
    let fail = |rig: &mut Rig, prefill, decode| {
        rig.update(|fleet| fleet.on_pair_outcome(prefill, decode, Outcome::Failure, Time::ZERO));
    };
    let open = |rig: &Rig| {
        let workers = prefills.into_iter().chain(decodes);
        Vec::from_iter(workers.filter(|&id| rig.status(id).is_breaker_open))
    };
    (0..3).for_each(|_| fail(&mut rig, prefills[0], decodes[0]));
    assert_eq!(open(&rig), []);
    assert_eq!(rig.status(decodes[0]).avoided, [(prefills[0], PairProblem::Failing)]);

    (1..4).for_each(|index| fail(&mut rig, prefills[index], decodes[1]));
    assert_eq!(open(&rig), [decodes[1]]);

    rig.update(|fleet| fleet.on_outcome(prefills[0], Outcome::Success, Time::ZERO));
    fail(&mut rig, prefills[0], decodes[2]);
    assert_eq!(open(&rig), [prefills[0], decodes[1]]);
}

#[test]
fn a_worker_that_leaves_stands_in_until_its_replacement_is_checked() {
    let mut rig = Rig::new(|_| {});
    let prefill = rig.add(Role::Prefill, &[]);
    let old = rig.add(Role::Decode, &[]);
    let new = rig.update(|fleet| fleet.add_worker("new", Role::Decode));
    assert_eq!(rig.update(|fleet| fleet.set_named(|id| id != old)), [old]);
    assert_eq!(rig.update(Fleet::remove_drained_workers), []);
    assert_eq!(rig.serve(&RoutingRequest::default()), Ok([prefill, old]));
    rig.update(|fleet| fleet.on_check(new, CheckResult::Passed));
    assert_eq!(rig.serve(&RoutingRequest::default()), Ok([prefill, new]));
    assert_eq!(rig.update(Fleet::remove_drained_workers), [old]);
}

#[test]
fn slow_uploads_hold_only_what_has_come_and_never_wait_for_each_other() {
    let mut rig = Rig::new(|config| config.limits.buffered_bytes = 100);
    let [first, second, third, small] =
        [(); 4].map(|()| rig.scheduler.arrive(Sender::default()).unwrap());
    let mut fits = |id, received, expected| {
        rig.scheduler.buffer(id, Upload { received, expected }, Time::ZERO).is_some()
    };
    assert!(fits(first, 10, 60) && fits(second, 10, 60) && fits(third, 10, 60));
    assert!(fits(small, 20, 20));
    assert!(fits(first, 50, 60));
    assert!(!fits(second, 11, 60), "it could not finish beside the first");
    rig.scheduler.release_body(small);
    assert!(rig.actions().is_empty());
    rig.scheduler.buffer(first, Upload { received: 60, expected: 60 }, Time::ZERO);
    assert!(matches!(rig.actions()[..], [Action::Wake(id, Decision::Buffered)] if id == second));
}

#[test]
fn replies_wait_in_the_queues_order() {
    let mut rig = Rig::new(|config| config.limits.buffered_bytes = 100);
    let reply = Upload { received: 60, expected: 60 };
    let ids = [Class::Bulk, Class::Bulk, Class::Default, Class::Interactive].map(|class| {
        let id = rig.scheduler.arrive(sender(0, class)).unwrap();
        rig.scheduler.buffer_reply(id, reply, Time::ZERO);
        id
    });
    for [ended, next] in [[0, 3], [3, 2], [2, 1]] {
        rig.scheduler.release_reply(ids[ended]);
        assert!(matches!(rig.actions()[..], [Action::Wake(id, _)] if id == ids[next]));
    }
}
