//! Follows the frame boundaries in what an HTTP/2 client sends (RFC 9113, sections 3.4 and 4.1).
//! hyper does not tell a connection that is idle from one whose headers have stopped half-way.

const PREFACE_BYTES: usize = 24;
const FRAME_HEADER_BYTES: usize = 9;
const HEADERS: u8 = 0x1;
const CONTINUATION: u8 = 0x9;
const END_HEADERS: u8 = 0x4;

pub(super) struct FrameBoundaries {
    header: [u8; FRAME_HEADER_BYTES],
    header_len: usize,
    payload_left: usize,
    /// Another frame must follow: the preface's `SETTINGS`, or the rest of a request's headers.
    owes_frame: bool,
}

impl FrameBoundaries {
    pub(super) fn new() -> Self {
        let header = [0; FRAME_HEADER_BYTES];
        Self { header, header_len: 0, payload_left: PREFACE_BYTES, owes_frame: true }
    }

    pub(super) fn advance(&mut self, mut bytes: &[u8]) {
        loop {
            let skipped = self.payload_left.min(bytes.len());
            self.payload_left -= skipped;
            let Some((&byte, rest)) = bytes[skipped..].split_first() else { return };
            bytes = rest;
            self.header[self.header_len] = byte;
            self.header_len = (self.header_len + 1) % FRAME_HEADER_BYTES;
            if self.header_len == 0 {
                let [high, middle, low, kind, flags, ..] = self.header;
                self.payload_left = u32::from_be_bytes([0, high, middle, low]) as usize;
                self.owes_frame =
                    matches!(kind, HEADERS | CONTINUATION) && flags & END_HEADERS == 0;
            }
        }
    }

    pub(super) fn is_unfinished(&self) -> bool {
        self.header_len > 0 || self.payload_left > 0 || self.owes_frame
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_same_boundaries_are_found_however_the_bytes_are_split() {
        let frame = |kind, flags| [&[0, 1, 2, kind, flags, 0, 0, 0, 1][..], &[7; 258]].concat();
        let preface = [&[b'P'; PREFACE_BYTES][..], &frame(4, 0)].concat();
        let request = [frame(HEADERS, 0), frame(CONTINUATION, END_HEADERS)].concat();
        let bytes = [&preface[..], &request].concat();
        for size in 1..=bytes.len() {
            let mut boundaries = FrameBoundaries::new();
            let mut seen = 0;
            for piece in bytes.chunks(size) {
                boundaries.advance(piece);
                seen += piece.len();
                let is_boundary = [preface.len(), bytes.len()].contains(&seen);
                assert_eq!(boundaries.is_unfinished(), !is_boundary, "{size} {seen}");
            }
        }
    }
}
