//! Feeds damaged frames, headers included, to the decoders of the join protocol and the built-in store.

use std::io::Write;
use std::net::{Shutdown, TcpStream};
use std::time::{Duration, Instant};

use proptest::prelude::*;
use serde::de::DeserializeOwned;

use super::request::{JoinRequest, LocalEndpoints};
use super::{BootstrapHandle, JoinReply, PublishedSecret, Roster};
use crate::bootstrap::config::Config;
use crate::bootstrap::net::{self, FramedStream, fuzz::damaged};
use crate::platform::os::socket;
use crate::types::error::error;

fn messages() -> Vec<Vec<u8>> {
    let address = ([127, 0, 0, 1], 9).into();
    let request = super::Rendezvous::open(
        &Config { rank: 1, master_port: Some(9), ..Config::default() },
        super::Entry::Root,
        Instant::now(),
    )
    .map(|rendezvous| {
        net::encode(&LocalEndpoints::new(&rendezvous, 5, &rendezvous.auth, Ok([127, 0, 0, 1].into())).request)
    });
    let roster = Roster { job: 5, addresses: vec![address; 2], hosts: vec![0, 0] };
    let replies = [
        JoinReply::Accepted,
        JoinReply::Complete(roster),
        JoinReply::Failed(error!(Mismatch by 1, "x")),
        JoinReply::Waiting("x".into()),
        JoinReply::ListenOn([10, 0, 0, 1].into()),
    ];
    let handle =
        BootstrapHandle { id: 5, address, secret: PublishedSecret::Sealed(vec![[1, 2]]), wildcard: Some((3, address)) };
    let others = [net::encode(&handle), net::encode(&"key"), net::encode(&Some(vec![1u8, 2]))];
    request.into_iter().chain(replies.iter().map(net::encode)).chain(others).collect()
}

fn round_trips<T: DeserializeOwned + serde::Serialize>(bytes: &[u8]) -> bool {
    let recode = |bytes: &[u8]| net::decode::<T>(bytes).map(|value| net::encode(&value));
    recode(bytes).is_none_or(|once| recode(&once) == Some(once))
}

proptest! {
    #[test]
    fn fuzz_messages_are_decoded_or_refused(bytes in damaged(messages())) {
        prop_assert!(round_trips::<JoinRequest>(&bytes) && round_trips::<JoinReply>(&bytes) && round_trips::<BootstrapHandle>(&bytes));
        prop_assert!(round_trips::<String>(&bytes) && round_trips::<Option<Vec<u8>>>(&bytes));
    }
}

proptest! {
    // Each case opens a connection, so there are few.
    #![proptest_config(ProptestConfig::with_cases(32))]

    #[test]
    fn fuzz_a_stream_is_read_to_its_end(
        frames in prop::collection::vec(
            damaged(messages().iter().map(|body| [b"accl", &(body.len() as u32).to_le_bytes(), &body[..]].concat()).collect()),
            1..4,
        ),
    ) {
        let listener = socket::listen(([127, 0, 0, 1], 0).into())?;
        let mut caller = TcpStream::connect(listener.local_addr()?)?;
        caller.write_all(&frames.concat()).and_then(|()| caller.shutdown(Shutdown::Write))?;
        listener.set_nonblocking(false)?;
        let mut stream = FramedStream::new(socket::accept(&listener)?, &Default::default(), None)?;
        let deadline = Instant::now() + Duration::from_secs(20);
        let read = || stream.receive_by::<JoinReply>(FramedStream::UNTRUSTED_LIMIT, deadline);
        prop_assert!(std::iter::repeat_with(read).take(frames.len() + 1).any(|answer| answer.is_err()));
    }
}
