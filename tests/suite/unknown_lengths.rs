//! Receives whose message may be shorter than their buffer.

use anyccl::{Buf, BufMut, Communicator, ErrorKind, Result, Transfer};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::{assert_error, host_backends, on_threads, on_workers};

const ROOM: usize = 700_000;
const COUNTS: [usize; 7] = [5, 0, ROOM, 1, 3000, 300_000, 2];

/// Rank 0 sends each length twice. The receiver first waits for a later message, so that the first is unexpected, and then
/// for both at once.
fn exchange(comm: &mut dyn Communicator) -> Result<()> {
    let mut room = vec![0u32; ROOM];
    for (count, is_from_any) in COUNTS.into_iter().flat_map(|count| [(count, false), (count, true)]) {
        let message = Vec::from_iter(1..=count as u32);
        if comm.rank() == 0 {
            comm.batch(&mut [Transfer::send(Buf::new(&message), 1), Transfer::send(Buf::new(&[0u8]), 1).tag(1)])?;
            continue;
        }
        room.fill(0);
        let (mut mark, buf) = ([0u8], BufMut::new(&mut room));
        let got = if is_from_any {
            let mut transfers =
                [Transfer::recv_any(buf).or_shorter(), Transfer::recv(BufMut::new(&mut mark), 0).tag(1)];
            comm.batch(&mut transfers).map(|()| transfers[0].count())?
        } else {
            comm.batch(&mut [Transfer::recv(BufMut::new(&mut mark), 0).tag(1)])?;
            comm.recv_up_to(buf, 0)?
        };
        assert!(got == count && room[..count] == message && room[count..].iter().all(|&word| word == 0));
    }
    Ok(())
}

#[apply(host_backends)]
#[case::outside("outside")]
fn any_length_up_to_the_buffers_is_taken(#[case] setup: &str) {
    on_threads(setup, 2, |comm| exchange(comm).unwrap());
    on_workers(setup, 2, |worker| worker.blocking(exchange).unwrap());
}

#[test]
fn a_transfer_keeps_its_room_when_it_is_used_again() {
    on_threads("shm", 1, |comm| {
        let (message, mut room) = ([7u8; 4], [0u8; 4]);
        let mut transfers =
            [Transfer::recv(BufMut::new(&mut room), 0).or_shorter(), Transfer::send(Buf::new(&message), 0)];
        for count in [1, 4] {
            transfers[1] = Transfer::send(Buf::new(&message[..count]), 0);
            comm.batch(&mut transfers).unwrap();
            assert_eq!(transfers[0].count(), count);
        }
    });
}

#[rstest]
#[case::too_long(Buf::new(&[0u32; 5]))]
#[case::another_type(Buf::new(&[0i32; 2]))]
fn a_message_that_does_not_fit_is_a_mismatch(#[case] message: Buf<'static>) {
    on_threads("tcp", 2, |comm| match comm.rank() {
        0 => drop(comm.send(message, 1)),
        _ => {
            let error = comm.recv_up_to(BufMut::new(&mut [0u32; 4]), 0).unwrap_err();
            assert_error(&error, ErrorKind::Mismatch, &["expected at most (u32, count 4)"]);
        }
    });
}
