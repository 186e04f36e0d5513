//! Calls that are queued on a `Worker`: their order, their buffers, their limits and their failures.

use std::pin::pin;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake};
use std::time::Duration;

use anyccl::{Buf, BufMut, ErrorKind, Operation, OwnedBuffer, ReduceOp, Worker};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::scenario::{COLLECTIVES, Placement, Scenario};
use crate::support::{PATIENCE, assert_error, hold_up, host_backends, on_workers};

/// A minimal executor. It polls only when woken, so a lost wake-up fails the test.
fn block_on<T>(future: impl Future<Output = T>) -> T {
    struct Alarm(mpsc::Sender<()>);
    impl Wake for Alarm {
        fn wake(self: Arc<Self>) {
            let _ = self.0.send(());
        }
    }
    let (mut future, (sender, wakes)) = (pin!(future), mpsc::channel());
    let waker = Arc::new(Alarm(sender)).into();
    loop {
        match future.as_mut().poll(&mut Context::from_waker(&waker)) {
            Poll::Ready(value) => return value,
            Poll::Pending => wakes.recv_timeout(PATIENCE).unwrap(),
        }
    }
}

#[apply(host_backends)]
#[case::outside("outside")]
fn every_operation_runs_in_the_order_of_its_making(#[case] setup: &str) {
    on_workers(setup, 3, |worker| {
        let rank = worker.rank() as i32;
        let broadcast = worker.broadcast([rank; 2], 2);
        let all_reduce = worker.all_reduce(vec![rank, 1].into_boxed_slice(), ReduceOp::Sum);
        let reduce = worker.reduce(vec![rank], ReduceOp::Max, 0);
        let reduce_scatter = worker.reduce_scatter(vec![1, 2, 3], vec![0], ReduceOp::Sum);
        let all_gather = worker.all_gather(vec![rank], vec![0; 3]);
        let gather = worker.gather(vec![-rank], vec![0; 3], 1);
        let scatter = worker.scatter(vec![7, 8, 9], vec![0], 0);
        let all_to_all = worker.all_to_all(vec![10 * rank, 10 * rank + 1, 10 * rank + 2], vec![0; 3]);
        let scenario = |operation: Operation| Scenario::new(operation, 30_000, Placement::Mixed, 1);
        let rest = COLLECTIVES
            .map(|operation| worker.submit((), move |comm, ()| scenario(operation).try_check(None, comm, false)));
        worker.barrier().wait().unwrap();

        assert!(rest.into_iter().all(|request| request.is_done() && request.wait().is_ok()));
        assert_eq!(all_to_all.wait().unwrap().1, [rank, 10 + rank, 20 + rank]);
        assert_eq!(scatter.wait().unwrap().1, [7 + rank]);
        assert_eq!(gather.wait().unwrap().1, if rank == 1 { [0, -1, -2] } else { [0; 3] });
        assert_eq!(all_gather.wait().unwrap(), (vec![rank], vec![0, 1, 2]));
        assert_eq!(reduce_scatter.wait().unwrap().1, [3 * (rank + 1)]);
        assert_eq!(reduce.wait().unwrap(), [if rank == 0 { 2 } else { rank }]);
        assert_eq!((&*block_on(all_reduce).unwrap(), block_on(broadcast).unwrap()), (&[3, 3][..], [2, 2]));
        worker.synchronize().wait().unwrap();
    });
}

#[apply(host_backends)]
fn a_call_goes_on_while_its_caller_does_something_else(#[case] setup: &str) {
    let (started, finished) = (std::sync::Barrier::new(2), std::sync::Barrier::new(2));
    on_workers(setup, 2, |worker| {
        if worker.rank() == 1 {
            started.wait();
            assert_eq!(worker.all_reduce(vec![2; 1 << 22], ReduceOp::Sum).wait().unwrap(), vec![3; 1 << 22]);
            finished.wait();
            return;
        }
        let request = worker.all_reduce(vec![1; 1 << 22], ReduceOp::Sum);
        assert!(!request.wait_timeout(Duration::from_millis(30)) && !request.is_done());
        started.wait();
        finished.wait();
        assert!(request.wait_timeout(Duration::MAX) && request.wait().unwrap() == vec![3; 1 << 22]);
    });
}

