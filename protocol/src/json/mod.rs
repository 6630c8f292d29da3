//! JSON as its own bytes: no tree, and no re-serialising.

mod object;
mod scan;
mod skip;
mod value;

pub use self::{
    object::{Edit, Object},
    scan::JsonError,
    value::{
        each, find, get, is_blank, items, list, members, number, pick, quoted, replace, string,
    },
};
pub(crate) use self::{
    scan::{Scanned, Scanner},
    value::patch,
};
