//! The keys of clients, operators and workers.

use http::HeaderMap;
use kvgate_http::Key;
use kvgate_protocol::Namespace;
use kvgate_scheduler::{Class, Quota};

/// Who may call, and which key the workers are sent.
#[derive(Clone, Debug)]
pub struct Keys {
    /// If there are any, a client needs one of them.
    pub clients: Vec<ClientKey>,
    /// For the admin routes. Without it they are off.
    pub admin: Option<Key>,
    /// Sent to the workers, in place of the client's key.
    pub engine: Option<Key>,
}

impl Keys {
    /// A key that was meant for this gateway goes no further. Any other is the engines' to check.
    pub(crate) fn swap_for_workers(&self, headers: &mut HeaderMap) {
        match &self.engine {
            Some(key) => key.put_in(headers),
            None if !self.clients.is_empty() => Key::strip(headers),
            None => {}
        }
    }
}

/// A key that clients may use.
#[derive(Clone, Debug)]
pub struct ClientKey {
    /// The secret.
    pub key: Key,
    /// What the log calls it.
    pub name: String,
    /// Whether the operator chose that name. Otherwise it is the key's place in the list.
    pub is_named: bool,
    /// The name of a prefix cache that it shares with other keys.
    pub shared_cache: Option<String>,
    /// The highest class that it may ask for.
    pub class: Class,
    /// What it may ask, or what each of its tenants may.
    pub quota: Quota,
}

impl ClientKey {
    /// A named key's tenant outlives its secret. A place in the list must not stand for a tenant:
    /// when a key is removed, the next one would inherit its responses.
    pub(crate) fn namespace(&self) -> Namespace {
        match self.is_named {
            true => Namespace::default().child("name", self.name.as_bytes()),
            false => Namespace::default().child("key", self.key.digest().as_ref()),
        }
    }
}
