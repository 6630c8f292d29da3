//! The GPU memory of each process, through NVML.

mod nvml;

use std::{sync::OnceLock, thread, time::Duration};

use serde::Serialize;
use tokio::sync::watch;

use self::nvml::{Nvml, NvmlError};
use crate::{Process, clock::now};

/// A reading that is older than this is not used. NVML hangs when a GPU has failed.
const STALE_AFTER_SECONDS: f64 = 10.0;

/// One GPU on which the tree has memory.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Gpu {
    /// Its number in `nvidia-smi`.
    pub index: u32,
    /// Its UUID.
    pub uuid: String,
    /// What the tree's processes have allocated on it.
    pub used_bytes: u64,
    /// What no process has allocated. It is unknown for a GPU that shares the host's memory.
    pub free_bytes: Option<u64>,
    /// Its capacity.
    pub total_bytes: Option<u64>,
    /// How fast `used_bytes` grows, if it does.
    pub growth_bytes_per_min: Option<f64>,
    /// The time until it is full, if `used_bytes` grows.
    pub seconds_left: Option<f64>,
}

struct DeviceReading {
    /// Without the figures that depend on the tree.
    gpu: Gpu,
    /// The id and the bytes of each process that computes on it.
    processes: Vec<(u32, u64)>,
}

struct Reading {
    seconds: f64,
    devices: Vec<Result<DeviceReading, NvmlError>>,
}

/// Polls NVML on a thread of its own, so that a call that hangs does not stop the audit. The thread
/// ends when this is dropped.
pub(crate) struct GpuMonitor(watch::Receiver<Reading>);

impl GpuMonitor {
    pub(crate) fn start(interval: Duration) -> std::io::Result<Self> {
        let (sender, latest) = watch::channel(Reading { seconds: now(), devices: Vec::new() });
        thread::Builder::new().name("kvgate-nvml".into()).spawn(move || poll(&sender, interval))?;
        Ok(Self(latest))
    }

    /// Sets each process's GPU memory, and returns the GPUs that they use. Also returns what went
    /// wrong, if some GPU could not be read.
    pub(crate) fn read(&self, processes: &mut [Process]) -> (Vec<Gpu>, Option<String>) {
        let reading = self.0.borrow();
        let error = reading.devices.iter().find_map(|device| device.as_ref().err());
        let mut problem = error.map(ToString::to_string);
        if now() - reading.seconds > STALE_AFTER_SECONDS {
            problem.get_or_insert_with(|| "NVML does not answer".into());
            return (Vec::new(), problem);
        }
        let mut gpus = Vec::new();
        for device in reading.devices.iter().flatten() {
            let mut used_bytes = None;
            for &(pid, bytes) in &device.processes {
                let Some(process) = processes.iter_mut().find(|process| process.pid == pid) else {
                    continue;
                };
                for total in [&mut process.gpu_bytes, &mut used_bytes] {
                    *total = Some(total.unwrap_or(0).saturating_add(bytes));
                }
            }
            gpus.extend(used_bytes.map(|used_bytes| Gpu { used_bytes, ..device.gpu.clone() }));
        }
        (gpus, problem)
    }
}

fn poll(latest: &watch::Sender<Reading>, interval: Duration) {
    static NVML: OnceLock<Result<Nvml, NvmlError>> = OnceLock::new();
    let nvml = NVML.get_or_init(Nvml::load).as_ref();
    loop {
        let devices = nvml.map_or_else(|error| vec![Err(error.clone())], Nvml::read_devices);
        if latest.send(Reading { seconds: now(), devices }).is_err() || nvml.is_err() {
            return;
        }
        thread::sleep(interval);
    }
}
