//! The warning of a call that has waited for a minute.

use std::thread;
use std::time::Duration;

use anyccl::{Buf, BufMut, Worker};

use crate::support::processes::{Job, connect, in_each_rank, say};

/// Runs `body`, and reports the warnings that this process has logged meanwhile.
fn say_warnings(body: impl FnOnce()) {
    let log = crate::security::capture_log(body);
    let warnings: Vec<_> = log.lines().filter(|line| line.contains("WARN")).collect();
    say(format_args!("{} warnings: {warnings:?}", warnings.len()));
}

const LATE_BY: Duration = Duration::from_secs(65);

/// Rank 2 is late for rank 1's receive, and so rank 1 is late for rank 0's posted one.
#[test]
#[ignore = "slow"]
fn it_names_the_rank_at_fault_once_and_the_job_goes_on() {
    in_each_rank(|| {
        say_warnings(|| {
            let mut comm = connect();
            match comm.rank() {
                0 => return drop(Worker::new(comm).unwrap().recv(vec![0u8], 1, 0).wait().unwrap()),
                1 => comm.recv(BufMut::new(&mut [0u8]), 2).unwrap(),
                _ => thread::sleep(LATE_BY),
            }
            let below = comm.rank() - 1;
            comm.send(Buf::new(&[0u8]), below).unwrap();
        });
    });
    let mut job = Job::start("tcp timeout=200", 3);
    job.expect(0..2, &["1 warnings", "of the job has waited 60s in", "recv: rank 2 has not made"]);
    job.expect([2], &["0 warnings"]);
    job.join_all();
}

#[cfg(all(all_backends, target_os = "linux"))]
#[test]
#[ignore = "needs the stand-ins"]
fn a_call_on_a_device_is_warned_of_and_shows_in_the_status() {
    use anyccl::status::{Answer, Inspector};

    use crate::support::gpu;
    in_each_rank(|| {
        say_warnings(|| {
            let (mut comm, gpu) = gpu::connect("nccl");
            let mut data = gpu.buffer(&[1u32]);
            if comm.rank() == 1 {
                thread::sleep(LATE_BY);
                let survey = Inspector::default().survey(false);
                let is_own =
                    |(_, answer): &(_, _)| matches!(answer, Answer::Report(it) if it.pid == std::process::id());
                let ranks = survey.jobs.into_iter().flat_map(|job| job.ranks).find(|ranks| ranks.iter().any(is_own));
                let Answer::Report(report) = ranks.unwrap().remove(0).1 else { panic!("rank 0 does not answer") };
                let call = report.groups[0].call.as_ref().unwrap();
                assert!(call.is_on_device && call.operation == "all_reduce" && call.seconds > 30.0);
            }
            comm.all_reduce(data.buf_mut(..).unwrap().into(), anyccl::ReduceOp::Sum).unwrap();
            comm.synchronize().unwrap();
        });
    });
    let mut job = gpu::job("nccl timeout=200", 2);
    job.expect([0], &["1 warnings", "rank 0 of the job has waited 60s", ": rank 1 has not made"]);
    job.expect([1], &["0 warnings"]);
}
