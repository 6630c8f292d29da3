//! The work of an event, measured by the bytes that it allocates.
#![allow(unsafe_code, reason = "counting allocations takes an allocator")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use super::rig::{Rig, adapter, asking, base};
use crate::*;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get() + layout.size());
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

fn allocated_by(work: impl FnOnce()) -> usize {
    let before = ALLOCATED.get();
    work();
    ALLOCATED.get() - before
}

#[test]
fn a_request_that_finds_room_allocates_nothing() {
    for policy in PolicyKind::ALL {
        let mut rig = Rig::new(|config| {
            config.routing.prefill = policy;
            config.routing.decode = policy;
        });
        for role in [Role::Prefill, Role::Decode].repeat(3) {
            rig.add(role, &[base("a")]);
        }
        let prompt = Prompt::hashed([].into_iter(), &[(&[b'x'; 5000], None)]);
        let request = RoutingRequest { prompt, ..asking("a") };
        let mut serve_a_hundred = || {
            for _ in 0..100 {
                let id = rig.scheduler.arrive(Sender::default()).unwrap();
                rig.scheduler.buffer(id, Upload { received: 9, expected: 9 }, rig.now);
                let decision = rig.scheduler.schedule(id, &request, rig.now);
                let Some(Decision::Assigned(assignment)) = decision else { panic!() };
                rig.scheduler.release_body(id);
                rig.release(assignment);
                rig.scheduler.finish(id, 0, rig.now);
            }
        };
        assert!(allocated_by(&mut serve_a_hundred) > 0, "the first requests make the tables");
        assert_eq!(allocated_by(&mut serve_a_hundred), 0, "{policy:?}");
    }
}

#[test]
fn ten_times_as_many_waiting_requests_take_ten_times_the_work() {
    let work = |kind, count: usize| {
        let mut rig = Rig::new(|config| {
            config.limits = Limits { decode_slots: 1, queue: count, ..Limits::default() };
        });
        let adapters = (0..count).map(|number| adapter(&number.to_string()));
        rig.add(Role::Regular, &Vec::from_iter([base("a")].into_iter().chain(adapters)));
        rig.add(Role::Regular, &[base("a")]);
        let size = if kind == "bytes" { 1 << 30 } else { 1 };
        allocated_by(|| {
            let mut decided = Vec::from_iter((0..count).filter_map(|number| {
                let id = rig.scheduler.arrive(Sender::default()).unwrap();
                let name = if kind == "adapters" { number.to_string() } else { "a".into() };
                let request = RoutingRequest { is_retry: kind == "resumes", ..asking(&name) };
                rig.scheduler.buffer(id, Upload { received: size, expected: size }, rig.now)?;
                Some(Action::Wake(id, rig.scheduler.schedule(id, &request, rig.now)?))
            }));
            for _ in 0..count {
                let Some(Action::Wake(id, decision)) = decided.pop() else { panic!() };
                if let Decision::Assigned(assignment) = decision {
                    rig.scheduler.release(assignment.decode, rig.now);
                }
                rig.scheduler.release_body(id);
                rig.scheduler.finish(id, 0, rig.now);
                decided.extend(rig.actions());
            }
        })
    };
    let factors = ["resumes", "adapters", "bytes"].map(|it| work(it, 2500) / work(it, 250));
    assert!(factors.iter().all(|&factor| factor <= 12), "{factors:?}");
}

#[test]
fn the_prefix_index_grows_in_small_steps() {
    let mut rig = Rig::new(|config| {
        config.routing.prefill = PolicyKind::CacheAware;
        config.routing.index_bytes = 4 << 20;
    });
    _ = [Role::Prefill, Role::Decode].map(|role| rig.add(role, &[base("a")]));
    for number in 0..80_000_u32 {
        let prompt = Prompt::hashed([].into_iter(), &[(&number.to_le_bytes(), None), (b"?", None)]);
        let request = RoutingRequest { prompt, ..asking("a") };
        assert!(allocated_by(|| _ = rig.serve(&request)) < 100_000);
    }
}
