//! GPU memory, on a stand-in for NVML. `tests/gpu/test_audit.py` uses a real GPU.

use serde_json::json;

use super::{Workspace, assert_near, mentions, report_of};

const GROWTH_BYTES_PER_MIN: f64 = (32 << 20) as f64 * 60.0;

#[tokio::test]
async fn gpu_memory_is_counted_by_process_and_its_growth_is_the_verdict() {
    let workspace = Workspace::new().await;
    workspace
        .shell(r#"cc -Wall -Wextra -Werror -shared -fPIC -o libnvidia-ml.so.1 "$SOURCES/nvml.c""#)
        .await;
    let target = workspace.command("sleep 120").spawn().unwrap();
    let pid = target.id().unwrap();
    std::fs::write(workspace.path("gpu.pid"), pid.to_string()).unwrap();
    let audit = async |variable: &str| {
        let audit = format!("./kvgate audit --json --duration 8s --pid {pid}");
        report_of(&mut workspace.command(&format!("env LD_LIBRARY_PATH=. {variable} {audit}")))
            .await
    };
    let (report, with_lost_gpu) = tokio::join!(audit(""), audit("NVML_LOST=1"));

    let findings = json!([report["verdict"], report["memory_verdict"], report["growing"]]);
    assert_eq!(findings, json!(["growing", "flat", ["gpu_memory"]]), "{report:#}");
    let [steady, growing] = &report["gpus"].as_array().unwrap()[..] else { panic!("{report:#}") };
    assert_eq!(json!([steady["used_bytes"], steady["seconds_left"]]), json!([1 << 30, null]));
    assert_eq!(growing["uuid"], "GPU-00000000-0000-0000-0000-000000000001");
    assert_near(&growing["growth_bytes_per_min"], GROWTH_BYTES_PER_MIN, 0.2, &report);
    assert_near(&growing["seconds_left"], 40.0 * 1024.0 / 32.0, 0.25, &report);
    assert_eq!(
        report["processes"][0]["gpu_bytes"],
        (1 << 30) + growing["used_bytes"].as_u64().unwrap()
    );

    assert_eq!(with_lost_gpu["gpus"][0]["index"], 1, "{with_lost_gpu:#}");
    assert!(mentions(&with_lost_gpu["blind_spots"], "GPU is lost"), "{with_lost_gpu:#}");
}
