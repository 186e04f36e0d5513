//! Runs every example as real processes. Each checks its own result.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::processes::Job;

fn built(example: &str) -> PathBuf {
    let path = env::current_exe()
        .unwrap()
        .parent()
        .unwrap()
        .with_file_name("examples")
        .join(example)
        .with_extension(env::consts::EXE_EXTENSION);
    assert!(path.exists(), "{} is missing; `cargo test` with no --test builds it", path.display());
    path
}

/// Runs an example, and returns the lines that rank 0 prints.
fn run(example: &str, setup: &str, ranks: usize) -> Vec<String> {
    let mut job = Job::new(setup, ranks);
    (0..ranks).for_each(|rank| job.start_command(rank, &mut Command::new(built(example))));
    (0..ranks).map(|rank| job.join(rank)).collect::<Vec<_>>().swap_remove(0)
}

#[apply(host_backends)]
fn every_example_runs(#[case] setup: &str, #[values(1, 3)] ranks: usize) {
    let sources = fs::read_dir(Path::new(env!("CARGO_MANIFEST_DIR")).join("examples")).unwrap();
    let files = sources.map(|entry| entry.unwrap().path()).filter(|path| path.is_file());
    let names: Vec<_> = files.map(|path| path.file_stem().unwrap().display().to_string()).collect();
    assert!(names.len() > 10);
    // The `device` example needs a GPU, and has a test of its own.
    for name in names.into_iter().filter(|name| name != "device") {
        assert!(!run(&name, setup, ranks).is_empty(), "{name} printed nothing");
    }
}

#[apply(host_backends)]
fn data_parallel_training_matches_one_process(#[case] setup: &str, #[values(2, 5)] ranks: usize) {
    let losses = |ranks| -> Vec<f64> {
        run("data_parallel", setup, ranks)
            .iter()
            .map(|line| line.rsplit(' ').next().unwrap().parse().unwrap())
            .collect()
    };
    let (alone, together) = (losses(1), losses(ranks));
    assert!(alone.len() == together.len() && alone[alone.len() - 1] < alone[0] / 10.0, "{alone:?}");
    assert!(alone.iter().zip(&together).all(|(a, b)| (a - b).abs() <= 1e-4 * a), "{alone:?} against {together:?}");
}

#[apply(host_backends)]
fn training_loses_ranks_gets_one_back_and_ends_as_it_would_have(#[case] setup: &str) {
    let survive = |job: &mut Job, rank| job.start_command(rank, Command::new(built("survive")).arg("1500"));
    let (mut alone, mut job) = (Job::new(setup, 1), Job::new(setup, 4));
    survive(&mut alone, 0);
    (0..4).for_each(|rank| survive(&mut job, rank));
    // Rank 1 reports once rank 0 is gone.
    for (reporter, ranks, victim) in [(0, 4, 0), (1, 3, 2)] {
        assert!(job.next_line(reporter).contains(&format!("on {ranks} ranks")));
        job.signal(victim, crate::support::processes::Signal::KILL);
    }
    while !job.next_line(1).contains("on 2 ranks") {}
    job.set("ANYCCL_JOIN", 1);
    survive(&mut job, 0);
    let (last, undisturbed) = (job.join(1).pop().unwrap(), alone.join(0).pop().unwrap());
    assert_eq!(last, undisturbed.replace("on 1 ranks", "on 3 ranks"));
    job.join(0);
}

#[cfg(all_backends)]
#[rstest]
#[ignore = "needs the stand-ins"]
fn the_device_example_runs(#[values("auto", "tcp")] setup: &str) {
    assert!(run("device", &format!("{setup} device=cuda"), 3)[0].contains(if setup == "auto" {
        "nccl"
    } else {
        "tcp"
    }));
}
