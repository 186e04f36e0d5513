//! Posted sends and receives.

use std::sync::Barrier;
use std::time::Duration;

use anyccl::{Buf, BufMut, Channel, ErrorKind, ReduceOp, Transfer, Waiter, Worker};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::process_state;
use crate::support::processes::{self, Job, Signal, connect, in_each_rank};
use crate::support::{PATIENCE, assert_error, host_backends, on_workers};

fn message(from: usize, tag: u32) -> Vec<u32> {
    let count = [0, 1, 700, 20_000, 300_000][tag as usize % 5];
    (0..count).map(|index| index ^ tag << 20 ^ (from as u32) << 28).collect()
}

fn buffer_for(tag: u32) -> Vec<u32> {
    vec![0; message(0, tag).len()]
}

#[apply(host_backends)]
fn all_ranks_may_receive_before_they_send_with_tags_in_any_order(#[case] setup: &str, #[values(1, 4)] ranks: usize) {
    on_workers(setup, ranks, |worker| {
        let pairs = || (0..ranks).flat_map(|peer| (0..10).map(move |tag| (peer, tag)));
        let incoming: Vec<_> =
            pairs().rev().map(|(from, tag)| (from, tag, worker.recv(buffer_for(tag), from, tag))).collect();
        let outgoing: Vec<_> = pairs().map(|(to, tag)| worker.send(message(worker.rank(), tag), to, tag)).collect();
        assert!(incoming.into_iter().all(|(from, tag, request)| request.wait().unwrap() == message(from, tag)));
        outgoing.into_iter().for_each(|request| drop(request.wait().unwrap()));
    });
}

#[apply(host_backends)]
fn one_tag_keeps_its_order_over_ten_thousand_messages(#[case] setup: &str) {
    on_workers(setup, 2, |worker| {
        let peer = 1 - worker.rank();
        let outgoing: Vec<_> = (0..10_000).map(|index| worker.send([index; 100], peer, 3)).collect();
        for first in (0..10_000).step_by(2) {
            // The earlier of the two gets the earlier message, whichever kind it is.
            let (any, named) = match first % 4 {
                0 => (worker.recv_any([0; 100], 3), worker.recv([0; 100], peer, 3)),
                _ => Some(worker.recv([0; 100], peer, 3)).map(|named| (worker.recv_any([0; 100], 3), named)).unwrap(),
            };
            let order = first % 4 / 2;
            assert_eq!(
                (any.wait().unwrap(), named.wait().unwrap()),
                (([first + order; 100], peer), [first + 1 - order; 100])
            );
        }
        assert!(outgoing.into_iter().all(|request| request.wait().is_ok()));
    });
}

#[apply(host_backends)]
fn recv_any_takes_from_every_rank(#[case] setup: &str, #[values(1, 4)] tag: u32) {
    on_workers(setup, 4, |worker| {
        if worker.rank() > 0 {
            return drop(worker.send(message(worker.rank(), tag), 0, tag).wait().unwrap());
        }
        let mut got = [(); 3].map(|()| worker.recv_any(buffer_for(tag), tag)).map(|request| request.wait().unwrap());
        got.sort_by_key(|(_, from)| *from);
        assert!(got == [1, 2, 3].map(|from| (message(from, tag), from)));
    });
}

#[apply(host_backends)]
fn transfers_progress_while_a_collective_is_stuck(#[case] setup: &str) {
    on_workers(setup, 2, |worker| {
        let early = (worker.rank() == 0).then(|| worker.all_reduce([1], ReduceOp::Sum));
        for tag in 0..5 {
            let (peer, incoming) = (1 - worker.rank(), worker.recv(buffer_for(tag), 1 - worker.rank(), tag));
            worker.send(message(worker.rank(), tag), peer, tag).wait().unwrap();
            assert!(incoming.wait().unwrap() == message(peer, tag));
        }
        assert_eq!(early.unwrap_or_else(|| worker.all_reduce([1], ReduceOp::Sum)).wait().unwrap(), [2]);
    });
}

#[apply(host_backends)]
fn a_large_message_stays_with_its_sender_and_blocks_no_later_tag(#[case] setup: &str) {
    const BYTES: usize = 128 << 20;
    in_each_rank(|| {
        let worker = Worker::new(connect()).unwrap();
        if worker.rank() == 0 {
            let large = worker.send(vec![7u8; BYTES], 1, 1);
            worker.send([1], 1, 2).wait().unwrap();
            assert!(!large.wait_timeout(Duration::from_millis(300)));
            worker.send([1], 1, 3).wait().unwrap();
            return drop(large.wait().unwrap());
        }
        #[cfg(target_os = "linux")]
        let before = process_state::kib("VmRSS");
        [2, 3].into_iter().for_each(|tag| assert_eq!(worker.recv([0], 0, tag).wait().unwrap(), [1]));
        #[cfg(target_os = "linux")]
        assert!(process_state::kib("VmRSS") < before + (4 << 10));
        assert!(worker.recv(vec![0u8; BYTES], 0, 1).wait().unwrap().iter().all(|&byte| byte == 7));
    });
    Job::start(setup, 2).join_all();
}

