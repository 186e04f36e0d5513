//! A rank that forks. The child cannot use the communicator, and does not disturb its parent's job.

use std::panic::{self, AssertUnwindSafe};

use anyccl::{Error, ErrorKind, Operation, ReduceOp, SharedBuffer, Worker};
use rstest::rstest;
use rstest_reuse::apply;
use rustix::process::{Pid, Signal, WaitOptions};

use crate::support::processes::{self, Job, connect, in_each_rank, say, say_error};
use crate::support::scenario::{Placement, Scenario};
use crate::support::{assert_error, host_backends};

/// Forks, and runs `in_child` with `kept` in the child. The parent gets `kept` back, with the child's id. The child ends
/// through `exit`, so the library's exit hook runs in it.
pub fn fork<T>(kept: T, in_child: impl FnOnce(T)) -> (T, Pid) {
    // SAFETY: the child uses only the allocator and the library, both of which prepare for a fork.
    match Pid::from_raw(unsafe { libc::fork() }) {
        Some(child) => (kept, child),
        None => std::process::exit(panic::catch_unwind(AssertUnwindSafe(|| in_child(kept))).is_err().into()),
    }
}

pub fn assert_succeeds(child: Pid) {
    assert_eq!(rustix::process::waitpid(Some(child), WaitOptions::empty()).unwrap().unwrap().1.exit_status(), Some(0));
}

pub fn assert_refused(error: impl Into<Error>) {
    assert_error(&error.into(), ErrorKind::InvalidArgument, &["forked child"]);
}

#[apply(host_backends)]
fn a_child_gets_an_error_and_its_parent_is_unharmed(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        let mut worker = Worker::new(comm.split(Some(0), 0).unwrap().unwrap()).unwrap();
        for round in 0..3 {
            let (peer, mut incoming, child);
            (peer, incoming) = (1 - comm.rank(), worker.recv([0], 1 - comm.rank(), 0));
            ((comm, worker, incoming), child) = fork((comm, worker, incoming), |(mut comm, worker, incoming)| {
                comm.abort_handle().abort();
                assert_refused(comm.barrier().unwrap_err());
                assert_refused(comm.split(None, 0).unwrap_err());
                assert_refused(comm.shrink(&[]).unwrap_err());
                assert_refused(worker.all_reduce([1], ReduceOp::Sum).wait().unwrap_err());
                assert_refused(worker.send([1], peer, 0).wait().unwrap_err());
                assert_refused(incoming.wait().unwrap_err());
                drop((comm, worker));
                let own = anyccl::connect_local(&anyccl::Config::default(), 2).unwrap();
                crate::support::each_on_a_thread(own, |mut comm| comm.barrier().unwrap());
            });
            assert_succeeds(child);
            Scenario::new(Operation::AllToAll, 100_000, Placement::Apart, round).check(&mut *comm, false);
            worker.send([round], peer, 0).wait().unwrap();
            assert_eq!(incoming.wait().unwrap(), [round]);
        }
    });
    Job::start(setup, 2).join_all();
}

/// The test holds a raw pointer into the buffer, as C and Python programs do.
#[rstest]
fn a_child_reads_a_shared_buffer_and_keeps_its_writes_to_itself(#[values("shm", "tcp")] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        drop(SharedBuffer::<u32>::new(&mut *comm, 10).unwrap());
        let (own, mut buffer) = (comm.rank() as u32 + 1, SharedBuffer::<u32>::new(&mut *comm, 100_000).unwrap());
        buffer.fill(own);
        let values = std::ptr::from_mut(&mut buffer[..]);
        let (mut buffer, child) = fork(buffer, |_buffer| {
            // SAFETY: the buffer is alive, and nothing else in this process uses it.
            let values = unsafe { &mut *values };
            assert!(values.iter().all(|&value| value == own));
            values.fill(99);
            assert_succeeds(fork((), |()| assert!(values.iter().all(|&value| value == 99))).1);
        });
        assert_succeeds(child);
        comm.all_reduce(anyccl::Io::in_place(&mut buffer), ReduceOp::Sum).unwrap();
        assert!(buffer.iter().all(|&sum| sum == 3));
    });
    Job::start(setup, 2).join_all();
}

#[apply(host_backends)]
fn a_sleeping_child_does_not_hide_its_parents_death(#[case] setup: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        comm.barrier().unwrap();
        if comm.rank() == 1 {
            let (_comm, child) = fork(comm, |_comm| processes::wait_to_be_killed());
            say(child.as_raw_nonzero());
            return processes::wait_to_be_killed();
        }
        say_error(&comm.barrier().unwrap_err());
    });
    struct Orphan(Pid);
    impl Drop for Orphan {
        fn drop(&mut self) {
            rustix::process::kill_process(self.0, Signal::KILL).unwrap();
        }
    }
    let mut job = Job::start(setup, 3);
    let _orphan = Orphan(Pid::from_raw(job.hear(1).parse().unwrap()).unwrap());
    job.signal(1, Signal::KILL);
    job.expect([0, 2], &["PeerLost by Some(1)"]);
}
