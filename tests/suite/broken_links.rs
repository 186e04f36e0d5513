//! Connections that break while calls are queued.

use std::time::Duration;

use anyccl::{ErrorKind, ReduceOp, Worker};
use rstest::rstest;

use crate::support::hold_up;
use crate::support::process_state::{self, Resources};
use crate::support::processes::{Job, Signal, connect, in_each_rank, say, say_error, wait_to_be_killed};
use crate::support::{LinkFault, links};

/// The only connections of an shm job are its control links, which are reopened when they break.
#[rstest]
fn broken_control_links_end_no_call_and_hide_no_death(#[values(LinkFault::Reset, LinkFault::Close)] fault: LinkFault) {
    in_each_rank(|| {
        let mut comm = connect();
        for _ in 0..3 {
            comm.barrier().unwrap();
            if comm.rank() == 1 {
                links::all().iter().for_each(|link| link.apply(fault));
                std::thread::sleep(Duration::from_millis(500));
            }
            assert_eq!(crate::connecting::total(&mut *comm, 1), 3);
        }
        say("ready");
        if comm.rank() == 1 {
            wait_to_be_killed();
        }
        say_error(&comm.barrier().unwrap_err());
    });
    let mut job = Job::start("shm", 3);
    job.expect(0..3, &["ready"]);
    job.signal(1, Signal::KILL);
    job.expect([0, 2], &["PeerLost by Some(1)", "died"]);
}

#[rstest]
#[case::tcp_reset("tcp", LinkFault::Reset)]
#[case::tcp_close("tcp", LinkFault::Close)]
#[case::hybrid_reset("hybrid hosts=aab", LinkFault::Reset)]
#[case::hybrid_reset_of_no_leader("hybrid hosts=aab algorithm=tree", LinkFault::Reset)]
#[case::hybrid_silence("hybrid hosts=abb timeout=5", LinkFault::DropPackets)]
#[case::tcp_silence("tcp timeout=5", LinkFault::DropPackets)]
#[ignore = "needs UCX"]
#[case::ucx_reset("ucx", LinkFault::Reset)]
#[ignore = "needs UCX"]
#[case::ucx_close("ucx", LinkFault::Close)]
fn every_pending_call_ends_in_an_error(#[case] setup: &str, #[case] fault: LinkFault) {
    in_each_rank(|| {
        let (before, worker) = (Resources::now(), Worker::new(connect()).unwrap());
        let (rank, bucket) = (worker.rank(), || vec![1u8; 1 << 20]);
        let listening: Vec<_> = (0..3).map(|peer| worker.recv(bucket(), peer, 0)).collect();
        // On `hybrid` an all_reduce may use only the first rank of each host, and rank 1 needs a link that can break.
        match rank {
            1 => drop(worker.recv(vec![0u8], 2, 1).wait().unwrap()),
            2 => worker.send(vec![0u8], 1, 1).wait().map(drop).unwrap_or(()),
            _ => {}
        }
        worker.all_reduce(bucket(), ReduceOp::Max).wait().map(drop).unwrap_or(());
        let hold = (rank == 1).then(|| hold_up(&worker));
        let endless = worker.submit(bucket(), |comm, data| {
            loop {
                comm.all_reduce(anyccl::Io::in_place(data), ReduceOp::Max)?;
            }
        });
        let queued: Vec<_> = (0..20).map(|_| worker.all_reduce(bucket(), ReduceOp::Max)).collect();
        if rank == 1 {
            links::all().iter().for_each(|link| link.apply(fault));
        }
        drop(hold);
        for request in [endless].into_iter().chain(queued).chain(listening) {
            let error = anyccl::Error::from(request.wait().unwrap_err());
            let expected = if fault == LinkFault::DropPackets { ErrorKind::Timeout } else { ErrorKind::PeerLost };
            assert!(error.kind() == expected || error.kind() == ErrorKind::PeerLost, "{error}");
        }
        let used = process_state::cpu_while_idle();
        assert!(used < Duration::from_millis(20), "a thread is spinning: {used:?}");
        drop(worker);
        before.assert_restored();
        say("ended");
    });
    let mut job = Job::new(setup, 3);
    job.set("UCX_TLS", "self,tcp");
    job.start_all();
    job.expect(0..3, &["ended"]);
}