/// A buffer that counts its drop, if by then the call has filled it with 2s.
struct Watched(Vec<u32>, Arc<AtomicUsize>);

impl OwnedBuffer for Watched {
    fn as_buf(&self) -> Buf<'_> {
        Buf::new(&self.0)
    }

    fn as_buf_mut(&mut self) -> BufMut<'_> {
        BufMut::new(&mut self.0)
    }
}

impl Drop for Watched {
    fn drop(&mut self) {
        self.1.fetch_add(usize::from(self.0.iter().all(|&sum| sum == 2)), Ordering::SeqCst);
    }
}

#[apply(host_backends)]
fn a_dropped_or_forgotten_request_still_completes(#[case] setup: &str) {
    on_workers(setup, 2, |worker| {
        let (freed, peer) = (Arc::new(AtomicUsize::new(0)), 1 - worker.rank());
        let buffer = |value| Watched(vec![value; 200_000], Arc::clone(&freed));
        drop(worker.all_reduce(buffer(1), ReduceOp::Sum));
        std::mem::forget(worker.all_reduce(buffer(1), ReduceOp::Sum));
        drop(worker.recv(buffer(0), peer, 0));
        drop(worker.send(buffer(2), peer, 0));
        let mut comm = worker.into_inner().unwrap();
        assert_eq!(freed.load(Ordering::SeqCst), 3);
        // The communicator can make blocking transfers again, since the worker has given its channel back.
        let mut got = [9];
        if peer == 1 { comm.send(Buf::new(&[4]), 1) } else { comm.recv(BufMut::new(&mut got), 0) }.unwrap();
        assert_eq!(got, [if peer == 1 { 9 } else { 4 }]);
    });
}

#[apply(host_backends)]
fn ten_thousand_calls_may_be_queued(#[case] setup: &str) {
    on_workers(setup, 2, |worker| {
        let hold = hold_up(&worker);
        let requests: Vec<_> = (0..10_000).map(|index| worker.all_reduce([index], ReduceOp::Sum)).collect();
        drop(hold);
        assert!(requests.into_iter().zip(0..).all(|(request, index)| request.wait().unwrap() == [2 * index]));
    });
}

#[test]
fn past_the_limit_a_call_is_refused_and_nothing_is_lost() {
    on_workers("shm", 2, |worker| {
        if worker.rank() == 0 {
            let hold = hold_up(&worker);
            let last = (1..65_536).map(|_| worker.submit((), |_, ()| Ok(()))).reduce(|_, later| later).unwrap();
            let listening: Vec<_> = (0..65_536).map(|tag| worker.recv([0], 1, tag)).collect();
            for (refused, what) in
                [(worker.all_reduce([5], ReduceOp::Sum), "calls"), (worker.send([5], 1, 0), "transfers")]
            {
                assert!(refused.is_done());
                let failed = refused.wait().unwrap_err();
                assert_error(failed.error(), ErrorKind::InvalidArgument, &["65536", what]);
                assert_eq!(failed.into_buffers(), Some([5]));
            }
            drop((hold, listening));
            last.wait().unwrap();
        }
        assert_eq!(worker.all_reduce([5], ReduceOp::Sum).wait().unwrap(), [10]);
    });
}

