//! A body that is spliced together without being copied.

use std::{collections::VecDeque, io::IoSlice, ops::Range};

use bytes::{Buf, Bytes};

/// Anything shorter is copied, which costs less than a piece of its own.
const SHARED_BYTES_MIN: usize = 2048;

/// A body of known length in several buffers, which are sent without being joined.
#[derive(Clone, Default)]
pub struct Pieces {
    pieces: VecDeque<Bytes>,
    len: usize,
}

impl Pieces {
    fn push(&mut self, piece: Bytes) {
        if !piece.is_empty() {
            self.len += piece.len();
            self.pieces.push_back(piece);
        }
    }

    /// Puts `piece` before the others.
    pub fn push_front(&mut self, piece: Bytes) {
        self.len += piece.len();
        self.pieces.push_front(piece);
    }

    pub(crate) fn iter(&self) -> impl Iterator<Item = &Bytes> {
        self.pieces.iter()
    }

    /// Joins them.
    pub fn into_bytes(mut self) -> Bytes {
        match self.pieces.make_contiguous() {
            [only] => std::mem::take(only),
            pieces => pieces.concat().into(),
        }
    }
}

pub(crate) struct PiecesBuilder {
    pieces: Pieces,
    copied: Vec<u8>,
}

impl PiecesBuilder {
    /// For an edit of a text of this length.
    pub(crate) fn for_about(length: usize) -> Self {
        let copied = Vec::with_capacity(if length < SHARED_BYTES_MIN { length + 512 } else { 0 });
        Self { pieces: Pieces::default(), copied }
    }

    pub(crate) fn copy(&mut self, bytes: &[u8]) {
        self.copied.extend_from_slice(bytes);
    }

    /// A JSON key, with its colon.
    pub(crate) fn copy_key(&mut self, name: &str) {
        // Writing to a vector cannot fail.
        let _ = serde_json::to_writer(&mut self.copied, name);
        self.copied.push(b':');
    }

    pub(crate) fn share(&mut self, bytes: &Bytes, range: Range<usize>) {
        if range.len() < SHARED_BYTES_MIN {
            return self.copy(&bytes[range]);
        }
        self.pieces.push(std::mem::take(&mut self.copied).into());
        self.pieces.push(bytes.slice(range));
    }

    pub(crate) fn finish(mut self) -> Pieces {
        self.pieces.push(self.copied.into());
        self.pieces
    }
}

impl From<Bytes> for Pieces {
    fn from(bytes: Bytes) -> Self {
        let mut pieces = Self::default();
        pieces.push(bytes);
        pieces
    }
}

impl Buf for Pieces {
    fn remaining(&self) -> usize {
        self.len
    }

    fn chunk(&self) -> &[u8] {
        self.pieces.front().map_or(&[], |piece| piece)
    }

    fn chunks_vectored<'a>(&'a self, slices: &mut [IoSlice<'a>]) -> usize {
        slices
            .iter_mut()
            .zip(&self.pieces)
            .map(|(slice, piece)| *slice = IoSlice::new(piece))
            .count()
    }

    fn copy_to_bytes(&mut self, count: usize) -> Bytes {
        let within_one = self.pieces.front().filter(|piece| count <= piece.len());
        let bytes =
            within_one.map_or_else(|| self.clone().into_bytes(), Bytes::clone).slice(..count);
        self.advance(count);
        bytes
    }

    fn advance(&mut self, mut count: usize) {
        self.len -= count;
        while let Some(piece) = self.pieces.pop_front_if(|piece| piece.len() <= count) {
            count -= piece.len();
        }
        if let Some(piece) = self.pieces.front_mut() {
            piece.advance(count);
        }
    }
}
