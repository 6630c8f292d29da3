//! The scheduler itself, with its methods in one file for each thing that requests wait for.

mod admission;
mod buffers;
mod requests;
mod shim_slots;

pub use self::requests::{Scheduler, TICK, Totals};
