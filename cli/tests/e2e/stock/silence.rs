//! Workers that pass their checks and never give a token, while clients give up first.

use tokio::time::timeout;

use super::{fleets::gateway_of, *};

/// Stands for the two minutes that real clients wait.
const CLIENT_PATIENCE: Duration = Duration::from_secs(2);
const FLAGS: &str = "--policy round_robin --health-check-interval-secs 1h";

/// Sends eight requests at once, and returns how many of their clients give up.
async fn round(gateway: &Process, request: &Value, patience: Duration) -> usize {
    let replies = join_all([(); 8].map(|()| timeout(patience, gateway.complete(request)))).await;
    until(0, async || gateway.metric("kvgate_requests_open", "").await).await;
    replies.iter().filter(|reply| reply.is_err()).count()
}

async fn avoided(gateway: &Process) -> Vec<Value> {
    let workers = gateway.workers().await.into_iter();
    workers.filter(|it| it["breaker_open"] == true).map(|it| it["url"].clone()).collect()
}

async fn silent_worker_is_avoided(dialect: &'static str, role: &str, request: Value) {
    let fabric = Fabric::new(dialect);
    let roles: &[_] = if role == "regular" {
        &["regular"; 2]
    } else {
        &["prefill", "prefill", "decode", "decode"]
    };
    let mocks = Vec::from_iter(roles.iter().map(|role| Mock::start(&fabric, role, "smol")));
    let silent = mocks.iter().find(|mock| mock.role() == role).unwrap();
    // An engine's server opens a stream by itself, whatever its model does.
    let opened = std::sync::Mutex::new(Vec::new());
    let opens_streams = request["stream"] == true && role != "prefill";
    silent.always(move |_| {
        if !opens_streams {
            return Act::Hang;
        }
        let (chunks, receiver) = tokio::sync::mpsc::channel(1);
        let opening = json!({"choices": [{"delta": {"role": "assistant", "content": ""}}]});
        chunks.try_send(format!("data: {opening}\n\n")).unwrap();
        opened.lock().unwrap().push(chunks);
        Act::Live(receiver)
    });
    let workers = Vec::from_iter(mocks.iter().map(|mock| (mock, "")));
    let (gateway, _file) = gateway_of(&workers, &format!("--kv-connector {dialect} {FLAGS}")).await;
    for _ in 0..3 {
        round(&gateway, &request, CLIENT_PATIENCE).await;
    }
    let given = silent.seen().len();
    assert!(given <= 5, "{dialect} {role} {request}: it was given {given}");
    assert_eq!(avoided(&gateway).await, [silent.url()], "{dialect} {role} {request}");
}

#[tokio::test]
async fn a_worker_that_gives_no_token_is_avoided_though_its_clients_leave_first() {
    for request in [ask("p"), ask_stream("p")] {
        let cases = [
            ("nixl", "regular"),
            ("nixl", "decode"),
            ("nixl", "prefill"),
            ("sglang", "decode"),
            ("sglang", "prefill"),
        ];
        join_all(
            cases.map(|(dialect, role)| silent_worker_is_avoided(dialect, role, request.clone())),
        )
        .await;
    }
}

#[tokio::test]
async fn impatient_clients_and_long_answers_take_no_worker_out() {
    let long = json!({"model": "smol", "prompt": "p", "max_tokens": 4000});
    let mut tool_call = long.clone();
    (tool_call["stream"], tool_call["tools"]) = (true.into(), json!([{"type": "function"}]));
    for (request, patience) in [
        (ask_stream("p"), Duration::from_millis(100)),
        (long, CLIENT_PATIENCE),
        (tool_call, CLIENT_PATIENCE),
    ] {
        let rig = Rig::start("nixl", [1, 2], false, FLAGS).await;
        for quick in [ask("p"), ask_stream("p")] {
            round(&rig.gateway, &quick, crate::support::PATIENCE).await;
        }
        // Only one worker is slow to begin a stream, and a long answer is long at both.
        let slow = if patience < CLIENT_PATIENCE { 1 } else { 2 };
        for mock in &rig.decode[..slow] {
            mock.always(|_| Act::UsualThen(Box::new(Act::Hang)));
        }
        for _ in 0..2 {
            round(&rig.gateway, &request, patience).await;
        }
        assert_eq!(avoided(&rig.gateway).await, [""; 0]);
        rig.decode.iter().for_each(|mock| mock.always(|_| Act::Usual));
        let before = rig.decode[0].seen().len();
        for _ in 0..8 {
            rig.assert_serves("p").await;
        }
        assert!(rig.decode[0].seen().len() >= before + 3);
    }
}

#[tokio::test]
async fn a_worker_that_streams_to_others_is_only_busy() {
    let rig = Rig::start("nixl", [1, 2], false, FLAGS).await;
    let (mut stream, chunks) = open_stream(&rig.gateway, &rig.decode[0]).await;
    rig.decode[0].always(|_| Act::UsualThen(Box::new(Act::Hang)));
    let tokens = async {
        while stream.next().await.is_some() {
            tokio::time::sleep(Duration::from_millis(50)).await;
            chunks.send(event("a")).await.unwrap();
        }
    };
    let clients = async {
        for _ in 0..2 {
            let ask = || timeout(CLIENT_PATIENCE, rig.gateway.complete(ask_stream("p")));
            join_all([(); 8].map(|()| ask())).await;
            until(1, async || rig.gateway.metric("kvgate_requests_open", "").await).await;
        }
    };
    tokio::select! {
        () = tokens => panic!("the stream has ended"),
        () = clients => assert_eq!(avoided(&rig.gateway).await, [""; 0]),
    }
}
