//! Inputs are a few KiB, so a decoder that allocates for a length that they claim aborts here.

use std::alloc::System;

#[global_allocator]
static ALLOCATOR: cap::Cap<System> = cap::Cap::new(System, 3 << 20);
