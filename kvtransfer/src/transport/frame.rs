//! Messages in a stream of bytes, on verbs and TCP: kind, id, length, payload.

use std::collections::VecDeque;

use bytes::{Buf, Bytes, BytesMut};

use crate::{TransportError, transport::MESSAGE_BYTES_MAX};

const HEADER_BYTES: usize = 13;
/// The most bytes that may queue for a peer that is not receiving.
const QUEUED_BYTES_MAX: usize = 16 * MESSAGE_BYTES_MAX;
const QUEUED_PARTS_MAX: usize = 1 << 16;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Frame {
    Call(u64),
    Reply(u64),
    Ping,
}

/// Reassembles frames. Its buffer grows only with the bytes that arrive, never with a length that a
/// peer claims.
#[derive(Default)]
pub(crate) struct FrameDecoder(BytesMut);

impl FrameDecoder {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend_from_slice(bytes);
    }

    pub(crate) fn next_frame(&mut self) -> Result<Option<(Frame, Bytes)>, TransportError> {
        let Some(mut header) = self.0.get(..HEADER_BYTES) else { return Ok(None) };
        let frame = match (header.get_u8(), header.get_u64()) {
            (0, id) => Frame::Call(id),
            (1, id) => Frame::Reply(id),
            (2, _) => Frame::Ping,
            _ => return Err(TransportError::Malformed),
        };
        let len = header.get_u32() as usize;
        if len > MESSAGE_BYTES_MAX {
            return Err(TransportError::TooLarge);
        }
        if self.0.len() < HEADER_BYTES + len {
            return Ok(None);
        }
        self.0.advance(HEADER_BYTES);
        let payload = self.0.split_to(len).freeze();
        if self.0.is_empty() {
            // Free the buffer, or one large message would keep it large for good.
            self.0 = BytesMut::new();
        }
        Ok(Some((frame, payload)))
    }
}

/// Bytes that wait to be sent.
#[derive(Default)]
pub(super) struct SendQueue {
    parts: VecDeque<Bytes>,
    len: usize,
}

impl SendQueue {
    pub(super) fn push(&mut self, frame: Frame, payload: Bytes) -> Result<(), TransportError> {
        if payload.len() > MESSAGE_BYTES_MAX {
            return Err(TransportError::TooLarge);
        }
        if self.len > QUEUED_BYTES_MAX || self.parts.len() > QUEUED_PARTS_MAX {
            return Err(TransportError::Busy);
        }
        let (kind, id) = match frame {
            Frame::Call(id) => (0, id),
            Frame::Reply(id) => (1, id),
            Frame::Ping => (2, 0),
        };
        let header = [&[kind][..], &id.to_be_bytes(), &(payload.len() as u32).to_be_bytes()];
        self.len += HEADER_BYTES + payload.len();
        self.parts.extend([header.concat().into(), payload]);
        Ok(())
    }

    pub(super) fn parts(&self) -> impl Iterator<Item = &[u8]> {
        self.parts.iter().map(|part| &part[..])
    }

    pub(super) fn advance(&mut self, mut sent: usize) {
        self.len -= sent;
        while let Some(part) = self.parts.front_mut() {
            if part.len() > sent {
                return part.advance(sent);
            }
            sent -= part.len();
            self.parts.pop_front();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_any_cut() {
        let sent = [(Frame::Call(7), "hello"), (Frame::Ping, ""), (Frame::Reply(1 << 40), "x")];
        let sent = sent.map(|(frame, text)| (frame, Bytes::from(text)));
        for cut in 1..50 {
            let mut send_queue = SendQueue::default();
            let mut decoder = FrameDecoder::default();
            let mut got = vec![];
            sent.iter().for_each(|(frame, text)| send_queue.push(*frame, text.clone()).unwrap());
            while send_queue.parts().next().is_some() {
                let bytes: Vec<u8> = send_queue.parts().flatten().copied().take(cut).collect();
                send_queue.advance(bytes.len());
                decoder.push(&bytes);
                got.extend(std::iter::from_fn(|| decoder.next_frame().unwrap()));
            }
            assert_eq!((&got[..], send_queue.len), (&sent[..], 0));
        }
    }

    #[test]
    fn a_claimed_length_reserves_nothing() {
        let with_length = |len: u32| {
            let mut decoder = FrameDecoder::default();
            decoder.push(&[&[0; 9][..], &len.to_be_bytes()].concat());
            (decoder.next_frame(), decoder.0.capacity())
        };
        assert!(matches!(with_length(4 << 20), (Ok(None), ..=64)));
        assert!(matches!(with_length(u32::MAX), (Err(TransportError::TooLarge), ..=64)));
    }
}
