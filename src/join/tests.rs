use std::thread;

use super::*;
use crate::error::ErrorKind;
use crate::net::Channel;
use crate::store::MemoryStore;

#[test]
fn a_rank_of_another_protocol_version_is_told_and_so_is_rank_0() {
    let (start, meeting) = (Instant::now(), Meeting::Store(Arc::new(MemoryStore::default())));
    let config =
        Config { world_size: 2, meeting, is_one_host: true, timeout: Duration::from_secs(60), ..Config::default() };
    let (guest, deadline) = (Config { rank: 1, ..config.clone() }, start + config.timeout);
    let host = thread::spawn(move || join(&config, start).map(drop).unwrap_err());

    let venue = Venue::open(&guest, deadline).unwrap();
    let invitation = std::iter::repeat_with(|| venue.invitation().unwrap())
        .take_while(|_| Instant::now() < deadline)
        .flatten()
        .next();
    let Invitation { job, address } = invitation.unwrap();
    let ((mut card, _doors), mut channel) =
        (make_card(&venue, job, address.ip()).unwrap(), Channel::dial(address, &venue.guard).unwrap());
    card.settings = vec![("protocol version".into(), "77".into()), ("a later setting".into(), "x".into())];
    channel.send(&card);
    let Ok(Some(Answer::Failed(told))) = channel.receive_by(Channel::MEMBER_LIMIT, deadline) else { unreachable!() };
    for error in [told, host.join().unwrap()] {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(error.to_string().contains("protocol version is 1 on rank 0, but 77 on rank 1"), "{error}");
    }
}
