//! Headers that a proxy must look at.

use http::{HeaderMap, HeaderName, HeaderValue, header};

/// Names a request in every service's log.
pub const REQUEST_ID: HeaderName = HeaderName::from_static("x-request-id");

const REQUEST_ID_BYTES_MAX: usize = 256;

/// The client's id for the request if it is fit for a log line, and else a new one.
pub fn request_id(headers: &HeaderMap) -> HeaderValue {
    let given = headers.get(REQUEST_ID).and_then(|id| id.to_str().ok());
    let given = given.filter(|id| (1..=REQUEST_ID_BYTES_MAX).contains(&id.len()));
    // A copy, since the value itself would keep the connection's whole buffer alive.
    let id = given.map_or_else(|| hex::encode(rand::random::<[u8; 16]>()), str::to_owned);
    HeaderValue::try_from(id).unwrap_or(HeaderValue::from_static("-"))
}

/// Removes what describes one connection or one framing of the body, and so must not be passed on.
pub fn strip_hop_by_hop(headers: &mut HeaderMap) {
    static ALWAYS: [HeaderName; 11] = [
        header::CONNECTION,
        header::CONTENT_LENGTH,
        header::TRANSFER_ENCODING,
        header::HOST,
        header::TE,
        header::TRAILER,
        header::UPGRADE,
        header::EXPECT,
        header::PROXY_AUTHORIZATION,
        // Replies are read on their way, so they must not be compressed.
        header::ACCEPT_ENCODING,
        HeaderName::from_static("keep-alive"),
    ];
    let named: Vec<HeaderValue> = headers.get_all(header::CONNECTION).iter().cloned().collect();
    let named = named.iter().flat_map(|names| names.as_bytes().split(|&byte| byte == b','));
    for name in named.filter_map(|name| str::from_utf8(name.trim_ascii()).ok()) {
        headers.remove(name);
    }
    remove_headers(headers, |name| ALWAYS.contains(name));
}

/// Looks at each name that is there, which is cheaper than looking up each that might be.
pub fn remove_headers(headers: &mut HeaderMap, is_unwanted: impl Fn(&HeaderName) -> bool) {
    while let Some(name) = headers.keys().find(|name| is_unwanted(name)).cloned() {
        headers.remove(name);
    }
}

/// Gives a header this one value, in place of any that it had. With no value, or one that no header
/// can hold, it is removed.
pub fn set_header(
    headers: &mut HeaderMap,
    name: HeaderName,
    value: Option<impl TryInto<HeaderValue>>,
) {
    match value.and_then(|value| value.try_into().ok()) {
        Some(value) => headers.insert(name, value),
        None => headers.remove(name),
    };
}

/// Whether the body is server-sent events.
pub fn is_event_stream(headers: &HeaderMap) -> bool {
    headers
        .get(header::CONTENT_TYPE)
        .is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream"))
}
