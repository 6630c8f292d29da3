//! Where the records of requests go.

use std::{io, sync::Arc};

use http::HeaderMap;
use kvgate_protocol::{ClientRequest, PromptPart, Route};

use super::{
    log_line::log,
    metrics::count,
    request_record::RequestRecord,
    trace_file::TraceFile,
    traces::{Exporter, Span, SpanKind, Trace},
};
use crate::{config::Config, dispatch::Caller};

pub(crate) struct Observer {
    exporter: Option<Arc<Exporter>>,
    trace_file: Option<TraceFile>,
}

impl Observer {
    pub(crate) fn start(config: &Config) -> io::Result<Self> {
        Ok(Self {
            exporter: config.traces.clone().map(Exporter::start),
            trace_file: config.recording.as_ref().map(TraceFile::start).transpose()?,
        })
    }

    /// If the request is traced, `headers` get its `traceparent`.
    pub(crate) fn begin(
        &self,
        route: Route,
        caller: Caller,
        headers: &mut HeaderMap,
    ) -> RequestRecord {
        let exporter = self.exporter.as_ref();
        let trace = exporter.and_then(|exporter| Trace::begin(headers, || exporter.samples()));
        RequestRecord::new(route, caller, headers, trace)
    }

    pub(crate) fn on_body<'a>(
        &self,
        record: &mut RequestRecord,
        request: &ClientRequest,
        parts: &[PromptPart<'_>],
        session: impl FnOnce() -> Option<&'a [u8]>,
    ) {
        let trace_file = self.trace_file.as_ref().filter(|_| record.route.generates());
        record.prompt = trace_file
            .and_then(|trace_file| trace_file.hash(request, parts, session()))
            .map(Box::new);
    }

    /// Writes a record that has [ended](RequestRecord::end) to the trace file, the metrics, the
    /// collector and the log.
    pub(crate) fn publish(&self, record: &mut RequestRecord) {
        if let Some((trace_file, prompt)) = self.trace_file.as_ref().zip(record.prompt.as_ref())
            && record.is_answered()
        {
            trace_file.append(prompt, &record.tokens, record.total);
        }
        count(record);
        // Last, so that a request that shows in a trace or the log is already in the metrics.
        if let Some((exporter, trace)) = self.exporter.as_ref().zip(record.trace.take()) {
            exporter.send(finished(*trace, record));
        }
        log(record);
    }

    /// Waits until the traces and the recording so far are written.
    pub(crate) async fn flush(&self) {
        if let Some(exporter) = &self.exporter {
            exporter.flush().await;
        }
        if let Some(trace_file) = &self.trace_file {
            trace_file.flush().await;
        }
    }
}

fn finished(mut trace: Trace, record: &RequestRecord) -> Trace {
    let start = trace.handed_off.unwrap_or(record.arrived);
    record.transfers.spans(start).for_each(|span| trace.add(span));
    let attributes = vec![
        ("kvgate.request_id", record.id().into()),
        ("kvgate.route", record.route.name().into()),
        ("kvgate.outcome", record.outcome.into()),
    ];
    let request = Span::since("request", SpanKind::Server, record.arrived);
    trace.end(Span { length: record.total, attributes, error: record.error(), ..request });
    trace
}
