//! Ranks that disagree get an error that shows both sides, and never wrong data.

use anyccl::{Buf, BufMut, Call, Communicator, Error, ErrorKind, Io, Layout, LogicalType, ReduceOp, Result};
use rstest::rstest;
use rstest_reuse::apply;

use crate::support::host_backends;
use crate::support::{assert_error, on_threads};

/// A rank that only sends may succeed, and then has to fail its next collective.
fn first_error(comm: &mut dyn Communicator, call: Result<()>) -> Error {
    call.and_then(|()| comm.barrier()).expect_err("the mismatch went unnoticed")
}

/// Makes a call in which rank 1 differs from the others in the way that `what` names.
fn odd_one_out(comm: &mut dyn Communicator, what: &str, count: usize) -> Result<()> {
    let (odd, rank, ranks) = (comm.rank() == 1, comm.rank(), comm.size());
    let mut data = vec![1.0f32; count + usize::from(odd && what == "count")];
    match what {
        "type" if odd => comm.all_reduce(Io::in_place(&mut vec![1i32; count]), ReduceOp::Sum),
        "op" if odd => comm.all_reduce(Io::in_place(&mut data), ReduceOp::Max),
        "collective" if odd => comm.broadcast(BufMut::new(&mut data), 0),
        "two roots" => comm.broadcast(BufMut::new(&mut data), usize::from(odd)),
        "no root" => comm.broadcast(BufMut::new(&mut data), usize::from(rank == 0)),
        "two reduce roots" => comm.reduce(Io::in_place(&mut data), ReduceOp::Sum, usize::from(odd)),
        "counts" => {
            let mut counts = vec![count; ranks];
            counts[usize::from(odd)] += 1;
            comm.all_gather_v(Io::in_place(&mut vec![0u8; count * ranks + 1]), Layout::counts(&counts))
        }
        "refusal" if odd => {
            assert_eq!(
                comm.reduce(Io::in_place(&mut data), ReduceOp::Sum, 99).unwrap_err().kind(),
                ErrorKind::InvalidArgument
            );
            comm.all_reduce(Io::in_place(&mut data), ReduceOp::Sum)
        }
        _ => comm.all_reduce(Io::in_place(&mut data), ReduceOp::Sum),
    }
}

#[apply(host_backends)]
#[cfg_attr(not(target_os = "linux"), ignore = "needs Linux")]
#[case::shm_read("shm shm_method=read")]
#[case::shm_swap("shm shm_method=swap")]
#[case::outside("outside")]
fn collectives_that_differ(
    #[case] setup: &str,
    #[values("count", "type", "op", "collective", "two roots", "no root", "two reduce roots", "counts", "refusal")]
    what: &str,
) {
    let words: &[&str] = match what {
        "type" => &["(f32", "(i32"],
        "op" => &["sum)", "max)"],
        "collective" => &["all_reduce #2", "broadcast #2"],
        "two roots" => &["root 0", "root 1"],
        "no root" => &["root 0", "root 1"],
        "two reduce roots" => &["root 0", "root 1"],
        "counts" => &["all_gather_v #2", "checksum"],
        "refusal" => &["all_reduce #2", "#2 that was refused"],
        _ => &[],
    };
    for (ranks, count) in [(2, 0), (2, 5), (2, 600_000), (4, 5), (5, 600_000)] {
        on_threads(setup, ranks, |comm| {
            // Another rank may reach the mismatch, and end the job, before this one has left the barrier.
            let call = comm.barrier().and_then(|()| odd_one_out(comm, what, count));
            assert!(call.is_err() || what.contains("root") || what == "collective");
            let error = first_error(comm, call);
            assert_error(&error, ErrorKind::Mismatch, words);
            if what == "count" {
                assert_error(
                    &error,
                    ErrorKind::Mismatch,
                    &[&format!("count {count},"), &format!("count {},", count + 1)],
                );
            }
            assert!(error.peer().is_some_and(|peer| peer != comm.rank()), "{error}");
            assert_eq!(comm.barrier().unwrap_err().kind(), ErrorKind::Mismatch);
        });
    }
}

#[apply(host_backends)]
#[case::outside("outside")]
fn lengths_that_only_two_ranks_know(#[case] setup: &str, #[values(0, 400_000)] count: usize) {
    on_threads(setup, 3, |comm| {
        let input = vec![7u16; count + usize::from(comm.rank() == 2)];
        let counts = vec![count; if comm.rank() == 0 { 3 } else { 0 }];
        let call = comm.gather_v(Io::new(&input, &mut vec![0; 3 * count]), Layout::counts(&counts), 0);
        assert!(comm.rank() != 0 || call.is_err());
        let (sent, expected) = (format!("rank 2 sends {} ", count + 1), format!("rank 0 expects {count}"));
        assert_error(&first_error(comm, call), ErrorKind::Mismatch, &[&sent, &expected]);
    });
}

