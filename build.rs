//! Names for combinations of features. No vendor SDK is looked for or linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let has = |feature: &str| std::env::var_os(format!("CARGO_FEATURE_{feature}")).is_some();
    let has_ucx = has("UCX") && std::env::var("CARGO_CFG_TARGET_OS").is_ok_and(|os| os == "linux");
    let aliases = [
        ("ucx", has_ucx),
        ("device", has("CUDA") || has("ROCM")),
        ("nccl_common", has("NCCL") || has("RCCL")),
        ("loads_libraries", has("CUDA") || has("ROCM") || has_ucx),
        ("all_backends", ["SHM", "TCP", "NCCL", "RCCL"].into_iter().all(has)),
    ];
    for (alias, is_set) in aliases {
        println!("cargo::rustc-check-cfg=cfg({alias})");
        if is_set {
            println!("cargo::rustc-cfg={alias}");
        }
    }
}
