//! Checks the gateway's log: each request's line must account for its time and its failed attempts,
//! and no request may keep waiting for a worker that the gateway has given up on.

use std::time::{Duration, SystemTime};

use serde_json::Value;

const PHASES: [&str; 6] =
    ["read_ms", "queue_ms", "failed_ms", "prefill_ms", "handoff_ms", "decode_ms"];

/// What one phase's lines show.
#[derive(Default)]
pub(super) struct LogReview {
    pub(super) requests: u64,
    /// Those whose phases do not add up, or that have a failed attempt without its cause.
    pub(super) unexplained: u64,
    /// Those whose stream went on at another worker.
    pub(super) resumed: u64,
    /// Those that were answered although their last transfer had failed.
    pub(super) recomputed: u64,
    /// The longest that a request went without an answer after its worker was given up.
    pub(super) longest_wait: Option<Duration>,
}

impl LogReview {
    pub(super) fn of(log: &str) -> Self {
        // UCX writes lines of its own, and a gateway that is killed may leave half a line.
        let lines: Vec<Value> =
            log.lines().filter_map(|line| serde_json::from_str(line).ok()).collect();
        let requests = lines.iter().filter(|line| line["message"] == "request");
        let losses = lines.iter().filter(|line| line["moves_requests"] == true);
        let waits = losses
            .flat_map(|loss| requests.clone().filter_map(move |request| wait_after(loss, request)));
        Self {
            longest_wait: waits.max(),
            recomputed: requests.clone().filter(|request| was_recomputed(request)).count() as u64,
            requests: requests.clone().count() as u64,
            resumed: requests.clone().filter(|request| request["resumes"].is_number()).count()
                as u64,
            unexplained: requests.filter(|request| !is_explained(request)).count() as u64,
        }
    }
}

fn failed_attempts(request: &Value) -> &[Value] {
    request["failed_attempts"].as_array().map_or(&[], Vec::as_slice)
}

fn was_recomputed(request: &Value) -> bool {
    let transfer = request["transfer"]["outcome"].as_str();
    request["outcome"] == "ok" && transfer.is_some_and(|outcome| outcome != "ok")
}

fn is_explained(request: &Value) -> bool {
    let Some(total) = request["total_ms"].as_f64() else { return false };
    let sum: f64 = PHASES.iter().filter_map(|phase| request[phase].as_f64()).sum();
    let failed = failed_attempts(request);
    let is_named = |attempt: &Value| attempt["cause"].is_string() && attempt["ms"].is_number();
    (sum - total).abs() <= (total * 0.05).max(5.0)
        && request["attempts"].as_u64().is_some_and(|attempts| attempts <= failed.len() as u64 + 1)
        && failed.iter().all(is_named)
}

/// `None` unless the request was at that worker, and its answer had not begun.
fn wait_after(loss: &Value, request: &Value) -> Option<Duration> {
    let mut attempts = failed_attempts(request).iter().chain([request]);
    attempts
        .find(|attempt| [&attempt["prefill"], &attempt["decode"]].contains(&&loss["worker"]))?;
    let seconds = |name: &str, unit: f64| {
        request[name].as_f64().map(|time| Duration::from_secs_f64(time * unit))
    };
    let total = seconds("total_ms", 1e-3)?;
    let arrived =
        time_of(request)? - seconds("logged_after_seconds", 1.0).unwrap_or_default() - total;
    let lost_after = time_of(loss)?.duration_since(arrived).ok()?;
    seconds("ttft_ms", 1e-3).unwrap_or(total).checked_sub(lost_after)
}

fn time_of(line: &Value) -> Option<SystemTime> {
    humantime::parse_rfc3339(line["timestamp"].as_str()?).ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    const LOG: &str = r#"{"timestamp":"2026-01-01T00:00:05Z","worker":"d1","moves_requests":true}
{"timestamp":"2026-01-01T00:00:09Z","message":"request","attempts":2,"decode":"d2","total_ms":8000,"ttft_ms":7000,"failed_ms":6900,"decode_ms":1100,"failed_attempts":[{"decode":"d1","cause":"worker_down","ms":6900}]}"#;

    #[test]
    fn a_late_move_a_gap_in_the_phases_and_an_unnamed_attempt_are_found() {
        let review = LogReview::of(LOG);
        assert_eq!((review.requests, review.unexplained), (1, 0));
        assert_eq!(review.longest_wait, Some(Duration::from_secs(3)));
        for (right, wrong) in
            [(r#""failed_ms":6900"#, r#""failed_ms":20"#), (r#""attempts":2"#, r#""attempts":3"#)]
        {
            assert_eq!(LogReview::of(&LOG.replace(right, wrong)).unexplained, 1);
        }
    }
}