#[apply(host_backends)]
fn posted_and_blocking_transfers_match_each_other(#[case] setup: &str, #[values(true, false)] in_worker: bool) {
    on_workers(setup, 2, |worker| {
        let blocking = |comm: &mut dyn anyccl::Communicator, (): &mut ()| {
            for tag in 0..5 {
                let (sent, mut got) = (message(0, tag), buffer_for(tag));
                let mut both =
                    [Transfer::send(Buf::new(&sent), 1).tag(tag), Transfer::recv_any(BufMut::new(&mut got)).tag(tag)];
                comm.batch(&mut both)?;
                assert!(both.map(|transfer| transfer.source()) == [None, Some(1)] && got == message(1, tag));
            }
            Ok(())
        };
        match worker.rank() {
            0 if in_worker => worker.submit((), blocking).wait().unwrap(),
            0 => blocking(&mut *worker.into_inner().unwrap(), &mut ()).unwrap(),
            _ => {
                (0..5).for_each(|tag| drop(worker.send(message(1, tag), 0, tag)));
                assert!((0..5).all(|tag| worker.recv(buffer_for(tag), 0, tag).wait().unwrap() == message(0, tag)));
                worker.into_inner().unwrap();
            }
        }
    });
}

#[apply(host_backends)]
fn a_cancelled_receive_takes_no_message(#[case] setup: &str) {
    on_workers(setup, 2, |worker| {
        let (peer, rank) = (1 - worker.rank(), worker.rank());
        let (named, own, any) = (worker.recv([0], peer, 0), worker.recv([0], rank, 0), worker.recv_any([0], 0));
        named.cancel();
        own.cancel();
        any.cancel();
        for failed in [named.wait().unwrap_err(), own.wait().unwrap_err(), any.wait().unwrap_err()] {
            assert_error(failed.error(), ErrorKind::Aborted, &["cancelled"]);
        }
        worker.barrier().wait().unwrap();
        let outgoing = worker.send([8], peer, 0);
        outgoing.cancel();
        assert_eq!((worker.recv([0], peer, 0).wait().unwrap(), outgoing.wait().unwrap()), ([8], [8]));
    });
}

#[apply(host_backends)]
fn bad_transfers_are_errors(#[case] setup: &str) {
    on_workers(setup, 2, |worker| {
        assert_error(worker.send([0], 2, 0).wait().unwrap_err().error(), ErrorKind::InvalidArgument, &["peer is 2"]);
        worker.barrier().wait().unwrap();
        let request =
            if worker.rank() == 0 { worker.send(vec![0; 1 << 18], 1, 4) } else { worker.recv(vec![0; 5], 0, 4) };
        assert_error(request.wait().unwrap_err().error(), ErrorKind::Mismatch, &["count 262144, tag 4", "count 5"]);
    });
    on_workers("outside", 2, |worker| {
        assert_error(
            worker.recv([0], 0, 0).wait().unwrap_err().error(),
            ErrorKind::Unsupported,
            &["outside cannot post"],
        );
    });
}

/// Rank 1 keeps the channel busy all the while.
#[apply(host_backends)]
fn an_unmatched_receive_times_out_and_names_its_peer(#[case] setup: &str) {
    let done = Barrier::new(3);
    on_workers(&format!("{setup} timeout=4"), 3, |worker| {
        let unmatched = (worker.rank() == 0).then(|| worker.recv([0], 2, 0));
        let exchange = |peer| worker.send([0], peer, 0).wait().and_then(|_| worker.recv([0], peer, 0).wait());
        while worker.rank() < 2 && exchange(1 - worker.rank()).is_ok() {}
        let failed = unmatched.map(|request| request.wait().unwrap_err());
        done.wait();
        failed.inspect(|failed| {
            assert_error(failed.error(), ErrorKind::Timeout, &["a posted recv", "rank 2 has not made"])
        });
    });
}

