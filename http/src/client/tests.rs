use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpListener,
};

use super::*;

async fn pair() -> (Client, TcpListener) {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    (Client::new(listener.local_addr().unwrap().into(), Duration::from_secs(60)), listener)
}

fn has_idle(client: &Client) -> bool {
    client.0.idle.lock().iter().any(|(_, idle)| !idle.is_empty())
}

/// The body of `reply`, sent in pieces of `size` before a close, and whether the client kept the
/// connection.
async fn read(reply: &str, size: usize) -> Option<(Bytes, bool)> {
    let (client, listener) = pair().await;
    let server = async {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.set_nodelay(true).unwrap();
        assert!(socket.read(&mut [0; 1024]).await.unwrap() > 0);
        for piece in reply.as_bytes().chunks(size) {
            let _client_gave_up = socket.write_all(piece).await;
            tokio::task::yield_now().await;
        }
    };
    let (response, ()) = tokio::join!(client.get("/"), server);
    Some((response.ok()?.into_body(), has_idle(&client)))
}

#[tokio::test]
async fn each_framing_is_read_however_it_is_cut() {
    let chunked = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n";
    for (reply, body, is_kept) in [
        ("HTTP/1.1 200 OK\r\nContent-Length: 5\r\n\r\nhello", "hello", true),
        (
            &format!("{chunked}2;x=y\r\nhe\r\nA\r\nllo\r\n0\r\n\r\n\r\n0\r\nX: 1\r\n\r\n"),
            "hello\r\n0\r\n\r\n",
            true,
        ),
        ("HTTP/1.1 100 Continue\r\n\r\nHTTP/1.1 204 No Content\r\n\r\n", "", true),
        ("HTTP/1.1 200 OK\r\nConnection: x, Close\r\nContent-Length: 1\r\n\r\nh", "h", false),
        ("HTTP/1.0 200 OK\r\nContent-Length: 1\r\n\r\nh", "h", false),
        ("HTTP/1.1 200 OK\r\n\r\nhello", "hello", false),
    ] {
        for size in [1, 2, 7, 1000] {
            assert_eq!(
                read(reply, size).await,
                Some((body.into(), is_kept)),
                "{reply:?} by {size}"
            );
        }
    }
}

#[tokio::test]
async fn bytes_after_a_reply_are_never_taken_for_the_next() {
    let twice = "HTTP/1.1 200 OK\r\nContent-Length: 1\r\n\r\na".repeat(2);
    assert_eq!(read(&twice, 1000).await, Some(("a".into(), false)));
}

#[tokio::test]
async fn a_reply_that_is_cut_short_or_malformed_is_an_error() {
    let whole = "HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n2\r\nhe\r\n0\r\n\r\n";
    let cut = (0..whole.len()).map(|len| whole[..len].to_owned());
    let malformed = [
        whole.replace("he", "hel"),
        whole.replace("\n2\r", "\n\r"),
        whole.replace("\n2\r", "\nfffffffffffffffff\r"),
        whole.replace("chunked", "gzip"),
        "HTTP/1.1 200 OK\r\nContent-Length: 1\r\nContent-Length: 2\r\n\r\nhe".into(),
        "HTTP/1.1 200 OK\r\nContent-Length: 99999999999999\r\n\r\n".into(),
        format!("HTTP/1.1 200 OK\r\nX: {}\r\n\r\n", "x".repeat(1 << 17)),
        "SSH-2.0\r\n".into(),
    ];
    for reply in cut.chain(malformed) {
        assert_eq!(read(&reply, 4096).await, None, "{reply:.80?}");
    }
}

#[tokio::test]
async fn only_a_request_that_the_server_never_had_is_stale() {
    for is_read in [false, true] {
        let (client, listener) = pair().await;
        let serve_one = async {
            let (mut socket, _) = listener.accept().await.unwrap();
            assert!(socket.read(&mut [0; 1024]).await.unwrap() > 0);
            socket.write_all(b"HTTP/1.1 204 No Content\r\n\r\n").await.unwrap();
            socket
        };
        let (_, mut socket) = tokio::join!(client.get("/"), serve_one);
        let call = client.post("/", [], Pieces::default()).start().await.unwrap();
        let close = async move {
            if is_read {
                assert!(socket.read(&mut [0; 1024]).await.unwrap() > 0);
            }
            drop(socket);
        };
        let ((), outcome) = tokio::join!(biased; close, call);
        let error = outcome.err().unwrap();
        assert_eq!(matches!(error, ClientError::Stale), !is_read, "{error}");
    }
}

#[tokio::test]
async fn a_reply_that_was_on_its_way_outlives_a_hang_up() {
    let (client, listener) = pair().await;
    let header = (&HeaderName::from_static("a"), &HeaderValue::from_static("b"));
    let mut call = client.post("/p?q", [header], Bytes::from("body").into()).start().await.unwrap();
    let (mut socket, _) = listener.accept().await.unwrap();
    let mut sent = vec![0; 1024];
    tokio::select! {
        _ = &mut call => panic!("nothing was answered"),
        len = socket.read(&mut sent) => sent.truncate(len.unwrap()),
    }
    let host = client.origin().authority();
    assert_eq!(
        sent,
        format!("POST /p?q HTTP/1.1\r\nhost: {host}\r\na: b\r\ncontent-length: 4\r\n\r\nbody")
            .as_bytes()
    );

    call.hang_up();
    assert_eq!(socket.read(&mut [0]).await.unwrap(), 0);
    socket.write_all(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\n\r\n").await.unwrap();
    assert_eq!(call.await.unwrap().status(), 200);
    assert!(!has_idle(&client));
}
