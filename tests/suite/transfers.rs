//! Sends, receives and batches.

use std::thread::sleep;
use std::time::Duration;

use anyccl::{Buf, BufMut, Call, Communicator, ErrorKind, Io, ReduceOp, Transfer};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::processes::{self, Job};
use crate::support::{allocations, assert_error, on_threads};

fn message(from: usize, tag: u32, count: usize) -> Vec<u32> {
    (0..count as u32).map(|index| index.wrapping_mul(2_654_435_761) ^ (from as u32) << 8 ^ tag).collect()
}

pub fn receive_one(comm: &mut dyn Communicator, from: usize) -> i32 {
    let mut got = [0];
    comm.recv(BufMut::new(&mut got), from).unwrap();
    got[0]
}

#[apply(host_backends)]
#[case::shm_copy("shm shm_method=copy")]
#[case::shm_stream("shm shm_method=stream")]
#[case::shm_swap("shm shm_method=swap")]
#[case::shm_restless("shm tune=restless")]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
#[case::shm_read("shm shm_method=read")]
#[case::outside("outside")]
fn messages_of_every_size_arrive_in_order(#[case] setup: &str) {
    on_threads(setup, 2, |comm| {
        let counts = [0, 1, 8, 9, 507, 508, 509, 1024, 16_384, 16_385, 65_536, 65_537, 300_001, 5_000_000, 3];
        for (sender, count) in [0, 1].into_iter().flat_map(|sender| counts.map(|count| (sender, count))) {
            if comm.rank() == sender {
                comm.send(Buf::new(&message(sender, 0, count)), 1 - sender).unwrap();
            } else {
                let mut got = vec![0u32; count];
                comm.recv(BufMut::new(&mut got), sender).unwrap();
                assert!(got == message(sender, 0, count), "{count} elements");
            }
        }
    });
}

#[apply(host_backends)]
#[case::outside("outside")]
fn a_ring_in_one_batch_finishes(#[case] setup: &str, #[values(1, 4)] ranks: usize) {
    on_threads(setup, ranks, |comm| {
        let (next, previous) = ((comm.rank() + 1) % ranks, (comm.rank() + ranks - 1) % ranks);
        for count in [1, 16 << 20] {
            let (sent, mut got) = (message(comm.rank(), 0, count), vec![0u32; count]);
            comm.batch(&mut [Transfer::send(Buf::new(&sent), next), Transfer::recv(BufMut::new(&mut got), previous)])
                .unwrap();
            assert!(got == message(previous, 0, count));
        }
    });
}

#[apply(host_backends)]
fn an_unbatched_ring_finishes_or_names_the_peer(#[case] setup: &str) {
    let errors = on_threads(setup, 3, |comm| {
        let (next, previous, mut got) = ((comm.rank() + 1) % 3, (comm.rank() + 2) % 3, [0]);
        comm.send(Buf::new(&[comm.rank() as u32]), next).unwrap();
        comm.recv(BufMut::new(&mut got), previous).unwrap();
        assert_eq!(got, [previous as u32]);
        let large = vec![0u8; 64 << 20];
        comm.barrier().unwrap();
        comm.run(Call::batch(&mut [Transfer::send(Buf::new(&large), next)]).timeout(Duration::from_secs(1)))
            .unwrap_err()
    });
    for error in errors {
        assert_error(&error, ErrorKind::Timeout, &["send timed out", "deadlock", "waits for rank"]);
        assert!(error.peer().is_some());
    }
}

