//! The tap: a ledger, records and confirmed reads for an engine that uses NIXL or Mooncake.
//!
//! An adapter inside the engine reports what the library does. The tap owns no memory and moves no
//! bytes. Each process has one [`Tap`], and an [`Agent`] for each instance of a library.
//!
//! A lender's tap knows which requests' blocks its engine still holds. A reader's tap asks it once
//! a read has ended, and the read counts only if the blocks are held then. That is enough, since a
//! request's id is never held twice.

mod agent;
mod calls;
mod control;
mod holds;
mod injector;
mod records;
mod remote;
mod status;
#[cfg(test)]
mod tests;
mod transfer;
mod watch;

pub use crate::faults::{Fault, Operation};
pub use agent::{Agent, DescriptorList, Registration};
pub(crate) use calls::{dial, record_of};
pub use control::{Tap, WriteGuard};
pub use injector::{Abilities, Injector};
pub use remote::{RemoteError, RemoteTap};
pub use status::Status;
pub use transfer::{Share, Transfer, Verdict};
pub use watch::LeaseWatch;
