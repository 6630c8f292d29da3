//! How peers of different wire versions refuse each other, so that both can say why.

use std::{io, time::Duration};

use tokio::{
    io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt},
    time::timeout,
};

use crate::{TransportError, VersionMismatch};

/// How long a refused dialer has to read the refusal.
const LINGER: Duration = Duration::from_secs(1);

/// The first bytes on a socket: the protocol's name, a slash, and its version.
pub(super) type Greeting = [u8; 16];

pub(super) fn check_greeting(theirs: &Greeting, ours: &Greeting) -> Result<(), TransportError> {
    let name_len = ours.iter().rposition(|&byte| byte == b'/').unwrap_or_default();
    if theirs == ours {
        Ok(())
    } else if theirs[..=name_len] == ours[..=name_len] {
        let [theirs, ours] = [theirs, ours].map(|greeting| greeting.trim_ascii().escape_ascii());
        Err(VersionMismatch::new(theirs, ours).into())
    } else {
        Err(TransportError::Malformed)
    }
}

/// Sends a refused dialer the `reply` that names our version. It then discards what else the dialer
/// has sent, since closing a socket with unread bytes resets it, and could lose the reply.
pub(super) async fn refuse(mut stream: impl AsyncRead + AsyncWrite + Unpin, reply: &[u8]) {
    let reply_and_drain = async {
        stream.write_all(reply).await?;
        stream.shutdown().await?;
        tokio::io::copy(&mut stream.take(4096), &mut tokio::io::sink()).await
    };
    let _: Result<io::Result<_>, _> = timeout(LINGER, reply_and_drain).await;
}

#[cfg(test)]
mod tests;
