//! Tests of joining that have to forge a request or read the root's handle.

use std::thread;

use super::request::LocalEndpoints;
use super::*;
use crate::bootstrap::net::FramedStream;
use crate::bootstrap::store::MemoryStore;
use crate::types::error::ErrorKind;

fn two_ranks(store_kind: StoreKind) -> Config {
    Config { world_size: 2, store_kind, is_one_host: true, timeout: Duration::from_secs(60), ..Config::default() }
}

fn await_handle(rendezvous: &Rendezvous<'_>) -> BootstrapHandle {
    let reads = std::iter::repeat_with(|| rendezvous.entry.fetch().unwrap());
    reads.take_while(|_| Instant::now() < rendezvous.deadline).flatten().next().unwrap()
}

#[test]
fn a_rank_of_another_protocol_version_is_told_and_so_is_rank_0() {
    let (start, store_kind) = (Instant::now(), StoreKind::Store(Arc::new(MemoryStore::default())));
    let config = two_ranks(store_kind);
    let (client, deadline) = (Config { rank: 1, ..config.clone() }, start + config.timeout);
    let root = thread::spawn(move || join(&config, start).map(drop).unwrap_err());

    let rendezvous = Rendezvous::open(&client, Entry::Root, deadline).unwrap();
    let BootstrapHandle { id, address, secret, .. } = await_handle(&rendezvous);
    let auth = secret.recover(&client, &rendezvous.auth, id).unwrap();
    let (mut request, mut stream) = (
        LocalEndpoints::new(&rendezvous, id, &auth, Ok(address.ip())).request,
        FramedStream::dial(address, &auth).unwrap(),
    );
    request.settings = vec![("protocol version".into(), "77".into()), ("a later setting".into(), "x".into())];
    stream.send(&request);
    let Ok(Some(JoinReply::Failed(told))) = stream.receive_by(FramedStream::MEMBER_LIMIT, deadline) else {
        unreachable!()
    };
    for error in [told, root.join().unwrap()] {
        assert_eq!(error.kind(), ErrorKind::Mismatch);
        assert!(
            error
                .to_string()
                .contains(&format!("protocol version is {} on rank 0, but 77 on rank 1", super::PROTOCOL_VERSION)),
            "{error}"
        );
    }
}

#[test]
fn the_secret_from_the_store_opens_nothing_once_the_job_has_formed() {
    let (start, store_kind) = (Instant::now(), StoreKind::Store(Arc::new(MemoryStore::default())));
    let config = two_ranks(store_kind);
    let (client, deadline) = (Config { rank: 1, ..config.clone() }, start + config.timeout);
    let root = thread::spawn(move || join(&config, start).unwrap());
    let rendezvous = Rendezvous::open(&client, Entry::Root, deadline).unwrap();
    let BootstrapHandle { id, secret, .. } = await_handle(&rendezvous);
    let ((_, own_listener), (_, mut listener)) = (join(&client, start).unwrap(), root.join().unwrap());
    assert!(rendezvous.entry.fetch().unwrap().is_none());

    let mut is_admitted = |auth| {
        let mut stream = FramedStream::dial(listener.address(), auth).unwrap();
        stream.send(&7u8);
        while stream.receive::<()>(FramedStream::UNTRUSTED_LIMIT).is_ok() {
            assert!(Instant::now() < deadline);
            if !listener.admit::<u8>().unwrap().is_empty() {
                return true;
            }
        }
        false
    };
    let guards = [own_listener.auth, secret.recover(&client, &rendezvous.auth, id).unwrap(), Default::default()];
    assert_eq!(guards.each_ref().map(&mut is_admitted), [true, false, false]);
}
