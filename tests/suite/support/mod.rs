//! What the tests share. `on_threads` and `on_workers` run ranks as threads, and `processes::Job` runs them as processes.
//!
//! A test describes its job by a setup: a backend and any further settings, as in `tcp algorithm=ring`.

pub mod allocations;
#[cfg_attr(not(target_os = "linux"), expect(dead_code))]
pub mod firewall;
#[cfg(all_backends)]
pub mod gpu;
#[cfg(target_os = "linux")]
pub mod links;
#[cfg(target_os = "linux")]
pub mod network;
pub mod outside;
pub mod process_state;
pub mod processes;
pub mod reference;
pub mod scenario;
#[cfg_attr(unix, path = "system/unix.rs")]
#[cfg_attr(windows, path = "system/windows.rs")]
mod system;

use std::sync::Mutex;
use std::thread;
use std::time::Duration;

use anyccl::{Communicator, Config, ConfigBuilder, Error, ErrorKind, Worker};

/// The tests' default timeout. Only a hang reaches it, even with other tests running on the same cores.
pub const PATIENCE: Duration = Duration::from_secs(60);

#[rstest_reuse::template]
#[rstest]
#[case::shm("shm")]
#[case::tcp("tcp")]
#[case::hybrid("hybrid hosts=abaacbab")]
#[ignore = "needs UCX"]
#[case::ucx("ucx")]
pub fn host_backends(#[case] setup: &str) {}

/// Returns a rank's host id, if the setup gives any. With `hosts=aba`, the ranks take the ids a, b and a in turn.
pub fn host_id(setup: &str, rank: usize) -> Option<char> {
    setup.split_whitespace().find_map(|word| word.strip_prefix("hosts="))?.chars().cycle().nth(rank)
}

/// Returns a setup's settings as keys and values, with the backend among them.
pub fn settings(setup: &str) -> impl Iterator<Item = (&str, &str)> {
    setup
        .split_whitespace()
        .map(|word| word.split_once('=').unwrap_or(("backend", word)))
        .filter(|(key, _)| *key != "hosts")
}

pub fn builder(setup: &str) -> ConfigBuilder {
    outside::register();
    settings(setup).fold(Config::builder().timeout(PATIENCE), |builder, (key, value)| builder.set(key, value))
}

/// Whether the setup promises to fold ranks in order.
pub fn is_exact(setup: &str) -> bool {
    setup.starts_with("shm") || setup.contains("exact_order=true")
}

pub fn connect_all(setup: &str, ranks: usize) -> Vec<Box<dyn Communicator>> {
    if host_id(setup, 0).is_none() {
        return anyccl::connect_local(&builder(setup).build().unwrap(), ranks).unwrap();
    }
    let port = processes::Port::reserve();
    each_on_a_thread(0..ranks, |rank| {
        let builder = builder(setup).rank(rank).world_size(ranks).master("127.0.0.1", port.number());
        anyccl::connect(&builder.set("host_id", host_id(setup, rank).unwrap()).build().unwrap()).unwrap()
    })
}

/// Runs `body` on a thread for each rank. A rank drops its communicator as soon as it is done.
pub fn on_threads<T: Send>(setup: &str, ranks: usize, body: impl Fn(&mut dyn Communicator) -> T + Sync) -> Vec<T> {
    each_on_a_thread(connect_all(setup, ranks), |mut comm| body(&mut *comm))
}

pub fn on_workers<T: Send>(setup: &str, ranks: usize, body: impl Fn(Worker) -> T + Sync) -> Vec<T> {
    each_on_a_thread(connect_all(setup, ranks), |comm| body(Worker::new(comm).unwrap()))
}

/// Blocks the worker, so that calls queued later do not start until the returned value is dropped.
pub fn hold_up(worker: &Worker) -> std::sync::mpsc::Sender<()> {
    let (hold, gate) = std::sync::mpsc::channel();
    drop(worker.submit(gate, |_, gate| gate.recv().or(Ok(()))));
    hold
}

pub fn each_on_a_thread<I: Send, T: Send>(items: impl IntoIterator<Item = I>, body: impl Fn(I) -> T + Sync) -> Vec<T> {
    let slots: Vec<_> = items.into_iter().map(|item| (Mutex::new(Some(item)), Mutex::new(None))).collect();
    on_numbered_threads(slots.len(), &|number| {
        let (item, result) = &slots[number];
        let item = item.lock().unwrap().take().unwrap();
        *result.lock().unwrap() = Some(body(item));
    });
    slots.into_iter().map(|(_, result)| result.into_inner().unwrap().unwrap()).collect()
}

/// This is not generic, since a copy of `spawn` for every test would be a quarter of the suite's code.
fn on_numbered_threads(count: usize, body: &(dyn Fn(usize) + Sync)) {
    thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|number| scope.spawn(move || body(number))).collect();
        threads.into_iter().for_each(|thread| thread.join().unwrap());
    });
}

#[track_caller]
pub fn assert_error(error: &Error, kind: ErrorKind, words: &[&str]) {
    assert_eq!(error.kind(), kind, "{error}");
    for word in words {
        assert!(error.to_string().contains(word), "{word:?} is not in: {error}");
    }
}

/// A way in which a network can break a connection.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum LinkFault {
    Reset,
    Close,
    #[cfg(target_os = "linux")]
    DropPackets,
}
