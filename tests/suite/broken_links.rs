//! Case F4: connections that break while calls are queued.

use std::time::Duration;

use anyccl::{ErrorKind, ReduceOp, Worker};
use rstest::rstest;

use crate::support::hold_up;
use crate::support::process_state::{self, Holdings};
use crate::support::processes::{Job, connect, in_each_rank, say};
use crate::support::{Damage, links};

/// Shared memory has control links only, and loses nothing while those are silent.
#[rstest]
#[case::shm_reset("shm", Damage::Reset)]
#[case::shm_close("shm", Damage::Close)]
#[case::tcp_reset("tcp", Damage::Reset)]
#[case::tcp_close("tcp", Damage::Close)]
#[case::hybrid_reset("hybrid hosts=aab", Damage::Reset)]
#[case::hybrid_silence("hybrid hosts=abb timeout=5", Damage::DropPackets)]
#[case::tcp_silence("tcp timeout=5", Damage::DropPackets)]
#[ignore = "needs UCX"]
#[case::ucx_reset("ucx", Damage::Reset)]
#[ignore = "needs UCX"]
#[case::ucx_close("ucx", Damage::Close)]
fn f4_every_pending_call_ends_in_an_error(#[case] setup: &str, #[case] damage: Damage) {
    in_each_rank(|| {
        let (before, worker) = (Holdings::now(), Worker::new(connect()).unwrap());
        let (rank, bucket) = (worker.rank(), || vec![1u8; 1 << 20]);
        let listening: Vec<_> = (0..3).map(|peer| worker.recv(bucket(), peer, 0)).collect();
        worker.all_reduce(bucket(), ReduceOp::Max).wait().map(drop).unwrap_or(());
        let hold = (rank == 1).then(|| hold_up(&worker));
        let endless = worker.submit(bucket(), |comm, data| {
            loop {
                comm.all_reduce(anyccl::Io::in_place(data), ReduceOp::Max)?;
            }
        });
        let queued: Vec<_> = (0..20).map(|_| worker.all_reduce(bucket(), ReduceOp::Max)).collect();
        if rank == 1 {
            links::all().iter().for_each(|link| link.suffer(damage));
        }
        drop(hold);
        for request in [endless].into_iter().chain(queued).chain(listening) {
            let error = anyccl::Error::from(request.wait().unwrap_err());
            let expected = if damage == Damage::DropPackets { ErrorKind::Timeout } else { ErrorKind::PeerLost };
            assert!(error.kind() == expected || error.kind() == ErrorKind::PeerLost, "{error}");
        }
        let used = process_state::cpu_while_idle();
        assert!(used < Duration::from_millis(20), "a thread is spinning: {used:?}");
        drop(worker);
        before.assert_restored();
        say("ended");
    });
    let mut job = Job::start(setup, 3);
    job.expect(0..3, &["ended"]);
}
