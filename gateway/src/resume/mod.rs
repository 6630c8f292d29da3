//! Continues a broken stream at another worker, from the token ids so far. Nothing here does I/O.
//!
//! A [`Transcript`] follows a stream's events. After a break it finds a [`Seam`], where the answer can
//! be cut without changing its text, and makes the next worker's events look like the rest of the first's.

mod detokenizer;
mod event;
mod obstacle;
mod seam;
mod template;
mod transcript;

pub(crate) use self::{
    obstacle::Obstacle,
    transcript::{Seam, Transcript},
};

#[cfg(test)]
mod tests;