#[apply(host_backends)]
#[case::outside("outside")]
fn a_batch_may_talk_to_every_rank_and_itself(#[case] setup: &str) {
    on_threads(setup, 5, |comm| {
        let rank = comm.rank();
        // Two of the three have the same tag, and so must keep their order.
        let plan: Vec<_> = (0..5).flat_map(|peer| [(peer, 7, 10), (peer, 9, 100_000), (peer, 7, 3_000)]).collect();
        let sent: Vec<_> = plan.iter().map(|&(_, tag, count)| message(rank, tag, count)).collect();
        let mut got: Vec<_> = plan.iter().map(|&(.., count)| vec![0u32; count]).collect();
        let recvs = got
            .iter_mut()
            .zip(&plan)
            .map(|(buffer, &(peer, tag, _))| Transfer::recv(BufMut::new(buffer), peer).tag(tag));
        let sends =
            sent.iter().zip(&plan).map(|(buffer, &(peer, tag, _))| Transfer::send(Buf::new(buffer), peer).tag(tag));
        comm.batch(&mut recvs.chain(sends).collect::<Vec<_>>()).unwrap();
        assert!(got.iter().zip(&plan).all(|(buffer, &(peer, tag, count))| *buffer == message(peer, tag, count)));
        comm.batch(&mut []).unwrap();
    });
}

#[apply(host_backends)]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
#[case::shm_read("shm shm_method=read")]
#[case::outside("outside")]
fn tags_match_out_of_order(#[case] setup: &str) {
    let counts = [5, 0, 2_000_000, 20_000, 1, 60_000, 700];
    on_threads(setup, 2, |comm| {
        for order in [[6, 5, 4, 3, 2, 1, 0], [3, 6, 0, 2, 5, 1, 4]].repeat(5) {
            if comm.rank() == 0 {
                let sent: Vec<_> = (0..7).map(|tag| message(0, tag, counts[tag as usize])).collect();
                let sends = sent.iter().zip(0..).map(|(buffer, tag)| Transfer::send(Buf::new(buffer), 1).tag(tag));
                comm.batch(&mut sends.collect::<Vec<_>>()).unwrap();
                continue;
            }
            for tag in order {
                let mut got = vec![0u32; counts[tag as usize]];
                comm.batch(&mut [Transfer::recv(BufMut::new(&mut got), 0).tag(tag)]).unwrap();
                assert!(got == message(0, tag, got.len()));
            }
        }
    });
}

/// The receives are in the opposite order to the sends, and the later messages find their sender out of credits.
#[apply(host_backends)]
fn a_full_batch_matches_in_reverse(#[case] setup: &str, #[values(1, 2)] ranks: usize) {
    const TAGS: u32 = 32_768;
    on_threads(setup, ranks, |comm| {
        let (peer, sent, mut got) = (ranks - 1 - comm.rank(), message(0, 0, TAGS as usize), vec![0u32; TAGS as usize]);
        let sends = sent.chunks(1).zip(0..TAGS).map(|(one, tag)| Transfer::send(Buf::new(one), peer).tag(tag << 16));
        let recvs =
            got.chunks_mut(1).zip(0..TAGS).map(|(one, tag)| Transfer::recv(BufMut::new(one), peer).tag(tag << 16));
        comm.batch(&mut sends.chain(recvs.rev()).collect::<Vec<_>>()).unwrap();
        assert!(got == sent);
    });
}

/// All messages are in the FIFO before the first receive. The one with tag 0 that is left there comes after one that
/// has been set aside as unexpected.
#[test]
fn a_short_message_does_not_overtake_an_unexpected_one() {
    on_threads("shm", 2, |comm| {
        if comm.rank() == 0 {
            for (value, tag) in [(10, 0), (11, 1), (12, 0), (13, 0)] {
                comm.batch(&mut [Transfer::send(Buf::new(&[value]), 1).tag(tag)]).unwrap();
            }
            return comm.barrier().unwrap();
        }
        comm.barrier().unwrap();
        for (value, tag) in [(11, 1), (10, 0), (12, 0), (13, 0)] {
            let mut got = [0];
            let mut batch = [Transfer::recv(BufMut::new(&mut got), 0).tag(tag)];
            comm.batch(&mut batch).unwrap();
            assert_eq!((batch[0].source(), got), (Some(0), [value]));
        }
    });
}

