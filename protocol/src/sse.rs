//! Server-sent events.

use std::ops::Range;

use bytes::{Bytes, BytesMut};

/// The end of an OpenAI stream.
pub const DONE: &[u8] = b"data: [DONE]\n\n";

/// One event with `logprobs` for a long prompt can be several megabytes.
const EVENT_BYTES_MAX: usize = 64 << 20;

/// An event outgrew the limit.
#[derive(Debug, thiserror::Error)]
#[error("an event is larger than {EVENT_BYTES_MAX} bytes")]
pub struct EventTooLarge;

/// Cuts a stream only between events, so that another can always follow what was passed on.
#[derive(Default)]
pub struct Framer {
    partial: BytesMut,
}

impl Framer {
    /// Takes the next chunk, and returns the events that are now whole: none, one or more.
    pub fn push(&mut self, chunk: Bytes) -> Result<Bytes, EventTooLarge> {
        if self.partial.is_empty() && chunk.ends_with(b"\n\n") {
            return Ok(chunk);
        }
        let searched = self.partial.len();
        if searched > EVENT_BYTES_MAX {
            return Err(EventTooLarge);
        }
        self.partial.extend_from_slice(&chunk);
        let end = memchr::memrchr_iter(b'\n', &chunk).map(|at| searched + at + 1).find(|&end| {
            self.partial[..end].ends_with(b"\n\n") || self.partial[..end].ends_with(b"\n\r\n")
        });
        let Some(end) = end else { return Ok(Bytes::new()) };
        // The rest is copied out, so that an idle stream does not keep a large buffer.
        let rest = BytesMut::from(&self.partial[end..]);
        Ok(std::mem::replace(&mut self.partial, rest).freeze().slice(..end))
    }
}

/// A line that has a meaning for us.
pub enum Line {
    /// Where the value of an `event:` line stands.
    Name(Range<usize>),
    /// Where the value of a `data:` line stands.
    Data(Range<usize>),
    /// An event ends here.
    End(usize),
}

/// The lines of whole events.
pub fn lines(events: &[u8]) -> impl Iterator<Item = Line> + '_ {
    let mut next = 0;
    memchr::memchr_iter(b'\n', events).filter_map(move |newline| {
        let start = std::mem::replace(&mut next, newline + 1);
        let line = events[start..newline].trim_ascii_end();
        let value = |field: &[u8]| {
            let value = line.strip_prefix(field)?.trim_ascii_start();
            Some(start + line.len() - value.len()..start + line.len())
        };
        if line.is_empty() {
            return Some(Line::End(next));
        }
        value(b"data:").map(Line::Data).or_else(|| value(b"event:").map(Line::Name))
    })
}

/// The values of the `data:` lines of whole events.
pub fn data(events: &[u8]) -> impl Iterator<Item = &[u8]> {
    lines(events)
        .filter_map(|line| if let Line::Data(at) = line { Some(&events[at]) } else { None })
}

/// The events, with each `data:` value for which `map` returns another replaced by that.
pub fn map_data(events: &Bytes, mut map: impl FnMut(&[u8]) -> Option<Vec<u8>>) -> Bytes {
    let mut out = Vec::new();
    let mut copied = 0;
    for line in lines(events) {
        if let Line::Data(at) = line
            && let Some(mapped) = map(&events[at.clone()])
        {
            out.reserve(events.len() - copied);
            out.extend_from_slice(&events[copied..at.start]);
            out.extend_from_slice(&mapped);
            copied = at.end;
        }
    }
    if copied == 0 {
        return events.clone();
    }
    out.extend_from_slice(&events[copied..]);
    out.into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_event_comes_out_with_its_last_byte_however_it_is_cut() {
        let events = ["data: 1\n\n", "event: e\r\ndata:2\r\n\r\n", ": ping\n\n"];
        let stream = events.concat();
        for size in 1..=stream.len() {
            let mut framer = Framer::default();
            let mut out = Vec::new();
            let mut fed = 0;
            for chunk in stream.as_bytes().chunks(size) {
                out.extend(framer.push(Bytes::copy_from_slice(chunk)).unwrap());
                fed += chunk.len();
                let whole =
                    (0..=3).map(|count| events[..count].concat().len()).rfind(|&end| end <= fed);
                assert_eq!(out, stream.as_bytes()[..whole.unwrap()], "chunks of {size}");
            }
        }
        assert_eq!(data(stream.as_bytes()).collect::<Vec<_>>(), [b"1", b"2"]);
    }
}