#[apply(host_backends)]
fn a_peer_that_leaves_fails_a_receive_behind_an_older_one(#[case] setup: &str) {
    let done = Barrier::new(7);
    on_workers(setup, 8, |worker| {
        if worker.rank() == 3 {
            return;
        }
        let failed =
            (worker.rank() == 0).then(|| (worker.recv([0], 1, 0), worker.recv([0], 3, 0).wait().unwrap_err()).1);
        done.wait();
        failed.inspect(|failed| assert_error(failed.error(), ErrorKind::PeerLost, &["rank 3 has left"]));
    });
}

#[apply(host_backends)]
fn a_waiting_receive_uses_little_cpu(#[case] setup: &str) {
    in_each_rank(|| {
        let worker = Worker::new(connect()).unwrap();
        let listening = worker.recv_any([0], 0);
        assert!(!listening.wait_timeout(Duration::from_millis(100)));
        let used = process_state::cpu_while_idle();
        assert!(used < Duration::from_millis(50), "{used:?}");
        listening.cancel();
        worker.barrier().wait().unwrap();
    });
    Job::start(setup, 2).join_all();
}

#[apply(host_backends)]
fn dropping_a_worker_does_not_wait_for_a_sender_that_has_stopped(#[case] setup: &str) {
    in_each_rank(|| {
        let worker = Worker::new(connect()).unwrap();
        if worker.rank() == 0 {
            let _pending = worker.send(vec![1u8; 8 << 20], 1, 1);
            worker.send([0], 1, 2).wait().unwrap();
            return processes::signal_self_after(Duration::ZERO, Signal::STOP);
        }
        worker.recv([0], 0, 2).wait().unwrap();
        std::thread::sleep(Duration::from_millis(200));
        let (request, start) = (worker.recv(vec![0u8; 8 << 20], 0, 1), std::time::Instant::now());
        request.wait_timeout(Duration::from_millis(200));
        drop(worker);
        assert!(request.is_done() && start.elapsed() < PATIENCE / 4);
    });
    Job::start(setup, 2).join(1);
}

/// Another crate's communicator, whose channel finishes every send at once and panics over a receive.
struct Custom(Box<dyn anyccl::Communicator>);
struct CustomChannel(Vec<(usize, bool)>);

impl anyccl::Communicator for Custom {
    fn group(&self) -> &anyccl::Group {
        self.0.group()
    }

    unsafe fn execute(&mut self, call: anyccl::Call<'_, '_>) -> anyccl::Result<()> {
        // SAFETY: `group` returns the inner communicator's group, so the call was validated for that communicator.
        unsafe { self.0.execute(call) }
    }

    fn channel(&mut self) -> anyccl::Result<Box<dyn Channel>> {
        Ok(Box::new(CustomChannel(Vec::new())))
    }
}

// SAFETY: the channel keeps no pointer to a buffer.
unsafe impl Channel for CustomChannel {
    unsafe fn post(&mut self, _: &mut Waiter<'_>, id: usize, transfer: Transfer<'static>) -> anyccl::Result<()> {
        self.0.push((id, transfer.outgoing().is_some()));
        Ok(())
    }

    fn poll(&mut self, _: &mut Waiter<'_>, done: &mut dyn FnMut(usize, usize)) -> anyccl::Result<bool> {
        let (id, is_send) = self.0.pop().unwrap();
        assert!(is_send, "on purpose");
        done(id, 0);
        Ok(true)
    }

    fn cancel(&mut self, _: usize) -> bool {
        false
    }
}

#[test]
fn another_crates_channel_is_driven_and_its_panic_is_an_error() {
    let worker = Worker::new(Box::new(Custom(anyccl::connect(&anyccl::Config::default()).unwrap()))).unwrap();
    assert_eq!(worker.send([3], 0, 0).wait().unwrap(), [3]);
    for _ in 0..2 {
        assert_error(worker.recv([0], 0, 0).wait().unwrap_err().error(), ErrorKind::Backend, &["channel panicked"]);
    }
}

#[apply(host_backends)]
fn a_transfer_takes_a_timeout_of_its_own(#[case] setup: &str) {
    let over = std::sync::Barrier::new(2);
    on_workers(setup, 2, |worker| {
        if worker.rank() == 0 {
            let (long, short) = (worker.recv([0u8], 1, 1), worker.recv([0u8], 1, 2));
            long.set_timeout(Duration::from_millis(500));
            long.set_timeout(Duration::MAX);
            assert!(!long.wait_timeout(Duration::from_millis(700)));
            short.set_timeout(Duration::from_millis(100));
            let failed = short.wait();
            over.wait();
            assert_error(failed.unwrap_err().error(), ErrorKind::Timeout, &["100ms", "rank 1"]);
        } else {
            over.wait();
        }
    });
}
