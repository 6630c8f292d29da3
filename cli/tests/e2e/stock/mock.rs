//! A mock engine that records what it is sent, and can be told to misbehave.

use std::{
    collections::VecDeque,
    net::SocketAddr,
    sync::{Arc, atomic::Ordering::Relaxed},
};

use kvgate_benches::mock::{Act, Engine, Fabric, Gate, MockEngine, Seen};
use kvgate_http::Listener;
use parking_lot::Mutex;
use tokio::{net::TcpStream, sync::mpsc};
use tokio_util::sync::CancellationToken;

use crate::support::until;

type Rule = Box<dyn Fn(&Seen) -> Act + Send>;

#[derive(Default)]
struct Script {
    seen: Vec<Seen>,
    next: VecDeque<Act>,
    rule: Option<Rule>,
    page_rule: Option<Rule>,
}

impl Script {
    fn act(&mut self, seen: &Seen) -> Act {
        self.seen.push(seen.clone());
        let follow = |rule: &Option<Rule>| rule.as_ref().map_or(Act::Usual, |rule| rule(seen));
        if seen.is_page {
            follow(&self.page_rule)
        } else if seen.is_cleanup() {
            Act::Usual
        } else {
            self.next.pop_front().unwrap_or_else(|| follow(&self.rule))
        }
    }
}

pub(super) struct Mock {
    server: Arc<MockEngine>,
    script: Arc<Mutex<Script>>,
    address: SocketAddr,
    stop: CancellationToken,
}

impl Mock {
    pub(super) fn start(fabric: &Arc<Fabric>, role: &'static str, model: &'static str) -> Self {
        Self::of(fabric, Engine::new(role, model))
    }

    pub(super) fn of(fabric: &Arc<Fabric>, engine: Engine) -> Self {
        let script = Arc::new(Mutex::new(Script::default()));
        let shared = Arc::clone(&script);
        let server = MockEngine::new(fabric, engine, move |seen| shared.lock().act(seen));
        let address = ([127, 0, 0, 1], 0).into();
        let mut mock = Self { server, script, address, stop: CancellationToken::new() };
        mock.listen();
        mock
    }

    pub(super) fn listen(&mut self) {
        let listener = Listener::bind(self.address).unwrap();
        self.address = listener.address();
        self.stop = CancellationToken::new();
        Arc::clone(&self.server).serve(listener, self.stop.clone());
    }

    /// Closes the port and the idle connections.
    pub(super) async fn shut(&self) {
        self.stop.cancel();
        until(true, async || TcpStream::connect(self.address).await.is_err()).await;
    }

    pub(super) fn url(&self) -> String {
        format!("http://{}{}", self.address, self.server.engine.lock().prefix)
    }

    pub(super) fn role(&self) -> &'static str {
        self.server.engine.lock().role
    }

    pub(super) fn port(&self) -> u16 {
        self.address.port()
    }

    pub(super) fn load_adapter(&self, name: &'static str) {
        self.change(|engine| engine.adapters.push(name));
    }

    pub(super) fn change(&self, change: impl FnOnce(&mut Engine)) {
        change(&mut self.server.engine.lock());
    }

    /// Answers 404 to a request for a model that it does not list now, as vLLM does.
    pub(super) fn check_model_names(&self) {
        let Engine { model, other_names, adapters, .. } = self.server.engine.lock().clone();
        let listed = [vec![model], other_names, adapters].concat();
        self.always(move |seen| match seen.json["model"].as_str() {
            Some(name) if !listed.contains(&name) => Act::status(404),
            _ => Act::Usual,
        });
    }

    /// For the next request that is no clean-up.
    pub(super) fn once(&self, act: Act) {
        self.script.lock().next.push_back(act);
    }

    /// The next request gets a stream that begins with `first`, and goes on with what is sent.
    pub(super) fn stream(&self, first: String) -> mpsc::Sender<String> {
        let (live, chunks) = Act::live();
        self.once(live);
        chunks.try_send(first).unwrap();
        chunks
    }

    /// Runs `request`, whose leg waits here until `meanwhile` is over, and then gets `act`.
    pub(super) async fn hold<T>(
        &self,
        act: Act,
        request: impl Future<Output = T>,
        meanwhile: impl Future<Output = ()>,
    ) -> T {
        let gate = Gate::new();
        self.once(Act::Held(gate.clone(), Box::new(act)));
        let release = async {
            until(1, async || self.open()).await;
            meanwhile.await;
            gate.cancel();
        };
        tokio::join!(request, release).0
    }

    /// For all later requests.
    pub(super) fn always(&self, rule: impl Fn(&Seen) -> Act + Send + 'static) {
        self.script.lock().rule = Some(Box::new(rule));
    }

    /// For all later GETs, by their path.
    pub(super) fn on_page(&self, rule: impl Fn(&str) -> Act + Send + 'static) {
        self.script.lock().page_rule = Some(Box::new(move |seen| rule(&seen.path)));
    }

    /// For all later GETs of this path. The other pages are as usual.
    pub(super) fn on_one_page(&self, page: &'static str, act: impl Fn() -> Act + Send + 'static) {
        self.on_page(move |path| if path == page { act() } else { Act::Usual });
    }

    fn requests(&self, is_wanted: impl Fn(&Seen) -> bool) -> Vec<Seen> {
        self.script.lock().seen.iter().filter(|seen| is_wanted(seen)).cloned().collect()
    }

    /// How often this path has been asked for with GET.
    pub(super) fn asked_for(&self, path: &str) -> usize {
        self.requests(|seen| seen.is_page && seen.path == path).len()
    }

    /// The POSTs so far, without clean-ups.
    pub(super) fn seen(&self) -> Vec<Seen> {
        self.requests(|seen| !seen.is_page && !seen.is_cleanup())
    }

    pub(super) fn last(&self) -> Seen {
        self.seen().pop().unwrap()
    }

    pub(super) fn cleanups(&self) -> Vec<Seen> {
        self.requests(Seen::is_cleanup)
    }

    /// The POSTs whose caller is still there.
    pub(super) fn open(&self) -> usize {
        self.server.open.load(Relaxed)
    }
}