#[apply(host_backends)]
#[case::outside("outside")]
fn a_send_and_a_recv_that_differ(#[case] setup: &str, #[values(3, 400_000)] count: usize) {
    for wrong_type in [false, true] {
        on_threads(setup, 2, |comm| {
            let mut got = vec![0i32; count - usize::from(!wrong_type)];
            let call = match comm.rank() {
                0 if wrong_type => comm.send(Buf::new(&vec![1f32; count]), 1),
                0 => comm.send(Buf::new(&vec![1i32; count]), 1),
                _ => Err(comm.recv(BufMut::new(&mut got), 0).unwrap_err()),
            };
            let sent = format!("{}, count {count}", if wrong_type { "f32" } else { "i32" });
            assert_error(&first_error(comm, call), ErrorKind::Mismatch, &[&sent, &format!("i32, count {}", got.len())]);
            assert!(got.iter().all(|&value| value == 0));
        });
    }
}

#[apply(host_backends)]
fn logical_types_in_the_same_bytes(#[case] setup: &str, #[values(false, true)] is_transfer: bool) {
    use LogicalType::*;
    for (types, words) in [
        ([Some(F8E4M3Fnuz), Some(F8E3M4)], ["(float8_e4m3fnuz, count 8", "(float8_e3m4, count 8"]),
        ([Some(F8E8M0Fnu), None], ["(float8_e8m0fnu, count 8", "(u8, count 8"]),
        ([None, Some(Bool)], ["(u8, count 8", "(bool, count 8"]),
        ([Some(ComplexF32), None], ["(complex f32, count 4", "(f32, count 8"]),
    ] {
        on_threads(setup, 2, |comm| {
            let (rank, sent) = (comm.rank(), u8::from(comm.rank() == 0));
            let (mut bytes, mut floats) = ([sent; 8], [f32::from(sent); 8]);
            let buf = if types[0] == Some(ComplexF32) { BufMut::new(&mut floats) } else { BufMut::new(&mut bytes) };
            let buf = types[rank].into_iter().fold(buf, BufMut::with_logical_type);
            let call = match (is_transfer, rank) {
                (false, _) => comm.broadcast(buf, 0),
                (true, 0) => comm.send(Call::broadcast(buf, 0).input(), 1),
                (true, _) => comm.recv(buf, 0),
            };
            assert!(rank == 0 || call.is_err());
            assert_error(&first_error(comm, call), ErrorKind::Mismatch, &words);
        });
    }
}

#[apply(host_backends)]
#[case::outside("outside")]
fn coalesced_lists_that_differ(#[case] setup: &str) {
    for theirs in [&[2, 3][..], &[5], &[3, 1, 1]] {
        on_threads(setup, 2, |comm| {
            let (own, mut packed) = ([&[3, 2], theirs][comm.rank()], [1; 5]);
            let mut sum =
                |lengths| comm.run(Call::all_reduce(Io::in_place(&mut packed), ReduceOp::Sum).coalesced(lengths));
            // The other rank may reach the mismatch, and end the job, before this one has left the first call.
            let call = sum(&[3, 2]).and_then(|()| sum(own));
            assert_error(&call.unwrap_err(), ErrorKind::Mismatch, &["#2", "a list of lengths with checksum"]);
        });
    }
}

#[test]
fn a_logical_type_or_a_list_that_does_not_fit_is_refused() {
    let refusal =
        |call: Call<'_, '_>, words| assert_error(&call.check(0, 1).unwrap_err(), ErrorKind::InvalidArgument, &[words]);
    refusal(Call::broadcast(BufMut::new(&mut [0i32]).with_logical_type(LogicalType::Bool), 0), "1 x u8 for each bool");
    let mut odd = [0f32; 3];
    refusal(
        Call::broadcast(BufMut::new(&mut odd).with_logical_type(LogicalType::ComplexF32), 0),
        "3 x f32; expected 2 x f32",
    );
    let mut byte = [0u8];
    refusal(
        Call::all_reduce(BufMut::new(&mut byte).with_logical_type(LogicalType::F8E3M4).into(), ReduceOp::Sum),
        "this kind of 8-bit float",
    );
    refusal(Call::broadcast(BufMut::new(&mut odd), 0).coalesced(&[1, 2]), "coalesced");
}
