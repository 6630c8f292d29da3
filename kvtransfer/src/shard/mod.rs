//! KV caches that are divided among ranks, and transfers between engines that divide them differently.
//!
//! Each engine describes its division in a [`Sharding`]. From the two, every rank of decode works
//! out the same plan: which layers and heads it reads from which rank of prefill.

mod pages;
mod plan;
mod sharding;

pub(crate) use self::{
    pages::Selection,
    plan::{Plan, READERS_MAX, Read},
};
pub use self::{
    pages::{GroupedBlocks, Pages, Shard},
    sharding::{LayerSet, ShapeError, Sharding},
};

#[cfg(test)]
mod tests;
