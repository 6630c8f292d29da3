//! A line of the log as one JSON object, with numbers as numbers.

use std::fmt::{self, Debug, Display};

use serde_json::Value;
use tracing::{
    Event, Subscriber,
    field::{Field, Visit},
};
use tracing_subscriber::{
    fmt::{
        FmtContext, FormatEvent, FormatFields,
        format::Writer,
        time::{FormatTime, SystemTime},
    },
    registry::LookupSpan,
};

pub(super) struct JsonLine;

impl<S, N> FormatEvent<S, N> for JsonLine
where
    S: Subscriber + for<'a> LookupSpan<'a>,
    N: for<'a> FormatFields<'a> + 'static,
{
    fn format_event(
        &self,
        _: &FmtContext<'_, S, N>,
        mut line: Writer<'_>,
        event: &Event<'_>,
    ) -> fmt::Result {
        line.write_str(r#"{"timestamp":""#)?;
        SystemTime.format_time(&mut line)?;
        write!(line, r#"","level":"{}""#, event.metadata().level())?;
        let mut members = Members { line, outcome: Ok(()) };
        event.record(&mut members);
        members.outcome?;
        members.line.write_str("}\n")
    }
}

struct Members<'a> {
    line: Writer<'a>,
    outcome: fmt::Result,
}

impl Members<'_> {
    fn add(&mut self, field: &Field, json: impl Display) {
        self.outcome = self.outcome.and(write!(self.line, r#","{}":{json}"#, field.name()));
    }
}

impl Visit for Members<'_> {
    /// Some fields format themselves as JSON, and are not quoted: `*_ms` and `failed_attempts` with
    /// `{:?}`, and `transfer` with `{:#?}`.
    fn record_debug(&mut self, field: &Field, value: &dyn Debug) {
        match field.name() {
            "transfer" => self.add(field, format_args!("{value:#?}")),
            name if name.ends_with("_ms") || name == "failed_attempts" => {
                self.add(field, format_args!("{value:?}"));
            }
            _ => self.add(field, Value::from(format!("{value:?}"))),
        }
    }

    fn record_str(&mut self, field: &Field, value: &str) {
        self.add(field, Value::from(value));
    }

    fn record_bool(&mut self, field: &Field, value: bool) {
        self.add(field, value);
    }

    fn record_u64(&mut self, field: &Field, value: u64) {
        self.add(field, value);
    }

    fn record_i64(&mut self, field: &Field, value: i64) {
        self.add(field, value);
    }

    fn record_f64(&mut self, field: &Field, value: f64) {
        self.add(field, Value::from(value));
    }
}
