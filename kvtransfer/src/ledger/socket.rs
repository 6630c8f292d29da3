//! The ledger of a process, for other processes of its host, on a socket named after its pid.

use std::{io, os::unix::fs::MetadataExt, sync::Once, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{UnixListener, UnixStream},
    time::{sleep, timeout},
};

use super::{Ledger, Snapshot, snapshot::VERSION};
use crate::VersionMismatch;

const EXCHANGE_TIMEOUT: Duration = Duration::from_secs(2);
const SNAPSHOT_BYTES_MAX: u64 = 16 << 20;

/// An abstract name, so that a killed process leaves no file behind.
fn socket_name(pid: u32) -> String {
    format!("\0kvtransfer-ledger-{pid}")
}

/// Containers that share a network can have the same pid. The later one adds its pid namespace.
fn second_socket_name(pid: u32) -> io::Result<String> {
    Ok(format!("{}-{}", socket_name(pid), std::fs::metadata("/proc/self/ns/pid")?.ino()))
}

impl Ledger {
    /// Binds this process's ledger socket. The future answers [`Snapshot::of_process`], for the
    /// same user and for root, until it is dropped.
    pub fn serve(&self) -> io::Result<impl Future<Output = ()> + use<>> {
        let pid = std::process::id();
        let listener = UnixListener::bind(socket_name(pid))
            .or_else(|_| UnixListener::bind(second_socket_name(pid)?))?;
        let ledger = self.clone();
        let own_user = rustix::process::geteuid().as_raw();
        Ok(async move {
            loop {
                let Ok((mut stream, _)) = listener.accept().await else {
                    sleep(Duration::from_millis(100)).await;
                    continue;
                };
                if stream.peer_cred().is_ok_and(|peer| [0, own_user].contains(&peer.uid()))
                    && let Ok(json) = serde_json::to_vec(&ledger.snapshot())
                {
                    // A reader that leaves or stalls only loses its own copy.
                    let _ = timeout(EXCHANGE_TIMEOUT, stream.write_all(&json)).await;
                }
            }
        })
    }
}

impl Snapshot {
    /// Asks a process in this network namespace for its ledger.
    pub async fn of_process(pid: u32) -> io::Result<Self> {
        let exchange = async {
            let stream = match UnixStream::connect(second_socket_name(pid)?).await {
                Ok(stream) => stream,
                Err(_) => UnixStream::connect(socket_name(pid)).await?,
            };
            // Any process can bind an abstract name, so check which one did.
            if stream.peer_cred()?.pid() != Some(pid.cast_signed()) {
                return Err(io::Error::other("another process holds the ledger socket"));
            }
            let mut json = Vec::new();
            stream.take(SNAPSHOT_BYTES_MAX).read_to_end(&mut json).await?;
            Self::parse(&json)
        };
        timeout(EXCHANGE_TIMEOUT, exchange).await?
    }

    /// Checks the version first, since in another version a key may have another type or meaning.
    pub(crate) fn parse(json: &[u8]) -> io::Result<Self> {
        #[derive(serde::Deserialize)]
        struct Versioned {
            version: u32,
        }
        let Versioned { version } = serde_json::from_slice(json)?;
        if version != VERSION {
            let mismatch = VersionMismatch::new(version, VERSION);
            // An auditor asks each second, and takes any error to mean that there is no ledger.
            static WARNING: Once = Once::new();
            WARNING.call_once(|| tracing::warn!("cannot read a process's ledger: {mismatch}"));
            return Err(io::Error::other(mismatch));
        }
        Ok(serde_json::from_slice(json)?)
    }
}
