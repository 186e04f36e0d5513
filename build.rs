//! Names for combinations of features. No vendor SDK is looked for or linked.

fn main() {
    println!("cargo::rerun-if-changed=build.rs");
    let has = |feature: &str| std::env::var_os(format!("CARGO_FEATURE_{feature}")).is_some();
    let aliases = [
        ("device", has("CUDA") || has("ROCM")),
        ("xccl", has("NCCL") || has("RCCL")),
        ("loads_libraries", has("CUDA") || has("ROCM") || has("UCX")),
        ("all_backends", ["SHM", "TCP", "UCX", "NCCL", "RCCL"].into_iter().all(has)),
    ];
    for (alias, is_set) in aliases {
        println!("cargo::rustc-check-cfg=cfg({alias})");
        if is_set {
            println!("cargo::rustc-cfg={alias}");
        }
    }
}
