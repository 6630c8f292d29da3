//! A connection to a server, with or without TLS.

use std::{
    io,
    os::fd::AsRawFd,
    pin::Pin,
    task::{Context, Poll, Waker},
};

use tokio::{
    io::{AsyncRead, AsyncWrite, ReadBuf},
    net::TcpStream,
};
use tokio_rustls::client::TlsStream;

use crate::{ClientTls, Origin};

/// A connection to a server.
pub enum Socket {
    /// For `http://`.
    Plain(TcpStream),
    /// For `https://`.
    Tls(Box<TlsStream<TcpStream>>),
}

/// Calls a method of whichever stream it is.
macro_rules! either {
    ($socket:expr, $method:ident($($argument:expr),*)) => {
        match $socket.get_mut() {
            Socket::Plain(stream) => Pin::new(stream).$method($($argument),*),
            Socket::Tls(stream) => Pin::new(stream).$method($($argument),*),
        }
    };
}

impl Socket {
    pub(super) async fn connect(
        origin: &Origin,
        tls: Option<&ClientTls>,
        protocol: &[u8],
    ) -> io::Result<Self> {
        let stream = TcpStream::connect(origin.authority()).await?;
        stream.set_nodelay(true)?;
        if !origin.is_tls() {
            return Ok(Self::Plain(stream));
        }
        let tls = match tls {
            Some(tls) => tls,
            None => ClientTls::of_system()?,
        };
        // Its own words would name the addresses in the certificate, and clients may see them.
        let stream = Box::pin(tls.connect(origin.host(), stream, protocol)).await;
        Ok(Self::Tls(Box::new(stream.map_err(without_names)?)))
    }

    /// Whether an idle connection is still open, and has nothing unasked for.
    pub(super) fn is_quiet(&mut self) -> bool {
        let cx = &mut Context::from_waker(Waker::noop());
        match self {
            Self::Plain(stream) => stream
                .try_read(&mut [0])
                .is_err_and(|error| error.kind() == io::ErrorKind::WouldBlock),
            Self::Tls(_) => Pin::new(self).poll_read(cx, &mut ReadBuf::new(&mut [0])).is_pending(),
        }
    }

    /// Closes our direction only. It fails only if the connection has ended anyway.
    pub(super) fn hang_up(&self) {
        let _ = rustix::net::shutdown(self.tcp(), rustix::net::Shutdown::Write);
    }

    /// Whether some of what was written has not been acknowledged by the server's kernel.
    #[allow(unsafe_code, reason = "no safe wrapper has this ioctl")]
    pub(super) fn has_unacknowledged_bytes(&self) -> bool {
        let mut bytes: libc::c_int = 0;
        // SAFETY: the descriptor is open, and this request writes one `int` through the pointer.
        let status = unsafe { libc::ioctl(self.tcp().as_raw_fd(), libc::TIOCOUTQ, &raw mut bytes) };
        status == 0 && bytes > 0
    }

    fn tcp(&self) -> &TcpStream {
        match self {
            Self::Plain(stream) => stream,
            Self::Tls(stream) => stream.get_ref().0,
        }
    }
}

fn without_names(error: io::Error) -> io::Error {
    use rustls::{CertificateError::NotValidForNameContext, Error::InvalidCertificate};
    match error.get_ref().and_then(|inner| inner.downcast_ref()) {
        Some(InvalidCertificate(NotValidForNameContext { .. })) => {
            io::Error::other("its certificate is for another name")
        }
        _ => error,
    }
}

impl AsyncRead for Socket {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        either!(self, poll_read(cx, buffer))
    }
}

impl AsyncWrite for Socket {
    fn poll_write(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        either!(self, poll_write(cx, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        either!(self, poll_write_vectored(cx, slices))
    }

    fn poll_flush(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_flush(cx))
    }

    fn poll_shutdown(self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        either!(self, poll_shutdown(cx))
    }
}
