//! What a reply or an event says, in any of the APIs, from one pass over it.

use super::usage::Usage;
use crate::json::{self, Scanned, Scanner};

/// The text of some members, unless they are absent or null, and what others have shown.
#[derive(Default)]
pub(super) struct Outline<'a> {
    pub(super) kind: Option<&'a [u8]>,
    pub(super) object: Option<&'a [u8]>,
    pub(super) error: Option<&'a [u8]>,
    pub(super) code: Option<&'a [u8]>,
    pub(super) status: Option<&'a [u8]>,
    pub(super) stop_reason: Option<&'a [u8]>,
    pub(super) delta: Option<&'a [u8]>,
    pub(super) meta_info: Option<&'a [u8]>,
    /// The `error` of the response that an event wraps.
    pub(super) wrapped_error: Option<&'a [u8]>,
    pub(super) choices: Option<Choices>,
    pub(super) usage: Usage,
    pub(super) has_usage: bool,
    pub(super) has_handoff: bool,
    is_wrapped: bool,
}

#[derive(Clone, Copy, Default)]
pub(super) struct Choices {
    pub(super) count: usize,
    /// Whether any has more than a role.
    pub(super) have_output: bool,
    pub(super) have_failed: bool,
}

impl<'a> Outline<'a> {
    /// Anything but a JSON object says nothing.
    pub(super) fn of(json: &'a [u8]) -> Self {
        let mut outline = Self::default();
        let read = Scanner::new(json).object(|scanner, key| outline.read(scanner, &key.name));
        if read.is_ok() { outline } else { Self::default() }
    }

    /// Reads the value of the member `key`.
    pub(super) fn read(&mut self, scanner: &mut Scanner<'a>, key: &[u8]) -> Scanned {
        match (key, scanner.peek()) {
            (b"choices", Some(b'[')) => {
                let choices = self.choices.insert(Choices::default());
                return scanner.list(|scanner| choices.read(scanner));
            }
            // Events of the Responses and Messages APIs wrap what a whole reply has at its top.
            (b"response" | b"message", Some(b'{')) if !self.is_wrapped => {
                let mut inner = Self { is_wrapped: true, ..Self::default() };
                scanner.object(|scanner, key| inner.read(scanner, &key.name))?;
                self.usage.update(inner.usage);
                self.has_handoff |= inner.has_handoff;
                (self.status, self.wrapped_error) = (self.status.or(inner.status), inner.error);
                return Ok(());
            }
            _ => {}
        }
        let Some(value) = Some(scanner.skip()?).filter(|value| *value != b"null") else {
            return Ok(());
        };
        // SGLang's `/generate` counts in `meta_info`, and Cohere's API in `meta`.
        if matches!(key, b"usage" | b"meta_info" | b"meta") {
            self.usage.read(value);
        }
        match key {
            b"type" => self.kind = Some(value),
            b"object" => self.object = Some(value),
            b"error" => self.error = Some(value),
            b"code" => self.code = Some(value),
            b"status" => self.status = Some(value),
            b"stop_reason" => self.stop_reason = Some(value),
            b"delta" => self.delta = Some(value),
            b"meta_info" => self.meta_info = Some(value),
            b"usage" => self.has_usage = true,
            b"kv_transfer_params" => {
                self.has_handoff = true;
                self.usage.read_handoff(value);
            }
            b"ec_transfer_params" => self.has_handoff = true,
            _ => {}
        }
        Ok(())
    }
}

impl Choices {
    fn read(&mut self, scanner: &mut Scanner<'_>) -> Scanned {
        self.count += 1;
        if scanner.peek() != Some(b'{') {
            return scanner.skip().map(drop);
        }
        scanner.object(|scanner, key| {
            if *key.name == *b"delta" && scanner.peek() == Some(b'{') {
                return scanner.object(|scanner, key| {
                    self.have_output |= !json::is_blank(scanner.skip()?) && *key.name != *b"role";
                    Ok(())
                });
            }
            match (&*key.name, scanner.skip()?) {
                (b"finish_reason", reason) if reason != b"null" => {
                    self.have_output = true;
                    self.have_failed |= matches!(reason, br#""error""# | br#""abort""#);
                }
                (b"text" | b"token_ids", value) => self.have_output |= !json::is_blank(value),
                _ => {}
            }
            Ok(())
        })
    }
}
