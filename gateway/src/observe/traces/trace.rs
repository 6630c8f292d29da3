//! A request's spans, and their encoding in OTLP.

use std::time::{Duration, Instant, SystemTime};

use http::{HeaderMap, HeaderName};
use kvgate_http::set_header;
use serde_json::{Value, json};

const TRACEPARENT: HeaderName = HeaderName::from_static("traceparent");
/// Retries and ranks add spans.
const SPANS_MAX: usize = 256;

/// As OTLP numbers them.
#[derive(Clone, Copy)]
pub(crate) enum SpanKind {
    Internal = 1,
    Server = 2,
    Client = 3,
}

#[derive(Clone)]
pub(crate) struct Span {
    pub(crate) name: &'static str,
    pub(crate) kind: SpanKind,
    pub(crate) start: Instant,
    pub(crate) length: Duration,
    pub(crate) attributes: Vec<(&'static str, String)>,
    /// The cause, if it failed.
    pub(crate) error: Option<&'static str>,
}

impl Span {
    /// From `start` until now.
    pub(crate) fn since(name: &'static str, kind: SpanKind, start: Instant) -> Self {
        Self { name, kind, start, length: start.elapsed(), attributes: Vec::new(), error: None }
    }
}

#[derive(Clone)]
pub(crate) struct Trace {
    id: u128,
    /// The client's span.
    parent: Option<u64>,
    /// The request's span, of which all others are children, the engines' too.
    root: u64,
    spans: Vec<Span>,
    /// When the last hand-off went to decode.
    pub(crate) handed_off: Option<Instant>,
}

impl Trace {
    /// `None` if the request is not sampled. Its headers then pass on as they are.
    /// `samples` decides if the client has not.
    pub(crate) fn begin(headers: &mut HeaderMap, samples: impl FnOnce() -> bool) -> Option<Self> {
        let given = headers.get(TRACEPARENT).and_then(|value| parse_parent(value.to_str().ok()?));
        let (id, parent) = match given {
            Some((id, parent, is_sampled)) => is_sampled.then_some((id, Some(parent)))?,
            None => samples().then(|| (rand::random::<u128>().max(1), None))?,
        };
        let root = span_id();
        set_header(headers, TRACEPARENT, Some(format!("00-{id:032x}-{root:016x}-01")));
        Some(Self { id, parent, root, spans: Vec::new(), handed_off: None })
    }

    pub(crate) fn add(&mut self, span: Span) {
        if self.spans.len() < SPANS_MAX {
            self.spans.push(span);
        }
    }

    pub(crate) fn end(&mut self, request: Span) {
        self.spans.push(request);
    }

    /// In OTLP's JSON encoding.
    pub(super) fn encode(&self) -> impl Iterator<Item = Value> {
        let now = Instant::now();
        let epoch = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.spans.iter().map(move |span| {
            let (id, parent) = match span.kind {
                SpanKind::Server => (self.root, self.parent),
                _ => (span_id(), Some(self.root)),
            };
            let start = epoch.saturating_sub(now - span.start);
            json!({
                "traceId": format!("{:032x}", self.id),
                "spanId": format!("{id:016x}"),
                "parentSpanId": parent.map(|id| format!("{id:016x}")).unwrap_or_default(),
                "name": span.name,
                "kind": span.kind as u8,
                "startTimeUnixNano": start.as_nanos().to_string(),
                "endTimeUnixNano": start.saturating_add(span.length).as_nanos().to_string(),
                "attributes": Vec::from_iter(span.attributes.iter().map(|(key, value)| attribute(key, value))),
                "status": span.error.map_or_else(|| json!({}), |cause| json!({"code": 2, "message": cause})),
            })
        })
    }
}

pub(super) fn attribute(key: &str, value: &str) -> Value {
    json!({"key": key, "value": {"stringValue": value}})
}

fn span_id() -> u64 {
    rand::random::<u64>().max(1)
}

/// W3C's `traceparent`: the trace, the span, and whether it is sampled.
fn parse_parent(text: &str) -> Option<(u128, u64, bool)> {
    let mut fields = text.split('-');
    let mut field = |digits| {
        let is_hex =
            |field: &&str| field.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'));
        let field = fields.next().filter(|field| field.len() == digits).filter(is_hex)?;
        u128::from_str_radix(field, 16).ok()
    };
    let version = field(2)?;
    let id = field(32)?;
    let parent = field(16)?;
    let flags = field(2)?;
    (version != 0xff && id != 0 && parent != 0).then_some((id, parent as u64, flags & 1 == 1))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_well_formed_parent_is_followed() {
        let text = |id: &str, flags| format!("00-{id:0>32}-00000000000000ab-{flags}");
        assert_eq!(parse_parent(&text("1f", "03")), Some((0x1f, 0xab, true)));
        assert_eq!(parse_parent(&text("1f", "00")), Some((0x1f, 0xab, false)));
        for text in [text("0", "01"), text("1F", "01"), text("1f", "+1"), text("1f", ""), "".into()]
        {
            assert_eq!(parse_parent(&text), None, "{text}");
        }
    }
}
