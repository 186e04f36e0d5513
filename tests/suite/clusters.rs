//! Jobs on several hosts, which are network namespaces.

mod distant;
mod forming;
mod growing;
mod outages;
mod partitions;
mod slow_links;
mod ucx;

use std::thread::sleep;
use std::time::{Duration, Instant};
use std::{env, fs};

use anyccl::{DType, Io, ReduceOp};
use rstest::rstest;

use crate::conformance::every_collective;
use crate::groups::exercise;
use crate::support::network::Network;
use crate::support::processes::{self, Job, connect, in_each_rank, say, say_error};

pub fn job(setup: &str, ranks: usize, master: &str) -> Job {
    let mut job = Job::new(setup, ranks);
    job.set("MASTER_ADDR", master);
    job.set("UCX_NET_DEVICES", "eth0");
    job.set("UCX_TLS", "self,tcp");
    job
}

#[rstest]
#[ignore = "needs root"]
fn conformance(
    #[values("auto", "auto exact_order=true", "auto network=ucx", "tcp")] setup: &str,
    #[values(&[0, 0, 1, 1], &[0, 0, 0, 1, 2, 2], &[0, 2, 1, 0, 2, 0])] hosts: &[usize],
) {
    in_each_rank(|| {
        let mut comm = connect();
        assert_eq!(comm.group().backend(), if setup == "tcp" { "tcp" } else { "hybrid" });
        assert!(
            (0..hosts.len())
                .all(|rank| comm.group().host_of(rank) == hosts.iter().position(|&host| host == hosts[rank]))
        );
        every_collective(&mut *comm, setup, DType::F32, &[0, 1, 2, 7, 255, 2049]);
        crate::conformance::every_reduction(&mut *comm, setup);
        exercise(&mut *comm, 150_001, 3);
    });
    let (network, mut job) = (Network::new(3), job(setup, hosts.len(), "10.77.0.1"));
    network.start_all(&mut job, hosts);
    job.join_all();
}

#[test]
#[ignore = "needs root"]
fn another_user_who_joins_a_job_gets_none_of_its_memory() {
    in_each_rank(|| {
        if processes::config().rank() == 1 {
            // SAFETY: `setuid` takes no pointer.
            assert_eq!(unsafe { libc::setuid(54_321) }, 0);
        }
        say_error(&anyccl::connect(&processes::config()).unwrap_err());
        assert!(!fs::read_to_string("/proc/self/maps").unwrap().contains("memfd:anyccl"));
    });
    Job::start("shm trust_network=true", 2).expect(0..2, &["Unavailable", "another user"]);
}

/// `SCALE_RANKS` sets the number of ranks. With `--nocapture`, this prints the time, memory and descriptors used.
#[rstest]
#[ignore = "starts 256 processes"]
fn a_large_job_fits_the_descriptor_limit(#[values("tcp", "shm")] setup: &str) {
    use crate::support::process_state::{Resources, kib, limit_descriptors};
    in_each_rank(|| {
        limit_descriptors(1024);
        say("started");
        while !fs::exists(env::var("GO").unwrap()).unwrap() {
            sleep(Duration::from_millis(50));
        }
        let (memory, start) = (|| kib("RssAnon") + kib("RssShmem"), Instant::now());
        let (before, mut comm) = (memory(), connect());
        let (connecting, own) = (start.elapsed(), memory() - before);
        for count in [1, 1 << 16] {
            let mut data = vec![comm.rank() as u32; count];
            comm.all_reduce(Io::in_place(&mut data), ReduceOp::Sum).unwrap();
            assert_eq!(data, vec![(0..comm.size() as u32).sum::<u32>(); count]);
        }
        let mut most = [connecting.as_millis() as u64, own as u64, Resources::now().descriptors as u64];
        comm.all_reduce(Io::in_place(&mut most), ReduceOp::Max).unwrap();
        // On shm, every rank may open a control link to the slowest rank, to ask what it is doing.
        assert!(setup == "shm" || most[2] < 128, "{} descriptors", most[2]);
        say(format_args!(
            "{setup}, {} ranks: at most {} ms to connect, {} KiB, {} descriptors",
            comm.size(),
            most[0],
            most[1],
            most[2]
        ));
    });
    let (ranks, folder) =
        (env::var("SCALE_RANKS").map_or(256, |ranks| ranks.parse().unwrap()), tempfile::tempdir().unwrap());
    let mut job = Job::new(&format!("{setup} secret=0123456789abcdef"), ranks);
    job.set("GO", folder.path().join("go").display());
    job.start_all();
    job.expect(0..ranks, &["started"]);
    fs::write(folder.path().join("go"), "").unwrap();
    println!("{}", job.hear(0));
    job.join_all();
}
