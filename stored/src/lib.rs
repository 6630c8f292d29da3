//! Reads the files that users keep, however they saved or typed them. Errors name the line, in
//! words that need no knowledge of Rust.
//!
//! This crate serves `kvgate` and `kvtransfer`. It is not a stable interface.

mod document;
mod message;
mod spelling;
mod watch;

pub use self::{
    document::{Document, FileError, decode},
    message::{in_plain_words, unknown_key},
    spelling::{TomlError, normal_word, parse_toml},
    watch::Watch,
};
