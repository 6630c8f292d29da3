//! The little of ZeroMQ's wire protocol that a subscriber needs: ZMTP 3.0, with no security.
//!
//! We do not use a ZeroMQ crate, for two reasons. The sizes that a peer states must be bounded before
//! anything is allocated. And a broken connection must not be hidden by a reconnect, since it is the
//! only sign that an engine has restarted.

use std::{io, time::Duration};

use rustix::net::sockopt;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, BufReader},
    net::TcpStream,
};

/// As the only frame of a message, this subscribes to every topic.
pub(super) const SUBSCRIBE: u8 = 1;

const MORE: u8 = 1;
const LONG: u8 = 2;
const COMMAND: u8 = 4;
const GREETING_BYTES: usize = 64;
const FRAMES_MAX: usize = 4;
/// A batch is one step's events: a few bytes for each token that was computed in it.
const FRAME_BYTES_MAX: u64 = 8 << 20;
const KEEPALIVE_AFTER: Duration = Duration::from_secs(30);

pub(super) struct Socket(BufReader<TcpStream>);

impl Socket {
    pub(super) async fn connect(address: &str, socket_type: &str) -> io::Result<Self> {
        let stream = TcpStream::connect(address).await?;
        sockopt::set_socket_keepalive(&stream, true)?;
        sockopt::set_tcp_keepidle(&stream, KEEPALIVE_AFTER)?;
        let mut socket = Self(BufReader::new(stream));
        let mut greeting = [0; GREETING_BYTES];
        greeting[..16].copy_from_slice(b"\xff\0\0\0\0\0\0\0\0\x7f\x03\0NULL");
        socket.0.write_all(&greeting).await?;
        socket.0.read_exact(&mut greeting).await?;
        if greeting[0] != 0xff || greeting[10] < 3 || !greeting[12..].starts_with(b"NULL\0") {
            return Err(io::Error::other("it is no plain ZeroMQ socket"));
        }
        let name = socket_type.as_bytes();
        let ready = [b"\x05READY\x0bSocket-Type\0\0\0", &[name.len() as u8][..], name].concat();
        socket.write(COMMAND, &ready).await?;
        match socket.read().await? {
            (flags, body) if flags & COMMAND != 0 && body.starts_with(b"\x05READY") => Ok(socket),
            _ => Err(io::Error::other("it refused the handshake")),
        }
    }

    /// Each frame is under 256 bytes.
    pub(super) async fn send(&mut self, frames: &[&[u8]]) -> io::Result<()> {
        for (index, frame) in frames.iter().enumerate() {
            self.write(if index + 1 < frames.len() { MORE } else { 0 }, frame).await?;
        }
        Ok(())
    }

    pub(super) async fn receive(&mut self) -> io::Result<Vec<Vec<u8>>> {
        let mut frames = Vec::new();
        while frames.len() < FRAMES_MAX {
            let (flags, body) = self.read().await?;
            if flags & COMMAND == 0 {
                frames.push(body);
                if flags & MORE == 0 {
                    return Ok(frames);
                }
            }
        }
        Err(io::Error::other("a message has too many frames"))
    }

    async fn write(&mut self, flags: u8, body: &[u8]) -> io::Result<()> {
        self.0.write_all(&[&[flags, body.len() as u8], body].concat()).await
    }

    async fn read(&mut self) -> io::Result<(u8, Vec<u8>)> {
        let flags = self.0.read_u8().await?;
        let size = match flags & LONG {
            0 => self.0.read_u8().await?.into(),
            _ => self.0.read_u64().await?,
        };
        if size > FRAME_BYTES_MAX {
            return Err(io::Error::other("a frame is larger than 8 MiB"));
        }
        let mut body = vec![0; size as usize];
        self.0.read_exact(&mut body).await?;
        Ok((flags, body))
    }
}
