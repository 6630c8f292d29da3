//! A trace's times: their unit, and dates in the ways that people write them.

use jiff::{civil::DateTime, fmt::strtime, tz::Offset};
use serde::Serialize;

use super::{Row, TraceError};

/// Seconds since 1970 in the years 2001 to 2286. No trace that counts from its start gets there.
const EPOCH_SECONDS: std::ops::Range<f64> = 1e9..1e10;
/// A trace spans under 300 years.
const MILLIS_MAX: f64 = 1e13;
/// The rate of fewer requests says little about their unit.
const RATE_REQUESTS_MIN: usize = 20;
/// Plausible rates. Misread as milliseconds, a trace in seconds seems faster than these, and a
/// trace in microseconds slower.
const REQUESTS_PER_S: std::ops::RangeInclusive<f64> = 0.01..=1100.0;
const TOKENS_PER_S_MAX: f64 = 5e6;
/// Timestamps in milliseconds rarely have fractions, so a trace with fractions is doubted above
/// this lower rate.
const REQUESTS_PER_S_IF_FRACTIONS: f64 = 10.0;

const DATES: [&str; 6] = ["%Y-%m-%d", "%Y/%m/%d", "%d.%m.%Y", "%m/%d/%Y", "%d/%m/%Y", "%d-%m-%Y"];
const TIMES: [&str; 5] =
    ["%H:%M:%S%.f", "%H:%M:%S%.f%:z", "%H:%M:%S%.f%z", "%H:%M:%S%.fZ", "%I:%M:%S%.f %p"];

/// The unit of a trace's timestamps.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, clap::ValueEnum, strum::Display,
)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
#[allow(missing_docs, reason = "each would be repeated in the flag's help")]
pub enum TimeUnit {
    S,
    #[default]
    Ms,
    Us,
    Ns,
}

impl TimeUnit {
    fn millis(self) -> f64 {
        match self {
            Self::S => 1e3,
            Self::Ms => 1.0,
            Self::Us => 1e-3,
            Self::Ns => 1e-6,
        }
    }
}

/// Turns the times of sorted rows into milliseconds after the first. Returns the unit that they had.
pub(super) fn to_millis(rows: &mut [Row], unit: Option<TimeUnit>) -> Result<TimeUnit, TraceError> {
    let start = rows.first().ok_or(TraceError::File("it has no requests".into()))?.timestamp;
    let since_1970 = [TimeUnit::S, TimeUnit::Ms, TimeUnit::Us, TimeUnit::Ns]
        .into_iter()
        .find(|unit| EPOCH_SECONDS.contains(&(start * unit.millis() / 1e3)));
    let known = unit.or(since_1970);
    let unit = known.unwrap_or_default();
    let is_sound = |row: &&Row| (0.0..MILLIS_MAX).contains(&(row.timestamp * unit.millis()));
    if let Some(row) = rows.iter().find(|row| !is_sound(row)) {
        return Err(TraceError::Line(row.line, format!("timestamp must be a time in {unit}")));
    }
    if known.is_none() {
        check_rate(rows)?;
    }
    for row in rows {
        row.timestamp = (row.timestamp - start) * unit.millis();
        row.duration = row.duration.map(|duration| duration * unit.millis());
    }
    Ok(unit)
}

/// Refuses a trace whose rate suggests that its times are not Mooncake's milliseconds.
fn check_rate(rows: &[Row]) -> Result<(), TraceError> {
    let [first, .., last] = rows else { return Ok(()) };
    let seconds = (last.timestamp - first.timestamp) / 1e3;
    let rate = (rows.len() - 1) as f64 / seconds;
    let tokens_per_s = rows.iter().map(|row| row.input_length as f64).sum::<f64>() / seconds;
    let has_fractions = rows.iter().any(|row| row.timestamp.fract() != 0.0);
    let is_odd = !REQUESTS_PER_S.contains(&rate) || tokens_per_s > TOKENS_PER_S_MAX;
    if seconds > 0.0
        && ((is_odd && rows.len() >= RATE_REQUESTS_MIN)
            || (has_fractions && rate > REQUESTS_PER_S_IF_FRACTIONS))
    {
        return Err(TraceError::File(format!(
            "if its timestamps are milliseconds, it has {rate:.3} requests a second over {seconds:.3} s. \
             Give their unit with --trace-time-unit s, ms, us or ns"
        )));
    }
    Ok(())
}

/// Sets each row's timestamp from its cell. Returns whether those are dates, which become seconds.
pub(super) fn read_column(rows: &mut [Row], cells: &[String]) -> Result<bool, TraceError> {
    let are_dates = cells.first().is_some_and(|first| first.parse::<f64>().is_err());
    let mut readings = match are_dates {
        true => {
            Vec::from_iter(DATES.iter().map(|date| read_all(cells, |cell| seconds(date, cell))))
        }
        false => vec![read_all(cells, |cell| cell.parse().ok())],
    };
    let longest = readings.iter().map(Vec::len).max().unwrap_or(0);
    if let Some((row, cell)) = rows.get(longest).zip(cells.get(longest)) {
        let cause = "is no number, and no date with its seconds, such as 2023-11-16 18:15:46.68";
        return Err(TraceError::Line(row.line, format!("`{}` {cause}", cell.escape_debug())));
    }
    readings.retain(|reading| reading.len() == longest);
    let gaps =
        |times: &[f64]| Vec::from_iter(times.windows(2).map(|pair| (pair[1] - pair[0]).round()));
    if readings.windows(2).any(|pair| gaps(&pair[0]) != gaps(&pair[1])) {
        let cause = "its dates could begin with the day or with the month: save them as 2023-11-16";
        return Err(TraceError::File(cause.into()));
    }
    rows.iter_mut().zip(readings.swap_remove(0)).for_each(|(row, time)| row.timestamp = time);
    Ok(are_dates)
}

/// Stops at the first cell that cannot be read.
fn read_all(cells: &[String], read: impl Fn(&str) -> Option<f64>) -> Vec<f64> {
    cells.iter().map_while(|cell| read(cell)).collect()
}

/// The seconds since 1970. A time without an offset is taken as UTC.
fn seconds(date_format: &str, cell: &str) -> Option<f64> {
    let (date, time) = cell.split_once([' ', 'T'])?;
    let date = strtime::parse(date_format, date).ok()?.to_date().ok()?;
    let time = TIMES.iter().find_map(|format| strtime::parse(format, time).ok())?;
    // A year of two digits is of this century.
    let date =
        if date.year() < 100 { date.with().year(2000 + date.year()).build().ok()? } else { date };
    let moment = DateTime::from_parts(date, time.to_time().ok()?);
    let moment = time.offset().unwrap_or(Offset::UTC).to_timestamp(moment).ok()?;
    Some(moment.as_duration().as_secs_f64())
}
