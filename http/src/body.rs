//! Making bodies, and reading them within bounds.

use std::{io, iter::successors, time::Duration};

use bytes::Bytes;
use http::{HeaderValue, Response, StatusCode, header};
use http_body_util::{BodyExt, Full, combinators::UnsyncBoxBody};
use hyper::body::{Body as HttpBody, Frame, Incoming, SizeHint};
use kvgate_protocol::ApiError;
use tokio::time::{Instant, timeout_at};

/// An upload may fall behind this many bytes a second by one timeout at most.
const UPLOAD_RATE_MIN: f64 = 65_536.0;

/// A body's buffer grows by this factor, so at most a third of its bytes are copied a second time.
const GROWTH: usize = 4;
/// A body that grows past this gets address space for all that it may have, so that it is never
/// copied again. Pages that it does not fill cost no memory.
const COPIED_BYTES_MAX: usize = 4 << 20;

/// The body of any response of ours. An error, from a body that is relayed, cuts the connection.
pub type Body = UnsyncBoxBody<Bytes, io::Error>;

/// A body that is all there.
pub fn full(bytes: impl Into<Bytes>) -> Body {
    Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

fn response(status: StatusCode, content_type: &'static str, text: String) -> Response<Body> {
    let mut response = Response::new(full(text));
    *response.status_mut() = status;
    response.headers_mut().insert(header::CONTENT_TYPE, HeaderValue::from_static(content_type));
    response
}

/// A response of JSON.
pub fn json_response(status: StatusCode, json: &serde_json::Value) -> Response<Body> {
    response(status, "application/json", json.to_string())
}

/// An error as a whole response.
pub fn error_response(error: ApiError) -> Response<Body> {
    error.response().map(full)
}

/// A response in Prometheus's text format.
pub fn metrics_response(text: String) -> Response<Body> {
    response(StatusCode::OK, "text/plain; version=0.0.4; charset=utf-8", text)
}

/// Why a peer's body could not be read.
#[derive(Debug, thiserror::Error)]
pub enum BodyError {
    /// It is over the limit.
    #[error("the body is larger than {0} bytes")]
    TooLarge(usize),
    /// It ended early.
    #[error("the body broke off: {0}")]
    Broken(#[from] io::Error),
}

/// A server's body, from its connection or by way of a proxy.
pub trait ReplyBody: HttpBody<Data = Bytes, Error = io::Error> + Unpin + Send + 'static {}

impl<B: HttpBody<Data = Bytes, Error = io::Error> + Unpin + Send + 'static> ReplyBody for B {}

/// Reads a whole body of at most `limit` bytes.
pub async fn collect(body: impl ReplyBody, limit: usize) -> Result<Bytes, BodyError> {
    collect_paced(body, limit, |_| std::future::ready(())).await
}

/// The same, but after each piece it waits for `pace`, which gets the number of bytes so far.
pub async fn collect_paced<F: Future<Output = ()>>(
    mut body: impl ReplyBody,
    limit: usize,
    pace: impl Fn(usize) -> F,
) -> Result<Bytes, BodyError> {
    let mut whole = Gathered::new(body.size_hint(), limit)?;
    while let Some(frame) = body.frame().await {
        whole.add(&frame?)?;
        pace(whole.bytes.len()).await;
    }
    Ok(whole.bytes.into())
}

/// Reads a client's whole body, as a [`BodyReader`] does.
pub async fn receive(body: Incoming, limit: usize, timeout: Duration) -> Result<Bytes, ApiError> {
    let mut reader = BodyReader::new(body, limit, timeout);
    while !reader.is_finished() {
        reader.read_more().await?;
    }
    Ok(reader.into_bytes())
}

/// A client's body, from its connection or by way of a proxy.
pub trait RequestBody:
    HttpBody<Data = Bytes, Error: std::error::Error + Send + Sync + 'static> + Unpin
{
}

impl<B> RequestBody for B where
    B: HttpBody<Data = Bytes, Error: std::error::Error + Send + Sync + 'static> + Unpin
{
}

/// Reads a client's body a piece at a time. Only the time spent in [`Self::read_more`] counts
/// against the client.
pub struct BodyReader<B = Incoming> {
    body: B,
    limit: usize,
    timeout: Duration,
    /// `None` until the first read.
    gathered: Option<Gathered>,
    waited: Duration,
    is_finished: bool,
}

impl<B: RequestBody> BodyReader<B> {
    /// The body may have at most `limit` bytes, and may never pause for `timeout`.
    pub fn new(body: B, limit: usize, timeout: Duration) -> Self {
        Self { body, limit, timeout, gathered: None, waited: Duration::ZERO, is_finished: false }
    }

    /// Whether all of the body has been read.
    pub fn is_finished(&self) -> bool {
        self.is_finished
    }

    /// The bytes so far.
    pub fn received(&self) -> usize {
        self.gathered.as_ref().map_or(0, |gathered| gathered.bytes.len())
    }

    /// The most bytes that the whole body can have.
    pub fn expected(&self) -> usize {
        let rest = if self.is_finished { Some(0) } else { self.body.size_hint().upper() };
        rest.map_or(self.limit, |rest| self.received().saturating_add(rest as usize))
    }

    /// Waits for the next piece, or for the end.
    pub async fn read_more(&mut self) -> Result<(), ApiError> {
        let gathered = match &mut self.gathered {
            Some(gathered) => gathered,
            none => none.insert(Gathered::new(self.body.size_hint(), self.limit)?),
        };
        let earned = Duration::from_secs_f64(gathered.bytes.len() as f64 / UPLOAD_RATE_MIN);
        let limit = self.timeout.saturating_sub(self.waited.saturating_sub(earned));
        let start = Instant::now();
        let frame = timeout_at(start + limit, self.body.frame()).await.map_err(|_| {
            ApiError::new(StatusCode::REQUEST_TIMEOUT, "slow_body", "the body arrived too slowly")
        })?;
        self.waited += start.elapsed();
        self.is_finished = frame.is_none() || self.body.is_end_stream();
        if let Some(frame) = frame {
            gathered.add(&frame.map_err(|error| BodyError::Broken(io::Error::other(error)))?)?;
        }
        Ok(())
    }

    /// All that has been read.
    pub fn into_bytes(self) -> Bytes {
        self.gathered.map(|gathered| gathered.bytes.into()).unwrap_or_default()
    }
}

impl From<BodyError> for ApiError {
    fn from(error: BodyError) -> Self {
        match error {
            BodyError::TooLarge(_) => {
                Self::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", error.to_string())
            }
            BodyError::Broken(_) => Self::invalid(error.to_string()),
        }
    }
}

/// Frames are copied out, since each may keep a whole read buffer alive.
///
/// The buffer grows as bytes arrive. If every queued body allocated its full size up front, none could
/// reuse the memory that the allocator still keeps from the body before it.
struct Gathered {
    bytes: Vec<u8>,
    /// The length that the body has declared, or 0.
    declared: usize,
    limit: usize,
}

impl Gathered {
    fn new(size: SizeHint, limit: usize) -> Result<Self, BodyError> {
        let declared = usize::try_from(size.lower()).ok().filter(|&len| len <= limit);
        Ok(Self { bytes: Vec::new(), declared: declared.ok_or(BodyError::TooLarge(limit))?, limit })
    }

    fn add(&mut self, frame: &Frame<Bytes>) -> Result<(), BodyError> {
        let data = frame.data_ref().map_or(&[][..], |data| data);
        let needed = self.bytes.len() + data.len();
        if needed > self.bytes.capacity() {
            let most = if needed <= self.declared { self.declared } else { self.limit };
            // Counted down from the most, so that the last step ends exactly there.
            let sizes = successors(Some(most), |size| Some(size / GROWTH));
            let size = sizes.take_while(|&size| size >= needed).last();
            let size = size.ok_or(BodyError::TooLarge(self.limit))?;
            let size = if size > COPIED_BYTES_MAX { most } else { size };
            // If there is not that much address space, the vector grows as usual.
            let _ = self.bytes.try_reserve_exact(size - self.bytes.len());
        }
        self.bytes.extend_from_slice(data);
        Ok(())
    }
}