/// The first message is there before its receive, which is then never posted. The second has to be waited for.
#[test]
fn a_warm_receive_allocates_nothing_when_it_first_has_to_wait() {
    on_threads("shm", 2, |comm| {
        let mut value = [7];
        if comm.rank() == 0 {
            comm.send(Buf::new(&value), 1).unwrap();
            comm.barrier().unwrap();
            sleep(Duration::from_millis(100));
            comm.send(Buf::new(&value), 1).unwrap();
        } else {
            comm.barrier().unwrap();
            comm.recv(BufMut::new(&mut value), 0).unwrap();
            allocations::assert_none(|| comm.recv(BufMut::new(&mut value), 0).unwrap());
        }
        comm.barrier().unwrap();
    });
}

/// Only the second pass has unexpected messages, and only it needs the index.
#[test]
fn matching_out_of_order_allocates_nothing() {
    on_threads("shm", 2, |comm| {
        let mut pass = |order: fn(u32) -> u32| {
            for number in 0..2_000 {
                let (tag, mut got) = (order(number), [0]);
                match comm.rank() {
                    0 => comm.batch(&mut [Transfer::send(Buf::new(&[number]), 1).tag(number)]).unwrap(),
                    _ => comm.batch(&mut [Transfer::recv(BufMut::new(&mut got), 0).tag(tag)]).unwrap(),
                }
                assert!(comm.rank() == 0 || got == [tag]);
            }
            comm.barrier().unwrap();
        };
        pass(|number| number);
        allocations::assert_none(|| pass(|number| 1_999 - number));
        comm.barrier().unwrap();
    });
}

#[apply(host_backends)]
#[case::outside("outside")]
fn recv_any_tells_its_source(#[case] setup: &str, #[values(1, 200_000)] count: usize) {
    on_threads(setup, 4, |comm| {
        if comm.rank() != 2 {
            sleep(Duration::from_millis(60 * comm.rank() as u64));
            return comm.batch(&mut [Transfer::send(Buf::new(&message(comm.rank(), 4, count)), 2).tag(4)]).unwrap();
        }
        let mut sources: Vec<_> = (0..3)
            .map(|_| {
                let mut got = vec![0u32; count];
                let mut batch = [Transfer::recv_any(BufMut::new(&mut got)).tag(4)];
                comm.batch(&mut batch).unwrap();
                let source = batch[0].source().unwrap();
                assert!(got == message(source, 4, count));
                source
            })
            .collect();
        sources.sort();
        assert_eq!(sources, [0, 1, 3]);
        let error = comm.batch(&mut [Transfer::recv_any(BufMut::new(&mut [0u8]))]).unwrap_err();
        assert_error(&error, ErrorKind::PeerLost, &["has left"]);
    });
}

/// Rank 1 sends far more than a receiver will hold, while rank 0 waits for rank 2.
#[apply(host_backends)]
fn a_flood_from_one_rank_does_not_block_another(#[case] setup: &str) {
    on_threads(setup, 3, |comm| match comm.rank() {
        1 => (0..20_000).for_each(|tag| comm.send(Buf::new(&message(1, tag, 100)), 0).unwrap()),
        2 => {
            sleep(Duration::from_millis(300));
            comm.send(Buf::new(&[42]), 0).unwrap();
        }
        _ => {
            assert_eq!(receive_one(comm, 2), 42);
            for tag in 0..20_000 {
                let mut got = [0u32; 100];
                comm.recv(BufMut::new(&mut got), 1).unwrap();
                assert!(got[..] == message(1, tag, 100));
            }
        }
    });
}

#[apply(host_backends)]
#[case::outside("outside")]
fn a_small_message_may_cross_a_collective(#[case] setup: &str) {
    on_threads(setup, 2, |comm| {
        let (mut sum, mut got) = ([1], [0]);
        comm.send(Buf::new(&[comm.rank() as i64 + 10]), 1 - comm.rank()).unwrap();
        comm.all_reduce(Io::in_place(&mut sum), ReduceOp::Sum).unwrap();
        comm.recv(BufMut::new(&mut got), 1 - comm.rank()).unwrap();
        assert_eq!((sum, got), ([2], [11 - comm.rank() as i64]));
    });
}

