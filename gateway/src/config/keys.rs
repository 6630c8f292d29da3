//! The keys of clients, operators and workers.

use std::{num::NonZeroU32, str::FromStr, time::Duration};

use http::HeaderMap;
use kvgate_protocol::Key;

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
    /// Its rate limit, if it has one.
    pub rate: Option<Rate>,
}

/// A number of requests in a period. All of them may come at once.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rate {
    pub(crate) count: NonZeroU32,
    pub(crate) period: Duration,
}

impl FromStr for Rate {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let rate = text.trim().split_once('/').and_then(|(count, unit)| {
            let seconds = match &*unit.to_lowercase() {
                "s" | "sec" | "second" => 1,
                "min" | "minute" => 60,
                "h" | "hour" => 3600,
                _ => return None,
            };
            Some(Self { count: count.parse().ok()?, period: Duration::from_secs(seconds) })
        });
        rate.ok_or("expected a rate above zero, such as 10/s, 600/min or 1000/h")
    }
}
