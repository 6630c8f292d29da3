//! Stop strings, which may span tokens.

/// Holds back text for as long as it may be the start of a stop string.
pub(crate) struct StopFilter<'a> {
    stops: &'a [String],
    held: String,
}

impl<'a> StopFilter<'a> {
    pub(crate) fn new(stops: &'a [String]) -> Self {
        Self { stops, held: String::new() }
    }

    /// Returns the text that can be sent, and whether a stop string came right after it.
    pub(crate) fn push(&mut self, text: &str) -> (String, bool) {
        self.held.push_str(text);
        if let Some(at) = self.stops.iter().filter_map(|stop| self.held.find(stop)).min() {
            self.held.truncate(at);
            return (self.flush(), true);
        }
        let may_start_stop =
            |&at: &usize| self.stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let keep_from = self.held.char_indices().map(|(at, _)| at).find(may_start_stop);
        (self.held.drain(..keep_from.unwrap_or(self.held.len())).collect(), false)
    }

    pub(crate) fn flush(&mut self) -> String {
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_part_of_a_stop_string_is_sent_and_nothing_else_is_lost() {
        let stops = ["é!x".to_owned()];
        let mut filter = StopFilter::new(&stops);
        assert_eq!(filter.push("café"), ("caf".into(), false));
        assert_eq!(filter.push("!"), (String::new(), false));
        assert_eq!(filter.push("é"), ("é!".into(), false));
        assert_eq!(filter.push("!xyz"), (String::new(), true));
    }
}
