//! A connection to a server, with or without TLS.

use std::{
    io,
    os::fd::AsRawFd,
    pin::Pin,
    task::{Context, Waker},
};

use tokio::{
    io::{AsyncRead, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;
use tokio_util::either::Either::{self, Left as Plain, Right as Tls};

use crate::{ClientTls, Origin};

pub(super) type Socket = Either<TcpStream, Box<TlsStream<TcpStream>>>;

pub(super) async fn connect(
    origin: &Origin,
    tls: Option<&ClientTls>,
    protocol: &[u8],
) -> io::Result<Socket> {
    let stream = TcpStream::connect(origin.authority()).await?;
    stream.set_nodelay(true)?;
    if !origin.is_tls() {
        return Ok(Plain(stream));
    }
    let tls = match tls {
        Some(tls) => tls,
        None => ClientTls::of_system()?,
    };
    let stream = Box::pin(tls.connect(origin.host(), stream, protocol)).await;
    Ok(Tls(Box::new(stream.map_err(without_names)?)))
}

/// Whether an idle connection is still open, and has nothing unasked for.
pub(super) fn is_quiet(socket: &mut Socket) -> bool {
    let cx = &mut Context::from_waker(Waker::noop());
    match socket {
        Plain(stream) => {
            stream.try_read(&mut [0]).is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock)
        }
        Tls(stream) => Pin::new(stream).poll_read(cx, &mut ReadBuf::new(&mut [0])).is_pending(),
    }
}

/// Closes our direction only. It fails only if the connection has ended anyway.
pub(super) fn hang_up(socket: &Socket) {
    let _ = rustix::net::shutdown(tcp(socket), rustix::net::Shutdown::Write);
}

/// Whether some of what was written has not been acknowledged by the server's kernel.
#[allow(unsafe_code, reason = "no safe wrapper has this ioctl")]
pub(super) fn has_unacknowledged_bytes(socket: &Socket) -> bool {
    let mut bytes: libc::c_int = 0;
    // SAFETY: the descriptor is open, and this request writes one `int` through the pointer.
    let status = unsafe { libc::ioctl(tcp(socket).as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
    status == 0 && bytes > 0
}

fn tcp(socket: &Socket) -> &TcpStream {
    match socket {
        Plain(stream) => stream,
        Tls(stream) => stream.get_ref().0,
    }
}

/// rustls's message lists the names in the certificate, which clients must not see.
fn without_names(error: io::Error) -> io::Error {
    use rustls::{CertificateError::NotValidForNameContext, Error::InvalidCertificate};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(InvalidCertificate(NotValidForNameContext { .. })) => {
            io::Error::other("its certificate is for another name")
        }
        _ => error,
    }
}
