//! A rank that is short of descriptors or address space while it connects.

use std::env;

use rstest::rstest;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::support::process_state::{Holdings, kib};
use crate::support::processes::{self, Job, in_each_rank, say, say_error};

const RANKS: usize = 4;

fn connect_with_little(resource: Resource, victim: usize) {
    let (config, spare) = (processes::config(), env::var("SPARE").unwrap().parse::<usize>().unwrap());
    if config.rank() == victim {
        // The listing of the descriptors takes one itself.
        let used = if resource == Resource::Nofile { Holdings::now().descriptors - 1 } else { kib("VmSize") << 10 };
        setrlimit(resource, Rlimit { current: Some((used + spare) as u64), ..getrlimit(resource) }).unwrap();
    }
    anyccl::connect(&config).map_or_else(|error| say_error(&error), |_comm| say("connected"));
}

/// Gives the victim more and more, so that it fails at each step of connecting in turn, until it connects.
#[rstest]
#[case::descriptors(Resource::Nofile, 1, "ulimit -n")]
#[case::address_space(Resource::As, 512 << 10, "ulimit -v")]
fn the_rank_says_so_and_is_blamed(
    #[values("tcp", "shm")] setup: &str,
    #[values(0, 2)] victim: usize,
    #[case] resource: Resource,
    #[case] step: usize,
    #[case] cure: &str,
) {
    in_each_rank(|| connect_with_little(resource, victim));
    for steps in 1..200 {
        let mut job = Job::new(setup, RANKS);
        job.set("SPARE", steps * step);
        // Otherwise the C library has set aside room for the test's thread already.
        job.set("MALLOC_ARENA_MAX", 1);
        job.set("ANYCCL_TIMEOUT", 4);
        job.start_all();
        let said: Vec<_> = (0..RANKS).map(|rank| job.hear(rank)).collect();
        eprintln!("{setup} {victim} {cure} {steps} {said:#?}");
        if said[victim] == "connected" {
            return assert!(steps > 1, "the limit had no effect");
        }
    }
    panic!("the rank never had enough");
}
