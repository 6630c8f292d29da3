//! Child processes that never outlive this one, even if it is killed.

use std::{
    ffi::OsString, io, os::unix::process::CommandExt, path::Path, process::Stdio, time::Duration,
};

use kvgate_http::Origin;
use rustix::process::{
    PTracer, Pid, Signal, WaitId, WaitIdOptions, getppid, kill_process, kill_process_group,
    set_parent_process_death_signal, set_ptracer, waitid,
};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::{sleep, timeout},
};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// An engine may first have to load its model.
const START_TIMEOUT: Duration = Duration::from_secs(600);

/// Builds a command that runs its arguments as a program, which the kernel kills when this process
/// ends. `kvgate` is the binary that arranges that. The program gets a process group of its own, so
/// that Ctrl-C in the terminal does not reach it directly.
///
/// It must be spawned on a thread that outlives it: the kernel ties a child to the thread that made it.
pub fn tethered(kvgate: impl AsRef<Path>) -> Command {
    let mut command = Command::new(kvgate.as_ref());
    command.args(["tethered", &std::process::id().to_string(), "--"]);
    command.stdin(Stdio::null()).process_group(0).kill_on_drop(true);
    command
}

/// Starts a user's command line, [`tethered`], unless it is empty.
pub fn start(command: &[OsString]) -> io::Result<Option<Child>> {
    if command.is_empty() {
        return Ok(None);
    }
    tethered(std::env::current_exe()?).args(command).spawn().map(Some)
}

/// Builds a command that runs `kvgate`, [`tethered`], under `wrapper`, which may be empty.
pub fn kvgate(kvgate: impl AsRef<Path>, wrapper: &[String]) -> Command {
    let mut command = tethered(&kvgate);
    command.args(wrapper).arg(kvgate.as_ref());
    // A user's settings for their own gateway, such as its keys, are not meant for this one.
    for (name, _) in std::env::vars_os() {
        if name.as_encoded_bytes().starts_with(b"KVGATE_") {
            command.env_remove(name);
        }
    }
    command
}

/// A gateway, a shim or an engine that has said that it is ready.
pub struct Service {
    /// Its process.
    pub child: Child,
    /// Where it serves.
    pub url: Origin,
    /// Where it serves `/metrics`.
    pub metrics: Origin,
}

impl Service {
    /// Returns `None` if the process does not become ready. It prints the reason on stderr itself.
    pub async fn start(command: &mut Command) -> io::Result<Option<Self>> {
        let mut child = command.stdout(Stdio::piped()).spawn()?;
        let mut ready = String::new();
        if let Some(stdout) = child.stdout.take() {
            let _ = timeout(START_TIMEOUT, BufReader::new(stdout).read_line(&mut ready)).await;
        }
        // The line ends with the service's URL. A gateway names that of its metrics before it.
        let urls = ready.split_whitespace().filter(|word| word.contains("://"));
        let urls: Vec<Origin> =
            urls.flat_map(|url| url.trim_end_matches("/metrics,").parse()).collect();
        let (Some(metrics), Some(url)) = (urls.first().cloned(), urls.last().cloned()) else {
            child.kill().await?;
            return Ok(None);
        };
        Ok(Some(Self { child, url, metrics }))
    }
}

/// Runs in the child that [`tethered`] spawns: sets the parent-death signal, and then executes the
/// program. It returns only on failure.
pub fn exec_tethered(parent: i32, command: &[OsString]) -> io::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() != Pid::from_raw(parent.max(0)) {
        return Err(io::Error::other("the parent has ended already"));
    }
    // Yama lets only a process's ancestors trace it. This extends that to the parent's other
    // children, among which is an audit's helper. It fails if there is no Yama.
    let _ = getppid().map(|parent| set_ptracer(PTracer::ProcessID(parent)));
    let (program, arguments) = command.split_first().ok_or(io::ErrorKind::InvalidInput)?;
    let error = std::process::Command::new(program).args(arguments).exec();
    Err(io::Error::other(format!("cannot run {}: {error}", program.display())))
}

/// A child has an id only until it is reaped, so this never names an unrelated process.
fn pid_of(child: &Child) -> Option<Pid> {
    Pid::from_raw(child.id()?.cast_signed())
}

/// Signals the child, unless it has been reaped.
pub fn signal(child: &Child, signal: Signal) -> io::Result<()> {
    Ok(kill_process(pid_of(child).ok_or(io::ErrorKind::NotFound)?, signal)?)
}

/// Sends SIGTERM to the child's process group. Once the child has exited or `grace` is over, it
/// kills the rest of the group and reaps the child.
pub async fn stop(child: &mut Child, grace: Duration) {
    let Some(group) = pid_of(child) else { return };
    let _ = kill_process_group(group, Signal::TERM);
    // NOWAIT leaves the child unreaped, so that its group's id cannot be reused before the SIGKILL.
    let peek = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
    let ended = async {
        while matches!(waitid(WaitId::Pid(group), peek), Ok(None)) {
            sleep(EXIT_POLL_INTERVAL).await;
        }
    };
    let _ = timeout(grace, ended).await;
    let _ = kill_process_group(group, Signal::KILL);
    let _ = child.wait().await;
}
