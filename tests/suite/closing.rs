//! What a rank has sent arrives, however soon it closes or exits.

use std::thread::sleep;
use std::time::Duration;

use anyccl::{Buf, BufMut, Communicator};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::processes::{self, Job, connect, in_each_rank};

/// Rank 0 broadcasts, sends `messages` to every other rank, and leaves. The others sleep for `pause` before they receive.
pub fn send_and_leave(comm: Box<dyn Communicator>, how: &str, (messages, bytes): (u8, usize), pause: Duration) {
    let (mut comm, mut data) = (comm, vec![0u8; bytes]);
    if comm.rank() == 0 {
        comm.broadcast(BufMut::new(&mut vec![77u8; bytes]), 0).unwrap();
        for (peer, message) in (1..comm.size()).flat_map(|peer| (1..=messages).map(move |message| (peer, message))) {
            comm.send(Buf::new(&vec![message; bytes]), peer).unwrap();
        }
        return if how == "exit" { processes::exit() } else { drop(comm) };
    }
    sleep(pause);
    comm.broadcast(BufMut::new(&mut data), 0).unwrap();
    assert!(data == vec![77; bytes]);
    for message in 1..=messages {
        sleep(pause / 10);
        comm.recv(BufMut::new(&mut data), 0).unwrap();
        assert!(data == vec![message; bytes]);
    }
}

#[apply(host_backends)]
fn a_busy_receiver_gets_all_that_was_sent(#[case] setup: &str, #[values("drop", "exit")] how: &str) {
    in_each_rank(|| {
        let mut comm = connect();
        comm.barrier().unwrap();
        send_and_leave(comm, how, (4, 100_000), Duration::from_secs(1));
    });
    Job::start(setup, 3).join_all();
}

/// The receiver makes its call only once the sender has gone.
#[apply(host_backends)]
fn closing_does_not_wait_for_the_receivers_next_call(#[case] setup: &str) {
    let has_closed = std::sync::Barrier::new(2);
    crate::support::each_on_a_thread(crate::support::connect_all(setup, 2), |mut comm| {
        // This opens the link that transfers use.
        let (rank, mut data) = (comm.rank(), [comm.rank() as u8; 20_000]);
        if rank == 0 { comm.recv(BufMut::new(&mut data), 1) } else { comm.send(Buf::new(&data), 0) }.unwrap();
        assert!(data == [1; 20_000]);
        if rank == 0 {
            comm.send(Buf::new(&[5u8; 20_000]), 1).unwrap();
            let start = std::time::Instant::now();
            drop(comm);
            has_closed.wait();
            assert!(start.elapsed() < crate::support::PATIENCE / 2);
        } else {
            has_closed.wait();
            comm.recv(BufMut::new(&mut data), 0).unwrap();
            assert!(data == [5; 20_000]);
        }
    });
}
