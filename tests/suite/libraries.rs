//! Finding vendors' libraries, and calling the real ones as far as they go with no device.

use std::fs;
use std::path::Path;

use anyccl::Config;
use rstest::rstest;

use crate::support::gpu::in_repository;
use crate::support::processes::{Job, in_each_rank, say};

fn say_probe(backend: &str) {
    let backend = anyccl::backends().into_iter().find(|candidate| candidate.name() == backend).unwrap();
    say(backend.probe(&Config::from_env().unwrap()).unwrap_or_else(|error| format!("{error:?}")));
}

/// Starts a job of one rank with these variables, and with no `ANYCCL_NCCL_LIBRARY` unless they set it.
fn probe_with(variables: &[(&str, &Path)]) -> Job {
    let mut job = Job::new("auto", 1);
    job.set("ANYCCL_NCCL_LIBRARY", "");
    variables.iter().for_each(|(name, path)| job.set(name, path.display()));
    job.start_all();
    job
}

fn install(library: &str, folder: &Path) -> String {
    fs::create_dir_all(folder).unwrap();
    fs::copy(in_repository(library).join("libnccl.so.2"), folder.join("libnccl.so.2")).unwrap();
    folder.join("libnccl.so.2").display().to_string()
}

const NEW: &str = "target/stand_ins";
const OLD: &str = "target/stand_ins/nccl-21205";
const TOO_OLD: &str = "target/stand_ins/nccl-2604";

#[test]
fn a_missing_library_lists_what_was_tried() {
    in_each_rank(|| {
        say(format_args!("{:?}", anyccl::connect(&Config::builder().backend("nccl").build().unwrap()).unwrap_err()))
    });
    let words =
        ["Unavailable", "no libnccl.so.2 at /no/such/file", "pip install nvidia-nccl-cu12", "ANYCCL_NCCL_LIBRARY"];
    probe_with(&[("ANYCCL_NCCL_LIBRARY", Path::new("/no/such/file"))]).expect([0], &words);
}

#[test]
#[ignore = "needs the stand-ins, and no real NCCL on the system's path"]
fn a_copy_that_lacks_a_symbol_is_named_with_its_version() {
    in_each_rank(|| say_probe("nccl"));
    let folder = tempfile::tempdir().unwrap();
    let path = install(TOO_OLD, &folder.path().join("lib"));
    let words =
        [&format!("{path} is version 2.6.4 and lacks the symbol ncclSend"), "/no/cuda/lib64", "/usr/local/cuda/lib"];
    probe_with(&[("CONDA_PREFIX", folder.path()), ("CUDA_HOME", Path::new("/no/cuda"))]).expect([0], &words);
}

#[rstest]
#[case("VIRTUAL_ENV", "lib/python3.12/site-packages/nvidia/nccl/lib")]
#[case("PYTHONPATH", "nvidia/nccl/lib")]
#[case("CONDA_PREFIX", "lib")]
#[case("CUDA_HOME", "lib64")]
#[case("LD_LIBRARY_PATH", "")]
#[ignore = "needs the stand-ins"]
fn a_library_is_found_with_no_help(#[case] variable: &str, #[case] below: &str) {
    in_each_rank(|| say_probe("nccl"));
    let folder = tempfile::tempdir().unwrap();
    let path = install(OLD, &folder.path().join(below));
    probe_with(&[(variable, folder.path())]).expect([0], &[&format!("NCCL 2.12.5 at {path}"), "devices: 16"]);
}

#[test]
#[ignore = "needs the stand-ins"]
fn the_copy_that_the_framework_loaded_is_reused() {
    in_each_rank(|| {
        // SAFETY: the library is a stand-in, which runs no code when it is loaded.
        let _frameworks = unsafe { libloading::Library::new(in_repository(OLD).join("libnccl.so.2")) }.unwrap();
        say_probe("nccl");
        say(fs::read_to_string("/proc/self/maps").unwrap().contains(&std::env::var("CONDA_PREFIX").unwrap()));
    });
    let folder = tempfile::tempdir().unwrap();
    install(NEW, &folder.path().join("lib"));
    let mut job = probe_with(&[("CONDA_PREFIX", folder.path())]);
    job.expect([0], &["NCCL 2.12.5 at", OLD]);
    job.expect([0], &["false"]);
}

/// With the stand-in for the driver, the real library gets as far as making an id and failing to initialise.
#[test]
#[ignore = "needs prepare_third_party.sh, the stand-ins and no GPU"]
fn the_real_nccl_loads_and_reports_its_error() {
    in_each_rank(|| {
        say_probe("nccl");
        say(format_args!("{:?}", anyccl::connect(&Config::builder().backend("nccl").build().unwrap()).unwrap_err()));
    });
    let mut job =
        probe_with(&[("PYTHONPATH", &in_repository("third_party/nccl")), ("NCCL_SOCKET_IFNAME", Path::new("lo"))]);
    job.expect([0], &["NCCL 2.32.7 at", "third_party/nccl/nvidia/nccl/lib/libnccl.so.2"]);
    job.expect([0], &["Backend", "NCCL failed with code 1, unhandled cuda error"]);
}

#[test]
#[ignore = "needs prepare_third_party.sh on Debian 12, and no GPU"]
fn the_real_debian_hip_loads_and_finds_no_device() {
    in_each_rank(|| {
        say(format_args!(
            "{:?}",
            anyccl::Stream::new(&Config::builder().set("device", "rocm").build().unwrap()).unwrap_err()
        ))
    });
    let folder = in_repository(&format!("third_party/hip/usr/lib/{}-linux-gnu", std::env::consts::ARCH));
    let mut job = probe_with(&[("LD_LIBRARY_PATH", &folder), ("ANYCCL_HIP_LIBRARY", Path::new(""))]);
    job.expect([0], &["Unavailable", "HIP 5.2 at", "hip/usr/lib", "finds no device (hipError"]);
}

/// The suite is run on two releases, and has to be sure that it gets each.
#[test]
#[ignore = "needs UCX"]
fn ucx_is_the_release_that_was_asked_for() {
    in_each_rank(|| say_probe("ucx"));
    probe_with(&[]).expect([0], &[&format!("UCX {}", std::env::var("SUITE_UCX_RELEASE").unwrap_or("1.".into()))]);
}
