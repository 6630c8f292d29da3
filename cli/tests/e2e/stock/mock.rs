//! An engine's HTTP server, which records what it is sent and can be told to misbehave.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use bytes::Bytes;
use http::{HeaderMap, Request, Response};
use http_body_util::{BodyExt, StreamBody};
use hyper::body::{Frame, Incoming};
use kvgate_protocol::http::{Body, Listener, full};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::engines::Fabric;

/// Holds requests until it is cancelled.
pub(super) type Gate = CancellationToken;

pub(super) enum Act {
    /// What the real engine would do.
    Usual,
    /// That, once the gate opens.
    After(Gate),
    /// That, but the reply is replaced.
    UsualThen(Box<Self>),
    Hang,
    /// Closes the connection with no reply.
    Reset,
    Reply(u16, String),
    /// A stream of exactly these chunks.
    Events(Vec<String>),
    /// A stream of the chunks that the test sends. An empty one breaks the connection.
    Live(mpsc::Receiver<String>),
}

impl Act {
    pub(super) fn status(status: u16) -> Self {
        Self::Reply(
            status,
            json!({"error": {"message": "from the engine", "code": status}}).to_string(),
        )
    }

    /// The engine takes its blocks, and streams what the test sends.
    pub(super) fn live() -> (Self, mpsc::Sender<String>) {
        let (sender, receiver) = mpsc::channel(1);
        (Self::UsualThen(Box::new(Self::Live(receiver))), sender)
    }
}

#[derive(Clone)]
pub(super) struct Seen {
    pub(super) path: String,
    pub(super) headers: HeaderMap,
    pub(super) text: String,
    pub(super) json: Value,
}

impl Seen {
    pub(super) fn header(&self, name: &str) -> &str {
        assert!(self.headers.get_all(name).iter().count() <= 1, "{name} is repeated");
        self.headers.get(name).map_or("", |value| value.to_str().unwrap())
    }

    fn is_cleanup(&self) -> bool {
        self.path == "/abort_request" || self.json["prompt"] == json!([1])
    }
}

type Rule = Box<dyn Fn(&Seen) -> Act + Send>;

struct State {
    fabric: Arc<Fabric>,
    role: &'static str,
    model: &'static str,
    /// The LoRA adapters that it lists after its model.
    adapters: Mutex<Vec<&'static str>>,
    seen: Mutex<Vec<Seen>>,
    next: Mutex<VecDeque<Act>>,
    rule: Mutex<Rule>,
    open: AtomicUsize,
}

pub(super) struct Mock {
    state: Arc<State>,
    address: SocketAddr,
    stop: CancellationToken,
}

impl Mock {
    pub(super) fn start(fabric: &Arc<Fabric>, role: &'static str, model: &'static str) -> Self {
        let state = Arc::new(State {
            fabric: Arc::clone(fabric),
            role,
            model,
            adapters: Mutex::default(),
            seen: Mutex::default(),
            next: Mutex::default(),
            rule: Mutex::new(Box::new(|_| Act::Usual)),
            open: AtomicUsize::new(0),
        });
        let mut mock =
            Self { state, address: ([127, 0, 0, 1], 0).into(), stop: CancellationToken::new() };
        mock.listen();
        mock
    }

    pub(super) fn listen(&mut self) {
        let listener = Listener::bind(self.address).unwrap();
        let state = Arc::clone(&self.state);
        self.address = listener.address();
        self.stop = CancellationToken::new();
        let port = self.port();
        tokio::spawn(
            listener
                .serve(self.stop.clone(), move |request| handle(Arc::clone(&state), port, request)),
        );
    }

    /// Closes the port and the idle connections.
    pub(super) async fn shut(&self) {
        self.stop.cancel();
        crate::support::until(true, async || {
            tokio::net::TcpStream::connect(self.address).await.is_err()
        })
        .await;
    }

    pub(super) fn url(&self) -> String {
        format!("http://{}", self.address)
    }

    pub(super) fn port(&self) -> u16 {
        self.address.port()
    }

    pub(super) fn load_adapter(&self, name: &'static str) {
        self.state.adapters.lock().unwrap().push(name);
    }

    /// For the next request that is no clean-up.
    pub(super) fn once(&self, act: Act) {
        self.state.next.lock().unwrap().push_back(act);
    }

    /// For all later ones.
    pub(super) fn always(&self, rule: impl Fn(&Seen) -> Act + Send + 'static) {
        *self.state.rule.lock().unwrap() = Box::new(rule);
    }

    /// The POSTs so far, without clean-ups.
    pub(super) fn seen(&self) -> Vec<Seen> {
        self.state.seen.lock().unwrap().iter().filter(|seen| !seen.is_cleanup()).cloned().collect()
    }

    pub(super) fn last(&self) -> Seen {
        self.seen().pop().unwrap()
    }

    pub(super) fn cleanups(&self) -> Vec<Seen> {
        self.state.seen.lock().unwrap().iter().filter(|seen| seen.is_cleanup()).cloned().collect()
    }

    /// The POSTs whose caller is still there.
    pub(super) fn open(&self) -> usize {
        self.state.open.load(Relaxed)
    }
}

struct Open(Arc<State>);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.open.fetch_sub(1, Relaxed);
    }
}

async fn handle(state: Arc<State>, port: u16, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    if head.method == "GET" {
        let adapters = state.adapters.lock().unwrap();
        return Response::new(full(state.fabric.page(
            head.uri.path(),
            state.model,
            &adapters,
            port,
        )));
    }
    let text =
        String::from_utf8(body.collect().await.unwrap_or_default().to_bytes().into()).unwrap();
    let json = serde_json::from_str(&text).unwrap_or_default();
    let seen = Seen { path: head.uri.to_string(), headers: head.headers, text, json };
    state.seen.lock().unwrap().push(seen.clone());
    state.open.fetch_add(1, Relaxed);
    let open = Open(Arc::clone(&state));

    let scripted = || {
        state.next.lock().unwrap().pop_front().unwrap_or_else(|| state.rule.lock().unwrap()(&seen))
    };
    let mut act = if seen.is_cleanup() { Act::Usual } else { scripted() };
    let chunks = loop {
        act = match act {
            Act::Usual => state.fabric.serve(state.role, port, &seen).await,
            Act::After(gate) => {
                gate.cancelled().await;
                Act::Usual
            }
            Act::UsualThen(then) => {
                state.fabric.serve(state.role, port, &seen).await;
                *then
            }
            Act::Hang => std::future::pending().await,
            Act::Reset => break_connection(),
            Act::Reply(status, body) => {
                let head =
                    Response::builder().status(status).header("content-type", "application/json");
                return head.body(full(body)).unwrap();
            }
            Act::Events(chunks) => {
                let (sender, receiver) = mpsc::channel(chunks.len() + 1);
                chunks.into_iter().for_each(|chunk| sender.try_send(chunk).unwrap());
                break receiver;
            }
            Act::Live(receiver) => break receiver,
        };
    };
    let frames = futures_util::stream::unfold((chunks, open), async |(mut chunks, open)| {
        let chunk = Some(chunks.recv().await?)
            .filter(|chunk| !chunk.is_empty())
            .unwrap_or_else(|| break_connection());
        Some((Ok(Frame::data(Bytes::from(chunk))), (chunks, open)))
    });
    let head = Response::builder().header("content-type", "text/event-stream; charset=utf-8");
    head.body(StreamBody::new(frames).boxed_unsync()).unwrap()
}

/// Ends the connection's task, without the noise of a panic.
fn break_connection() -> ! {
    std::panic::resume_unwind(Box::new(()))
}
