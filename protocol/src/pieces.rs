//! A body that is spliced together without being copied.

use std::{collections::VecDeque, io::IoSlice};

use bytes::{Buf, Bytes};

/// A body of known length in several buffers, which are sent without being joined.
#[derive(Clone, Default)]
pub struct Pieces {
    pieces: VecDeque<Bytes>,
    len: usize,
}

impl Pieces {
    pub(crate) fn push(&mut self, piece: Bytes) {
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

    /// Joins them.
    pub fn into_bytes(mut self) -> Bytes {
        self.pieces.make_contiguous().concat().into()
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
