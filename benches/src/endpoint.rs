//! A client of any OpenAI endpoint.

use std::time::{Duration, Instant};

use bytes::Bytes;
use http::{HeaderValue, Method, Request, Uri, header};
use http_body_util::BodyExt;
use kvgate_http::{Client, Download, Key, Origin, collect};
use kvgate_protocol::{
    Pieces,
    reply::{self, Events},
    sse::{self, Framer},
};
use serde_json::Value;
use tokio::time::timeout;

use crate::load::LoadError;

const REPLY_BYTES_MAX: usize = 64 << 20;

/// The timing and the usage of one chat completion.
#[derive(Default)]
pub(crate) struct Answer {
    /// When each chunk with text arrived, counted from the start of the request.
    pub(crate) token_times: Vec<Duration>,
    pub(crate) usage: Value,
}

impl Answer {
    pub(crate) fn tokens(&self) -> u64 {
        self.usage["completion_tokens"].as_u64().unwrap_or(0)
    }
}

pub(crate) async fn with_timeout<T>(
    limit: Duration,
    work: impl Future<Output = Result<T, String>>,
) -> Result<T, String> {
    timeout(limit, work).await.unwrap_or_else(|_| Err("timed out".into()))
}

/// A client of one endpoint. Each error is a short description, and reports count failures by it.
pub(crate) struct Endpoint {
    client: Client,
    key: Option<Key>,
}

impl Endpoint {
    pub(crate) fn new(url: &Origin, key: Option<&Key>, connect_timeout: Duration) -> Self {
        Self { client: Client::new(url.clone(), connect_timeout), key: key.cloned() }
    }

    async fn send(
        &self,
        method: Method,
        path: &'static str,
        body: Pieces,
    ) -> Result<Download, String> {
        let mut request = Request::new(body);
        *request.method_mut() = method;
        *request.uri_mut() = Uri::from_static(path);
        request
            .headers_mut()
            .insert(header::CONTENT_TYPE, HeaderValue::from_static("application/json"));
        self.key.iter().for_each(|key| key.put_in(request.headers_mut()));
        let response = self.client.send(request).await.map_err(|error| error.to_string())?;
        match response.status() {
            status if status.is_success() => Ok(response.into_body()),
            status => Err(format!("HTTP {}", status.as_u16())),
        }
    }

    /// Returns the model `named`, or else the first model that the endpoint lists.
    pub(crate) async fn model(
        &self,
        named: Option<&str>,
        limit: Duration,
    ) -> Result<String, LoadError> {
        let Some(named) = named else {
            let listed = with_timeout(limit, self.first_model()).await;
            return listed.map_err(|cause| LoadError::NoModel(self.client.origin().clone(), cause));
        };
        Ok(named.to_owned())
    }

    async fn first_model(&self) -> Result<String, String> {
        let list =
            read_json(self.send(Method::GET, "/v1/models", Pieces::default()).await?).await?;
        list["data"][0]["id"].as_str().map(str::to_owned).ok_or_else(|| "it lists none".into())
    }

    pub(crate) async fn chat(
        &self,
        body: Bytes,
        stream: bool,
        sent: Instant,
    ) -> Result<Answer, String> {
        let mut download = self.send(Method::POST, "/v1/chat/completions", body.into()).await?;
        let mut answer = Answer::default();
        if !stream {
            answer.usage = read_json(download).await?["usage"].clone();
            return Ok(answer);
        }
        let mut framer = Framer::default();
        let mut is_complete = false;
        while let Some(Ok(frame)) = download.frame().await {
            let events = framer
                .push(frame.into_data().unwrap_or_default())
                .map_err(|error| error.to_string())?;
            let found = Events::inspect(&events);
            if found.failure.is_some() {
                return Err("an error in the stream".into());
            }
            is_complete |= found.is_complete;
            for chunk in
                sse::data(&events).filter_map(|data| serde_json::from_slice::<Value>(data).ok())
            {
                let delta = &chunk["choices"][0]["delta"];
                let has = |field: &str| delta[field].as_str().is_some_and(|text| !text.is_empty());
                if ["content", "reasoning", "reasoning_content"].into_iter().any(has) {
                    answer.token_times.push(sent.elapsed());
                }
                if chunk["usage"].is_object() {
                    answer.usage = chunk["usage"].clone();
                }
            }
        }
        if is_complete { Ok(answer) } else { Err("the stream broke off".into()) }
    }
}

async fn read_json(download: Download) -> Result<Value, String> {
    let bytes = collect(download, REPLY_BYTES_MAX).await.map_err(|error| error.to_string())?;
    if reply::failure(&bytes).is_some() {
        return Err("an error under status 200".into());
    }
    serde_json::from_slice(&bytes).map_err(|_| "the reply is not JSON".into())
}
