//! Settings of this machine and of this shell that would break a transfer or slow it down.

use std::{collections::HashMap, fs};

use kvgate_ucx::{
    Context, Features, KEYS_OWN_MAPPINGS, Library, Version, has_nvidia_gpu, list_allows,
};

use super::Finding;

/// The names in `UCX_TLS` that allow a transport with RDMA reads.
const RDMA_TRANSPORTS: [&str; 10] =
    ["ib", "rc", "rc_v", "rc_verbs", "rc_x", "rc_mlx5", "dc", "dc_x", "dc_mlx5", "srd"];
const NO: &[&str] = &["n", "no", "off", "0"];
const YES: &[&str] = &["y", "yes", "on", "1", "try"];

/// Variables that override kvtransfer's own UCX settings, each with its harmful values and the harm.
const OVERRIDES: [(&str, &[&str], &str); 8] = [
    ("UCX_RCACHE_ENABLE", YES, "keeps memory pinned after it is deregistered"),
    ("UCX_TCP_CONN_NB", NO, "lets a peer that dies while it connects crash this process"),
    ("UCX_TCP_CM_REUSEADDR", NO, "keeps a restarted engine off its port for a minute"),
    ("UCX_PROTO_ENABLE", NO, "turns off direct reads between processes and between GPUs"),
    ("UCX_MAX_RMA_RAILS", &["1"], "holds each read to one network card"),
    ("UCX_IB_PCI_RELAXED_ORDERING", NO, "costs PCIe bandwidth on some hosts"),
    (
        "UCX_CUDA_IPC_ENABLE_GET_ZCOPY",
        &["auto", "off", "n", "no", "0"],
        "sends GPU memory through the network on a host without NVLink",
    ),
    ("UCX_CUDA_IPC_CACHE", YES, "keeps a prefill's GPU memory allocated after it has exited"),
];

#[derive(Default)]
struct Machine {
    variables: HashMap<String, String>,
    ucx: Option<Version>,
    rdma_devices: Vec<String>,
    has_gpu: bool,
    /// Yama's limit on which processes may read each other's memory.
    ptrace_scope: u8,
}

pub(super) fn findings() -> Vec<Finding> {
    let devices = fs::read_dir("/sys/class/infiniband").into_iter().flatten().flatten();
    let ptrace_scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let variables = std::env::vars_os()
        .map(|(name, value)| (name.display().to_string(), value.display().to_string()));
    let machine = Machine {
        variables: variables.collect(),
        ucx: Library::load().ok().map(Library::version),
        rdma_devices: devices.map(|device| device.file_name().display().to_string()).collect(),
        has_gpu: has_nvidia_gpu(),
        ptrace_scope: ptrace_scope.trim().parse().unwrap_or(0),
    };
    let mut findings = Vec::from_iter(machine.has_gpu.then(gpu));
    let warnings = machine.warnings();
    if warnings.is_empty() {
        findings.push(Finding::ok("Transfer settings", "none is known to spoil a transfer"));
    }
    findings.extend(warnings);
    findings
}

fn gpu() -> Finding {
    let context = Context::new(Features::MessagesAndRma, &[]);
    match context.and_then(|context| context.check_cuda_support()) {
        Ok(()) => Finding::ok("GPU memory", "this UCX can move it"),
        Err(error) => Finding::warn(
            "GPU memory",
            error,
            "Engines will refuse to register a KV cache on a GPU. NIXL's wheel has a UCX with CUDA: \
             give the path of its libucp in KVTRANSFER_UCX_LIBRARY.",
        ),
    }
}