#[apply(host_backends)]
fn a_failure_ends_every_request_and_gives_the_buffers_back(
    #[case] setup: &str,
    #[values("abort", "drop", "panic")] how: &str,
) {
    on_workers(setup, 3, |worker| {
        worker.barrier().wait().unwrap_or(());
        match (worker.rank(), how) {
            (2, "abort") => return worker.abort_handle().abort(),
            (2, "drop") => return drop(worker.send(vec![0u8; 1 << 20], 0, 77)),
            (2, _) => return drop(worker.submit((), |_, ()| panic!("on purpose")).wait().unwrap_err()),
            _ => {}
        }
        let mut requests: Vec<_> = (0..50).map(|_| worker.all_reduce(vec![1u8; 3], ReduceOp::Max)).collect();
        requests.extend((0..50).map(|tag| worker.recv(vec![1u8; 3], 1 - worker.rank(), tag)));
        for failed in requests.into_iter().map(|request| request.wait().unwrap_err()) {
            assert_error(failed.error(), ErrorKind::Aborted, &[how]);
            assert_eq!((failed.error().peer(), failed.into_buffers().unwrap().len()), (Some(2), 3));
        }
        let shrunk = worker.shrink(&[]).wait().unwrap();
        assert_eq!((shrunk.size(), shrunk.former_rank(1)), (2, Some(1)));
        assert_eq!(shrunk.all_reduce([1], ReduceOp::Sum).wait().unwrap(), [2]);
    });
}

#[test]
fn a_worker_may_be_dropped_by_its_own_call() {
    let worker = Worker::new(anyccl::connect(&anyccl::Config::default()).unwrap()).unwrap();
    let (sender, receiver) = mpsc::channel::<Worker>();
    let request = worker.submit(receiver, |_, receiver| receiver.recv().unwrap().into_inner().map(drop));
    sender.send(worker).unwrap();
    assert_error(request.wait().unwrap_err().error(), ErrorKind::InvalidArgument, &["the worker itself"]);
}

#[cfg(feature = "async")]
#[apply(host_backends)]
fn the_async_trait_queues_calls_as_they_are_made(#[case] setup: &str) {
    use anyccl::AsyncCommunicator;
    async fn program(comm: Box<dyn AsyncCommunicator>) -> anyccl::Result<()> {
        let (rank, value) = (comm.rank(), comm.rank() as f32);
        let (sum, gathered) = (comm.all_reduce(vec![value], ReduceOp::Sum), comm.all_gather(vec![value], vec![0.0; 3]));
        let (sum, gathered) = match rank {
            0 => (sum.await?, gathered.await?),
            _ => gathered.await.map(|gathered| async { (sum.await.unwrap(), gathered) })?.await,
        };
        assert_eq!((sum, gathered.1), (vec![3.0], vec![0.0, 1.0, 2.0]));
        if let Some(pair) = comm.split((rank > 0).then_some(0), 0).await? {
            let incoming = pair.recv_any(vec![0.0], 5);
            pair.send(vec![value], 1 - pair.rank(), 5).await?;
            assert_eq!(incoming.await?, (vec![3.0 - value], 1 - pair.rank()));
        }
        let shrunk = comm.shrink(Vec::new()).await?;
        shrunk.into_inner().await?.barrier()
    }
    on_workers(setup, 3, |worker| block_on(program(Box::new(worker))).unwrap());
}

#[apply(host_backends)]
fn a_blocking_call_runs_on_its_own_thread_after_the_queued_ones(#[case] setup: &str) {
    on_workers(setup, 2, |worker| {
        let (rank, caller) = (worker.rank(), std::thread::current().id());
        let incoming = worker.recv([0u8], 1 - rank, 0);
        let queued = worker.submit((), |comm, ()| (std::thread::sleep(Duration::from_millis(50)), comm.barrier()).1);
        let mut sum = [rank + 1].map(|value| value as u32);
        let calls = worker.blocking(|comm| {
            assert_eq!(std::thread::current().id(), caller);
            assert_error(&worker.blocking(|_| Ok(())).unwrap_err(), ErrorKind::InvalidArgument, &["own calls"]);
            comm.all_reduce(anyccl::Io::in_place(&mut sum), ReduceOp::Sum)?;
            comm.send(Buf::new(&[rank as u8 + 7]), 1 - rank)
        });
        calls.unwrap();
        assert_eq!((sum, incoming.wait().unwrap()), ([3], [8 - rank as u8]));
        queued.wait().unwrap();
    });
}
