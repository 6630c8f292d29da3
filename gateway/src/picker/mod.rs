//! All that is particular to Envoy.

mod body;
mod messages;
mod pick;
mod service;

pub(crate) use self::service::handle_for_proxy;