impl Machine {
    fn warnings(&self) -> Vec<Finding> {
        let mut warnings = Vec::new();
        // Warns if the variable is set, and `is_harmful` for its value.
        let mut check =
            |name: &str, is_harmful: &dyn Fn(&str) -> bool, harm: &str, advice: &str| {
                if let Some(value) = self.variables.get(name).filter(|value| is_harmful(value)) {
                    warnings.push(Finding::warn(name, format!("{value} {harm}"), advice));
                }
            };
        let unset = "Unset it for engines that use kvtransfer.";
        for (name, values, harm) in OVERRIDES {
            check(name, &|value| values.contains(&&*value.to_lowercase()), harm, unset);
        }
        check("UCX_RNDV_THRESH", &|value| value != "inf", "turns off direct reads on EFA", unset);
        for name in ["UCX_TCP_TX_SEG_SIZE", "UCX_TCP_RX_SEG_SIZE"] {
            let advice = "Unset both sizes, or set them alike on every engine, shim and gateway.";
            check(name, &|_| true, "breaks connections to peers with other sizes", advice);
        }

        let has_rdma = !self.rdma_devices.is_empty();
        let lacks_rdma = |list: &str| {
            has_rdma && !RDMA_TRANSPORTS.iter().any(|name| list_allows(list, &[name, "ib"]))
        };
        check(
            "UCX_TLS",
            &lacks_rdma,
            "leaves out RDMA, so blocks go over TCP",
            "Add rc, or unset it.",
        );
        let lacks_cma = |list: &str| !has_rdma && !list_allows(list, &["cma", "sm", "shm"]);
        check(
            "UCX_TLS",
            &lacks_cma,
            "leaves out cma, so blocks go over TCP even on one host",
            "Add cma, or unset it.",
        );
        let lacks_ipc = |list: &str| self.has_gpu && !list_allows(list, &["cuda", "cuda_ipc"]);
        check(
            "UCX_TLS",
            &lacks_ipc,
            "leaves out cuda_ipc, so GPUs of one host cannot read each other",
            "Add cuda, or unset it.",
        );
        let names_no_card = |list: &str| {
            let is_named = |device: &String| list.contains(device.as_str());
            has_rdma
                && list != "all"
                && !list.starts_with('^')
                && !self.rdma_devices.iter().any(is_named)
        };
        let advice = format!("Add a port of {}, as DEVICE:1.", self.rdma_devices.join(" or "));
        check(
            "UCX_NET_DEVICES",
            &names_no_card,
            "names no RDMA device, so blocks go over TCP",
            &advice,
        );

        warnings.extend(self.warnings_of_the_machine());
        warnings
    }

    fn warnings_of_the_machine(&self) -> Vec<Finding> {
        let mut warnings = Vec::new();
        let Some(version) = self.ucx else { return warnings };
        if version < Version::new(1, 18, 0) {
            warnings.push(Finding::warn(
                "UCX's version",
                format!("{version} can fail a healthy connection when another closes"),
                "Install UCX 1.18 or later, for EFA 1.19.1, and for GPUs 1.23.",
            ));
        }
        if self.has_gpu && version < KEYS_OWN_MAPPINGS {
            warnings.push(Finding::warn(
                "UCX's version",
                format!("{version} keeps a prefill's GPU memory allocated after it has exited"),
                format!(
                    "If prefill and decode share this host, use UCX {KEYS_OWN_MAPPINGS} or later."
                ),
            ));
        }
        if self.ptrace_scope >= 2 {
            warnings.push(Finding::warn(
                "kernel.yama.ptrace_scope",
                format!(
                    "{} keeps engines of one host from reading each other's memory",
                    self.ptrace_scope
                ),
                "Set it to 1 or 0, or blocks between them go over the network stack.",
            ));
        }
        warnings
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The subjects of the warnings on a machine with a GPU, an RDMA device and these variables.
    fn warned_of(variables: &[(&str, &str)]) -> Vec<String> {
        let machine = Machine {
            variables: variables.iter().map(|&(name, value)| (name.into(), value.into())).collect(),
            ucx: Some(Version::new(1, 23, 0)),
            rdma_devices: vec!["mlx5_0".into()],
            has_gpu: true,
            ptrace_scope: 1,
        };
        machine.warnings().into_iter().map(|finding| finding.subject).collect()
    }

    #[test]
    fn each_harmful_setting_is_named_and_no_other() {
        let harmless = [
            ("UCX_TLS", "rc,cuda"),
            ("UCX_NET_DEVICES", "mlx5_0:1"),
            ("UCX_RNDV_THRESH", "inf"),
            ("UCX_RCACHE_ENABLE", "n"),
        ];
        assert!(warned_of(&harmless).is_empty());
        let harmful = [
            ("UCX_TLS", "tcp,cuda"),
            ("UCX_TLS", "^ib"),
            ("UCX_TLS", "rc,cuda_copy"),
            ("UCX_NET_DEVICES", "eth0"),
            ("UCX_RNDV_THRESH", "8192"),
            ("UCX_RCACHE_ENABLE", "Y"),
            ("UCX_MAX_RMA_RAILS", "1"),
            ("UCX_CUDA_IPC_ENABLE_GET_ZCOPY", "auto"),
            ("UCX_CUDA_IPC_CACHE", "y"),
            ("UCX_TCP_RX_SEG_SIZE", "64k"),
        ];
        for (name, value) in harmful {
            assert_eq!(warned_of(&[(name, value)]), [name], "{value}");
        }
        let old =
            Machine { ucx: Some(Version::new(1, 13, 1)), ptrace_scope: 2, ..Machine::default() };
        assert_eq!(old.warnings().len(), 2);
        let on_1_22 =
            |has_gpu| Machine { ucx: Some(Version::new(1, 22, 0)), has_gpu, ..Machine::default() };
        assert_eq!([false, true].map(|has_gpu| on_1_22(has_gpu).warnings().len()), [0, 1]);
    }
}
