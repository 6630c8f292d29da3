//! A server's host and port, and the path under which it serves.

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
    /// It has a query or a user, or a path with unusual characters.
    #[error("give only the host, the port and perhaps a plain path, such as http://127.0.0.1:8000")]
    Extra,
    /// It is what OpenAI's clients take as their base URL.
    #[error("leave /v1 out of the URL")]
    V1,
}

/// `http://HOST:PORT` or `https://…`, perhaps with a path. The scheme and a trailing slash are
/// optional when it is parsed.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Origin {
    host: String,
    port: u16,
    is_tls: bool,
    /// Empty, or with a slash at its start and none at its end.
    path: String,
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

    /// What comes before the path of every request, as behind an ingress. It may be empty.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The same server at one address of its host.
    #[must_use]
    pub fn at(&self, address: SocketAddr) -> Self {
        Self { is_tls: self.is_tls, path: self.path.clone(), ..address.into() }
    }

    /// The same server, over TLS or not.
    #[must_use]
    pub fn with_tls(self, is_tls: bool) -> Self {
        Self { is_tls, ..self }
    }

    /// Another port of the same host, without TLS.
    #[must_use]
    pub fn with_port(&self, port: u16) -> Self {
        Self { host: self.host.clone(), port, is_tls: false, path: String::new() }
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
        Self { host, port: address.port(), is_tls: false, path: String::new() }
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
        // A URL also stands in the labels of metrics, so its path must need no escapes.
        let path = url.path().trim_end_matches('/');
        let is_plain =
            path.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"/-._~%".contains(&byte));
        if !is_plain || url.query().is_some() || authority.as_str().contains('@') {
            return Err(OriginError::Extra);
        }
        if path == "/v1" {
            return Err(OriginError::V1);
        }
        let port = match authority.port_u16() {
            None if authority.as_str() != authority.host() => return Err(OriginError::Syntax),
            port => port.unwrap_or(if is_tls { 443 } else { 80 }),
        };
        Ok(Self { host: authority.host().to_ascii_lowercase(), port, is_tls, path: path.into() })
    }
}

impl<'de> serde::Deserialize<'de> for Origin {
    fn deserialize<D: serde::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        String::deserialize(deserializer)?.parse().map_err(serde::de::Error::custom)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port, is_tls, path } = self;
        write!(f, "http{}://{host}:{port}{path}", if *is_tls { "s" } else { "" })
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
        assert_eq!(parsed("node:80/pool/East/").as_deref(), Some("http://node:80/pool/East"));
        for text in [
            "",
            "node/a\"b",
            "node/?a",
            ":80",
            "ftp://node",
            "node:99999",
            "node:80/v1",
            "me@node",
            "a b",
        ] {
            assert_eq!(parsed(text), None, "{text}");
        }
    }
}
