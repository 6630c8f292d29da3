//! The TCP listener of the TCP transport and of the verbs handshake.

use std::{io, net::SocketAddr, sync::Arc, time::Duration};

use tokio::{
    net::{TcpListener, TcpSocket, TcpStream},
    sync::Semaphore,
    time::sleep,
};

const BACKLOG: u32 = 4096;

/// Returns the listener, and its address with the port in use.
pub(super) fn bind(address: SocketAddr) -> Result<(TcpListener, SocketAddr), String> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        let bound = socket.local_addr()?;
        io::Result::Ok((socket.listen(BACKLOG)?, bound))
    };
    listen().map_err(|error| format!("cannot listen on {address}: {error}"))
}

/// Spawns `serve` for each connection, and closes at once those past `open_max`.
pub(super) async fn accept_forever<F: Future<Output: Send> + Send + 'static>(
    listener: TcpListener,
    open_max: usize,
    serve: impl Fn(TcpStream, SocketAddr) -> F,
) {
    let permits = Arc::new(Semaphore::new(open_max));
    loop {
        let Ok((socket, from)) = listener.accept().await else {
            // The process is probably out of descriptors, and another try would fail at once.
            sleep(Duration::from_millis(100)).await;
            continue;
        };
        let Ok(permit) = Arc::clone(&permits).try_acquire_owned() else { continue };
        let serving = serve(socket, from);
        tokio::spawn(async move {
            serving.await;
            drop(permit);
        });
    }
}
