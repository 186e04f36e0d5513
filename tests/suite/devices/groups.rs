//! Device buffers with workers, sub-groups, `shrink` and `fork`.

use anyccl::Worker;

use super::*;
use crate::dropped_receives::awaited;
#[cfg(unix)]
use crate::forking;
use crate::support::{PATIENCE, hold_up};

#[apply(device_backends)]
fn a_worker_takes_device_buffers_in_a_group_of_its_own(#[case] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let worker = Worker::new(comm.split(Some(0), -(comm.rank() as i64)).unwrap().unwrap()).unwrap();
        let (rank, peer, is_nccl) = (worker.rank(), 1 - worker.rank(), is_nccl_or_rccl(&*comm));
        let words = |from: usize, count: u32| (0..count).map(|index| 2 * index + from as u32).collect::<Vec<_>>();
        let sum = worker.all_reduce(gpu.buffer(&[rank as u32 + 1; 1000]), ReduceOp::Sum);
        let on_host = worker.recv_any(vec![0; 50_000], 9);
        drop(worker.send(words(rank, 50_000), peer, 9));
        for count in [0, 3, 70_000, 3 << 20] {
            let (empty, full) = (|| gpu.buffer(&vec![0; count as usize]), || gpu.buffer(&words(rank, count)));
            let (incoming, outgoing) = match rank {
                0 if is_nccl => {
                    Some(worker.send(full(), peer, 0)).map(|send| (worker.recv(empty(), peer, 0), send)).unwrap()
                }
                _ => (worker.recv(empty(), peer, 0), worker.send(full(), peer, 0)),
            };
            let (got, _sent) = (incoming.wait().unwrap(), outgoing.wait().unwrap());
            worker.synchronize().wait().unwrap();
            assert!(got.to_vec().unwrap() == words(peer, count));
        }
        assert_eq!(sum.wait().unwrap().to_vec().unwrap(), [3; 1000]);
        assert!(on_host.wait().unwrap() == (words(peer, 50_000), peer));

        let (tagged, any) =
            (worker.send(gpu.buffer(&words(rank, 9)), peer, 1), worker.recv_any(gpu.buffer(&[0u32; 9]), 1));
        if is_nccl {
            for failed in [tagged.wait().unwrap_err(), any.wait().unwrap_err()] {
                assert_error(failed.error(), ErrorKind::Unsupported, &["match tags or receive from any rank"]);
            }
        } else {
            assert_eq!(any.wait().unwrap().0.to_vec().unwrap(), words(peer, 9));
            drop(worker.send(gpu.buffer(&words(rank, 5)), rank, 2));
            assert_eq!(worker.recv(vec![0u32; 5], rank, 2).wait().unwrap(), words(rank, 5));
        }
        worker.into_inner().unwrap().barrier().unwrap();
    });
    gpu::job(setup, 2).join_all();
}

#[apply(device_backends)]
fn a_dropped_receive_on_a_device_loses_no_message_unnoticed(#[case] setup: &str) {
    in_each_rank(|| {
        let (comm, gpu) = gpu::connect(setup);
        let (is_nccl, worker) = (is_nccl_or_rccl(&*comm), Worker::new(comm).unwrap());
        let message: Vec<u32> = (0..3 << 20).collect();
        let receive = || worker.recv(gpu.buffer(&vec![0u32; message.len()]), 1, 0);
        if worker.rank() == 1 {
            worker.barrier().wait().unwrap();
            let _sent = worker.send(gpu.buffer(&message), 0, 0).wait().unwrap();
            let outcome = worker.barrier().wait();
            return assert_eq!(outcome.err().map(|failed| failed.error().peer()), is_nccl.then_some(Some(0)));
        }
        // The first receive is dropped before it has started or any message has come, and the second once it has its
        // message.
        let (hold, barrier) = (hold_up(&worker), worker.barrier());
        drop(awaited(receive()));
        let unread = awaited(receive());
        drop(hold);
        assert!(barrier.wait().is_ok() && unread.wait_timeout(PATIENCE));
        if is_nccl {
            worker.synchronize().wait().unwrap();
        }
        drop(unread);
        match receive().wait() {
            Err(failed) if is_nccl => assert_error(failed.error(), ErrorKind::Aborted, &["cannot be cancelled"]),
            got => assert!(got.unwrap().to_vec().unwrap() == message && worker.barrier().wait().is_ok()),
        }
    });
    gpu::job(setup, 2).join_all();
}

#[apply(device_backends)]
fn survivors_shrink_grow_and_go_on_with_their_devices(#[case] setup: &str) {
    in_each_rank(|| {
        let (mut comm, gpu) = gpu::connect(setup);
        let sum = |comm: &mut dyn Communicator| {
            let mut data = gpu.buffer(&[1u32; 5000]);
            comm.all_reduce(data.buf_mut(..)?.into(), ReduceOp::Sum)?;
            comm.synchronize().and_then(|()| data.to_vec()).map(|sums| assert_eq!(sums, [comm.size() as u32; 5000]))
        };
        sum(&mut *comm).unwrap();
        if crate::grow::is_newcomer(&*comm) {
            return;
        }
        say("ready");
        say_error(&std::iter::repeat_with(|| sum(&mut *comm)).find_map(Result::err).unwrap());
        let mut shrunk = comm.shrink(&[]).unwrap();
        drop(comm);
        sum(&mut *shrunk).unwrap();
        say(format_args!("{} ranks", shrunk.size()));
        sum(&mut *crate::grow::grow_to(shrunk, 3)).unwrap();
    });
    let mut job = gpu::job(setup, 3);
    job.expect(0..3, &["ready"]);
    job.signal(0, Signal::KILL);
    job.expect(1..3, &["PeerLost by Some(0)"]);
    job.expect(1..3, &["2 ranks"]);
    job.set("ANYCCL_JOIN", 1);
    gpu::start_rank(&mut job, setup, (0, 3));
    job.join_all();
}

#[cfg(unix)]
#[apply(device_backends)]
fn a_forked_child_leaves_the_device_alone(#[case] setup: &str) {
    in_each_rank(|| {
        let (comm, mut gpu) = gpu::connect(setup);
        let (mut comm, child) =
            forking::fork(comm, |mut comm| forking::assert_refused(comm.synchronize().unwrap_err()));
        forking::assert_succeeds(child);
        Scenario::new(anyccl::Operation::AllReduce, 1000, Apart, 0).check_in(Some(&mut gpu), &mut *comm, false);
    });
    gpu::job(setup, 2).join_all();
}
