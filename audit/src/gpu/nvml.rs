//! The few calls of NVML that the auditor needs, as declared in `nvml.h`. The library comes with
//! NVIDIA's driver, and is loaded at run time.
#![allow(unsafe_code, reason = "it calls a C library")]

use std::ffi::{CStr, c_char, c_int, c_uint, c_void};

use libloading::Library;

use super::{DeviceReading, Gpu};
use crate::text::printable;

const SUCCESS: c_int = 0;
const ERROR_INSUFFICIENT_SIZE: c_int = 7;
/// `NVML_VALUE_NOT_AVAILABLE`, which stands for a process's memory if the driver does not know it.
const NOT_AVAILABLE: u64 = u64::MAX;
const UUID_BUFFER_BYTES: usize = 96;
const DEVICES_MAX: c_uint = 64;
const PROCESSES_MAX: usize = 4096;

type Device = *mut c_void;

/// `nvmlMemory_t`.
#[repr(C)]
#[derive(Default)]
struct Memory {
    total: u64,
    free: u64,
    used: u64,
}

/// `nvmlProcessInfo_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
struct ProcessInfo {
    pid: c_uint,
    used_gpu_memory: u64,
    gpu_instance_id: c_uint,
    compute_instance_id: c_uint,
}

/// A call that has failed.
#[derive(Clone, Debug, thiserror::Error)]
pub(crate) enum NvmlError {
    #[error("libnvidia-ml.so.1 cannot be loaded")]
    NoLibrary,
    #[error("NVML has no {0}, which needs driver 510 or later")]
    NoFunction(&'static str),
    #[error("NVML says \"{0}\"")]
    Failed(String),
}

/// An initialized NVML. It is never shut down, since it lasts as long as the process.
pub(super) struct Nvml {
    error_string: unsafe extern "C" fn(c_int) -> *const c_char,
    device_count: unsafe extern "C" fn(*mut c_uint) -> c_int,
    device_by_index: unsafe extern "C" fn(c_uint, *mut Device) -> c_int,
    uuid: unsafe extern "C" fn(Device, *mut c_char, c_uint) -> c_int,
    memory: unsafe extern "C" fn(Device, *mut Memory) -> c_int,
    processes: unsafe extern "C" fn(Device, *mut c_uint, *mut ProcessInfo) -> c_int,
    _library: Library,
}

/// # Safety
///
/// `T` must be the function's type, and must not be called after the library is dropped.
unsafe fn function<T: Copy>(library: &Library, name: &'static str) -> Result<T, NvmlError> {
    // SAFETY: the caller vouches for the type.
    unsafe { library.get::<T>(name) }.map(|symbol| *symbol).map_err(|_| NvmlError::NoFunction(name))
}

impl Nvml {
    pub(super) fn load() -> Result<Self, NvmlError> {
        // SAFETY: NVML's initializers have no preconditions. Each type is that of the function in
        // `nvml.h`, and the library is stored beside the pointers.
        unsafe {
            let library = Library::new("libnvidia-ml.so.1").map_err(|_| NvmlError::NoLibrary)?;
            let init: unsafe extern "C" fn() -> c_int = function(&library, "nvmlInit_v2")?;
            let nvml = Self {
                error_string: function(&library, "nvmlErrorString")?,
                device_count: function(&library, "nvmlDeviceGetCount_v2")?,
                device_by_index: function(&library, "nvmlDeviceGetHandleByIndex_v2")?,
                uuid: function(&library, "nvmlDeviceGetUUID")?,
                memory: function(&library, "nvmlDeviceGetMemoryInfo")?,
                processes: function(&library, "nvmlDeviceGetComputeRunningProcesses_v3")?,
                _library: library,
            };
            nvml.check(init())?;
            Ok(nvml)
        }
    }

    fn check(&self, status: c_int) -> Result<(), NvmlError> {
        if status == SUCCESS {
            return Ok(());
        }
        // SAFETY: NVML returns a static string for every status.
        let text = unsafe { CStr::from_ptr((self.error_string)(status)) };
        Err(NvmlError::Failed(printable(&text.to_string_lossy())))
    }

    /// Reads each device. One that fails, as an inaccessible one does, does not hide the others.
    pub(super) fn read_devices(&self) -> Vec<Result<DeviceReading, NvmlError>> {
        let mut count = 0;
        // SAFETY: it writes one `c_uint`.
        match self.check(unsafe { (self.device_count)(&mut count) }) {
            Ok(()) => (0..count.min(DEVICES_MAX)).map(|index| self.read_device(index)).collect(),
            Err(error) => vec![Err(error)],
        }
    }

    fn read_device(&self, index: c_uint) -> Result<DeviceReading, NvmlError> {
        let mut device = std::ptr::null_mut();
        let mut uuid = [0_u8; UUID_BUFFER_BYTES];
        let mut memory = Memory::default();
        // SAFETY: each call writes one value of the type that it is given, or at most the stated
        // length. The handle is used only if it was returned.
        let has_memory = unsafe {
            self.check((self.device_by_index)(index, &mut device))?;
            self.check((self.uuid)(device, uuid.as_mut_ptr().cast(), UUID_BUFFER_BYTES as c_uint))?;
            (self.memory)(device, &mut memory) == SUCCESS
        };
        let uuid = CStr::from_bytes_until_nul(&uuid).unwrap_or_default();
        let known = |process: ProcessInfo| {
            (process.used_gpu_memory != NOT_AVAILABLE)
                .then_some((process.pid, process.used_gpu_memory))
        };
        let gpu = Gpu {
            index,
            uuid: printable(&uuid.to_string_lossy()),
            total_bytes: has_memory.then_some(memory.total),
            free_bytes: has_memory.then_some(memory.free),
            ..Gpu::default()
        };
        let processes = self.read_processes(device)?.into_iter().filter_map(known).collect();
        Ok(DeviceReading { gpu, processes })
    }

    fn read_processes(&self, device: Device) -> Result<Vec<ProcessInfo>, NvmlError> {
        let mut processes = vec![ProcessInfo::default(); 16];
        loop {
            let mut count = processes.len() as c_uint;
            // SAFETY: it writes at most `count` entries, and then sets `count`.
            let status = unsafe { (self.processes)(device, &mut count, processes.as_mut_ptr()) };
            if status != ERROR_INSUFFICIENT_SIZE || processes.len() >= PROCESSES_MAX {
                processes.truncate(count as usize);
                return self.check(status).map(|()| processes);
            }
            processes.resize(4 * processes.len(), ProcessInfo::default());
        }
    }
}
