//! Child processes that never outlive this one, even if it is killed.

use std::{
    ffi::{OsStr, OsString},
    io,
    os::unix::process::CommandExt,
    process::Stdio,
    time::Duration,
};

use anyhow::{Context, bail};
use rustix::process::{
    PTracer, Pid, Signal, WaitId, WaitIdOptions, getppid, kill_process_group,
    set_parent_process_death_signal, set_ptracer, waitid,
};
use tokio::{
    process::{Child, Command},
    time::{sleep, timeout},
};

const EXIT_POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Builds a command that runs `program`, which the kernel kills when this process ends. It gets a
/// process group of its own, so that Ctrl-C in the terminal does not reach it directly.
///
/// It must be spawned on the main thread: the kernel ties the child to the thread that made it.
pub(crate) fn tethered(program: impl AsRef<OsStr>) -> io::Result<Command> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["tethered", &std::process::id().to_string(), "--"]).arg(program);
    command.process_group(0).kill_on_drop(true);
    Ok(command)
}

/// Starts a user's command line, [`tethered`], unless it is empty.
pub(crate) fn start(command: &[OsString]) -> io::Result<Option<Child>> {
    let Some((program, arguments)) = command.split_first() else { return Ok(None) };
    tethered(program)?.args(arguments).stdin(Stdio::null()).spawn().map(Some)
}

/// Runs in the child that [`tethered`] spawns: sets the parent-death signal, and then executes the
/// program. It returns only on failure.
pub(crate) fn exec_tethered(parent: i32, command: &[OsString]) -> anyhow::Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    if getppid() != Pid::from_raw(parent.max(0)) {
        bail!("the parent has ended already");
    }
    // Yama lets only a process's ancestors trace it. This extends that to the parent's other
    // children, among which is an audit's helper. It fails if there is no Yama.
    let _ = getppid().map(|parent| set_ptracer(PTracer::ProcessID(parent)));
    let (program, arguments) = command.split_first().context("no command was given")?;
    let error = std::process::Command::new(program).args(arguments).exec();
    Err(error).with_context(|| format!("cannot run {}", program.display()))
}

/// Sends SIGTERM to the child's process group. Once the child has exited or `grace` is over, it
/// kills the rest of the group and reaps the child.
pub(crate) async fn stop(child: &mut Child, grace: Duration) {
    // A child without an id has been reaped, and another process may have its pid by now.
    let Some(group) = child.id().and_then(|id| Pid::from_raw(id.cast_signed())) else { return };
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
