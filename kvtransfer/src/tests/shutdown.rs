//! A listener that stops while peers are halfway through connecting.

use std::{io::Write, net::TcpStream, thread};

use super::*;

/// UCX's greeting on its connection manager's socket, recorded from the UCX in use.
async fn greeting() -> Vec<u8> {
    use tokio::io::AsyncReadExt;
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("ucx://{}", listener.local_addr().unwrap()).parse().unwrap();
    let link = Link::dial_only(&link_config(TransportKind::Ucx), &Ledger::new(0)).unwrap();
    let record = async {
        let mut greeting = Vec::with_capacity(4096);
        listener.accept().await.unwrap().0.read_buf(&mut greeting).await.unwrap();
        greeting
    };
    tokio::join!(link.connection(&address), record).1
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs UCX"]
async fn ucx_outlives_greetings_that_arrive_as_it_stops() {
    let greeting = greeting().await;
    let reader = TestNode::new(TransportKind::Ucx);
    for _ in 0..20 {
        let lender = TestNode::new(TransportKind::Ucx);
        let ticket = lender.lend(1, 1).await;
        let connect = || TcpStream::connect(ticket.address().socket());
        let silent: Vec<_> = (0..8).map(|_| connect().unwrap()).collect();
        // Connections are accepted in order, so those have been by the end of this.
        assert_holds(&reader.fetch(&ticket, 1).await.unwrap(), 1, 0);
        thread::scope(|scope| {
            scope.spawn(|| {
                while connect().is_ok() {
                    thread::sleep(Duration::from_micros(50));
                }
                silent.iter().for_each(|mut socket| drop(socket.write_all(&greeting)));
            });
            drop(lender);
        });
    }
}
