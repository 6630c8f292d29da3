use bytes::Bytes;
use http::{HeaderMap, Request};
use http_body_util::BodyExt;
use kvgate_benches::endpoint::text_of;
use kvgate_http::{Client, ClientTls, Download};
use kvgate_protocol::sse;
use serde_json::Value;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    time::timeout,
};

use super::{PATIENCE, json};

/// A client of one server. Dropping a request's future or its stream closes its connection.
#[derive(Clone)]
pub(crate) struct Server(Client);

impl Server {
    pub(crate) fn at(url: &str) -> Self {
        Self(Client::new(url.parse().unwrap(), PATIENCE))
    }

    pub(crate) fn over(&self, tls: ClientTls) -> Self {
        Self(Client::with_tls(self.0.origin().clone(), PATIENCE, Some(tls)))
    }

    /// The status of a request with this key. `None` if there is no answer at all.
    pub(crate) async fn status(
        &self,
        method_and_path: &str,
        key: &str,
        body: impl ToString,
    ) -> Option<u16> {
        let (method, path) = method_and_path.split_once(' ').unwrap();
        let mut head = Request::builder().method(method).uri(path);
        if !key.is_empty() {
            head = head.header("authorization", format!("Bearer {key}"));
        }
        let request = head.body(Bytes::from(body.to_string()).into()).unwrap();
        Some(timeout(PATIENCE, self.0.send(request)).await.unwrap().ok()?.status().as_u16())
    }

    pub(crate) fn url(&self) -> String {
        self.0.origin().to_string()
    }

    pub(crate) async fn get(&self, path: &str) -> Reply {
        self.send(Request::get(path), "").await.rest().await
    }

    pub(crate) async fn post(&self, path: &str, body: impl ToString) -> Reply {
        self.open(path, body).await.rest().await
    }

    pub(crate) async fn complete(&self, body: impl ToString) -> Reply {
        self.post("/v1/completions", body).await
    }

    pub(crate) async fn open(&self, path: &str, body: impl ToString) -> Stream {
        self.send(Request::post(path), body).await
    }

    pub(crate) async fn send(&self, head: http::request::Builder, body: impl ToString) -> Stream {
        let request = head.body(Bytes::from(body.to_string()).into()).unwrap();
        let (head, body) =
            timeout(3 * PATIENCE, self.0.send(request)).await.unwrap().unwrap().into_parts();
        Stream { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub(crate) async fn connect(&self) -> std::io::Result<TcpStream> {
        TcpStream::connect(self.0.origin().authority()).await
    }

    /// Sends these bytes, and returns all that comes back until the server closes.
    pub(crate) async fn raw(&self, bytes: &str) -> String {
        let mut socket = self.connect().await.unwrap();
        let mut reply = Vec::new();
        socket.write_all(bytes.as_bytes()).await.unwrap();
        let _reset = timeout(PATIENCE, socket.read_to_end(&mut reply)).await.unwrap();
        String::from_utf8_lossy(&reply).into_owned()
    }
}

pub(crate) struct Stream {
    pub(crate) status: u16,
    headers: HeaderMap,
    body: Download,
}

impl Stream {
    pub(crate) async fn next(&mut self) -> Option<String> {
        let frame = timeout(PATIENCE, self.body.frame()).await.unwrap()?.unwrap();
        Some(String::from_utf8_lossy(frame.data_ref().unwrap()).into_owned())
    }

    pub(crate) async fn rest(mut self) -> Reply {
        let mut body = String::new();
        while let Some(chunk) = self.next().await {
            body += &chunk;
        }
        Reply { status: self.status, headers: self.headers, body }
    }
}

#[derive(Debug)]
pub(crate) struct Reply {
    pub(crate) status: u16,
    pub(crate) headers: HeaderMap,
    pub(crate) body: String,
}

impl Reply {
    pub(crate) fn json(&self) -> Value {
        json(&self.body)
    }

    pub(crate) fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    /// The reply itself, or each event of a stream.
    pub(crate) fn chunks(&self) -> Vec<Value> {
        if !self.header("content-type").starts_with("text/event-stream") {
            return vec![self.json()];
        }
        sse::data(self.body.as_bytes())
            .filter_map(|data| serde_json::from_slice(data).ok())
            .collect()
    }

    /// The text of a choice of a successful reply, whole or streamed, of chat or completions.
    pub(crate) fn choice(&self, index: u64) -> String {
        assert!(self.status == 200 && !self.body.contains(r#""error""#), "{self:?}");
        let chunks = self.chunks();
        let choices = chunks.iter().flat_map(|chunk| chunk["choices"].as_array().unwrap());
        choices.filter(|choice| choice["index"] == index).map(text_of).collect()
    }

    pub(crate) fn text(&self) -> String {
        self.choice(0)
    }

    /// The status, the cause and the leg of one of our errors, which must name no worker.
    pub(crate) fn error(&self) -> String {
        assert!(!self.body.contains("127.0.0.1"), "{self:?}");
        let chunks = self.chunks();
        let error = &chunks.last().unwrap()["error"];
        assert!(error["message"].is_string() && error["type"].is_string(), "{self:?}");
        format!(
            "{} {} {}",
            self.status,
            error["cause"].as_str().unwrap(),
            error["leg"].as_str().unwrap()
        )
    }
}
