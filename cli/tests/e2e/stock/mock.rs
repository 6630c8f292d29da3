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
use kvgate_http::{Body, Listener, full};
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::engines::{Engine, Fabric};

/// Holds requests until it is cancelled.
pub(super) type Gate = CancellationToken;

pub(super) enum Act {
    /// What the real engine would do.
    Usual,
    /// That, once the gate opens.
    After(Gate),
    /// That, but the reply is replaced.
    UsualThen(Box<Self>),
    /// Another act, once the gate opens.
    Held(Gate, Box<Self>),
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

    /// The engine does its part of the hand-off, and replies with this.
    pub(super) fn answers(reply: impl ToString) -> Self {
        Self::UsualThen(Box::new(Self::Reply(200, reply.to_string())))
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

    pub(super) fn is_cleanup(&self) -> bool {
        self.path == "/abort_request" || self.json["prompt"] == json!([1])
    }
}

type Rule = Box<dyn Fn(&Seen) -> Act + Send>;

type PageRule = Box<dyn Fn(&str) -> Act + Send>;

struct State {
    fabric: Arc<Fabric>,
    engine: Mutex<Engine>,
    seen: Mutex<Vec<Seen>>,
    /// The paths of the GETs so far.
    pages: Mutex<Vec<String>>,
    next: Mutex<VecDeque<Act>>,
    rule: Mutex<Rule>,
    page_rule: Mutex<PageRule>,
    open: AtomicUsize,
}

pub(super) struct Mock {
    state: Arc<State>,
    address: SocketAddr,
    stop: CancellationToken,
}

impl Mock {
    pub(super) fn start(fabric: &Arc<Fabric>, role: &'static str, model: &'static str) -> Self {
        Self::of(fabric, Engine::new(role, model))
    }

    pub(super) fn of(fabric: &Arc<Fabric>, engine: Engine) -> Self {
        let state = Arc::new(State {
            fabric: Arc::clone(fabric),
            engine: Mutex::new(engine),
            seen: Mutex::default(),
            pages: Mutex::default(),
            next: Mutex::default(),
            rule: Mutex::new(Box::new(|_| Act::Usual)),
            page_rule: Mutex::new(Box::new(|_| Act::Usual)),
            open: AtomicUsize::new(0),
        });
        let address = ([127, 0, 0, 1], 0).into();
        let mut mock = Self { state, address, stop: CancellationToken::new() };
        mock.listen();
        mock
    }

    pub(super) fn listen(&mut self) {
        let listener = Listener::bind(self.address).unwrap();
        let state = Arc::clone(&self.state);
        self.address = listener.address();
        self.stop = CancellationToken::new();
        state.engine.lock().unwrap().port = self.port();
        tokio::spawn(
            listener.serve(self.stop.clone(), move |request| handle(Arc::clone(&state), request)),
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
        format!("http://{}{}", self.address, self.state.engine.lock().unwrap().prefix)
    }

    pub(super) fn role(&self) -> &'static str {
        self.state.engine.lock().unwrap().role
    }

    pub(super) fn port(&self) -> u16 {
        self.address.port()
    }

    pub(super) fn load_adapter(&self, name: &'static str) {
        self.state.engine.lock().unwrap().adapters.push(name);
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Engine)) {
        change(&mut self.state.engine.lock().unwrap());
    }

    /// Answers 404 to a request for a model that it does not list now, as vLLM does.
    pub(super) fn check_model_names(&self) {
        let engine = self.state.engine.lock().unwrap().clone();
        self.always(move |seen| match seen.json["model"].as_str() {
            Some(name) if !engine.lists(name) => Act::status(404),
            _ => Act::Usual,
        });
    }

    /// For the next request that is no clean-up.
    pub(super) fn once(&self, act: Act) {
        self.state.next.lock().unwrap().push_back(act);
    }

    /// For all later ones.
    pub(super) fn always(&self, rule: impl Fn(&Seen) -> Act + Send + 'static) {
        *self.state.rule.lock().unwrap() = Box::new(rule);
    }

    /// For all later GETs, by their path.
    pub(super) fn on_page(&self, rule: impl Fn(&str) -> Act + Send + 'static) {
        *self.state.page_rule.lock().unwrap() = Box::new(rule);
    }

    /// How often this path has been asked for with GET.
    pub(super) fn asked_for(&self, path: &str) -> usize {
        self.state.pages.lock().unwrap().iter().filter(|page| *page == path).count()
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

/// A POST whose caller is still there, and whether it has been answered.
struct Open(Arc<State>, Seen, bool);

impl Drop for Open {
    fn drop(&mut self) {
        self.0.fabric.on_request_ended(&self.1, self.2);
        self.0.open.fetch_sub(1, Relaxed);
    }
}

impl State {
    /// Records a request, and says what the test wants done with it.
    fn scripted(self: &Arc<Self>, seen: &Seen, is_page: bool) -> (Act, Option<Open>) {
        if is_page {
            self.pages.lock().unwrap().push(seen.path.clone());
            return (self.page_rule.lock().unwrap()(&seen.path), None);
        }
        self.seen.lock().unwrap().push(seen.clone());
        self.open.fetch_add(1, Relaxed);
        let next = || self.next.lock().unwrap().pop_front();
        let act = match seen.is_cleanup() {
            true => Act::Usual,
            false => next().unwrap_or_else(|| self.rule.lock().unwrap()(seen)),
        };
        (act, Some(Open(Arc::clone(self), seen.clone(), false)))
    }
}

async fn handle(state: Arc<State>, request: Request<Incoming>) -> Response<Body> {
    let (head, body) = request.into_parts();
    let engine = state.engine.lock().unwrap().clone();
    let is_page = head.method == "GET";
    let text =
        String::from_utf8(body.collect().await.unwrap_or_default().to_bytes().into()).unwrap();
    let json = serde_json::from_str(&text).unwrap_or_default();
    let path = head.uri.to_string().strip_prefix(engine.prefix).map(str::to_owned);
    let seen = Seen { path: path.unwrap_or_default(), headers: head.headers, text, json };
    let (mut act, mut open) = match engine.key_for(state.fabric.dialect, &seen.path) {
        _ if seen.path.is_empty() => (Act::status(404), None),
        Some(key) if seen.header("authorization") != format!("Bearer {key}") => {
            (Act::status(401), None)
        }
        _ => state.scripted(&seen, is_page),
    };
    let chunks = loop {
        act = match act {
            Act::Usual if is_page => state.fabric.page(&engine, &seen.path),
            Act::Usual => state.fabric.serve(&engine, &seen).await,
            Act::After(gate) => {
                gate.cancelled().await;
                Act::Usual
            }
            Act::UsualThen(then) => {
                state.fabric.serve(&engine, &seen).await;
                *then
            }
            Act::Held(gate, then) => {
                gate.cancelled().await;
                *then
            }
            Act::Hang => std::future::pending().await,
            Act::Reset => break_connection(),
            Act::Reply(status, body) => {
                open.iter_mut().for_each(|open| open.2 = true);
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
