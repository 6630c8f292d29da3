//! A request that finds room allocates nothing in the scheduler.
#![allow(unsafe_code, reason = "counting allocations takes an allocator")]

use std::{
    alloc::{GlobalAlloc, Layout, System},
    cell::Cell,
};

use super::rig::{Rig, asking, base};
use crate::*;

thread_local!(static ALLOCATIONS: Cell<u64> = const { Cell::new(0) });

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every call is passed on to the system's allocator as it is.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        // SAFETY: the caller's promises are the ones that `System` needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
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
        let mut allocations_of_a_hundred = || {
            let before = ALLOCATIONS.get();
            for _ in 0..100 {
                let id = rig.scheduler.arrive(Sender::default()).unwrap();
                rig.scheduler.buffer(id, Upload { received: 9, expected: 9 }, rig.now);
                let decision = rig.scheduler.schedule(id, &request, rig.now);
                let Some(Decision::Assigned(assignment)) = decision else { panic!() };
                rig.scheduler.release_body(id);
                rig.release(assignment);
                rig.scheduler.finish(id, 0, rig.now);
            }
            ALLOCATIONS.get() - before
        };
        assert!(allocations_of_a_hundred() > 0, "the first requests make the tables");
        assert_eq!(allocations_of_a_hundred(), 0, "{policy:?}");
    }
}
