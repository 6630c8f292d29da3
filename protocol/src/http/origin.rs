//! A server's host and port.

use std::{fmt, net::SocketAddr, str::FromStr};

use http::Uri;

/// Why text is no [`Origin`].
#[derive(Debug, thiserror::Error)]
pub enum OriginError {
    /// It is no URL at all.
    #[error("expected a URL such as http://127.0.0.1:8000")]
    Syntax,
    /// It is not HTTP.
    #[error("only http:// and https:// are supported")]
    Scheme,
    /// It has a path, a query or a user.
    #[error("give only the host and the port, such as http://127.0.0.1:8000")]
    Extra,
}

/// `http://HOST:PORT` or `https://…`. The scheme and a trailing slash are optional when it is parsed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    host: String,
    port: u16,
    is_tls: bool,
}

impl Origin {
    /// The host, with brackets if it is an IPv6 address.
    pub fn host(&self) -> &str {
        &self.host
    }

    /// The port.
    pub fn port(&self) -> u16 {
        self.port
    }

    /// Whether it is `https://`.
    pub fn is_tls(&self) -> bool {
        self.is_tls
    }

    /// The same server, over TLS or not.
    #[must_use]
    pub fn with_tls(self, is_tls: bool) -> Self {
        Self { is_tls, ..self }
    }

    /// Another port of the same host, without TLS.
    #[must_use]
    pub fn with_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port, is_tls: false }
    }

    /// `HOST:PORT`.
    pub fn authority(&self) -> String {
        format!("{}:{}", self.host, self.port)
    }
}

impl From<SocketAddr> for Origin {
    fn from(address: SocketAddr) -> Self {
        let host = if address.is_ipv6() {
            format!("[{}]", address.ip())
        } else {
            address.ip().to_string()
        };
        Self { host, port: address.port(), is_tls: false }
    }
}

impl FromStr for Origin {
    type Err = OriginError;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim();
        let url = if text.contains("://") { text.to_owned() } else { format!("http://{text}") };
        let url: Uri = url.parse().map_err(|_| OriginError::Syntax)?;
        let authority = url
            .authority()
            .filter(|authority| !authority.host().is_empty())
            .ok_or(OriginError::Syntax)?;
        let is_tls = match url.scheme_str() {
            Some("http") => false,
            Some("https") => true,
            _ => return Err(OriginError::Scheme),
        };
        if url.path() != "/" || url.query().is_some() || authority.as_str().contains('@') {
            return Err(OriginError::Extra);
        }
        let port = match authority.port_u16() {
            None if authority.as_str() != authority.host() => return Err(OriginError::Syntax),
            port => port.unwrap_or(if is_tls { 443 } else { 80 }),
        };
        Ok(Self { host: authority.host().to_ascii_lowercase(), port, is_tls })
    }
}

impl<'de> serde::Deserialize<'de> for Origin {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "http{}://{}:{}", if self.is_tls { "s" } else { "" }, self.host, self.port)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn urls_as_people_type_them() {
        let parsed = |text: &str| text.parse::<Origin>().map(|origin| origin.to_string()).ok();
        for text in ["http://node:8000", "http://node:8000/", "node:8000", " node:8000/\r"] {
            assert_eq!(parsed(text).as_deref(), Some("http://node:8000"), "{text}");
        }
        assert_eq!(parsed("[::1]").as_deref(), Some("http://[::1]:80"));
        assert_eq!(parsed("https://Node/").as_deref(), Some("https://node:443"));
        for text in ["", ":80", "ftp://node", "node:99999", "node:80/v1", "me@node", "a b"] {
            assert_eq!(parsed(text), None, "{text}");
        }
    }
}
