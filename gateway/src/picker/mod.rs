//! All that is particular to Envoy.

pub(crate) mod messages;
