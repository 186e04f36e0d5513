//! The `interrupt` callback, with which a program ends a wait from the thread that is waiting.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use anyccl::{Communicator, ErrorKind, Result};
use rstest::rstest;

use crate::support::processes::Port;
use crate::support::{assert_error, builder};

#[rstest]
fn connecting_is_interrupted(#[values(0, 1)] rank: usize) {
    let port = Port::reserve();
    let config = builder("tcp").rank(rank).world_size(2).master("127.0.0.1", port.number()).interrupt(|| true);
    let error = anyccl::connect(&config.build().unwrap()).unwrap_err();
    assert_error(&error, ErrorKind::Aborted, &["connect", &format!("rank {rank} was interrupted")]);
}

#[rstest]
#[case::collective(|comm: &mut dyn Communicator| comm.barrier())]
#[case::shrink(|comm: &mut dyn Communicator| comm.shrink(&[]).map(drop))]
fn a_call_is_interrupted(#[values("shm", "tcp")] setup: &str, #[case] call: fn(&mut dyn Communicator) -> Result<()>) {
    let wanted = Arc::new(AtomicBool::new(false));
    let is_wanted = Arc::clone(&wanted);
    let config = builder(setup).interrupt(move || is_wanted.load(Ordering::Relaxed)).build().unwrap();
    let mut comms = anyccl::connect_local(&config, 2).unwrap();
    wanted.store(true, Ordering::Relaxed);
    assert_error(&call(&mut *comms[0]).unwrap_err(), ErrorKind::Aborted, &["rank 0 was interrupted"]);
}

#[test]
fn a_panic_in_the_callback_fails_the_communicator() {
    let is_armed = Arc::new(AtomicBool::new(false));
    let theirs = Arc::clone(&is_armed);
    let config =
        builder("shm").interrupt(move || if theirs.load(Ordering::Relaxed) { panic!("on purpose") } else { false });
    let mut comms = anyccl::connect_local(&config.build().unwrap(), 2).unwrap();
    is_armed.store(true, Ordering::Relaxed);
    assert_error(&comms[0].recv(anyccl::BufMut::new(&mut [0]), 1).unwrap_err(), ErrorKind::Aborted, &["interrupted"]);
    assert_error(&comms[0].send(anyccl::Buf::new(&[0]), 1).unwrap_err(), ErrorKind::Aborted, &["has failed"]);
}