#[apply(host_backends)]
#[case::shm_swap("shm shm_method=swap")]
fn a_send_outlives_its_sender(#[case] setup: &str, #[values("drop", "exit", "kill")] end: &str) {
    processes::in_each_rank(|| {
        let mut comm = processes::connect();
        if comm.rank() == 0 {
            comm.send(Buf::new(&message(0, 0, 2_000)), 1).unwrap();
            match end {
                "exit" => processes::exit(),
                "kill" => processes::signal_self_after(Duration::ZERO, processes::Signal::KILL),
                _ => return,
            }
        }
        sleep(Duration::from_millis(400));
        let mut got = vec![0u32; 2_000];
        comm.recv(BufMut::new(&mut got), 0).unwrap();
        assert!(got == message(0, 0, 2_000));
        processes::say_error(&comm.recv(BufMut::new(&mut got), 0).unwrap_err());
    });
    Job::start(setup, 2).expect([1], &["PeerLost by Some(0)", if end == "kill" { "died" } else { "has left" }]);
}

/// Of six ranks, rank 3 is the one that rank 0 starts with no control link to.
#[apply(host_backends)]
fn recv_any_notices_the_end_of_the_last_sender(#[case] setup: &str) {
    on_threads(setup, 6, |comm| match comm.rank() {
        0 => assert_eq!(
            comm.batch(&mut [Transfer::recv_any(BufMut::new(&mut [0]))]).unwrap_err().kind(),
            ErrorKind::PeerLost
        ),
        3 => sleep(Duration::from_millis(300)),
        _ => {}
    });
}

/// Rank 2 stalls while it copies its message into rank 0's FIFO, on a page fault whose handler sleeps. Rank 1's
/// message is then behind an unfinished one.
#[cfg(target_os = "linux")]
#[test]
fn a_stalled_writer_does_not_lose_the_message_behind_it() {
    static PAGE: std::sync::atomic::AtomicPtr<libc::c_void> = std::sync::atomic::AtomicPtr::new(std::ptr::null_mut());
    extern "C" fn stall(_: i32) {
        sleep(Duration::from_secs(1));
        // SAFETY: the page is the test's own.
        unsafe { libc::mprotect(PAGE.load(std::sync::atomic::Ordering::Relaxed), 4096, libc::PROT_READ) };
    }
    processes::in_each_rank(|| {
        let mut comm = processes::connect();
        let sent = message(comm.rank(), 0, 16);
        comm.barrier().unwrap();
        match comm.rank() {
            0 => {
                for from in 1..3 {
                    let mut got = vec![0u32; sent.len()];
                    comm.recv(BufMut::new(&mut got), from).unwrap();
                    assert_eq!(got, message(from, 0, sent.len()), "from rank {from}");
                }
            }
            1 => {
                sleep(Duration::from_millis(300));
                comm.send(Buf::new(&sent), 0).unwrap();
            }
            // SAFETY: the page is new and larger than the message. The handler makes it readable again at the first
            // read.
            _ => unsafe {
                let page = libc::mmap(
                    std::ptr::null_mut(),
                    4096,
                    libc::PROT_READ | libc::PROT_WRITE,
                    libc::MAP_PRIVATE | libc::MAP_ANONYMOUS,
                    -1,
                    0,
                );
                assert_ne!(page, libc::MAP_FAILED);
                page.cast::<u32>().copy_from(sent.as_ptr(), sent.len());
                assert_eq!(libc::mprotect(page, 4096, libc::PROT_NONE), 0);
                PAGE.store(page, std::sync::atomic::Ordering::Relaxed);
                libc::signal(libc::SIGSEGV, stall as extern "C" fn(i32) as usize);
                comm.send(Buf::from_raw(page, sent.len(), anyccl::DType::U32, anyccl::Place::host()), 0).unwrap();
            },
        }
    });
    Job::start("shm", 3).join_all();
}
