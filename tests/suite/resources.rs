//! A rank that runs short of descriptors or address space says so, and is the one blamed.

use std::{env, fs};

use rstest::rstest;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::process_state::kib;
use crate::support::processes::{self, Job, in_each_rank, say, say_error};

const SHORT_RANK: usize = 1;

/// Leaves the process `SPARE` more descriptors, or KiB, than it has now.
fn limit(resource: Resource) {
    let used = match resource {
        Resource::As => kib("VmSize") << 10,
        _ => fs::read_dir("/proc/self/fd").unwrap().count() - 1,
    };
    let spare = env::var("SPARE").unwrap().parse::<usize>().unwrap() << if resource == Resource::As { 10 } else { 0 };
    setrlimit(resource, Rlimit { current: Some((used + spare) as u64), ..getrlimit(resource) }).unwrap();
}

/// Tries each amount, and checks that the first is too little and the last enough.
fn sweep(setup: &str, resource: Resource, when: &str, amounts: &[usize], words: &str) {
    in_each_rank(|| {
        let config = processes::config();
        let limit_if = |now| (config.rank() == SHORT_RANK && when == now).then(|| limit(resource));
        limit_if("connect");
        let outcome = anyccl::connect(&config).and_then(|mut comm| {
            comm.barrier()?;
            limit_if("split");
            let mut group = comm.split(Some(0), 0)?.unwrap();
            group.barrier()?;
            comm.barrier()
        });
        outcome.map_or_else(|error| say_error(&error), |()| say("fine"));
    });
    for (index, spare) in amounts.iter().enumerate() {
        let mut job = Job::new(setup, 3);
        job.set("SPARE", spare);
        job.start_all();
        let heard = job.hear(SHORT_RANK);
        if index + 1 == amounts.len() || (index > 0 && heard == "fine") {
            assert_eq!(heard, "fine", "with {spare}");
            continue;
        }
        assert!(heard.contains(words), "with {spare}: {heard}");
        job.expect([0, 2], &[&format!("by Some({SHORT_RANK})")]);
        job.join_all();
    }
}

#[rstest]
#[case::shm("shm")]
#[case::tcp("tcp")]
#[case::hybrid("hybrid hosts=aab")]
#[ignore = "needs UCX"]
#[case::ucx("ucx")]
fn out_of_address_space(#[case] setup: &str, #[values("connect", "split")] when: &str) {
    let amounts = [6_000, 20_000, 70_000, 135_000, 200_000, 270_000, 2_000_000];
    sweep(setup, Resource::As, when, &amounts, "out of address space");
}

/// With fewer descriptors than these, the rank never reaches the others, who then wait for it until their timeout.
#[rstest]
#[case::shm("shm", "connect", &[7, 8, 9, 10, 11, 12, 64])]
#[case::shm_split("shm", "split", &[0, 1, 2, 3, 64])]
#[case::tcp("tcp", "split", &[0, 1, 2, 64])]
#[case::hybrid("hybrid hosts=aab", "split", &[0, 1, 2, 3, 4, 64])]
#[ignore = "needs UCX"]
#[case::ucx("ucx", "connect", &[8, 12, 16, 19, 20, 21, 24, 28, 32, 36, 38, 40, 42, 128])]
fn out_of_descriptors(#[case] setup: &str, #[case] when: &str, #[case] amounts: &[usize]) {
    sweep(setup, Resource::Nofile, when, amounts, "Too many open files");
}

/// Each amount fails another step of forming the job. If the rank cannot reach the others, they name it at their timeout.
#[rstest]
#[case::descriptors(Resource::Nofile, &[1, 2, 3, 4, 5, 6], "Too many open files")]
#[case::address_space(Resource::As, &[512, 2_000, 3_500, 5_000, 7_000], "ulimit -v")]
fn out_of_resources_early_in_connect(
    #[case] resource: Resource,
    #[case] amounts: &[usize],
    #[case] hint: &str,
    #[values(0, 2)] short: usize,
) {
    in_each_rank(|| {
        let config = processes::config();
        if config.rank() == short {
            limit(resource);
        }
        say_error(&anyccl::connect(&config).unwrap_err());
    });
    let start = |spare| {
        let mut job = Job::new("shm timeout=4", 3);
        job.set("SPARE", spare);
        // Otherwise the C library reserves an arena for the test's thread before the limit is set.
        job.set("MALLOC_ARENA_MAX", 1);
        job.start_all();
        job
    };
    for mut job in amounts.iter().map(start).collect::<Vec<_>>() {
        job.expect([short], &[hint]);
        job.expect((0..3).filter(|&rank| rank != short), &[&format!("by Some({short})")]);
    }
}
