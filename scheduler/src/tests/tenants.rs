//! Shedding, deadlines and quotas.

use std::{collections::VecDeque, num::NonZeroU32, time::Duration};

use super::rig::{Rig, sender};
use crate::*;

const SLOTS: usize = 8;

fn rig_with(queue: usize) -> Rig {
    let mut rig = Rig::new(|config| {
        config.limits.decode_slots = SLOTS;
        config.limits.queue = queue;
    });
    rig.add(Role::Regular, &[]);
    rig
}

#[test]
fn a_full_queue_sheds_by_class_then_by_key_and_then_by_tenant() {
    let mut rig = rig_with(4);
    let request = RoutingRequest::default();
    (0..SLOTS).for_each(|_| _ = rig.submit(&request));
    let senders = [(0, Class::Bulk), (1, Class::Default), (1, Class::Default), (2, Class::Default)];
    let queued = senders.map(|(tenant, class)| rig.submit_as(sender(tenant, class), &request).0);
    let mut victim_of = |sender| match (rig.submit_as(sender, &request).1, &rig.actions()[..]) {
        (None, &[Action::Wake(id, Decision::Refused(Refusal::Shed))]) => Some(id),
        (Some(Decision::Refused(Refusal::QueueFull)), []) => None,
        other => panic!("{other:?}"),
    };
    assert_eq!(victim_of(sender(3, Class::Bulk)), None);
    assert_eq!(victim_of(sender(3, Class::Default)), Some(queued[0]));
    assert_eq!(victim_of(sender(4, Class::Default)), Some(queued[2]));
    assert_eq!(victim_of(sender(5, Class::Default)), None);
    assert!(victim_of(Sender { tenant: TenantKey::of_key(b"b"), class: Class::Default }).is_some());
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
        let request = RoutingRequest { max_wait: Some(second * seconds), ..Default::default() };
        rig.submit_as(sender, &request).1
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
fn a_lower_timeout_applies_to_requests_that_already_wait() {
    let mut rig = rig_with(1);
    (0..=SLOTS).for_each(|_| _ = rig.submit(&RoutingRequest::default()));
    let limits = Limits { decode_slots: SLOTS, queue_timeout: TICK, ..Limits::default() };
    rig.scheduler.set_config(Config { limits, ..Config::default() }, rig.now);
    rig.scheduler.on_tick(rig.now + TICK);
    assert!(matches!(rig.actions()[..], [Action::Wake(_, Decision::Refused(Refusal::NoSlot))]));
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
    (0..6).for_each(|_| rig.scheduler.sweep(rig.now + 2 * minute));
    assert_eq!(rig.scheduler.open.quotas.len(), 0);
}

#[test]
fn one_keys_tenants_neither_lock_out_nor_reset_those_of_another() {
    let mut rig = rig_with(0);
    let quota = Quota { requests: "1/h".parse().ok(), ..Quota::default() };
    let mut passes = |key: &[u8], name: u32| {
        let tenant = TenantKey::of_key(key).child(&name.to_le_bytes());
        rig.scheduler.take_request(tenant, quota, Time::ZERO).is_ok()
    };
    assert!((0..100).all(|name| passes(b"b", name)));
    (0..270_000).for_each(|name| _ = passes(b"a", name));
    assert!((100..200).all(|name| passes(b"b", name)) && !(0..200).any(|name| passes(b"b", name)));
    assert_eq!(rig.scheduler.open.quotas.len(), 1 << 18);
}
