# shellcheck shell=bash disable=SC2154 # scripts/test sources this, and owns the variables
# What the tests of `kvgate audit` need: a UCX that leaks, one that does not, and for some, root.

install_leaking_ucx() {
    [[ ! -e $tools/ucx-1.20/lib/libucp.so.0 ]] || return 0
    command -v micromamba >/dev/null || return 1
    step "Installing UCX 1.20.0 from conda-forge into $tools/ucx-1.20"
    micromamba create -y -q -p "$tools/ucx-1.20" -c conda-forge ucx=1.20.0
}

prepare_audit_tests() {
    if install_leaking_ucx && install_newer_ucx; then
        export KVGATE_TEST_UCX_1_20=$tools/ucx-1.20 KVGATE_TEST_UCX_1_22=$tools/ucx-1.22
    else
        skips+=(--skip invalidation_queue)
        left_out+=("the audits of UCX's leak: install micromamba")
    fi
    if ((EUID != 0)) || ! unshare -m mount -t tracefs none /sys/kernel/tracing 2>/dev/null; then
        skips+=(--skip as_root)
        left_out+=('the audits of other users, mount namespaces and mmap: run as root, with tracefs')
    fi
}
