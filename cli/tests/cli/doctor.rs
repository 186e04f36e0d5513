//! Tests of `anyccl doctor`.

use crate::bench::json_rows;
use crate::{Finished, anyccl, run, succeed};

#[test]
fn tests_each_backend() {
    let report = succeed(&mut anyccl("doctor"));
    let self_test = report.split_once("Self-test").unwrap().1;
    assert!(self_test.contains("shm    ok") && self_test.contains("tcp    ok"), "{report}");
}

#[test]
fn reports_a_bad_setting() {
    let Finished { code, out, .. } = run(anyccl("doctor").env("ANYCCL_TUNE", "fast"));
    assert!(code == Some(1) && out.contains("ANYCCL_TUNE = \"fast\": expected one of off, safe, full"), "{out}");
}

#[test]
fn lists_what_it_tried() {
    let report = succeed(anyccl("doctor").env("ANYCCL_RCCL_LIBRARY", "/no/such/librccl.so"));
    assert!(report.contains("rccl   no  RCCL cannot be used") && report.contains("/no/such/librccl.so"), "{report}");
}

#[test]
#[ignore = "needs UCX and two GPUs, or the stand-ins"]
fn doctor_and_bench_use_the_devices() {
    let report = succeed(&mut anyccl("doctor"));
    assert!(
        report.contains("nccl   ok  NCCL 2.")
            && report.contains("/libnccl.so.2")
            && report.contains("ucx    ok  UCX 1."),
        "{report}"
    );
    assert!(report.split_once("Self-test").unwrap().1.contains("nccl   ok"), "{report}");
    let rows = json_rows("--device cuda --backend auto,shm,ucx --op all -b 4K -e 4K --iters 2");
    assert!(rows.len() == 51 && rows[0]["backend"] == "nccl");
    assert!(rows.iter().all(|row| row["wrong"] == 0 && row["on_device"] == true));
}

/// A limit on file sizes also applies to shared memory.
#[cfg(target_os = "linux")]
#[test]
fn says_why_a_backend_does_not_work() {
    let report = succeed(std::process::Command::new("sh").args([
        "-c",
        "trap '' XFSZ; ulimit -f 1; exec \"$0\" doctor",
        crate::ANYCCL,
    ]));
    assert!(
        report.contains("shm    no  cannot create shared memory") && report.contains("use the tcp backend"),
        "{report}"
    );
    assert!(report.split_once("Self-test").unwrap().1.contains("tcp    ok"), "{report}");
}
