use std::thread;

use super::card::Entry;
use super::*;
use crate::bootstrap::net::FramedStream;
use crate::bootstrap::store::MemoryStore;
use crate::types::error::ErrorKind;

fn two_ranks(meeting: Meeting) -> Config {
    Config { world_size: 2, meeting, is_one_host: true, timeout: Duration::from_secs(60), ..Config::default() }
}

fn await_invitation(venue: &Venue<'_>) -> Invitation {
    let reads = std::iter::repeat_with(|| venue.invitation().unwrap());
    reads.take_while(|_| Instant::now() < venue.deadline).flatten().next().unwrap()
}

#[test]
fn a_rank_of_another_protocol_version_is_told_and_so_is_rank_0() {
    let (start, meeting) = (Instant::now(), Meeting::Store(Arc::new(MemoryStore::default())));
    let config = two_ranks(meeting);
    let (guest, deadline) = (Config { rank: 1, ..config.clone() }, start + config.timeout);
    let host = thread::spawn(move || join(&config, start).map(drop).unwrap_err());

    let venue = Venue::open(&guest, deadline).unwrap();
    let Invitation { id, address, ticket, .. } = await_invitation(&venue);
    let guard = ticket.redeem(&guest, &venue.guard, id).unwrap();
    let (mut card, mut channel) =
        (Entry::new(&venue, id, &guard, Ok(address.ip())).card, FramedStream::dial(address, &guard).unwrap());
    card.settings = vec![("protocol version".into(), "77".into()), ("a later setting".into(), "x".into())];
    channel.send(&card);
    let Ok(Some(Answer::Failed(told))) = channel.receive_by(FramedStream::MEMBER_LIMIT, deadline) else {
        unreachable!()
    };
    for error in [told, host.join().unwrap()] {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("protocol version is 2 on rank 0, but 77 on rank 1"), "{error}");
    }
}

#[test]
fn the_secret_from_the_store_opens_nothing_once_the_job_has_formed() {
    let (start, meeting) = (Instant::now(), Meeting::Store(Arc::new(MemoryStore::default())));
    let config = two_ranks(meeting);
    let (guest, deadline) = (Config { rank: 1, ..config.clone() }, start + config.timeout);
    let host = thread::spawn(move || join(&config, start).unwrap());
    let venue = Venue::open(&guest, deadline).unwrap();
    let Invitation { id, ticket, .. } = await_invitation(&venue);
    let ((_, own_listener), (_, mut listener)) = (join(&guest, start).unwrap(), host.join().unwrap());
    assert!(venue.invitation().unwrap().is_none());

    let mut is_admitted = |guard| {
        let mut channel = FramedStream::dial(listener.address(), guard).unwrap();
        channel.send(&7u8);
        while channel.receive::<()>(FramedStream::STRANGER_LIMIT).is_ok() {
            assert!(Instant::now() < deadline);
            if !listener.admit::<u8>().unwrap().is_empty() {
                return true;
            }
        }
        false
    };
    let guards = [own_listener.guard, ticket.redeem(&guest, &venue.guard, id).unwrap(), Default::default()];
    assert_eq!(guards.each_ref().map(&mut is_admitted), [true, false, false]);
}
