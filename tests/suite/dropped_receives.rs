//! A receive that was being awaited and is dropped, as by a timeout around it, loses no message.

use std::pin::Pin;
use std::sync::Barrier;
use std::task::{Context, Waker};
use std::time::Duration;

use anyccl::{Buf, BufMut, ErrorKind, Request, Transfer, Worker};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::{PATIENCE, assert_error, host_backends, on_workers};

/// Polls a request once, as an executor would before its message is there.
pub fn awaited<T, B>(mut request: Request<T, B>) -> Request<T, B> {
    assert!(Pin::new(&mut request).poll(&mut Context::from_waker(Waker::noop())).is_pending());
    request
}

#[apply(host_backends)]
fn a_dropped_receive_takes_no_later_message_and_never_times_out(#[case] setup: &str) {
    on_workers(setup, 2, |worker| {
        let (peer, rank) = (1 - worker.rank(), worker.rank());
        let (named, waited_for) = (awaited(worker.recv([0], peer, 0)), worker.recv([0], peer, 0));
        assert!(!waited_for.wait_timeout(Duration::from_millis(1)));
        drop((named, waited_for, awaited(worker.recv([0], rank, 0)), awaited(worker.recv_any([0], 0))));
        worker.barrier().wait().unwrap();
        for other in [peer, rank] {
            let outgoing = worker.send([8], other, 0);
            assert_eq!((worker.recv([0], other, 0).wait().unwrap(), outgoing.wait().unwrap()), ([8], [8]));
        }
        // This would wait for any receive that is left.
        worker.into_inner().unwrap().barrier().unwrap();
    });
}

/// Runs `body` on rank 0 with three finished receives, which were being awaited and have not been read. They hold the
/// messages `[1; count]` to `[3; count]` from the rank `from`.
fn with_three_unread(setup: &str, from: usize, count: usize, body: impl Fn(Worker, [Request<Vec<u32>>; 3]) + Sync) {
    let (posted, over) = (Barrier::new(2), Barrier::new(2));
    on_workers(setup, 2, |worker| {
        let unread = (worker.rank() == 0).then(|| [(); 3].map(|()| awaited(worker.recv(vec![0; count], from, 7))));
        posted.wait();
        if worker.rank() == from {
            (1..=3).for_each(|value| drop(worker.send(vec![value as u32; count], 0, 7).wait().unwrap()));
        }
        if let Some(unread) = unread {
            assert!(unread.iter().all(|request| request.wait_timeout(PATIENCE)));
            body(worker, unread);
        }
        over.wait();
    });
}

#[apply(host_backends)]
fn messages_that_had_arrived_keep_their_order(
    #[case] setup: &str,
    #[values(0, 1)] from: usize,
    #[values(0, 3, 300_000)] count: usize,
) {
    with_three_unread(setup, from, count, |worker, [first, second, third]| {
        let receive = || worker.recv(vec![0u32; count], from, 7);
        let (waiting, other_tag) = (awaited(receive()), worker.recv(vec![0u32; count], from, 8));
        drop((first, third, second));
        // The first message is now taken, and put back, a second time.
        assert!(waiting.wait_timeout(PATIENCE));
        drop(waiting);
        assert!((1..=3).all(|value| receive().wait().unwrap() == vec![value; count]));
        assert!(!other_tag.is_done() && !receive().wait_timeout(Duration::from_millis(20)));
    });
}

#[apply(host_backends)]
fn a_message_outlasts_the_worker(#[case] setup: &str, #[values(0, 1)] from: usize) {
    with_three_unread(setup, from, 1, |worker, unread| {
        drop(unread);
        let mut comm = worker.into_inner().unwrap();
        let mut got = [0u32];
        let incoming = Transfer::recv(BufMut::new(&mut got), from).tag(7);
        match from {
            0 => comm.batch(&mut [Transfer::send(Buf::new(&[4u32]), 0).tag(7), incoming]).unwrap(),
            _ => comm.batch(&mut [incoming]).unwrap(),
        }
        assert_eq!(got, [1]);
        let worker = Worker::new(comm).unwrap();
        let any = worker.recv_any([0u32], 7);
        if from == 0 {
            assert_eq!([(); 3].map(|()| worker.recv([0u32], 0, 7).wait().unwrap()), [[2], [3], [4]]);
            return assert!(!any.is_done());
        }
        assert_eq!(any.wait().unwrap(), ([2], 1));
        let mismatch = worker.recv([0f32], 1, 7).wait().unwrap_err();
        assert_error(mismatch.error(), ErrorKind::Mismatch, &["rank 1 sent (u32, count 1, tag 7)", "(f32, count 1)"]);
    });
}

/// The limits are so short that receives are dropped before, during and after the arrival of their messages.
#[apply(host_backends)]
fn a_loop_of_timeouts_gets_every_message_in_order(#[case] setup: &str, #[values(1, 500_000)] count: usize) {
    const MESSAGES: u32 = 40;
    on_workers(setup, 2, |worker| {
        if worker.rank() == 1 {
            let outgoing: Vec<_> = (0..MESSAGES).map(|number| worker.send(vec![number; count], 0, 0)).collect();
            outgoing.into_iter().for_each(|request| drop(request.wait().unwrap()));
        } else {
            let receive = |attempt: u32| {
                let request = worker.recv(vec![u32::MAX; count], 1, 0);
                let limit = Duration::from_micros((1 << attempt.min(20)) - 1);
                request.wait_timeout(limit).then(|| request.wait().unwrap())
            };
            for number in 0..MESSAGES {
                let got = (0..80).find_map(|attempt| receive(3 * attempt)).unwrap();
                assert!(got == vec![number; count], "message {number} starts with {}", got[0]);
            }
        }
        worker.barrier().wait().unwrap();
    });
}

#[test]
fn a_receive_that_was_not_given_up_on_takes_its_message() {
    on_workers("shm", 1, |worker| {
        drop(worker.recv([0], 0, 0));
        let seen_to_end = worker.recv([0], 0, 0);
        assert!(!seen_to_end.wait_timeout(Duration::ZERO));
        (1..=3).for_each(|value| drop(worker.send([value], 0, 0)));
        assert!(seen_to_end.wait_timeout(PATIENCE));
        drop(seen_to_end);
        assert_eq!(worker.recv([0], 0, 0).wait().unwrap(), [3]);
    });
}

#[cfg(feature = "async")]
#[test]
fn the_async_trait_cancels_a_receive_that_was_never_polled() {
    on_workers("shm", 1, |worker| {
        drop(anyccl::AsyncCommunicator::recv(&worker, [0], 0, 0));
        drop(worker.send([1], 0, 0));
        assert_eq!(worker.recv([0], 0, 0).wait().unwrap(), [1]);
    });
}
